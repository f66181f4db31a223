//! The supervisor's side of the memory that it shares with tracees.
//!
//! Each address space has an arena of its own, with its log, its descriptor tables and a slot for each
//! of its threads. No other process ever maps any of that: a fork leaves it out, and `exec` gets a new
//! one. A slot is reused only within its address space. Only the commons are mapped by all.
//!
//! Memory is made as it is needed, in small files, so that ordinary limits on address space and file
//! size leave room for it. The supervisor keeps its own count of whatever it acts on. What it reads from
//! an arena affects only the trace, or the process that could have written it.

mod commons;
mod delivery;
mod space;

pub use commons::{Index, Slots};
pub use delivery::map_part;
pub use space::{DescriptorTable, OwnSlot, SpaceArena};
