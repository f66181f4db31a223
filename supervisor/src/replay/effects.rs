//! Which memory an effect involves. An *effect* is an event that is not a stop: something that the
//! kernel did while a thread stood still.

use anyhow::Result;
use linux_raw_sys::general::{
    MADV_DONTNEED, MADV_DONTNEED_LOCKED, MADV_GUARD_INSTALL, MADV_GUARD_REMOVE,
    MADV_POPULATE_WRITE, MADV_REMOVE,
};
use rrpage::layout::RESERVED;
use trace_format::{Addr, Bytes, Detour, Event, Span};

use super::error::damaged;
use super::host::KERNEL_SPACE;

/// This advice takes effect at once, and in the same way every time. `MADV_FREE` does not, and
/// advice about `fork` would spoil checkpoints.
const REPLAYABLE_ADVICE: [u32; 6] = [
    MADV_DONTNEED,
    MADV_DONTNEED_LOCKED,
    MADV_REMOVE,
    MADV_GUARD_INSTALL,
    MADV_GUARD_REMOVE,
    MADV_POPULATE_WRITE,
];

fn span(start: Addr, bytes: Bytes) -> Span {
    Span { start, length: bytes.0.len() as u64 }
}

/// The memory of the current thread that an event reads or changes.
#[inline(always)]
pub fn ranges(event: &Event) -> [Option<Span>; 2] {
    match *event {
        Event::Write { address, bytes } | Event::Poke { address, bytes } => {
            [Some(span(address, bytes)), None]
        }
        Event::Output { address, length, .. } => [Some(Span { start: address, length }), None],
        Event::Input { address, length, .. } => {
            [Some(Span { start: address, length: length.into() }), None]
        }
        Event::Map { range, .. }
        | Event::Unmap(range)
        | Event::Protect { range, .. }
        | Event::Advise { range, .. } => [Some(range), None],
        Event::Remap { from, to, .. } => [Some(from), Some(to)],
        Event::Detour(Detour { address, jump, stub, code, .. }) => {
            [Some(span(address, jump)), Some(span(stub, code))]
        }
        _ => [None, None],
    }
}

/// Whether an event leaves the memory of `rrpage` and of the kernel alone.
#[inline(always)]
pub fn is_allowed(event: &Event) -> bool {
    if let Event::Advise { advice, .. } = event
        && !REPLAYABLE_ADVICE.contains(advice)
    {
        return false;
    }
    let is_its_own = |range: Span| {
        !range.overlaps(RESERVED) && !RESERVED.contains(range.start) && range.end() <= KERNEL_SPACE
    };
    let [first, second] = ranges(event);
    first.is_none_or(is_its_own) && second.is_none_or(is_its_own)
}

pub fn check_ranges(event: &Event) -> Result<()> {
    match ranges(event) {
        [Some(Span { start, length }), _] if !is_allowed(event) => Err(damaged(format_args!(
            "an event on {length} bytes at {start} is not one that a program could cause"
        ))),
        _ => Ok(()),
    }
}
