//! The program's own seccomp filters.
//!
//! The kernel enforces each of them, with its verdicts unchanged, behind a
//! [prefix](seccomp_filter::prefix) that spares a few harmless calls of ours. So they hold whatever
//! becomes of the recorder, and wherever the program jumps.
//!
//! The kernel does not see a call quite as the program made it, and a refusal has to be in the trace.
//! So the supervisor runs the filters too, first, and plays a refusal itself. It tells the fast path
//! which calls they allow outright, and caches there the latest that they allowed for their arguments.
//! If they allow a call and would refuse the form in which the kernel gets it, the supervisor *vouches*
//! for it: the call then seems to come from the site of injected calls.

mod bpf;
mod filters;
mod kernel;
mod policy;

pub use bpf::{Encoded, Program};
pub use filters::{Filters, Objection, let_through};
pub use kernel::{Request, Trapped, fits, install, strict_filter, vouch_for};
