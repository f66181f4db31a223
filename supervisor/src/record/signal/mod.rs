//! Signals.

mod deferred;
mod delivery;
mod disposition;
mod forced;
mod relay;

pub use deferred::Deferred;
pub use forced::SegvAction;
pub use relay::{Inherited, Relay};
