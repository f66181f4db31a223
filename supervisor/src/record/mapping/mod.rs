//! Mapped files and shared memory.

mod calls;
pub mod changes;
pub mod files;
pub mod objects;
mod snapshot;
