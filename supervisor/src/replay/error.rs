//! The two ways in which a replay fails to follow its trace.

use std::fmt::{self, Display};

use crate::trace::Damaged;

/// The program did something other than what was recorded.
#[derive(Debug, thiserror::Error)]
pub struct Divergence {
    pub event: u64,
    pub tid: i32,
    pub expected: String,
    pub found: String,
    /// The calls that the thread is in, innermost first.
    pub backtrace: Vec<String>,
    /// What the recorder warned of.
    pub warnings: Vec<String>,
}

impl Display for Divergence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { event, tid, expected, found, backtrace, warnings } = self;
        writeln!(f, "replay diverged at event {event} in thread {tid}:")?;
        writeln!(f, "  expected {expected}\n  found    {found}")?;
        let printable = |text: &str| text.replace(char::is_control, "?");
        for (depth, call) in backtrace.iter().enumerate() {
            writeln!(f, "  {:8} {}", if depth == 0 { "at" } else { "from" }, printable(call))?;
        }
        if let good @ 1.. = event.saturating_sub(1) {
            writeln!(f, "The last good event is {good}: every check up to there passed.")?;
        }
        for warning in warnings {
            writeln!(f, "The recorder warned: {}", printable(warning))?;
        }
        f.write_str(
            "The program may depend on this CPU, or on memory that something outside the recording \
             changed. Replay on the machine that recorded it, or record again.",
        )
    }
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
