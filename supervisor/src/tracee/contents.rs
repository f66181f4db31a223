//! Reads all the memory of a process that stands still, as a snapshot needs it.
//!
//! It goes through `/proc/PID/mem`. The faster way pins pages, and for that the kernel copies each one
//! that a `fork` has left shared.

use std::fs::File;
use std::io;
use std::ops::Range;

use rrpage::layout::ENTRY;
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use trace_format::{Addr, PAGE_SIZE, Span};

use super::{Memory, Task};
use crate::procfs::Pagemap;
use crate::spans;

/// Little enough that the pages are still in the CPU's cache when they are hashed.
const PIECE: u64 = 64 * PAGE_SIZE;

/// Takes whole pages, with the address or the offset of the first.
pub type Take<'a> = &'a mut dyn FnMut(u64, &[u8]) -> io::Result<()>;

/// Reads the pages within `ranges` that no file backs. The ranges are in order.
pub fn read_own_pages(task: Task, ranges: &[Span], take: Take) -> io::Result<()> {
    read_own_pages_but(task, ranges, &[], take).map(drop)
}

/// The same, but it only lists those that lie in `known`.
pub fn read_own_pages_but(
    task: Task,
    ranges: &[Span],
    known: &[Span],
    take: Take,
) -> io::Result<Vec<Span>> {
    let memory = Memory::open(task)?;
    let (unread, wanted) = spans::split(&Pagemap::open(task)?.own_pages(task, ranges)?, known);
    read_pages(&memory, &wanted, take)?;
    // A process that has died shows no pages, and no error either.
    read_pages(&memory, &[Span::pages(ENTRY, 1)], &mut |_, _| Ok(())).map(|()| unread)
}

pub fn read_pages(memory: &Memory, spans: &[Span], take: Take) -> io::Result<()> {
    let mut buffer = vec![0; PIECE as usize];
    for span in spans {
        for start in (span.start.0..span.end().0).step_by(PIECE as usize) {
            let piece = &mut buffer[..PIECE.min(span.end().0 - start) as usize];
            if memory.peek(Addr(start), piece) != piece.len() {
                return Err(io::Error::other("the program's memory could not be read"));
            }
            take(start, piece)?;
        }
    }
    Ok(())
}

/// Reads those of a file's `pages` that are not holes. This moves the file's offset.
pub fn read_file_pages(file: &File, pages: Range<u64>, take: Take) -> io::Result<()> {
    let (mut buffer, mut offset) = (vec![0; PIECE as usize], pages.start);
    loop {
        offset = match seek(file, SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => return Ok(()),
            data => data.map_or(offset, |data| Addr(data).page_down().0),
        };
        let piece = &mut buffer[..PIECE.min(pages.end.saturating_sub(offset)) as usize];
        let length = crate::trace::read_up_to(file, piece, offset)?;
        if length == 0 {
            return Ok(());
        }
        piece[length..].fill(0);
        take(offset, &piece[..length.next_multiple_of(PAGE_SIZE as usize)])?;
        offset += PIECE;
    }
}
