//! What a client has asked the replay to do, and what it is yet to be told.

use std::collections::VecDeque;

use trace_format::ThreadId;

use crate::debugger::{Direction, Mapping, Motion, Stop, StopReason, Syscalls};

/// A request to run.
#[derive(Clone)]
pub struct Request {
    pub direction: Direction,
    pub step: Option<ThreadId>,
    /// With `is_locked`, these are the only threads that the client expects to run.
    pub threads: Vec<ThreadId>,
    pub is_locked: bool,
}

impl Request {
    pub fn new(direction: Direction) -> Self {
        Self { direction, step: None, threads: Vec::new(), is_locked: false }
    }

    pub fn backward(sole_thread: Option<ThreadId>) -> Self {
        let threads = Vec::from_iter(sole_thread);
        Self { is_locked: !threads.is_empty(), threads, ..Self::new(Direction::Backward) }
    }

    pub fn motion(&self) -> Motion {
        self.step.map_or(Motion::Continue, Motion::Step)
    }

    /// Whether the client believes that this thread stands still.
    pub fn holds(&self, thread: ThreadId) -> bool {
        self.is_locked && !self.threads.is_empty() && !self.threads.contains(&thread)
    }
}

/// What a client is told when a request to run is over.
#[derive(Clone, Copy)]
pub enum Report {
    Stop(Stop),
    /// The thread stands still for no reason of its own.
    Halt(ThreadId),
    /// The thread is still at the breakpoint that it is to step over, so a finished step would count
    /// as another hit. gdb is told instead of a signal that it ignores.
    IgnoredSignal(ThreadId),
    /// gdb is to read the list of libraries again, and resume.
    Libraries(ThreadId),
    /// gdb is to give this thread the next number, and resume.
    NewThread(ThreadId),
    /// The trace has ended, in words that gdb cannot be told to ignore.
    NoFuture(ThreadId),
    /// The child of the thread's `vfork` no longer shares its memory, as far as gdb need care.
    VforkDone(ThreadId),
}

impl Report {
    pub fn thread(self) -> ThreadId {
        match self {
            Self::Stop(Stop { thread, .. })
            | Self::Halt(thread)
            | Self::IgnoredSignal(thread)
            | Self::Libraries(thread)
            | Self::NewThread(thread)
            | Self::VforkDone(thread)
            | Self::NoFuture(thread) => thread,
        }
    }

    pub fn is_interruption(self) -> bool {
        matches!(self, Self::Stop(Stop { reason: StopReason::Interrupted, .. }))
    }
}

/// A jump that the next request to run is to finish.
pub enum Jump {
    /// A `run` that has not arrived yet.
    Run {
        place: String,
        /// The code that gdb was shown, unless it was of another program than gdb has loaded.
        shown: Option<Vec<Mapping>>,
    },
    /// A `restart` of this checkpoint, for which gdb has not killed the process.
    Restart(String),
}

/// Which events the client wants to stop at.
#[derive(Default)]
pub struct Catching {
    pub syscalls: Syscalls,
    /// A mask of the signals that it would only resume from, once it has said which those are.
    pub passed_signals: Option<u64>,
    /// gdb has to hear of each fork and `exec` going forward, and does not say whether it stops for
    /// them. The script tells when the user has asked it to, and they are then reported going backward.
    pub forks: bool,
    pub execs: bool,
}

pub struct Plan {
    pub request: Request,
    /// The thread that the client last chose as the only one to run, if any.
    pub sole_thread: Option<ThreadId>,
    /// Reports that the next requests get in place of any motion. One with a direction is dropped
    /// if the request goes the other way.
    pub queued: VecDeque<(Option<Direction>, Report)>,
    pub jump: Option<Jump>,
    /// Whether the client has given `run`, and has not resumed the program since.
    pub is_starting: bool,
    /// Whether gdb gave such a `run` up, and has not been put right since.
    pub was_given_up: bool,
}

impl Default for Plan {
    fn default() -> Self {
        let request = Request::new(Direction::Forward);
        Self {
            request,
            sole_thread: None,
            queued: VecDeque::new(),
            jump: None,
            is_starting: false,
            was_given_up: false,
        }
    }
}
