//! The journal merges the groups' logs and the supervisor's own events into one trace.
//!
//! Threads on the fast path append to their address space's log, and a group's logs are merged in
//! the order of its turns. Groups share no
//! memory, so any interleaving of their logs is a true one. The journal drains a group's log before
//! it adds an event for one of its threads, and whenever an owner needs two groups' events in order.
//!
//! The journal never waits for the disk. The writer's thread compresses and copies files, and another
//! reads any long stretch of a tracee's memory. A thread whose memory is being read has a [`Pending`]
//! operation, and stays stopped until that is done. While the writer's queue is full, the recorder
//! deals with no further stops, which bounds the queue and loses nothing.
//!
//! [`Pending`]: super::pending::Pending

mod events;
mod inputs;

pub use events::{Journal, read_memory};
