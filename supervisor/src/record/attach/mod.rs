//! Attaching to a program that is running already.
//!
//! It goes in three steps, and only the last changes anything:
//!
//! 1. The [`Target`] is examined from outside, and with a short stop of the threads that cannot notice
//!    one. Whatever cannot be recorded is refused here, and `doctor --pid` ends here.
//! 2. Its mapped files are copied and searched while it runs. Then a [`seizure`] stops all its threads,
//!    and they are examined again.
//! 3. [`Adoption`] makes recorded threads of them, through the undo log, and logs their layout. The
//!    trace's first snapshot has their registers and their memory.
//!
//! A seccomp filter could never be removed, so the program gets none, and its calls trap by Syscall User
//! Dispatch. [`Detach`](super::pass_through::Detach) takes everything back.

mod adoption;
mod examination;
mod filters;
mod seizure;
mod target;

pub use adoption::{Adopted, Adoption};
pub use filters::obey_filters_of;
pub use target::{Refusal, Target};
