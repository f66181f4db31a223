//! What a Backspin trace is made of: events, their framing, and the syscall table.
//!
//! This crate is internal to Backspin. The bytes of a trace are stable; these Rust items are not.
#![no_std]

mod codec;
mod digest;
mod event;
pub mod framing;
mod header;
mod ids;
mod instruction;
pub mod page_hash;
mod registers;
pub mod syscalls;

#[doc(hidden)]
pub use codec::{Encoder, Skipped};
pub use digest::{digest_bytes, digest_wide, digest_words};
pub use event::*;
pub use header::{Cpu, CpuidLeaf, Header, Needs, XsaveComponent};
pub use ids::{Addr, ObjectId, PAGE_SIZE, ProcessId, ThreadId};
pub use instruction::{HLT, Instruction, TIME_STAMP_ROOM, condition_holds};
pub use registers::Registers;
