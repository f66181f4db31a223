//! Collecting the stops of all tasks.

mod leads;
mod polling;
mod queue;

pub use polling::Polling;
pub use queue::Stops;
