//! Digests a bounded part of a process's memory, and goes on next time from where it stopped.
//!
//! It leaves out what can differ in a faithful replay: shared memory, which an outsider may write and
//! the program never read; code, where a debugger puts breakpoints; and stacks, apart from the frames
//! of the thread at hand, since they are littered with what `xsave` and its kin have stored.

use std::io;

use linux_raw_sys::general::{PROT_EXEC, PROT_READ, PROT_WRITE};
use rrpage::layout::RESERVED;
use trace_format::{Addr, Event, PAGE_SIZE, Span, digest_wide};

use crate::procfs::Pagemap;
use crate::procfs::maps::{self, Mapping};
use crate::tracee::{Memory, Task};

/// The most that one event covers.
const PIECE: u64 = 32 << 10;
/// How much of a stack's top is digested.
const FRAMES: u64 = 128 << 10;
/// A mapping that has an inaccessible one of at most this size just below it is a thread's stack.
const LARGEST_GUARD: u64 = 64 << 10;
/// How much is searched for resident pages at once. It grows while nothing is found.
const FIRST_WINDOW: u64 = 2 << 20;
const LAST_WINDOW: u64 = 256 << 20;
/// Searching a window costs about as much as reading this many bytes, and 8 more for each of its pages.
const SEARCH_COST: u64 = 4 << 10;
/// Listing this many mappings takes about half a millisecond. Those above them are never sampled.
const MOST_MAPPINGS: usize = 1000;

/// Emits `Sample` events, starting at `from` and going at most once round, with about as much work as
/// reading `budget` bytes. Returns where to go on.
pub fn sample(
    (task, memory): (Task, &Memory),
    rsp: Addr,
    from: Addr,
    mut budget: u64,
    emit: &mut dyn FnMut(&Event),
) -> io::Result<Addr> {
    let (all, pagemap) = (maps::read_lowest(task, MOST_MAPPINGS)?, Pagemap::open(task)?);
    let mut buffer = vec![0; PIECE as usize];
    let mut digest = |span: Span| {
        for address in (span.start.0..span.end().0).step_by(PIECE as usize).map(Addr) {
            let wanted = (span.end() - address).min(PIECE) as usize;
            if let length @ 1.. = memory.peek(address, &mut buffer[..wanted]) {
                let digest = digest_wide(&buffer[..length]);
                emit(&Event::Sample { address, length: length as u32, digest });
            }
        }
    };
    let mut data = Vec::new();
    for (index, mapping) in all.iter().enumerate().filter(|(_, it)| is_private_data(it)) {
        if !is_stack(mapping, all[..index].last()) {
            data.push(mapping);
        } else if mapping.range.contains(rsp) {
            digest(Span { start: rsp, length: (mapping.range.end() - rsp).min(FRAMES) });
        }
    }

    let ahead = data.iter().map(|it| (it, it.range.start.max(from), it.range.end()));
    let behind = data.iter().map(|it| (it, it.range.start, it.range.end().min(from)));
    for (mapping, mut next, end) in ahead.chain(behind) {
        let mut window = FIRST_WINDOW;
        while next < end {
            let range = Span { start: next, length: (end - next).min(window) };
            let mut resident = Vec::new();
            pagemap.resident(&Mapping { range, ..(*mapping).clone() }, &mut resident)?;
            window = if resident.is_empty() { (2 * window).min(LAST_WINDOW) } else { FIRST_WINDOW };
            for span in resident {
                let part =
                    Span { length: span.length.min(budget.next_multiple_of(PAGE_SIZE)), ..span };
                digest(part);
                budget = budget.saturating_sub(part.length);
                if budget == 0 {
                    return Ok(part.end());
                }
            }
            next = range.end();
            budget = budget.saturating_sub(SEARCH_COST + 8 * (range.length / PAGE_SIZE));
            if budget == 0 {
                return Ok(next);
            }
        }
    }
    Ok(from)
}

fn is_private_data(mapping: &Mapping) -> bool {
    mapping.protection & (PROT_READ | PROT_WRITE | PROT_EXEC) == PROT_READ | PROT_WRITE
        && !mapping.shared
        && !mapping.range.overlaps(RESERVED)
}

fn is_stack(mapping: &Mapping, below: Option<&Mapping>) -> bool {
    let is_guard = |it: &Mapping| {
        (it.protection, it.inode, it.range.end()) == (0, 0, mapping.range.start)
            && it.range.length <= LARGEST_GUARD
    };
    mapping.name.as_os_str() == "[stack]" || below.is_some_and(is_guard)
}
