//! Keeps the recorder's memory, which is large and sparse, out of the program's accounts.

use anyhow::Result;
use linux_raw_sys::errno::{ENOMEM, EPERM};
use linux_raw_sys::general::{
    __NR_getrlimit, __NR_setrlimit, CAP_IPC_LOCK, MCL_CURRENT, MCL_FUTURE, MCL_ONFAULT,
    MLOCK_ONFAULT, RLIMIT_MEMLOCK,
};
use rrpage::layout::IMAGE;
use rrpage::record::Arena;
use syscalls::Sysno;
use trace_format::Addr;
use trace_format::syscalls::Args;
use zerocopy::IntoBytes;

use super::irregular::is_replayed;
use crate::record::model::Thread;
use crate::record::recorder::Recorder;
use crate::record::syscall::{Call, Verdict};
use crate::tracee::maps;

/// A recorded process's real `RLIMIT_AS` is this much more than the one that it sees.
const OVERHEAD: u64 = size_of::<Arena>() as u64 + IMAGE.length;
const UNLIMITED: u64 = u64::MAX;

impl Recorder {
    pub fn raise_new_limit(
        &self,
        thread: &Thread,
        call: &Call,
        kernel_args: &mut Args,
    ) -> Result<()> {
        // The kernel will meet a bad pointer itself.
        if let [Some(new), _] = self.limit_arguments(thread, call)
            && let Ok(limits) = thread.task.read_value::<[u64; 2]>(Addr(call.args[new]))
        {
            let copy = thread.slot.spare.address();
            thread
                .task
                .write(copy, limits.map(|limit| limit.saturating_add(OVERHEAD)).as_bytes())?;
            kernel_args[new] = copy.0;
        }
        Ok(())
    }

    pub fn lower_old_limit(&self, thread: &Thread, call: &Call) -> Result<()> {
        if let [_, Some(old)] = self.limit_arguments(thread, call) {
            let address = Addr(call.args[old]);
            let lower = |limit: u64| {
                if limit == UNLIMITED { limit } else { limit.saturating_sub(OVERHEAD) }
            };
            thread.task.write(
                address,
                thread.task.read_value::<[u64; 2]>(address)?.map(lower).as_bytes(),
            )?;
        }
        Ok(())
    }

    /// Which arguments point to a recorded process's new and old limit.
    fn limit_arguments(&self, thread: &Thread, call: &Call) -> [Option<usize>; 2] {
        let pid = call.args[0] as i32;
        let positions = if call.number == __NR_setrlimit {
            [Some(1), None]
        } else if call.number == __NR_getrlimit {
            [None, Some(1)]
        } else if pid == 0 || self.find_task(thread, pid).is_some() {
            [Some(2), Some(3)]
        } else {
            [None, None]
        };
        positions.map(|position| position.filter(|position| call.args[*position] != 0))
    }
}

/// Does `mlockall` for the program's own mappings, one by one.
pub fn lock_all(thread: &Thread, flags: u32) -> Result<Verdict> {
    if flags & MCL_CURRENT == 0 || flags & !(MCL_CURRENT | MCL_FUTURE | MCL_ONFAULT) != 0 {
        return Ok(Verdict::Run);
    }
    let task = thread.task;
    let mappings: Vec<_> = maps::read(task)?.into_iter().filter(is_replayed).collect();
    let limit = task.soft_limit(RLIMIT_MEMLOCK)?;
    let total: u64 = mappings.iter().map(|mapping| mapping.range.length).sum();
    if total > limit && !task.has_capability(CAP_IPC_LOCK)? {
        return Ok(Verdict::fail(if limit == 0 { EPERM } else { ENOMEM }));
    }
    task.inject(Sysno::munlockall, &[])?;
    let lazily = if flags & MCL_ONFAULT == 0 { 0 } else { MLOCK_ONFAULT };
    for maps::Mapping { range, .. } in mappings {
        // `mlockall` too passes over what it cannot bring into memory.
        let _ = task.inject(Sysno::mlock2, &[range.start.0, range.length, lazily.into()]);
    }
    if flags & MCL_FUTURE != 0 {
        task.inject(Sysno::mlockall, &[(flags & !MCL_CURRENT).into()])?;
    }
    Ok(Verdict::Return(0))
}
