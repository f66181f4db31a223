//! The scheduler decides who runs when.
//!
//! Threads that share memory form a group, and only the holder of the group's baton runs the program's
//! code. Threads pass the baton among themselves in `rrpage`, round-robin, at their syscalls. The
//! scheduler steps in only when one keeps it while another waits:
//!
//! - A holder that stays blocked in a call that should have been short loses the baton at the next tick.
//! - A holder that makes syscalls is asked to let go at its next one, after a slice of 2 ms.
//! - A holder that makes none is interrupted after 15 ms and the allowance for a point, or sooner if
//!   it only spins. It is brought to rest there. A loop in which it spins then gets a trap, at
//!   which the next thread to wait there passes the baton on at once.
//!
//! A thread may hold a lock whenever it loses the baton so, if that is where it makes its calls. So it
//! also gives the baton up at its next `futex` wake, when it has let such a lock go.
//!
//! A thread at rest also gives the baton up for job control, for a thread that has attached to it,
//! and for a delay that chaos or a retry has asked for.
//!
//! A new process gets a group of its own unless it shares writable memory. Groups merge when they come
//! to share some, and split again only at `exec`. A group of several threads is pinned to one core,
//! where a handoff is a plain context switch; the program still sees the affinity that it asked for.

mod groups;
mod scheduler;
mod slices;
mod spinning;

pub use groups::Groups;
pub use scheduler::Scheduler;
pub use spinning::{SpinLoop, spins_at};
