//! Asynchronous I/O: `io_uring` and native AIO.
//!
//! Natively the kernel writes completions and their data while the program runs. So the program gets a
//! *shadow* of each ring, and the kernel gets places in a *mirror* of the program's memory for all that a
//! request writes. Things cross over only while no thread of the group runs:
//!
//! - **Submitting.** At a call that submits, each entry is copied to the kernel's ring. One that needs
//!   work when it completes gets a *tag* in place of its `user_data`.
//! - **Publishing.** Before a thread goes back to the program, completions are copied to the shadow, and
//!   their data from the mirror to its *home*. These are ordinary writes in the trace.
//! - **Forwarding.** Before a call, the kernel is told how far the program has read, and which buffers it
//!   has provided.
//!
//! The shadow of an `io_uring` has the same entries at the same indices as the real one. So the kernel
//! itself does all waiting, linking, overflowing and notifying, on behalf of the program's own thread.
//! `rrpage` takes these steps for plain transfers of either kind, from what it finds on its address space's *board*.
//!
//! Nothing here knows the trace. A [`Witness`] is told what happens, and once the trace has ended there is
//! none: entries then cross over unchanged, for as long as the program keeps its rings.

mod aio;
mod buffers;
mod calls;
mod client;
mod home;
mod mirror;
mod operations;
mod owner;
mod registered;
mod registering;
mod request;
mod shadow;
mod uring;
mod witness;

pub use owner::Rings;
pub use request::{FileWrite, Payload, Target};
pub use witness::Witness;
