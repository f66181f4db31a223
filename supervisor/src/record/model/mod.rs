//! What every owner shares: which threads there are, how they are linked, and the types that say
//! what state a stopped one is in. Whatever only one owner needs, that owner keeps.

mod group;
mod halted;
mod next;
mod owner;
mod space;
mod thread;
mod threads;
mod turn;

pub use group::Group;
pub use halted::{AtRest, Halted, InStop};
pub use next::{Continuation, Next};
pub use owner::Owner;
pub use space::{Space, SpaceId};
pub use thread::{Links, Process, SlowPath, State, Thread};
pub use threads::Threads;
pub use turn::Turn;
