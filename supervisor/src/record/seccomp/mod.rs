//! Seccomp filters other than the recorder's.
//!
//! The program's own never reach the kernel, where they would judge `rrpage`'s calls. The supervisor
//! keeps them, and runs them on each call as the program made it.

mod bpf;
mod enforce;
mod inherited;
mod install;
mod policy;

pub use policy::Policy;
