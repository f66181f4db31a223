//! Outputs that are one run of bytes.

use super::memory::{Delivery, load};
use super::{Fault, Memory, Outcome, Place, Plan, Scratch};
use crate::syscalls::param::{Filled, Room};
use crate::syscalls::{Args, Param, Syscall};
use crate::{Addr, PAGE_SIZE, Span};

/// The kernel moves no more than this in one call.
pub const MAX_TRANSFER: u64 = 0x7fff_f000;
/// The size of `sockaddr_storage`.
pub const MAX_ADDRESS: u64 = 128;
const FD_SET_SIZE: u64 = 128;

/// The most that the kernel can write at `home`. A length that cannot be read counts as zero, since
/// the kernel cannot read it either.
#[inline(always)]
pub fn measure(
    room: Room,
    row: &Syscall,
    args: &Args,
    home: Addr,
    memory: &mut impl Memory,
) -> u32 {
    let number = |arg: u8| {
        let value = args[usize::from(arg)];
        match row.params()[usize::from(arg)] {
            Param::Int => (value as i32).max(0) as u64,
            Param::Unsigned => u64::from(value as u32),
            _ => value,
        }
    };
    let mut stored = |at: Addr| load::<i32>(memory, at).map_or(0, |count| count.max(0) as u64);
    let count = match room {
        Room::Fixed(size) => size.into(),
        Room::Counted { arg, .. } => number(arg),
        Room::SelfCounted { offset, .. } => stored(home + offset.into()),
        Room::Pointed { arg, .. } if number(arg) == 0 => 0,
        Room::Pointed { arg, .. } => stored(Addr(number(arg))),
        Room::Bits(arg) => number(arg).div_ceil(64) * 8,
        Room::Pages(arg) => number(arg).div_ceil(PAGE_SIZE),
        Room::Declared => (args[1] >> 16) & 0x3fff,
    };
    size_of_units(room, count).min(MAX_TRANSFER) as u32
}

#[inline(always)]
fn size_of_units(room: Room, count: u64) -> u64 {
    let (unit, header) = match room {
        Room::Counted { unit, header, .. } | Room::SelfCounted { unit, header, .. } => {
            (unit, header)
        }
        Room::Pointed { unit, .. } => (unit, 0),
        _ => (1, 0),
    };
    count.saturating_mul(unit.into()).saturating_add(header.into())
}

/// An edited buffer is followed in scratch space by a copy that the kernel does not see.
#[inline(always)]
pub fn redirect(
    home: Span,
    (shape, filled): (Room, Filled),
    scratch: &mut Scratch,
    memory: &mut impl Memory,
) -> Result<Addr, Fault> {
    match filled {
        _ if home.length == 0 => Ok(home.start),
        Filled::All | Filled::AllIfPositive => Ok(scratch.take(home.length)),
        Filled::Reported => Ok(scratch.take(MAX_ADDRESS)),
        Filled::Returned => scratch.take_for(home, memory),
        Filled::Edited | Filled::EditedIfWritable => {
            let given = scratch.take(2 * home.length);
            let present = if let Room::Bits(_) = shape { present_bits(home, memory) } else { home };
            scratch.copy(given, present, memory)?;
            scratch.copy(given + home.length, Span { start: given, ..home }, memory)?;
            Ok(given)
        }
    }
}

/// Programs give `select` their descriptor limit, however small their sets. That works because the
/// kernel stops at the size of the descriptor table, so what follows an `fd_set` may be unmapped.
fn present_bits(set: Span, memory: &mut impl Memory) -> Span {
    let mut end = (set.start + FD_SET_SIZE).page_up();
    while set.contains(end) && load::<u8>(memory, end).is_ok() {
        end = end + PAGE_SIZE;
    }
    Span { length: set.length.min(end - set.start), ..set }
}

#[inline(always)]
pub fn deliver(
    place: Place,
    room: u64,
    (shape, filled): (Room, Filled),
    plan: &Plan,
    outcome: Outcome,
    to: &mut Delivery<impl Memory, impl FnMut(Span)>,
) -> Result<(), Fault> {
    match (filled, outcome) {
        (Filled::Edited | Filled::EditedIfWritable, _) => {
            let merged =
                if place.is_moved() { to.merge(place, place.given + room, room) } else { Ok(()) };
            to.suspect(place.home, room);
            if filled == Filled::Edited { merged } else { Ok(()) }
        }
        (_, Outcome::Faulted) if !place.is_moved() => {
            to.suspect(place.home, room);
            Ok(())
        }
        (_, Outcome::Faulted | Outcome::Failed) | (Filled::AllIfPositive, Outcome::Returned(0)) => {
            Ok(())
        }
        (Filled::All | Filled::AllIfPositive, _) => to.exactly(place, room),
        (Filled::Returned, Outcome::Returned(count)) => {
            to.exactly(place, size_of_units(shape, count).min(room))
        }
        (Filled::Reported, _) => match shape {
            Room::Pointed { arg, .. } if room > 0 => {
                let length: u32 = load(to.memory, Addr(plan.given[usize::from(arg)]))?;
                to.exactly(place, room.min(length.into()).min(MAX_ADDRESS))
            }
            _ => Ok(()),
        },
    }
}
