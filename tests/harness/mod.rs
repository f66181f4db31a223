//! What the tests share.
//!
//! Most need one line, such as `Scenario::guest("futex").matches_native()`. The others make a
//! [`Sandbox`] and [`Run`] commands in it.

mod compile;
pub mod forge;
mod process;
mod sandbox;
mod scenario;

pub use process::{Finished, Run, Running};
pub use sandbox::Sandbox;
pub use scenario::{PATHS, Scenario};
