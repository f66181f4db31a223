//! What a signal would do to a task. The fast path changes that unseen, so the kernel is asked.

use std::io;

use crate::tracee::{Signal, SignalInfo, Task};

const IGNORED_BY_DEFAULT: u64 =
    Signal::mask(&[Signal::SIGCHLD, Signal::SIGCONT, Signal::SIGURG, Signal::SIGWINCH]);
pub const STOPPING: u64 =
    Signal::mask(&[Signal::SIGSTOP, Signal::SIGTSTP, Signal::SIGTTIN, Signal::SIGTTOU]);

const UNCATCHABLE: u64 = Signal::mask(&[Signal::SIGKILL, Signal::SIGSTOP]);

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
        let heeded = pending & !(ignored | IGNORED_BY_DEFAULT & !caught);
        let is_spared =
            || Ok::<_, io::Error>(heeded & (caught | UNCATCHABLE) == 0 && task.proc().is_init()?);
        Ok(pending != 0 && (heeded == 0 || is_spared()?))
    }

    /// Whether any signal is about to reach the task.
    pub fn has_pending(task: Task) -> io::Result<bool> {
        let [own, shared, blocked] = task.status_masks(["SigPnd", "ShdPnd", "SigBlk"])?;
        Ok((own | shared) & !blocked != 0)
    }

    pub fn of(info: &SignalInfo, task: Task) -> io::Result<Self> {
        let signal = info.signal();
        let [caught, ignored] = task.status_masks(["SigCgt", "SigIgn"])?;
        let is_in = |mask| signal.bit() & mask != 0;
        Ok(if is_in(caught) {
            Self::Handle
        } else if is_in(ignored | IGNORED_BY_DEFAULT)
            || (spares_init(info) && task.proc().is_init()?)
        {
            Self::Ignore
        } else if is_in(STOPPING) {
            Self::Stop
        } else {
            Self::Kill
        })
    }
}

/// The first process of a PID namespace gets a signal's default action only for its own faults, and
/// for a `SIGSTOP` from outside, whose sender has no id there.
fn spares_init(info: &SignalInfo) -> bool {
    !info.is_forced() && (info.signal() != Signal::SIGSTOP || info.sender() != 0)
}
