//! What a replay knows of one thread. Threads never block in replay, so a thread is only this record.

use std::rc::Rc;

use trace_format::{ObjectId, ProcessId, Registers, ThreadId};

use crate::tracee::ExtendedState;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SpaceId(pub u64);

#[derive(Clone)]
pub struct ReplayedThread {
    /// The id that it had in the recording.
    pub tid: i32,
    pub name: Rc<[u8]>,
    pub process: Rc<ReplayedProcess>,
    pub space: SpaceId,
    pub registers: Registers,
    pub extended: Rc<ExtendedState>,
    /// The index of the latest stop that it reached in its present program.
    pub last_stop: Option<u64>,
    /// The event number of that stop.
    pub last_event: u64,
    /// A mask of the signals that its process is known to ignore. Only a debugger keeps it.
    pub ignored_signals: u64,
    /// The latest call that the kernel has cut short with no handler to follow, as the call's number
    /// and the index of its `Enter`. Only a debugger keeps it.
    pub restarted_call: Option<(u32, Option<u64>)>,
}

/// One thread has opened the `comm` file of the thread with this id, and is about to write a name.
#[derive(Clone, Copy)]
pub struct ThreadNaming {
    pub writer: ThreadId,
    pub tid: i32,
}

/// A process while it runs one program.
#[derive(Clone)]
pub struct ReplayedProcess {
    pub id: ProcessId,
    /// The id that it had in the recording.
    pub pid: i32,
    pub executable: ObjectId,
    pub path: Rc<[u8]>,
    pub auxv: Rc<[u8]>,
}
