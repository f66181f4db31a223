//! A traced thread and its memory, as both the recorder and the replayer see them.

mod child;
pub mod contents;
mod extended;
mod facts;
mod gpr;
pub mod image;
mod inject;
mod memory;
mod reaping;
mod signal;
mod stopped;
mod task;
pub mod unfiltered;
mod xsave;

pub use child::Child;
pub use extended::ExtendedState;
pub use gpr::Gpr;
pub use inject::NoSuchProcess;
pub use memory::Memory;
pub use signal::{Signal, SignalInfo};
pub use stopped::{Resume, Stop, Stopped, Waited, death_status, is_gone};
pub use task::Task;

pub use crate::procfs::maps;
