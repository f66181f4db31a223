//! The memory through which the supervisor and the player talk, and the one rule that both apply.

use trace_format::{Addr, Registers, Span};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::layout::PRIVATE;

/// The descriptor of the socket on which a task receives each object that a `Map` event names.
pub const SOCKET: i32 = 0;

/// The most threads that one batch switches between.
pub const MAX_THREADS: usize = 128;

/// The room for one thread's `xsave` area.
pub const EXTENDED_SIZE: u64 = 16 << 10;

/// In `rcx` at `ENTRY`, with the address of a stub's `rdtsc`, in whose place there is a short jump. The word
/// before that jump's target is the program's address for it. `rax` and `rdx` then hold `rcx` and `r11`.
pub const AT_TIME_STAMP: u64 = 1 << 62;

const fn after(previous: Span, length: u64) -> Span {
    Span { start: previous.end().page_up(), length }
}

/// A [`Control`], followed by a [`Slot`] for each thread.
pub const CONTROL: Span = Span {
    start: PRIVATE.start,
    length: (size_of::<Control>() + MAX_THREADS * size_of::<Slot>()) as u64,
};
pub const STACK: Span = after(CONTROL, 64 << 10);
/// The encoded events.
pub const EVENTS: Span = after(STACK, 256 << 10);
/// The bytes of the `Output` events that were replayed, end to end.
pub const OUTPUT: Span = after(EVENTS, 1 << 20);
/// What the tap has copied: records, each followed by its bytes.
pub const TAPPED: Span = after(OUTPUT, 2 << 20);
const EXTENDED: Span = after(TAPPED, MAX_THREADS as u64 * EXTENDED_SIZE);

/// The part of [`PRIVATE`] that replay uses.
pub const MEMORY: Span = Span::between(PRIVATE.start, EXTENDED.end());

/// Where a slot's `xsave` area lies while its thread is not the loaded one.
pub const fn extended_area(slot: usize) -> Addr {
    EXTENDED.start.offset(slot as u64 * EXTENDED_SIZE)
}

#[derive(Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Control {
    /// Where `layout::ENTRY` continues.
    pub entry: u64,
    /// How many bytes of events to replay. The supervisor may lower it at any time.
    pub length: u64,
    pub threads: u64,
    /// Nonzero if `wrfsbase` and its kin are allowed.
    pub has_base_instructions: u64,
    /// The direction of the tap, or zero for none.
    pub tap: u64,

    /// How many bytes of events have been replayed.
    pub done: u64,
    /// The slot whose vector registers and segment bases are in the CPU. At first it is slot 0,
    /// to which the first event belongs.
    pub loaded: u64,
    /// The error of the address-space call that ended the batch, or zero.
    pub errno: u64,
    /// How many bytes of [`TAPPED`] are filled.
    pub tapped: u64,

    /// Scratch words for the switch to and from a thread.
    pub player_stack: u64,
    pub running: u64,
    pub target: u64,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Slot {
    pub thread: u64,
    pub registers: Registers,
}

/// Leaves a thread, whose `rip` is just after a `syscall` instruction, as that instruction does.
#[inline]
pub fn enter_syscall(registers: &mut Registers) {
    *registers = registers.normalized();
    (registers.rcx, registers.r11) = (registers.rip, registers.eflags);
}
