//! Mappings that grow down. Nothing grows in replay, so all that one may grow into is mapped there
//! from the start. The real stack and the replayed one then overflow at the same address.

use std::io;
use std::path::Path;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::RLIMIT_STACK;
use rrpage::layout::RESERVED;
use trace_format::{Addr, Backing, Event, Span};

use crate::procfs::maps::{self, Mapping};
use crate::record::journal::Journal;
use crate::record::model::{Space, SpaceId, Thread};
use crate::record::table::Table;

/// The room that replay gives a stack with no limit.
const LARGEST_STACK: u64 = 4 << 30;

pub struct Stacks {
    journal: Rc<Journal>,
    /// The main stack, with as much of its room to grow as replay has mapped.
    main: Table<SpaceId, Span>,
    /// The same for the `MAP_GROWSDOWN` mappings that there have been.
    others: Table<SpaceId, Vec<Span>>,
}

impl Stacks {
    pub(super) fn new(journal: Rc<Journal>) -> Self {
        Self { journal, main: Table::default(), others: Table::default() }
    }

    /// For the stack that `exec` has made, which is one of `mappings`.
    pub(super) fn log_main(
        &self,
        thread: &Thread,
        range: Span,
        mappings: &[Mapping],
    ) -> io::Result<()> {
        self.main.set(thread.space().id, range);
        thread.space().slot.stack_floor.store(range.start.0, Relaxed);
        self.resize(thread, mappings)
    }

    /// After a limit has changed.
    pub fn log_new_limit(&self, thread: &Thread) -> io::Result<()> {
        self.resize(thread, &maps::read(thread.task())?)
    }

    /// For a new `MAP_GROWSDOWN` mapping.
    pub fn log_room_to_grow(&self, thread: &Thread, mapped: Span) -> io::Result<()> {
        let mappings = maps::read(thread.task())?;
        let Some(own) = mappings.iter().position(|it| it.range.overlaps(mapped)) else {
            return Ok(());
        };
        let reach = Span::between(lowest_start(mapped, limit(thread)?), mapped.end());
        let (space, mut others) = (thread.space(), self.others.row(thread.space().id));
        others.retain(|other| *other != reach);
        others.push(reach);
        space.slot.stack_floor.fetch_min(reach.start.0, Relaxed);
        self.log_room_below(thread, &mappings[..=own], reach);
        Ok(())
    }

    /// For a range that has just been unmapped, in replay too, though a stack may yet grow over it.
    pub(super) fn log_freed_room(&self, thread: &Thread, freed: Span) -> io::Result<()> {
        let is_near = |stack: &Span| stack.overlaps(freed);
        if !self.main_of(thread).iter().chain(&*self.others.row(thread.space().id)).any(is_near) {
            return Ok(());
        }
        let (mappings, details): (Vec<_>, Vec<_>) =
            maps::read_in_detail(thread.task())?.into_iter().unzip();
        let limit = limit(thread)?;
        for own in (0..mappings.len()).filter(|own| details[*own].has_flag("gd")) {
            let stack = mappings[own].range;
            if let Some(room) =
                Span::between(lowest_start(stack, limit), stack.end()).intersection(freed)
            {
                self.log_room_below(thread, &mappings[..=own], room);
            }
        }
        Ok(())
    }

    /// Maps what lies `within` of the gap below the last of `mappings`.
    fn log_room_below(&self, thread: &Thread, mappings: &[Mapping], within: Span) {
        let Some((Mapping { range, protection, .. }, lower)) = mappings.split_last() else {
            return;
        };
        let gap = Span::between(lower.last().map_or(Addr::NULL, |it| it.range.end()), range.start);
        if let Some(range) = gap.intersection(within).filter(|room| !room.overlaps(RESERVED)) {
            let protection = *protection;
            self.journal.log(thread, &Event::Map { range, protection, backing: Backing::Zeros });
        }
    }

    /// `PROT_GROWSDOWN` extends a change to the mapping's start, and so to all that it grows into.
    pub fn log_protection_below(&self, thread: &Thread, address: Addr) -> io::Result<()> {
        let mappings = maps::read(thread.task())?;
        let Some(changed) = mappings.iter().find(|it| it.range.contains(address)) else {
            return Ok(());
        };
        let is_lowest = !mappings.iter().any(|it| it.range.end() == changed.range.start);
        let stack = self.main_of(thread).filter(|it| is_lowest && it.contains(address));
        let range = Span::between(stack.unwrap_or(changed.range).start, address);
        if range.length != 0 {
            self.journal.log(thread, &Event::Protect { range, protection: changed.protection });
        }
        Ok(())
    }

    pub(super) fn inherit(&self, parent: &Space, child: &Space) {
        self.main.copy(parent.id, child.id);
        self.others.copy(parent.id, child.id);
        child.slot.stack_floor.store(parent.slot.stack_floor.load(Relaxed), Relaxed);
    }

    pub(super) fn forget_space(&self, space: &Space) {
        self.main.remove(space.id);
        self.others.remove(space.id);
    }

    fn main_of(&self, thread: &Thread) -> Option<Span> {
        self.main.get(thread.space().id).map(|stack| *stack)
    }

    fn resize(&self, thread: &Thread, mappings: &[Mapping]) -> io::Result<()> {
        let Some(old) = self.main_of(thread) else { return Ok(()) };
        let Some(index) = mappings.iter().position(|mapping| {
            mapping.range.overlaps(old) && mapping.name == Path::new("[stack]")
        }) else {
            return Ok(());
        };
        let below = index.checked_sub(1).map_or(Addr::NULL, |below| mappings[below].range.end());
        let start =
            (old.end() - limit(thread)?).page_up().max(below).min(mappings[index].range.start);
        if start < old.start {
            let (range, protection) = (Span::between(start, old.start), mappings[index].protection);
            self.journal.log(thread, &Event::Map { range, protection, backing: Backing::Zeros });
        } else if start > old.start.max(below) {
            self.journal.log(thread, &Event::Unmap(Span::between(old.start.max(below), start)));
        }
        self.main.set(thread.space().id, Span::between(start, old.end()));
        thread.space().slot.stack_floor.fetch_min(start.0, Relaxed);
        Ok(())
    }
}

fn lowest_start(stack: Span, limit: u64) -> Addr {
    Addr(stack.end().0.saturating_sub(limit)).page_up().max(maps::LOWEST)
}

fn limit(thread: &Thread) -> io::Result<u64> {
    Ok(thread.task().soft_limit(RLIMIT_STACK)?.min(LARGEST_STACK))
}
