//! Takes a snapshot of a replay, and checks a replay against one. Loading one is only playing it.

mod source;
mod verify;

pub use source::Replayed;
pub use verify::verify;
