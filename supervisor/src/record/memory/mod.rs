//! Address spaces, and the objects that are mapped into them.
//!
//! Every mapped file and piece of shared memory is an *object*. The trace holds the first contents of
//! all that is mapped of it, and each later change that was not a store through a mapping. An object is *mutable* once
//! the recording can change it. All who use a mutable object are merged into one group, so that its
//! changes have a place in their schedule. Nothing may change it until its copy is complete, and
//! writes that were under way when it was first mapped finish before it is copied. Both are pending
//! operations. Processes outside the recording cannot be made to take turns, so what a file holds
//! when its last view goes is checked in replay.
//!
//! The fast path maps and unmaps anonymous memory unseen, so there is no full picture of an address
//! space here. There are only the *views* of objects, which the slow path alone makes and removes.
//!
//! Code that is mapped privately is patched: its hazards at once, and each syscall site when it first traps.

mod copies;
mod inquiries;
mod new_program;
mod object;
mod objects;
mod origin;
mod other_mappers;
mod outsiders;
mod ranges;
mod running_program;
mod sites;
mod spaces;
mod stack;
mod users;
mod views;

pub use copies::Request;
pub use new_program::NewPrograms;
pub use object::Object;
pub use objects::{Expected, Objects};
pub use origin::TICK;
pub use running_program::{Found, Key, RunningPrograms};
pub use sites::Lap;
pub use spaces::{AddressSpaces, Placement, is_replayed};
pub use views::{Change, View, Views};
