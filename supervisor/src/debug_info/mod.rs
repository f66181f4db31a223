//! The debug info and the sources that a pack can carry.
//!
//! [`Collector`] finds them on the machine that packs, and lists them in a [`catalog`]. On the machine
//! that replays, [`Unpacked`] lays them out in a temporary folder, where gdb is told to look.
//! Backspin itself reads them through a [`Library`], and a recorded file's symbols through a [`Module`].

mod catalog;
mod collector;
mod elf;
mod library;
mod module;
mod separate;
mod sources;
mod split;
pub mod tables;
mod unpacked;

pub use collector::{Collector, Wanted};
pub use elf::{Parsed, section};
pub use library::Library;
pub use module::{Location, Module, demangle};
pub use unpacked::Unpacked;
