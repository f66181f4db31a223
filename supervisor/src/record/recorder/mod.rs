//! The recorder waits for stops, and passes each to the owner for its cause.
//!
//! It keeps nothing but its clock and the threads that wait. An owner answers with a [`Next`], which
//! the recorder follows until the thread runs again or has to wait.
//!
//! [`Next`]: super::model::Next

mod clock;
mod dispatch;
mod main_loop;
mod owners;
mod waiting;

pub use main_loop::Recorder;
pub use owners::{Foundation, Owners};
