//! Asks the kernel what has become of a range, where a call's arguments and result do not say.

use std::io;

use linux_raw_sys::general::{MADV_POPULATE_WRITE, PROT_WRITE};
use rrpage::layout::RESERVED;
use trace_format::{Addr, Event, Span};

use super::spaces::is_replayed;
use crate::procfs::Pagemap;
use crate::procfs::maps::{self, Mapping};
use crate::tracee::Task;

/// Mappings lie below this unless the program asks for more address bits.
const USER_SPACE: Span = Span::between(Addr::NULL, Addr(0x7fff_ffff_f000));

/// The program's mappings, cut down to `range`. The kernel does nothing with a range that starts
/// within a page, so there are none in such a one.
pub fn mappings_in(task: Task, range: Span) -> io::Result<Vec<Mapping>> {
    let cut = |it: Mapping| Some(Mapping { range: it.range.intersection(range)?, ..it });
    let all = if range.start == range.start.page_down() { maps::read(task)? } else { Vec::new() };
    Ok(all.into_iter().filter(is_replayed).filter_map(cut).collect())
}

/// The parts of `range` where nothing is mapped.
pub fn holes(task: Task, range: Span) -> io::Result<Vec<Span>> {
    let is_usable = |it: &Span| it.start == it.start.page_down() && !it.overlaps(RESERVED);
    let Some(range) = range.intersection(USER_SPACE).filter(is_usable) else {
        return Ok(Vec::new());
    };
    let mappings = mappings_in(task, range)?;
    let starts = [range.start].into_iter().chain(mappings.iter().map(|it| it.range.end()));
    let ends = mappings.iter().map(|it| it.range.start).chain([range.end()]);
    let gaps = starts.zip(ends).map(|(start, end)| Span::between(start, end));
    Ok(gaps.filter(|gap| gap.length != 0).collect())
}

/// Each part of `range`, with its protection.
pub fn protections(task: Task, range: Span) -> io::Result<Vec<(Span, u32)>> {
    Ok(mappings_in(task, range)?.into_iter().map(|it| (it.range, it.protection)).collect())
}

/// Events for the writable pages of private views among `mappings` that no longer follow their file.
pub fn private_copies(task: Task, mappings: &[Mapping]) -> io::Result<Vec<Event<'static>>> {
    let (pagemap, mut copied) = (Pagemap::open(task)?, Vec::new());
    for mapping in mappings {
        if !mapping.shared && mapping.inode != 0 && mapping.protection & PROT_WRITE != 0 {
            pagemap.resident(mapping, &mut copied)?;
        }
    }
    Ok(copied
        .into_iter()
        .map(|range| Event::Advise { range, advice: MADV_POPULATE_WRITE })
        .collect())
}
