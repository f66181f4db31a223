//! What a signal would do to a task. The fast path changes that unseen, so the kernel is asked.

use std::io;

use crate::tracee::{Signal, Task};

const IGNORED_BY_DEFAULT: u64 =
    Signal::mask(&[Signal::SIGCHLD, Signal::SIGCONT, Signal::SIGURG, Signal::SIGWINCH]);
pub const STOPPING: u64 =
    Signal::mask(&[Signal::SIGSTOP, Signal::SIGTSTP, Signal::SIGTTIN, Signal::SIGTTOU]);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disposition {
    Ignore,
    Stop,
    Handle,
    Kill,
}

impl Disposition {
    /// Whether signals are about to reach the task, and it ignores them all.
    pub fn ignores_all_pending(task: Task) -> io::Result<bool> {
        let [own, shared, blocked, caught, ignored] =
            task.status_masks(["SigPnd", "ShdPnd", "SigBlk", "SigCgt", "SigIgn"])?;
        let pending = (own | shared) & !blocked;
        Ok(pending != 0 && pending & !(ignored | IGNORED_BY_DEFAULT & !caught) == 0)
    }

    /// Whether any signal is about to reach the task.
    pub fn has_pending(task: Task) -> io::Result<bool> {
        let [own, shared, blocked] = task.status_masks(["SigPnd", "ShdPnd", "SigBlk"])?;
        Ok((own | shared) & !blocked != 0)
    }

    pub fn of(signal: Signal, task: Task) -> io::Result<Self> {
        let [caught, ignored] = task.status_masks(["SigCgt", "SigIgn"])?;
        let is_in = |mask| signal.bit() & mask != 0;
        Ok(if is_in(caught) {
            Self::Handle
        } else if is_in(ignored | IGNORED_BY_DEFAULT) {
            Self::Ignore
        } else if is_in(STOPPING) {
            Self::Stop
        } else {
            Self::Kill
        })
    }
}
