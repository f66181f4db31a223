//! The two ways in which a replay fails to follow its trace.

use std::fmt::Display;

use crate::trace::Damaged;

/// The program did something other than what was recorded.
#[derive(Debug, thiserror::Error)]
#[error(
    "replay diverged at event {event} in thread {tid}:\n  expected {expected}\n  found    {found}\n\
     The program may depend on this CPU, or on memory that something outside the recording \
     changed. Replay on the machine that recorded it, or record again."
)]
pub struct Divergence {
    pub event: u64,
    pub tid: i32,
    pub expected: String,
    pub found: String,
}

/// A divergence as the part that noticed it describes it. The replayer adds the event and the thread.
#[derive(Debug, thiserror::Error)]
#[error("expected {expected}, found {found}")]
pub struct Mismatch {
    pub expected: String,
    pub found: String,
}

pub fn mismatch(expected: impl Display, found: impl Display) -> anyhow::Error {
    Mismatch { expected: expected.to_string(), found: found.to_string() }.into()
}

/// The trace is at fault: it has an event that cannot follow those before it.
pub fn damaged(problem: impl Display) -> anyhow::Error {
    Damaged::BadContents(problem.to_string()).into()
}
