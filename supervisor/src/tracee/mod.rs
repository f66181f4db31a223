//! A traced thread and its memory, as both the recorder and the replayer see them.

mod child;
mod extended;
pub mod image;
mod inject;
pub mod maps;
mod memory;
mod procfs;
mod signal;
mod task;

pub use child::Child;
pub use extended::ExtendedState;
pub use memory::Memory;
pub use signal::{Signal, SignalInfo};
pub use task::{Resume, Stop, Task, is_gone};
