//! The outputs of `recvmsg` and `recvmmsg`.
//!
//! In scratch space, the headers that the kernel sees are followed by copies of the program's.

use core::mem::offset_of;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::buffer::{MAX_ADDRESS, MAX_TRANSFER};
use super::memory::{Delivery, load};
use super::vectors::{self, MAX_VECTORS};
use super::{Fault, Memory, Outcome, Place, Scratch};
use crate::{Addr, Span};

/// The kernel's `user_msghdr`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    name: u64,
    name_length: u32,
    padding: u32,
    vectors: u64,
    vector_count: u64,
    control: u64,
    control_length: u64,
    flags: u32,
    end_padding: u32,
}

const HEADER_SIZE: u64 = size_of::<Header>() as u64;
/// An `mmsghdr` is a header and the message's length.
const ENTRY_SIZE: u64 = HEADER_SIZE + 8;

/// The room for the sender's address, which the call overwrites with the address's full length.
pub fn name_room(header: Addr, memory: &mut impl Memory) -> u32 {
    load(memory, header + offset_of!(Header, name_length) as u64).unwrap_or(0)
}

/// The address and length of a message's array of `iovec`s.
pub fn vectors_of(header: Addr, memory: &mut impl Memory) -> Result<(Addr, u64), Fault> {
    let header: Header = load(memory, header)?;
    Ok((Addr(header.vectors), header.vector_count))
}

pub fn redirect(
    home: Addr,
    count: u64,
    scratch: &mut Scratch,
    memory: &mut impl Memory,
) -> Result<Addr, Fault> {
    let size = count.min(MAX_VECTORS) * ENTRY_SIZE;
    let given = scratch.take(2 * size);
    for offset in (0..size).step_by(ENTRY_SIZE as usize) {
        let mut header: Header = load(memory, home + offset)?;
        scratch.write(given + size + offset, header.as_bytes(), memory)?;
        if header.name != 0 {
            header.name = scratch.take(MAX_ADDRESS).0;
        }
        if header.control != 0 {
            // The kernel skips the padding between control messages.
            let length = header.control_length.min(MAX_TRANSFER);
            let control = Span { start: Addr(header.control), length };
            header.control = scratch.take(length).0;
            scratch.copy(Addr(header.control), control, memory)?;
        }
        header.vectors =
            vectors::redirect(Addr(header.vectors), header.vector_count, scratch, memory)?.0;
        scratch.write(given + offset, header.as_bytes(), memory)?;
    }
    Ok(given)
}

pub fn deliver_one(
    place: Place,
    name_room: u64,
    outcome: Outcome,
    to: &mut Delivery<impl Memory, impl FnMut(Span)>,
) -> Result<(), Fault> {
    match outcome {
        Outcome::Returned(length) => deliver(place, ENTRY_SIZE, name_room, length, to),
        Outcome::Faulted if !place.is_moved() => suspect(place, to),
        _ => Ok(()),
    }
}

pub fn deliver_many(
    place: Place,
    count: u64,
    first_name_room: u64,
    outcome: Outcome,
    to: &mut Delivery<impl Memory, impl FnMut(Span)>,
) -> Result<(), Fault> {
    let Outcome::Returned(received) = outcome else {
        return deliver_one(place, first_name_room, outcome, to);
    };
    let count = count.min(MAX_VECTORS);
    for index in 0..received.min(count) {
        let entry = place.offset(index * ENTRY_SIZE);
        let length: u32 = load(to.memory, entry.given + HEADER_SIZE)?;
        let name_room = if index == 0 { first_name_room } else { MAX_ADDRESS };
        deliver(entry, count * ENTRY_SIZE, name_room, length.into(), to)?;
        to.exactly(entry.offset(HEADER_SIZE), 4)?;
    }
    Ok(())
}

/// Delivers a message of `length` bytes. If it was moved, the copy of the program's header lies
/// `distance` bytes after the kernel's; if not, `name_room` bounds the sender's address.
fn deliver(
    place: Place,
    distance: u64,
    name_room: u64,
    length: u64,
    to: &mut Delivery<impl Memory, impl FnMut(Span)>,
) -> Result<(), Fault> {
    let after: Header = load(to.memory, place.given)?;
    let before = if place.is_moved() { load(to.memory, place.given + distance)? } else { after };
    let part = |home, given| Place { home: Addr(home), given: Addr(given) };

    let array = part(before.vectors, after.vectors);
    vectors::deliver(array, before.vector_count, Outcome::Returned(length), to)?;
    if before.name != 0 {
        let length = u64::from(before.name_length.min(after.name_length)).min(MAX_ADDRESS);
        if place.is_moved() {
            to.exactly(part(before.name, after.name), length)?;
        } else {
            to.suspect(Addr(before.name), length.min(name_room));
        }
        to.exactly(place.offset(offset_of!(Header, name_length) as u64), 4)?;
    }
    let control_length = before.control_length.min(after.control_length).min(MAX_TRANSFER);
    to.exactly(part(before.control, after.control), control_length)?;
    // The flags follow the control length.
    to.exactly(place.offset(offset_of!(Header, control_length) as u64), 8 + 4)
}

/// Reports all that a call which met a bad pointer may have written in place.
fn suspect(place: Place, to: &mut Delivery<impl Memory, impl FnMut(Span)>) -> Result<(), Fault> {
    let Ok(header) = load::<Header>(to.memory, place.home) else { return Ok(()) };
    to.suspect(place.home, HEADER_SIZE);
    to.suspect(Addr(header.name), MAX_ADDRESS);
    to.suspect(Addr(header.control), header.control_length.min(MAX_TRANSFER));
    let array = Place { home: Addr(header.vectors), given: Addr(header.vectors) };
    vectors::deliver(array, header.vector_count, Outcome::Faulted, to)
}
