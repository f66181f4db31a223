//! Reads `/proc`. No other module knows the format of a file there.
//!
//! The files of one thread or process are reached through a [`ProcDir`], and those of the whole
//! machine through the functions of `system`.

mod cgroup;
mod dir;
mod fields;
pub mod maps;
mod namespaces;
mod pagemap;
mod running;
mod system;
#[cfg(test)]
mod tests;

pub use self::cgroup::Cgroups;
pub use self::dir::{FdInfo, ProcDir};
pub use self::namespaces::{LocalId, Namespace};
pub use self::pagemap::Pagemap;
pub use self::running::{LastRun, ptrace_scope};
pub use self::system::{has_strict_overcommit, machine_memory, processes, tcp_socket_owner};
