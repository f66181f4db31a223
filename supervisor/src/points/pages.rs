//! Reading many pages of a tracee.

use trace_format::{Addr, PAGE_SIZE, Span};

use crate::sys::scatter;
use crate::tracee::{Memory, Task};

pub const PAGE: usize = PAGE_SIZE as usize;

/// Few enough that the pages are still in the CPU's cache when they are hashed.
pub const PAGES_AT_ONCE: usize = 64;

pub fn each_in(span: Span) -> impl Iterator<Item = Addr> {
    (span.start.0..span.end().0).step_by(PAGE).map(Addr)
}

/// Shows `visit` each of the pages that can be read, in the order given.
pub fn read(
    task: Task,
    memory: &Memory,
    pages: impl IntoIterator<Item = Addr>,
    mut visit: impl FnMut(Addr, &[u8]),
) {
    let mut pages = pages.into_iter();
    let (mut batch, mut buffer) = (Vec::new(), Vec::new());
    loop {
        batch.extend(pages.by_ref().take(PAGES_AT_ONCE - batch.len()));
        let Some(&first) = batch.first() else { return };
        buffer.resize(batch.len() * PAGE, 0);
        let runs = batch.chunk_by(|page, next| *page + PAGE_SIZE == *next);
        let pieces: Vec<_> = runs.map(|run| [run[0].0, (run.len() * PAGE) as u64]).collect();
        let mut count = scatter::read(task.0, &pieces, &mut buffer).unwrap_or(0) / PAGE;
        if count == 0 {
            // The program may have mapped it for writing only.
            count = memory.peek(first, &mut buffer[..PAGE]) / PAGE;
        }
        for (page, bytes) in batch[..count].iter().zip(buffer.chunks(PAGE)) {
            visit(*page, bytes);
        }
        batch.drain(..count.max(1));
    }
}
