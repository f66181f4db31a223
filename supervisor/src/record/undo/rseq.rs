//! A thread's `rseq` registration, while the kernel does not have it.
//!
//! The kernel would write to the area at moments that no trace can name. So the area goes on naming one
//! core, and the recorder aborts a critical section wherever another thread could run or a handler
//! start. Threads that share memory run one at a time, so that keeps the sections atomic.

use std::io;

use rustix::io::Errno;
use syscalls::Sysno;
use trace_format::{Addr, Registers};
use zerocopy::IntoBytes;

use crate::sys::ptrace::{self, Item};
use crate::tracee::{Memory, Stopped, Task};

#[derive(Clone, Copy, PartialEq)]
pub struct Rseq {
    pub area: Addr,
    pub length: u32,
    pub signature: u32,
}

impl Rseq {
    pub const UNREGISTER: u64 = 1;
    /// The offset of the pointer to the present critical section.
    const SECTION: u64 = 8;

    /// The inner error says that this kernel cannot tell.
    pub fn of(stopped: &Stopped) -> io::Result<Result<Option<Self>, Errno>> {
        let mut words = [0u64; 3];
        let asked = ptrace::get(Item::Rseq, stopped.task().0, words.as_mut_bytes());
        let (area, length, signature) = (Addr(words[0]), words[1] as u32, (words[1] >> 32) as u32);
        let found = (!area.is_null()).then_some(Self { area, length, signature });
        Ok(crate::record::failure::refusable(asked)?.map(|()| found))
    }

    /// Takes it from the kernel, and leaves the area as it is.
    pub(super) fn suspend(self, stopped: &mut Stopped, memory: &Memory) -> io::Result<()> {
        let mut area = [0; 28];
        memory.peek(self.area, &mut area);
        self.ask(stopped, Self::UNREGISTER)?;
        memory.poke(self.area, &area)
    }

    pub(super) fn register(self, stopped: &mut Stopped) -> io::Result<()> {
        self.ask(stopped, 0)
    }

    /// Where a thread with these registers has to go on, if they are in a critical section.
    pub fn abort_address(self, task: Task, registers: &Registers) -> Option<u64> {
        let read = || {
            let pointer = task.read_value(self.area + Self::SECTION).ok().filter(|it| *it != 0)?;
            task.read_value::<[u64; 4]>(Addr(pointer)).ok()
        };
        let [_, start, length, abort] = crate::faults::uncounted(read)?;
        (registers.rip.wrapping_sub(start) < length).then_some(abort)
    }

    fn ask(self, stopped: &mut Stopped, flags: u64) -> io::Result<()> {
        stopped
            .inject(Sysno::rseq, &[self.area.0, self.length.into(), flags, self.signature.into()])
            .map(drop)
    }
}
