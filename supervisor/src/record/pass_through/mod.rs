//! Lets the program run on once its trace has ended.
//!
//! The recorder's seccomp filter cannot be removed, and without a tracer it would fail every call. So
//! this loop stays, and resumes each stop at once. There is no baton here: threads run in parallel, on
//! the cores that the program chose. Calls at rerouted sites take [`shortcuts`] and make no stop.
//!
//! Each task is *released* at its next stop: all that the undo log lists for it is put back. Its
//! affinity and its code need no stop, and are put back at once. A thread is interrupted only if it is
//! owed a signal, or sleeps in an emulated call. Any other stops by itself before it can notice a difference, at a syscall, at a trap,
//! or at the end of the call that it is in. So the end of a trace cuts no call short.
//!
//! A program that was attached to has no such filter, so it is left altogether, by a [`Detach`].

mod detach;
mod filters;
mod inspections;
mod main_loop;
mod release;
mod rings;
mod settle;
mod shortcuts;
pub mod standby;
mod ticks;

pub use detach::Detach;
pub use main_loop::PassThrough;
