//! Runs one process of a trace in both directions.
//!
//! The process is always stopped at a moment of the recording, and shows only the program's own
//! state: no breakpoint byte, no detour, and no register that points into a stub or `rrpage`.

use anyhow::Result;
use trace_format::{Addr, ObjectId, Registers, Span, ThreadId};

use crate::trace::Trace;
use crate::tracee::{ExtendedState, SignalInfo};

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
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Watchpoint {
    pub range: Span,
    pub access: Access,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Write,
    Read,
    ReadOrWrite,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stop {
    /// Always one of [`Debugger::threads`].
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
    /// The thread is about to receive this signal. Going backward from here, or from the end of a
    /// process that the signal killed, does not report it again.
    Signal(SignalInfo),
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

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ThreadInfo {
    pub id: ThreadId,
    /// As recorded.
    pub tid: i32,
    pub name: Vec<u8>,
}

/// A view of a stored object, whose first contents [`Trace::copy_object`] gives.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MappedFile {
    pub range: Span,
    pub offset: u64,
    pub object: ObjectId,
    /// As recorded.
    pub path: Vec<u8>,
}

pub struct Debugger {}

impl Debugger {
    /// Stops at the first instruction of the trace's first process.
    pub fn new(_trace: &Trace) -> Result<Self> {
        anyhow::bail!("the debugger is not built yet")
    }

    /// Goes back to where [`Self::new`] stops, with no breakpoints or watchpoints.
    pub fn restart(&mut self) -> Result<()> {
        todo!()
    }

    /// Polls `interrupted` every few tens of milliseconds; each poll costs a syscall. After an error
    /// (damage, a divergence) the process is still at some moment that can be inspected and left.
    pub fn resume(
        &mut self,
        _direction: Direction,
        _motion: Motion,
        _interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<Stop> {
        todo!()
    }

    /// The number of the latest stop event that was reached.
    pub fn event_number(&self) -> u64 {
        todo!()
    }

    /// As recorded.
    pub fn pid(&self) -> i32 {
        todo!()
    }

    /// Oldest first, and never empty.
    pub fn threads(&self) -> Vec<ThreadInfo> {
        todo!()
    }

    pub fn registers(&mut self, _thread: ThreadId) -> Result<Registers> {
        todo!()
    }

    /// In this machine's layout.
    pub fn extended_state(&mut self, _thread: ThreadId) -> Result<ExtendedState> {
        todo!()
    }

    /// Fills as much of `buffer` as is mapped, whatever its protection, and says how much that was.
    pub fn read_memory(&mut self, _address: Addr, _buffer: &mut [u8]) -> usize {
        todo!()
    }

    pub fn auxv(&self) -> Vec<u8> {
        todo!()
    }

    /// The present program, and its recorded path.
    pub fn executable(&self) -> (ObjectId, Vec<u8>) {
        todo!()
    }

    pub fn mapped_files(&self) -> Vec<MappedFile> {
        todo!()
    }

    /// The address need not be mapped now, nor at every moment that a run passes. Inserting and
    /// removing are cheap: gdb does both for every breakpoint at every stop.
    pub fn insert_breakpoint(&mut self, _address: Addr) {
        todo!()
    }

    pub fn remove_breakpoint(&mut self, _address: Addr) {
        todo!()
    }

    /// Says whether it can be watched.
    pub fn insert_watchpoint(&mut self, _watchpoint: Watchpoint) -> bool {
        todo!()
    }

    pub fn remove_watchpoint(&mut self, _watchpoint: Watchpoint) {
        todo!()
    }
}
