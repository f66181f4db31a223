//! Reading many pages of a tracee.

use std::cell::LazyCell;

use rrpage::layout::IMAGE;
use trace_format::{Addr, PAGE_SIZE, Span};

use crate::procfs::Pagemap;
use crate::sys::scatter;
use crate::tracee::{Memory, Task};

pub const PAGE: usize = PAGE_SIZE as usize;

/// Few enough that the pages are still in the CPU's cache when they are hashed.
pub const PAGES_AT_ONCE: usize = 64;

pub fn each_in(span: Span) -> impl Iterator<Item = Addr> {
    (span.start.0..span.end().0).step_by(PAGE).map(Addr)
}

/// Shows `visit` each of the pages that can be read, in the order given. With a `task`, that is
/// quicker, unless the pages are shared with another process.
pub fn read(
    task: Option<Task>,
    memory: &Memory,
    pages: impl IntoIterator<Item = Addr>,
    mut visit: impl FnMut(Addr, &[u8]),
) {
    let pagemap = LazyCell::new(|| Pagemap::open(task?).ok());
    let mut pages = pages.into_iter();
    let (mut batch, mut buffer) = (Vec::new(), Vec::new());
    loop {
        batch.extend(pages.by_ref().take(PAGES_AT_ONCE - batch.len()));
        let Some(&first) = batch.first() else { return };
        buffer.resize(batch.len() * PAGE, 0);
        let runs = batch.chunk_by(|page, next| *page + PAGE_SIZE == *next);
        let pieces: Vec<_> = runs.map(|run| [run[0].0, (run.len() * PAGE) as u64]).collect();

        // The fast way pins pages, and for that the kernel copies any that a `fork` left shared:
        // reading a whole heap would undo what makes checkpoints cheap.
        let would_copy = batch.len() == PAGES_AT_ONCE
            && pagemap.as_ref().is_some_and(|pagemap| pagemap.is_shared_by_fork(first));
        let mut length = 0;
        if let Some(task) = task.filter(|_| !would_copy) {
            length = scatter::read(task.0, &pieces, &mut buffer).unwrap_or(0);
        }
        // The slow way also reads memory that is mapped for writing only.
        if length == 0 {
            length = peek(memory, &pieces, &mut buffer);
        }
        // A process that has died has no page left to try.
        if length == 0 && memory.peek(IMAGE.start, &mut [0]) == 0 {
            return;
        }
        let count = length / PAGE;
        for (page, bytes) in batch[..count].iter().zip(buffer.chunks(PAGE)) {
            visit(*page, bytes);
        }
        batch.drain(..count.max(1));
    }
}

fn peek(memory: &Memory, pieces: &[scatter::Piece], into: &mut [u8]) -> usize {
    let mut done = 0;
    for &[address, length] in pieces {
        let end = done + length as usize;
        done += memory.peek(Addr(address), &mut into[done..end]);
        if done < end {
            break;
        }
    }
    done
}
