//! The replayer: runs the program's code again, and feeds it the trace's events.
//!
//! A thread runs only when the next event is one of its stops, so the trace is the schedule. The
//! trace also holds every effect of every syscall, so nothing here knows one syscall from another.
//! `replayer.rs` names the owners, and `docs/architecture.md` shows what passes between them.

mod address_space;
mod affinity;
mod approach;
mod batch;
mod channel;
mod checkpoint;
mod checks;
mod compatibility;
mod counted;
mod effects;
mod error;
mod host;
mod huge_pages;
mod lanes;
mod objects;
mod observer;
mod output;
mod patches;
mod place;
mod point_finder;
mod position;
mod processes;
mod replayer;
mod segments;
mod snapshots;
mod stops;
mod tap;
#[cfg(test)]
mod tests;
mod thread;
mod watchdog;

pub use self::address_space::AddressSpace;
pub use self::batch::changes_mappings;
pub use self::checkpoint::Checkpoint;
pub use self::compatibility::{UnfitCpu, check_cpu, check_layout};
pub use self::effects::ranges;
pub use self::error::Divergence;
pub use self::lanes::tap;
pub use self::objects::Objects;
pub use self::observer::{Observer, Played, Unobserved};
pub use self::output::OutputOptions;
pub use self::patches::Patches;
pub use self::position::Position;
pub use self::replayer::Replayer;
pub use self::segments::run;
pub use self::snapshots::Replayed;
pub use self::tap::Tapped;
pub use self::thread::{ReplayedThread, ThreadNaming};
