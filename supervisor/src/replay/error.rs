//! The two ways in which a replay fails to follow its trace.

use std::fmt::Display;

use super::Replayer;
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

/// An event that cannot follow those before it.
pub fn senseless(problem: impl Display) -> anyhow::Error {
    Damaged::BadContents(problem.to_string()).into()
}

impl Replayer {
    /// A divergence of the current thread.
    pub(super) fn diverged(&self, event: u64, expected: String, found: String) -> anyhow::Error {
        let tid = self.thread().map_or(0, |thread| thread.tid);
        Divergence { event, tid, expected, found }.into()
    }
}
