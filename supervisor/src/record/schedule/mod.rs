//! Who runs when.

mod affinity;
mod clock;
mod groups;
mod preempt;
mod turns;

pub use clock::Clock;
