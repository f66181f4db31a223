//! The irregular syscalls, with a file for each family.
//!
//! To add one, give its row a [`SlowCall`] of its own, write its [`Family`], and name that in the
//! one `match` of [`Families::of`].
//!
//! [`SlowCall`]: trace_format::syscalls::SlowCall
//! [`Family`]: super::family::Family

mod affinity;
mod attached;
mod clone;
mod cores;
mod credentials;
mod descriptors;
mod ethtool;
mod exec;
mod exit;
mod file_change;
mod flush;
mod futex_nodes;
mod limits;
mod mapped_file;
mod mapping;
mod mmap;
mod output_copy;
mod pi_futex;
mod plain;
mod ptrace;
mod registry;
mod remap;
mod remote_write;
mod ring;
mod rseq;
mod seccomp;
mod settings;
mod shm;
mod signal;
mod wait;

pub use cores::ShownCores;
pub use registry::Families;
