//! The replayer: runs the program's code again, and feeds it the trace's events.
//!
//! A thread runs only when the next event is one of its stops, so the trace is the schedule.

mod approach;
mod batch;
mod binding;
mod channel;
mod counted;
mod effects;
mod error;
mod fitness;
mod footprint;
mod host;
mod huge_pages;
mod lanes;
mod objects;
mod observer;
mod output;
mod patches;
mod replayer;
mod space;
mod stops;
#[cfg(test)]
mod tests;
mod threads;
mod watchdog;

pub use self::effects::ranges;
pub use self::error::Divergence;
pub use self::fitness::{UnfitCpu, check_cpu, check_layout};
pub use self::lanes::run;
pub use self::observer::{Observer, Played, Unobserved};
pub use self::output::OutputOptions;
pub use self::patches::Patches;
pub use self::replayer::{Replayer, Snapshot};
pub use self::space::Space;
pub use self::threads::{MAX_THREADS, Thread};
