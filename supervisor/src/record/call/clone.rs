//! What `fork`, `vfork`, `clone` and `clone3` ask for, in one form.

use std::io;

use linux_raw_sys::general::{
    __NR_clone, __NR_fork, __NR_vfork, CLONE_UNTRACED, CLONE_VFORK, CLONE_VM,
};
use trace_format::Addr;

use super::made::Call;
use crate::record::failure::refusable;
use crate::tracee::Task;

#[derive(Clone, Copy, Default)]
pub struct CloneRequest {
    flags: u64,
    /// For `clone3`, whose flags are in memory.
    flags_address: Option<Addr>,
    pub pidfd: Addr,
    pub parent_tid: Addr,
    pub child_tid: Addr,
}

impl CloneRequest {
    /// `None` if `clone3` has a bad pointer.
    pub fn read(task: Task, call: &Call) -> io::Result<Option<Self>> {
        let [first, _, third, fourth, ..] = call.args;
        let with = |flags, flags_address, [pidfd, child_tid, parent_tid]: [Addr; 3]| {
            Some(Self { flags, flags_address, pidfd, parent_tid, child_tid })
        };
        Ok(if call.number == __NR_fork {
            Some(Self::default())
        } else if call.number == __NR_vfork {
            Some(Self { flags: (CLONE_VM | CLONE_VFORK).into(), ..Self::default() })
        } else if call.number == __NR_clone {
            with(first & 0xffff_ffff, None, [third, fourth, third].map(Addr))
        } else {
            let fields = refusable(task.read_value::<[u64; 4]>(Addr(first)))?.ok();
            fields.and_then(|[flags, rest @ ..]| with(flags, Some(Addr(first)), rest.map(Addr)))
        })
    }

    pub fn has(&self, flag: impl Into<u64>) -> bool {
        self.flags & flag.into() != 0
    }

    /// A child that escaped the tracer would have every syscall fail.
    pub fn keep_traced(&self, task: Task, call: &mut Call) -> io::Result<()> {
        let flags = self.flags & !u64::from(CLONE_UNTRACED);
        match self.flags_address {
            _ if flags == self.flags => {}
            Some(address) => task.write(address, &flags.to_ne_bytes())?,
            None => call.kernel_args[0] = flags,
        }
        Ok(())
    }

    /// Undoes what [`Self::keep_traced`] did to memory.
    pub fn restore(&self, task: Task) -> io::Result<()> {
        match self.flags_address {
            Some(address) if self.has(CLONE_UNTRACED) => {
                task.write(address, &self.flags.to_ne_bytes())
            }
            _ => Ok(()),
        }
    }
}
