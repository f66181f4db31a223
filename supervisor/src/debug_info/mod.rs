//! The debug info and the sources that a pack can carry.
//!
//! [`Collector`] finds them on the machine that packs, and lists them in a [`catalog`]. On the machine
//! that replays, [`Unpacked`] lays them out in a temporary folder, where gdb is told to look.

mod catalog;
mod collector;
mod elf;
mod separate;
mod sources;
mod split;
mod unpacked;

pub use collector::{Collector, Wanted};
pub use unpacked::Unpacked;
