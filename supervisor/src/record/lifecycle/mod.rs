//! The beginnings and ends of threads and processes.
//!
//! A child is adopted while its parent is still stopped inside `clone` with the baton, so the two start
//! from one known state. It joins its parent's group if they share writable memory. `exec` gives a
//! thread a new address space, into which `rrpage` is installed, and a group of its own.
//!
//! As a thread leaves an address space, the kernel writes to its `clear_child_tid` word and its robust
//! futexes. If any thread runs on that could see those writes, the dying one first waits for the
//! baton, and keeps it until it has gone. The writes are worked out and logged beforehand. A thread
//! that is killed as it runs cannot be replayed up to its death, so the memory that it shares with
//! survivors is logged whole.
//!
//! Every other owner hears of births and deaths from here, through [`Owner`].
//!
//! [`Owner`]: super::model::Owner

mod births;
mod execs;
mod exits;
mod kills;
mod parting;

pub use births::Births;
pub use execs::Execs;
pub use exits::{Exits, LastCall};
pub use kills::Kills;
