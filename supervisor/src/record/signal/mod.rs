//! Signals.

mod deferred;
mod delivery;
mod disposition;
mod forced;
mod relay;

pub use deferred::Deferred;
pub use disposition::Disposition;
pub use forced::{Action, TrapActions};
pub use relay::{Inherited, Relay};
