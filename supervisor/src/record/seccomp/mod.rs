//! The program's own seccomp filters.
//!
//! They never reach the kernel, where they would judge `rrpage`'s calls too. The supervisor keeps them,
//! and runs them on each call as the program made it. It tells the fast path which calls they allow
//! outright, and caches there the latest calls that they allowed for their arguments.

mod bpf;
mod filters;
mod policy;

pub use bpf::{Encoded, Program};
pub use filters::{Filters, Objection};
