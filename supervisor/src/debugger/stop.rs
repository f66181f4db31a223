//! How a client asks the process to move, and what it hears when the process stops.

use trace_format::ThreadId;

use crate::executor::Watchpoint;
use crate::tracee::SignalInfo;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Forward,
    Backward,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Motion {
    Continue,
    /// Until this thread has done, or undone, one instruction. Other threads run as recorded
    /// meanwhile, and may stop first.
    Step(ThreadId),
    /// The rest of a step that another thread's stop has cut short. Going forward, this thread has
    /// done its instruction, and has only to get its turn again.
    FinishStep(ThreadId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stop {
    /// It is always a thread of the debugged process.
    pub thread: ThreadId,
    pub reason: StopReason,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopReason {
    Step,
    /// The thread is about to run the instruction at a breakpoint. Resuming from a moment does not
    /// report a breakpoint at that same moment, in either direction.
    Breakpoint,
    /// Going forward, the thread is just after the access; going backward, just before it. It
    /// outranks `Step` and `Breakpoint`.
    Watchpoint(Watchpoint),
    /// The thread is about to receive this signal, or has just raised one that it ignores. Going
    /// backward from here, or from the end of a process that the signal killed, does not report it.
    Signal(SignalInfo),
    /// The thread has entered the syscall with this number, which has had no effect yet.
    SyscallEntry(u32),
    SyscallReturn(u32),
    /// The thread, which is inside a syscall, has just made the process with this id.
    Fork {
        pid: i32,
        shares_memory: bool,
    },
    /// The process is at the first instruction of a new program, with no breakpoints or watchpoints.
    Exec,
    Interrupted,
    /// Going backward, the process reached the first instruction of its present program.
    Start,
    /// The process is about to end, with its last threads and its memory still there. Going forward
    /// again gives this stop again. `status` is as `wait` gives it, unless recording ended early.
    End {
        status: Option<i32>,
    },
}

impl StopReason {
    /// Whether it is for one of the [`Catches`](super::Catches), or for any other signal.
    pub fn is_catch(self) -> bool {
        matches!(
            self,
            Self::Signal(_) | Self::SyscallEntry(_) | Self::SyscallReturn(_) | Self::Fork { .. }
        )
    }
}
