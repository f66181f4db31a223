//! The slow path: syscalls that take ptrace stops.
//!
//! A call traps at the program's own site. If the fast path could take it, the site is rerouted and the
//! thread sent on to `rrpage`. Otherwise `Enter` is logged, and the call goes through these steps:
//!
//! 1. Deferred signals that are due go first, and the call is made again afterwards.
//! 2. The program's own Syscall User Dispatch, tracer and seccomp filters have their say.
//! 3. Its [family](family::Family) does what it needs beforehand. That may answer the call, or keep the
//!    thread waiting, after which the family is asked again.
//! 4. If other threads may run meanwhile, its outputs are sent to scratch space. The kernel runs it.
//! 5. A call that only tracing has cut short is made to go on, until any timeout of its socket.
//! 6. With the baton held again, the outputs are put in place and logged. The family logs any other
//!    effects, and `Return` follows.
//!
//! A thread that stops inside `rrpage` joins these steps wherever its call had got to. What a call
//! writes comes from its row in the syscall table, so most calls need no code here.

mod families;
mod family;
mod legacy;
mod retry;
mod routing;
mod slow_path;
mod stages;
mod timeouts;

pub use families::{Families, ShownCores};
pub use routing::Routing;
pub use slow_path::Syscalls;
pub use timeouts::SocketTimeouts;
