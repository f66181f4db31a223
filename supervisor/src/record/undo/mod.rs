//! The undo log: all that the recorder has changed in the program, kept so that it can be put back.
//!
//! The recorder may fail or panic at any operation, and the program must then run on as if it had
//! never been recorded. So every change to a task goes through its [`Entry`], or is noted there with
//! nothing fallible in between. At every moment the entry says:
//!
//! - where the thread really is, if its registers do not show that ([`Position`]);
//! - its own signal mask, and the signals that were taken from it and are owed ([`HeldSignals`]);
//! - its own affinity, whether its `cpuid` faults, and how its calls are trapped;
//! - its own Syscall User Dispatch ([`UserDispatch`]), and any result that an emulated call is owed;
//! - the bytes of its code under the recorder's traps and patches ([`Traps`]);
//! - the `rseq` registration that the kernel is owed ([`Rseq`]);
//! - what a trap would make the kernel forget about its process ([`ProcessSettings`]).
//!
//! A stopped thread that the recorder drops without resuming it lands in its entry too. The owners
//! decide what to change and when. The pass-through loop reads nothing of theirs, only this log.

mod entry;
mod log;
mod patches;
mod process;
mod rseq;
mod signals;
mod traps;
mod user_dispatch;

pub use entry::{Entry, Faulting, Position, TrapMethod};
pub use log::UndoLog;
pub use process::Action;
pub use rseq::Rseq;
pub use traps::Traps;
pub use user_dispatch::UserDispatch;
