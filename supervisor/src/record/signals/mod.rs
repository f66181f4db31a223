//! Signals, from their arrival to the first instruction of their handler.
//!
//! A handler starts only in a thread that is at rest and holds the baton. A signal that finds it so,
//! as one that interrupts a syscall does, is delivered from that same stop, and the kernel sees to
//! restarts and temporary masks. The frame and the handler's registers go into the trace.
//!
//! A signal that arrives between syscalls is *deferred*: the undo log holds it, and the thread runs on.
//! It is delivered before the thread's next syscall, or at a point if none comes by a deadline.
//! Meanwhile all other signals are blocked, and the thread's calls take the slow path, so that the
//! program never sees that mask.
//!
//! Recording a signal takes longer than a fast timer's period. If each tick were delivered as the last
//! one's handler returns, the program would never get any further. Such a tick waits until the thread
//! has made progress, and later ticks merge with it, as they do while they are pending in the kernel.
//! Every other such tick also waits for its deadline. Only its own signal is blocked meanwhile, so the
//! fast path stays open to the calls that cannot tell.
//!
//! The fast path changes actions and masks unseen, so the kernel is asked what a signal would do.

mod deferral;
mod delivery;
mod disposition;
pub mod init;
mod stopped_timers;

pub use deferral::is_tick;
pub use delivery::Signals;
pub use disposition::{Disposition, STOPPING};
