//! How the program's syscalls are made to stop their thread.
//!
//! Whatever the way, the rest of the recorder sees one thing: a thread in a [`Stop::Seccomp`] with the
//! program's registers, which runs the call when it is resumed. There are three back ends:
//!
//! | back end | used | cost of a slow call |
//! |---|---|---|
//! | the seccomp filter | by default | two stops |
//! | Syscall User Dispatch | for a thread under any other filter, and after an attach | three stops |
//! | ptrace's stop at every syscall | the same, before Linux 5.11 | four stops, and no fast path |
//!
//! Another filter, be it a container's or the program's, outranks the recorder's. A call that it refuses
//! would make no stop and leave no event. The other two back ends catch a call ahead of seccomp, and
//! take the thread to the doorbell's seccomp stop. The kernel consults every filter again when the
//! thread is resumed, so a refusal becomes an ordinary result.
//!
//! [`Stop::Seccomp`]: crate::tracee::Stop::Seccomp

mod backend;
mod dispatch;
mod filter;
pub mod forced;
mod select;
mod syscall_stops;

pub use select::{Trapping, backend_of, has_inherited_filter, trap_ahead_of_filters};
