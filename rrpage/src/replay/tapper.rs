//! The player's side of the [tap](super::tap): copies from the program's memory to [`TAPPED`].
#![allow(unsafe_code)]

use core::ptr;

use trace_format::{Addr, Span};
use zerocopy::{FromBytes, IntoBytes};

use super::shared::TAPPED;
use super::tap::{Piece, Record, Visitor};

/// A visit fails once the area is full, and faults on memory that the program lacks. Either way the
/// batch ends, and the supervisor plays that `Return` itself.
pub struct Tapper {
    /// How many events of the batch have been played.
    pub event: u32,
    /// How many bytes of the area hold records.
    pub length: u64,
}

impl Visitor for Tapper {
    fn load<T: FromBytes + IntoBytes>(&mut self, at: Addr) -> Option<T> {
        // SAFETY: this is the program's memory, and any bytes are a valid `T`.
        Some(unsafe { ptr::read_unaligned(at.0 as *const T) })
    }

    fn copy(&mut self, piece: Piece, from: Span) -> Option<()> {
        let data = self.length + size_of::<Record>() as u64;
        let end = data.checked_add(from.length).filter(|end| *end <= TAPPED.length)?;
        let record = Record { piece, event: self.event, length: from.length };
        // SAFETY: the source is the program's memory, and the area has room for both.
        unsafe {
            ptr::write_unaligned((TAPPED.start + self.length).0 as *mut Record, record);
            let to = (TAPPED.start + data).0 as *mut u8;
            ptr::copy_nonoverlapping(from.start.0 as *const u8, to, from.length as usize);
        }
        self.length = end;
        Some(())
    }
}
