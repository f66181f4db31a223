//! Takes snapshots of the running program. [`crate::trace::snapshots`] writes them.
//!
//! A snapshot is of every process at once, and goes through these phases:
//!
//! 1. **Looking.** Once one is due, each holder of a baton is asked to report at its next syscall.
//!    Nothing is held yet. This spares a point wherever the program makes syscalls now and then.
//! 2. **Gathering.** Every thread is interrupted. One that waits in a syscall is already where the trace
//!    has it, so its stop is only withheld from the recorder. A holder of a baton, and any thread whose
//!    call may write to memory unseen, is brought to rest and parked.
//! 3. **Holding.** Registers are read, and each address space that has much to read gets a twin. The
//!    program stays stopped while the writer reads what no twin has: small address spaces, the few
//!    pages that were written in a quiet heap, and shared memory.
//! 4. **Writing.** The program runs again, and the writer reads the twins.
//!
//! A snapshot that would hold the program for too long is put off, unless the trace cannot keep to its
//! size without it. A process that is about to die of a signal needs no twin: it waits instead.

mod capture;
mod changes;
mod freezer;
mod gathering;
mod handover;
mod holding;
mod owner;
mod shared;
mod timing;

pub use freezer::Freezer;
pub use owner::Snapshots;
pub use timing::Policy;
