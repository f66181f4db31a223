//! What can be wrong with a trace.

use trace_format::ObjectId;
use trace_format::framing::VERSION;

const COPY_AGAIN: &str = "copy the trace again from its source, or record again";

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Damaged {
    #[error(
        "the trace is cut short at byte {offset}: the recorder was killed or is still \
         running, or a copy is incomplete; only what precedes that replays"
    )]
    CutShort { offset: u64 },
    #[error("the trace is damaged: bad checksum at byte {offset}; {COPY_AGAIN}")]
    BadChecksum { offset: u64 },
    /// The bytes are as they were written, but make no sense.
    #[error("the trace is damaged: {0}; {COPY_AGAIN}")]
    BadContents(String),
    #[error("the trace is damaged: its copy of mapped file {} {problem}; {COPY_AGAIN}", id.0)]
    BadObject { id: ObjectId, problem: String },
    #[error(
        "the trace has format version {0}, which is unsupported: this Backspin reads up to version \
         {VERSION}; use the release that recorded it"
    )]
    UnsupportedVersion(u32),
    #[error(
        "the trace leaves no room for this Backspin's code in the program's memory; use the \
         release that recorded it"
    )]
    UnsupportedLayout,
}

impl Damaged {
    /// What is wrong, without the remedy.
    pub(super) fn problem(&self) -> String {
        match self {
            Self::CutShort { offset } => format!("it is cut short at byte {offset}"),
            Self::BadChecksum { offset } => format!("bad checksum at byte {offset}"),
            Self::BadContents(problem) => problem.clone(),
            other => other.to_string(),
        }
    }
}
