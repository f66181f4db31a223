//! Moves a call's outputs to scratch space before it, and back into place after it.
//!
//! Pointers, lengths and even the [`Plan`] are under the program's control. Nothing here may panic
//! or loop without bound, whatever they hold.

mod buffer;
mod inputs;
mod memory;
mod message;
mod scratch;
mod vectors;

use core::mem::offset_of;

use linux_raw_sys::errno::EFAULT;
use linux_raw_sys::net::{MSG_WAITALL, mmsghdr};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub use inputs::inputs;
use memory::{Delivery, load};
pub use memory::{Fault, Memory};
use scratch::Scratch;

use super::handler::Wait;
use super::param::{Filled, SENT_MESSAGES};
use super::{Args, Output, Param, Syscall};
use crate::{Addr, Span};

/// What [`prepare`] leaves for [`finish`], for each argument that is an output.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Plan {
    /// The pointer that the kernel was given.
    given: [u64; 6],
    /// The output's size before the call.
    room: [u32; 6],
}

impl Plan {
    /// The arguments that [`prepare`] gave for these.
    pub fn kernel_args(&self, row: &Syscall, args: &Args) -> Args {
        let mut given = *args;
        outputs(row, args).for_each(|(position, _)| given[position] = self.given[position]);
        given
    }

    /// Sends the output of [`data_buffer`], which [`prepare`] was not shown, to `given`.
    pub fn redirect(&mut self, position: usize, given: Span) {
        (self.given[position], self.room[position]) = (given.start.0, given.length as u32);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unprepared {
    /// An output cannot be moved, because a pointer is bad. The call may yet succeed in place.
    Fault,
    /// The call needs this much scratch space in all.
    NeedsScratch(u64),
}

impl From<Fault> for Unprepared {
    fn from(_: Fault) -> Self {
        Self::Fault
    }
}

/// Where the program wants an output, and where the kernel writes it.
#[derive(Clone, Copy)]
struct Place {
    home: Addr,
    given: Addr,
}

impl Place {
    fn is_moved(self) -> bool {
        self.given != self.home
    }

    fn offset(self, bytes: u64) -> Self {
        Self { home: self.home + bytes, given: self.given + bytes }
    }
}

/// How much a call wrote, as its result tells.
#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Returned(u64),
    /// The kernel met a bad pointer, perhaps after writing a part.
    Faulted,
    Failed,
}

/// The outputs that are not null, with their positions.
#[inline(always)]
fn outputs(row: &Syscall, args: &Args) -> impl Iterator<Item = (usize, Output)> {
    // In this form, the compiler does away with the loop for a row that it knows.
    let mut left = row.outputs;
    (0..left.count_ones()).filter_map(move |_| {
        let position = left.trailing_zeros() as usize;
        left &= left - 1;
        match (row.params().get(position)?, args.get(position)?) {
            (Param::Out(output), 1..) => Some((position, *output)),
            _ => None,
        }
    })
}

/// The buffer that gets as much data as the call returns, with its position.
pub fn data_buffer(row: &Syscall, args: &Args, memory: &mut impl Memory) -> Option<(usize, Span)> {
    outputs(row, args).find_map(|(position, output)| {
        let Output::Buffer(room, Filled::Returned) = output else { return None };
        let start = Addr(args[position]);
        let length = buffer::measure(room, row, args, start, memory).into();
        Some((position, Span { start, length }))
    })
}

/// The number of elements of the array at `position`.
fn count_after(args: &Args, position: usize) -> u64 {
    args.get(position + 1).map_or(0, |count| u64::from(*count as u32))
}

/// Returns the arguments to give the kernel. With `scratch`, they lead every output there. Without
/// it they are `args`, and this cannot fail.
#[inline(always)]
pub fn prepare(
    row: &Syscall,
    args: &Args,
    scratch: Option<Span>,
    memory: &mut impl Memory,
    plan: &mut Plan,
) -> Result<Args, Unprepared> {
    let mut given = *args;
    let mut scratch = scratch.map(|span| Scratch::new(span, row.leaves_gaps));
    for (position, output) in outputs(row, args) {
        let home = Addr(args[position]);
        let room = match output {
            Output::Buffer(room, _) => buffer::measure(room, row, args, home, memory),
            Output::Message | Output::Messages => message::name_room(home, memory),
            Output::Indirect { length, .. } => load(memory, home + length.into()).unwrap_or(0),
            Output::Vectors | Output::SplicedVectors => 0,
        };
        if let Some(scratch) = &mut scratch {
            let count = count_after(args, position);
            let span = Span { start: home, length: room.into() };
            // One set given twice stays one, so that the kernel's last write to it wins.
            let twin = outputs(row, args).find(|(earlier, like)| {
                *earlier < position && args[*earlier] == home.0 && *like == output
            });
            let moved = match output {
                Output::Buffer(shape, filled) => {
                    buffer::redirect(span, (shape, filled), scratch, memory)?
                }
                Output::Vectors => vectors::redirect(home, count, scratch, memory)?,
                Output::Message => message::redirect(home, 1, scratch, memory)?,
                Output::Messages => message::redirect(home, count, scratch, memory)?,
                Output::SplicedVectors | Output::Indirect { .. } => home,
            };
            given[position] = twin.map_or(moved.0, |(earlier, _)| given[earlier]);
        }
        plan.given[position] = given[position];
        plan.room[position] = room;
    }
    match scratch.and_then(|scratch| scratch.shortfall()) {
        Some(needed) => Err(Unprepared::NeedsScratch(needed)),
        None => Ok(given),
    }
}

/// Copies what the kernel wrote into place, and reports spans that cover every byte of the
/// program's memory that the call changed. All of them are writable.
///
/// It may be cut short anywhere and run again, and run again after `restart_syscall`.
#[inline(always)]
pub fn finish(
    row: &Syscall,
    args: &Args,
    plan: &Plan,
    result: i64,
    memory: &mut impl Memory,
    written: &mut impl FnMut(Span),
) -> Result<(), Fault> {
    let outcome = match u64::try_from(result) {
        Ok(count) => Outcome::Returned(count),
        Err(_) if result == -i64::from(EFAULT) => Outcome::Faulted,
        Err(_) => Outcome::Failed,
    };
    let to = &mut Delivery { memory, written };
    for (position, output) in outputs(row, args) {
        let place = Place { home: Addr(args[position]), given: Addr(plan.given[position]) };
        let room = u64::from(plan.room[position]);
        let count = count_after(args, position);
        match output {
            Output::Buffer(shape, filled) => {
                buffer::deliver(place, room, (shape, filled), plan, outcome, to)?;
            }
            Output::Vectors | Output::SplicedVectors => {
                vectors::deliver(place, count, outcome, to)?;
            }
            Output::Message => message::deliver_one(place, room, outcome, to)?,
            Output::Messages => message::deliver_many(place, count, room, outcome, to)?,
            Output::Indirect { address, .. } => {
                to.suspect(place.home, 16);
                if let Ok(buffer) = load(to.memory, place.home + address.into()) {
                    to.suspect(Addr(buffer), room);
                }
            }
        }
    }
    Ok(())
}

/// For a call that sends the program's memory to a descriptor, gives the spans that were sent.
#[inline(always)]
pub fn sent(
    row: &Syscall,
    args: &Args,
    result: i64,
    memory: &mut impl Memory,
    piece: &mut impl FnMut(Span),
) -> Result<(), Fault> {
    let Ok(length @ 1..) = u64::try_from(result) else { return Ok(()) };
    let start = Addr(args[1]);
    let (array, count) = match row.params().get(1) {
        Some(Param::Sent) => {
            piece(Span { start, length });
            return Ok(());
        }
        Some(Param::SentVectors | Param::Out(Output::SplicedVectors)) => {
            (start, count_after(args, 1))
        }
        Some(Param::SentMessage) => message::vectors_of(start, memory)?,
        Some(&SENT_MESSAGES) => {
            return (0..length).try_for_each(|index| {
                let header = start + index.wrapping_mul(size_of::<mmsghdr>() as u64);
                let sent = load::<u32>(memory, header + offset_of!(mmsghdr, msg_len) as u64)?;
                gather(message::vectors_of(header, memory)?, sent.into(), memory, piece)
            });
        }
        _ => return Ok(()),
    };
    gather((array, count), length, memory, piece)
}

pub const MSG_WAITFORONE: u32 = 0x10000;

/// Whether a call that waits until it has moved all its data has returned with a part, `moved`.
#[inline(always)]
pub fn is_short(row: &Syscall, args: &Args, moved: u64, memory: &mut impl Memory) -> bool {
    let has = |flags: usize, flag| args[flags] as u32 & flag != 0;
    let vectors = match (row.wait(args), row.params()) {
        (Wait::UntilWritable, [_, Param::Sent, ..]) => return moved < args[2],
        (Wait::UntilWritable, [_, Param::Fd, ..]) => return moved < args[3],
        (Wait::UntilWritable, [_, SENT_MESSAGES, ..]) => return moved < count_after(args, 1),
        (Wait::UntilWritable, [_, Param::SentMessage, ..]) => {
            message::vectors_of(Addr(args[1]), memory)
        }
        (Wait::UntilWritable, [_, Param::SentVectors | Param::Out(Output::SplicedVectors), ..]) => {
            Ok((Addr(args[1]), count_after(args, 1)))
        }
        (Wait::UntilReadable, [_, Param::Out(Output::Messages), ..]) => {
            return !has(3, MSG_WAITFORONE) && moved < count_after(args, 1);
        }
        (Wait::UntilReadable, [_, Param::Out(Output::Message), ..]) if has(2, MSG_WAITALL) => {
            message::vectors_of(Addr(args[1]), memory)
        }
        (Wait::UntilReadable, [_, Param::Out(_), Param::Size, Param::Flags, ..]) => {
            return has(3, MSG_WAITALL) && moved < args[2];
        }
        _ => return false,
    };
    let mut room = 0;
    let found = vectors.and_then(|it| gather(it, moved + 1, memory, &mut |it| room += it.length));
    found.is_ok() && moved < room
}

/// Gives the spans of the first `length` bytes in an array of `iovec`s.
#[inline(always)]
fn gather(
    (array, count): (Addr, u64),
    length: u64,
    memory: &mut impl Memory,
    piece: &mut impl FnMut(Span),
) -> Result<(), Fault> {
    vectors::walk(array, count, length, memory, |_, _, span| {
        piece(span);
        Ok(())
    })
}
