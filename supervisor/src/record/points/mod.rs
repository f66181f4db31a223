//! Brings a thread to rest between syscalls, by naming the moment so that replay can find it.
//!
//! A point is named by the state of the thread and its memory, or under `--points=rcb` by a count of
//! branches. State needs the hash of each page that the thread may have written since its last stop.
//! A few pages are hashed at once, and more by another thread while the program waits. If they are
//! many, a [twin](super::twins) freezes them, and the program waits only for that.
//!
//! After a point with very many pages, or in a very large heap, the thread's loop gets a *counted site*. The number of times that
//! the thread has passed it since its last stop names a point there, with no hashes at all. So a thread
//! that has one is first given a moment to get there.
//!
//! The other owners ask here how patient to be: they wait nine times a point's cost for a syscall
//! first, which keeps points to a tenth of the run. That wait is cut short now and then, where it would be a
//! long pause for other threads, and while there is hope that the points which follow will be free, as they are inside
//! one long `rep` instruction.
//!
//! A few places cannot be named, such as a stub or the middle of a short `rep` instruction. A thread
//! there runs on to the next place that can.

mod hashing;
mod laps;
mod naming;
mod patience;
mod tracking;

pub use naming::Points;
