//! The code that Backspin places in every traced process.
//!
//! It runs on its own stack with no libc, touches no vector register, and leaves the program's
//! registers as a `syscall` instruction would. The supervisor links this crate too, for the layout
//! of the memory that the two share. It is internal to Backspin: these items are not stable.
#![no_std]

pub mod finisher;
mod gate;
pub mod layout;
pub mod record;
pub mod replay;
