//! Address spaces, and the objects that are mapped into them.
//!
//! Every mapped file and piece of shared memory is an *object*. The trace holds a copy of its first
//! contents, and each later change that was not a store through a mapping. An object is *mutable* once
//! the recording can change it. All who use a mutable object are merged into one group, so that its
//! changes have a place in their schedule. Nothing may change it until its copy is complete, and
//! writes that were under way when it was first mapped finish before it is copied. Both are pending
//! operations. Processes outside the recording cannot be made to take turns, so what a file holds
//! when its last view goes is checked in replay.
//!
//! The fast path maps and unmaps anonymous memory unseen, so there is no full picture of an address
//! space here. There are only the *views* that the slow path has made. An `munmap` that starts where
//! one does takes the slow path too, but another may have removed it unseen.
//! They are checked against the kernel's list before anything costly depends on them.
//!
//! Code that is mapped privately is patched: its hazards at once, and each syscall site when it first traps.

mod inquiries;
mod new_program;
mod objects;
mod origin;
mod outsiders;
mod sites;
mod spaces;
mod stack;
mod views;

pub use new_program::NewPrograms;
pub use objects::{Expected, Objects};
pub use origin::TICK;
pub use spaces::{AddressSpaces, Placement, is_replayed};
pub use views::{Change, View};
