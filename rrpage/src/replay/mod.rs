//! Replays a *batch*, a run of plain events of one address space, with no ptrace stop.
//!
//! The supervisor fills in the memory that `shared` describes, and starts the task at
//! `rr_replay_batch`. The player rings the doorbell at the end of the batch, or at an event that it
//! cannot replay. It leaves that event for the supervisor, which finds out what is wrong and says
//! so.

mod mappings;
mod player;
mod shared;
mod switch;
pub mod tap;
mod tapper;

pub use self::shared::*;
