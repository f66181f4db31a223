//! The interface of native AIO, under the kernel's names less `IOCB_CMD_`.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::uring::Transfer;

/// The offsets in `aio_ring` of its size, its head, its tail and its events.
pub const SIZE: u32 = 4;
pub const HEAD: u32 = 8;
pub const TAIL: u32 = 12;
pub const EVENTS: u32 = 32;
pub const EVENT_SIZE: u32 = size_of::<IoEvent>() as u32;

pub const PREAD: u16 = 0;
pub const PWRITE: u16 = 1;
pub const FSYNC: u16 = 2;
pub const FDSYNC: u16 = 3;
pub const POLL: u16 = 5;
pub const PREADV: u16 = 7;
pub const PWRITEV: u16 = 8;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Iocb {
    pub data: u64,
    pub key: u32,
    rw_flags: u32,
    pub opcode: u16,
    priority: i16,
    pub fd: u32,
    /// An address and a length, or an array of `iovec`s and their count.
    pub buffer: [u64; 2],
    pub offset: u64,
    rest: [u64; 2],
}

impl Iocb {
    /// For one that reads or writes.
    pub fn transfer(&self) -> Transfer {
        if matches!(self.opcode, PWRITE | PWRITEV) { Transfer::Write } else { Transfer::Read }
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct IoEvent {
    pub data: u64,
    pub object: u64,
    pub result: [i64; 2],
}
