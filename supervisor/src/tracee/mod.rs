//! A traced thread and its memory, as both the recorder and the replayer see them.

mod bridge;
mod child;
mod extended;
pub mod image;
mod inject;
pub mod maps;
mod memory;
mod procfs;
mod signal;
mod stopped;
mod task;

pub use bridge::OldStop;
pub use child::Child;
pub use extended::ExtendedState;
pub use memory::Memory;
pub use signal::{Signal, SignalInfo};
pub use stopped::{Resume, Stop, Stopped, Waited, death_status, is_gone};
pub use task::Task;
