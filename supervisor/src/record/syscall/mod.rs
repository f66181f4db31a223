//! The slow path: syscalls that take ptrace stops.

mod begin;
mod call;
mod complete;
mod descriptors;
mod disturbed;
mod last_call;
mod legacy;
mod output;
mod ptrace;
mod scratch;
mod sites;
mod take_over;

pub use begin::Verdict;
pub use call::Call;
pub use disturbed::Remainder;
pub use output::Streams;
pub use ptrace::Attached;
pub use scratch::{LargeScratch, writable_start};
pub use sites::Sites;
