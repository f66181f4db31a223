//! Mapped files and shared memory.

mod calls;
pub mod changes;
pub mod files;
mod irregular;
pub mod limits;
pub mod objects;
mod outsiders;
mod refusals;
mod remote;
mod snapshot;
mod writers;
