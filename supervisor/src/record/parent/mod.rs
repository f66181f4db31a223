//! Who is whose parent, and when the program's parent learns of its death.
//!
//! The process that the user started becomes the program, and the tracer runs beside it in a session
//! of its own. So the program's pid, parent, signals and job control are the native ones. A parent
//! cannot see a tracee's death until the tracer has reaped it or has ended, which lets the tracer
//! finish the trace first.
//!
//! Where something has to outlast the program's first process, the process that the user started
//! stays as the parent of both the program and the tracer, and is a [`relay`] for signals.
//! For an attach it is a [`Front`], which only waits for the tracer.

mod duties;
mod front;
mod relay;
mod roles;

pub use duties::{Parent, TimeLimit};
pub use front::Front;
pub use relay::pass_on;
pub use roles::{Arrangement, Line, Role};
