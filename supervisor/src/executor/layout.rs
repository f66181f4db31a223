//! What lies where in the code cache. Data and code are on different pages, since a store near
//! running code flushes the pipeline.

use std::mem::offset_of;

use rrpage::layout::CODE_CACHE;
use trace_format::{Addr, Span};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::tracee::Gpr;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

const fn region(offset: u64, length: u64) -> Span {
    Span { start: CODE_CACHE.start.offset(offset), length }
}

/// What translated code and the supervisor tell each other.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Variables {
    /// Each block adds its instructions on leaving, and traps unless the sum is still negative.
    pub counter: i64,
    /// The same for the repetitions of string instructions, which can take far longer than a slice.
    pub repetitions: i64,
    /// What `counter` would have been at the latest noted breakpoint.
    pub latest_hit: i64,
    /// Where the latest indirect branch leads.
    pub target: u64,
    /// How many more times the probe may fail after its first test.
    pub patience: u64,
    /// Conditional branches, if they are being counted.
    pub branches: u64,
    /// The segment bases, which only some kernels let code read.
    pub fs_base: u64,
    pub gs_base: u64,
    /// The values of registers that translated code has borrowed.
    pub saved: [u64; 16],
}

const fn variable(offset: usize) -> Addr {
    VARIABLES.offset(offset as u64)
}

pub const VARIABLES: Addr = CODE_CACHE.start;
pub const COUNTER: Addr = variable(offset_of!(Variables, counter));
pub const REPETITIONS: Addr = variable(offset_of!(Variables, repetitions));
pub const LATEST_HIT: Addr = variable(offset_of!(Variables, latest_hit));
pub const TARGET: Addr = variable(offset_of!(Variables, target));
pub const PATIENCE: Addr = variable(offset_of!(Variables, patience));
pub const BRANCHES: Addr = variable(offset_of!(Variables, branches));
pub const FS_BASE: Addr = variable(offset_of!(Variables, fs_base));
pub const GS_BASE: Addr = variable(offset_of!(Variables, gs_base));

pub const fn saved(register: Gpr) -> Addr {
    variable(offset_of!(Variables, saved) + 8 * register as usize)
}

/// For the routine that is running: the program's flags, and where to return.
pub const ROUTINE_FLAGS: Addr = variable(512);
pub const ROUTINE_RETURN: Addr = variable(520);
/// What a block tells the routine of the watchpoints.
pub const ACCESS_ADDRESS: Addr = variable(528);
pub const ACCESS_LENGTH: Addr = variable(536);
pub const ACCESS_KIND: Addr = variable(544);
/// Room for an `fxsave` area or a vector register.
pub const PROBE_BUFFER: Addr = variable(1024);

/// The stack of a condition.
pub const STACK_DEPTH: u8 = 128;
pub const fn stack_slot(depth: u8) -> Addr {
    variable(2048 + 8 * depth as usize)
}

/// For each value of an indirect target's low 16 bits, the first block that may be it, as a 32-bit
/// distance from [`MISS`].
pub const TABLE: Span = region(4 * KIB, 256 * KIB);

/// A trap, for indirect targets that are not in the table.
pub const MISS: Addr = CODE_CACHE.start.offset(512 * KIB);
pub const PROBE: Span = region(516 * KIB, 60 * KIB);
/// Room for one block that is used once.
pub const ONE_OFF: Span = region(576 * KIB, MAX_BLOCK_BYTES);
pub const CONDITIONS: Span = region(640 * KIB, 124 * KIB);
pub const WATCH_ROUTINE: Addr = CODE_CACHE.start.offset(764 * KIB);
/// For each value of an address's low 16 bits, whether an access there may touch watched memory.
pub const WATCH_FILTER: Span = region(768 * KIB, 64 * KIB);
pub const WATCH_RANGES: Span = region(832 * KIB, 192 * KIB);
/// When this is full, the cache starts afresh.
pub const BLOCKS: Span = region(MIB, if cfg!(test) { 2 * MIB } else { 127 * MIB });

pub const ALL: Span = Span::between(CODE_CACHE.start, BLOCKS.end());

pub const MAX_BLOCK_INSTRUCTIONS: usize = 64;
/// Each instruction may have checks of its bytes and accesses, a probe, a breakpoint and an exit.
pub const MAX_BLOCK_BYTES: u64 = 1024 * MAX_BLOCK_INSTRUCTIONS as u64;
