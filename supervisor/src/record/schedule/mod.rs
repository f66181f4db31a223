//! Who runs when.

mod affinity;
mod branches;
mod clock;
mod generated_code;
mod groups;
mod preempt;
mod spinning;
mod time_limit;
mod turns;

pub use branches::Branches;
pub use clock::Clock;
