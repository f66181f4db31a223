//! Who runs when.

mod affinity;
mod clock;
mod generated_code;
mod groups;
mod preempt;
mod spinning;
mod time_limit;
mod turns;

pub use clock::Clock;
