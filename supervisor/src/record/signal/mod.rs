//! Signals.

mod deferred;
mod delivery;
mod disposition;
mod forced;
mod relay;

pub use deferred::Deferred;
pub use forced::{Action, TrapActions};
pub use relay::{Inherited, Relay};
