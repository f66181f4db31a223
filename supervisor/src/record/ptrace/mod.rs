//! `ptrace` between recorded processes.
//!
//! A thread can have only one tracer, and that is the supervisor. So it plays the kernel's part. A *tracee*
//! that would stop for its tracer is held without the baton: at rest, or at the entry of a call. The tracer's
//! waits and requests are answered from a description of that stop.
//!
//! Replay needs to know none of this. What the tracer reads is its calls' output. What it changes in a
//! tracee's registers is logged in the tracee's next turn, and a write to memory first merges the two groups.
//! A single step is a real one, and its end is named as a point.
//!
//! A tracee's calls all take the slow path, and so do its tracer's.
//!
//! The recorder stays for the sake of a tracee if the trace ends at a limit or for want of room. If the
//! recorder itself fails, each tracee is let go as if its tracer had died.

mod stop;
mod tracee;
mod tracers;
mod waiting;

pub use stop::{Cause, Stop};
pub use tracee::{Mode, Tracee};
pub use tracers::{Report, Tracers};
pub use waiting::WaitRequest;
