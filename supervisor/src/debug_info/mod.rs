//! The debug info and the sources that a pack can carry.
//!
//! [`Collector`] finds them on the machine that packs, and lists them in a [`catalog`]. On the machine
//! that replays, [`Unpacked`] lays them out in a temporary folder, where gdb is told to look.
//! Backspin itself reads them through a [`Library`].

mod catalog;
mod collector;
mod elf;
mod library;
mod separate;
mod sources;
mod split;
mod unpacked;

pub use collector::{Collector, Wanted};
pub use elf::{Parsed, section};
pub use library::Library;
pub use unpacked::Unpacked;
