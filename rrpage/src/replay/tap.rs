//! The *tap*: copies the bytes that a replayed program writes or reads, for `backspin grep`.
//!
//! A trace holds neither what a program wrote nor the paths that it opened, so both are taken from
//! its memory just before each `Return` is played. The thread's registers then still hold the call.
//! The player does that within a batch, and the supervisor for a `Return` that it plays alone. Both
//! ask [`visit`] which memory to copy, and put a [`Record`] before each piece.

use linux_raw_sys::errno::EINPROGRESS;
use linux_raw_sys::general::{PATH_MAX, UIO_MAXIOV};
use linux_raw_sys::net::MSG_PEEK;
use syscalls::Sysno;
use trace_format::syscalls::uring::Transfer;
use trace_format::{Addr, Completion, Registers, Span};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes};

/// The size of a `sockaddr_storage`.
const LONGEST_ADDRESS: u64 = 128;
const MMSGHDR_SIZE: u64 = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u64)]
pub enum Direction {
    Written = 1,
    Read = 2,
}

impl Direction {
    /// Zero means that there is no tap.
    pub fn from_word(word: u64) -> Option<Self> {
        [Self::Written, Self::Read].into_iter().find(|direction| *direction as u64 == word)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(u32)]
pub enum Piece {
    /// The path that the call opened, or the socket address that it named.
    Name,
    /// The first piece of a message. Most calls carry one message.
    Data,
    MoreData,
}

#[derive(Clone, Copy, TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Record {
    pub piece: Piece,
    /// How many events of the batch came before the `Return`.
    pub event: u32,
    /// How many bytes follow.
    pub length: u64,
}

/// The program's memory, and the place for what is copied from it. `None` ends a visit.
pub trait Visitor {
    fn load<T: FromBytes + IntoBytes>(&mut self, at: Addr) -> Option<T>;
    fn copy(&mut self, piece: Piece, from: Span) -> Option<()>;
}

/// Copies what there is to copy for a thread that is in a call, and is about to get `result`.
pub fn visit(
    direction: Direction,
    registers: &Registers,
    result: i64,
    to: &mut impl Visitor,
) -> Option<()> {
    use Direction::{Read, Written};
    let [first, second, third, fourth, fifth, sixth] = registers.syscall_args();
    let Some(call) = Sysno::new(registers.rax as u32 as usize) else { return Some(()) };
    if call == Sysno::connect && result == -i64::from(EINPROGRESS) {
        return address(second, third, to);
    }
    let Ok(count) = u64::try_from(result) else { return Some(()) };
    // With `MSG_TRUNC`, a call may return more than its buffer holds.
    let buffer = Span { start: Addr(second), length: count.min(third) };
    let peeks = |flags: u64| flags as u32 & MSG_PEEK != 0;
    match (call, direction) {
        (Sysno::open | Sysno::creat | Sysno::memfd_create, _) => path(Addr(first), to),
        (Sysno::openat | Sysno::openat2, _) => path(Addr(second), to),
        (Sysno::bind | Sysno::connect, _) => address(second, third, to),
        (Sysno::accept | Sysno::accept4, _) => returned_address(second, third, to),

        (Sysno::write | Sysno::pwrite64, Written) | (Sysno::read | Sysno::pread64, Read) => {
            to.copy(Piece::Data, buffer)
        }
        (Sysno::writev | Sysno::pwritev | Sysno::pwritev2 | Sysno::vmsplice, Written)
        | (Sysno::readv | Sysno::preadv | Sysno::preadv2, Read) => {
            vectors(Addr(second), third, count, to)
        }
        (Sysno::sendto, Written) => {
            address(fifth, sixth, to).and_then(|()| to.copy(Piece::Data, buffer))
        }
        (Sysno::recvfrom, Read) if !peeks(fourth) => {
            returned_address(fifth, sixth, to).and_then(|()| to.copy(Piece::Data, buffer))
        }
        (Sysno::sendmsg, Written) => message(Addr(second), count, to),
        (Sysno::recvmsg, Read) if !peeks(third) => message(Addr(second), count, to),
        (Sysno::sendmmsg, Written) => messages(Addr(second), count, to),
        (Sysno::recvmmsg, Read) if !peeks(fourth) => messages(Addr(second), count, to),
        _ => Some(()),
    }
}

/// The same for a request of asynchronous I/O. The event itself has any path or address.
pub fn visit_completion(
    direction: Direction,
    completion: &Completion,
    to: &mut impl Visitor,
) -> Option<()> {
    let (transfer, [_, start, length, flags]) =
        (Transfer::of_call(completion.number), completion.args);
    let is_wanted = transfer.is_some_and(|it| it.fills_memory() == (direction == Direction::Read));
    let peeks = transfer == Some(Transfer::Receive) && flags as u32 & MSG_PEEK != 0;
    if is_wanted && !peeks && completion.result > 0 {
        to.copy(Piece::Data, Span { start: Addr(start), length })?;
    }
    Some(())
}

fn path(start: Addr, to: &mut impl Visitor) -> Option<()> {
    // An aligned word never reaches into the next page, which may be missing.
    let (first, mut length) = (Addr(start.0 & !7), 0);
    'words: for offset in (0..u64::from(PATH_MAX)).step_by(8) {
        let word: [u8; 8] = to.load(first + offset)?;
        for byte in word.into_iter().skip(if offset == 0 { (start - first) as usize } else { 0 }) {
            if byte == 0 {
                break 'words;
            }
            length += 1;
        }
    }
    to.copy(Piece::Name, Span { start, length })
}

fn address(start: u64, length: u64, to: &mut impl Visitor) -> Option<()> {
    let length = u64::from(length as u32).min(LONGEST_ADDRESS);
    if start == 0 || length == 0 {
        Some(())
    } else {
        to.copy(Piece::Name, Span { start: Addr(start), length })
    }
}

fn returned_address(start: u64, length_at: u64, to: &mut impl Visitor) -> Option<()> {
    let length: u32 = if start == 0 { 0 } else { to.load(Addr(length_at))? };
    address(start, length.into(), to)
}

fn vectors(array: Addr, count: u64, mut left: u64, to: &mut impl Visitor) -> Option<()> {
    for index in 0..u64::from((count as u32).min(UIO_MAXIOV)) {
        let [start, length]: [u64; 2] = to.load(array + 16 * index)?;
        let piece = if index == 0 { Piece::Data } else { Piece::MoreData };
        to.copy(piece, Span { start: Addr(start), length: length.min(left) })?;
        left = left.saturating_sub(length);
        if left == 0 {
            break;
        }
    }
    Some(())
}

fn message(header: Addr, length: u64, to: &mut impl Visitor) -> Option<()> {
    let [name, name_length, array, count]: [u64; 4] = to.load(header)?;
    address(name, name_length, to)?;
    vectors(Addr(array), count, length, to)
}

fn messages(array: Addr, count: u64, to: &mut impl Visitor) -> Option<()> {
    (0..count.min(UIO_MAXIOV.into())).try_for_each(|index| {
        let entry = array + MMSGHDR_SIZE * index;
        // `msg_len` follows the `msghdr`.
        let length: u32 = to.load(entry + 56)?;
        message(entry, length.into(), to)
    })
}
