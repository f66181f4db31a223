//! Where Backspin's own memory lies in a traced process.

use trace_format::{Addr, PAGE_SIZE, Span};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// Just below where the kernel loads position-independent executables: a range that every
/// sanitizer leaves to the application, and that the kernel does not hand out unasked.
const BASE: Addr = Addr(0x5510_0000_0000);

const fn region(offset: u64, length: u64) -> Span {
    Span { start: BASE.offset(offset), length }
}

/// All that follows. None of it is the program's state, and it differs between record and replay.
pub const RESERVED: Span = region(0, 64 * GIB);

/// Stubs jump here in place of a `syscall`, with the address after that instruction in `rcx` and
/// nothing in `r11`. Traces contain stubs, so this address and convention never change.
pub const ENTRY: Addr = BASE;

/// This crate's code and constants.
pub const IMAGE: Span = region(0, MIB);

/// The seccomp filters let a syscall through only if it is made from here.
pub const RR_PAGE: Span = region(PAGE_SIZE, PAGE_SIZE);

/// Memory of one address space. Its first word is the address at which [`ENTRY`] continues.
pub const PRIVATE: Span = region(MIB, GIB - MIB);

/// Recording only: the word that holds the address to which the stub for an instruction jumps.
pub const INSTRUCTION_ENTRY_WORD: Addr = PRIVATE.start.offset(8);

/// Replay only: the counting executor's code and data.
pub const CODE_CACHE: Span = region(GIB, GIB);

/// Recording only: memory that an address space shares with the supervisor. It has three parts.
pub const ARENA: Span = region(2 * GIB, 14 * GIB);

/// The one part that every other address space shares too.
pub const COMMONS: Addr = ARENA.start;

/// The address space's log and descriptor tables. A slot for each of its threads follows.
pub const SPACE_SLOT: Addr = ARENA.start.offset(16 * MIB);

/// Recording only: room for the outputs of calls too large for a thread's own scratch space.
pub const LARGE_SCRATCH: Span = region(16 * GIB, 32 * GIB);

/// Recording only: what the fast path knows of the rings of asynchronous I/O, if there are any.
pub const BOARD: Addr = LARGE_SCRATCH.end();

/// Recording only: where the kernel writes the data of such I/O.
pub const WINDOWS: Span = region(48 * GIB + 16 * MIB, 16 * GIB - 16 * MIB);
