//! What Backspin owes the program as its parent, while it records and after the trace has ended.

mod duties;
mod relay;

pub use duties::{Parent, TimeLimit};
pub use relay::{Inherited, Relay};
