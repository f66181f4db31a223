//! Mappings that grow down. Nothing grows in replay, so all that one may grow into is mapped there
//! from the start. The real stack and the replayed one then overflow at the same address.

use std::io;
use std::path::Path;
use std::rc::Rc;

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
}

impl Stacks {
    pub(super) fn new(journal: Rc<Journal>) -> Self {
        Self { journal, main: Table::default() }
    }

    /// For the stack that `exec` has made, which is one of `mappings`.
    pub(super) fn log_main(
        &self,
        thread: &Thread,
        range: Span,
        mappings: &[Mapping],
    ) -> io::Result<()> {
        self.main.set(thread.space().id, range);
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
        let below = mappings[..own].last().map_or(Addr::NULL, |below| below.range.end());
        let start = Addr(mapped.end().0.saturating_sub(limit(thread)?))
            .page_up()
            .max(below)
            .max(maps::LOWEST);
        let (range, protection) =
            (Span::between(start, mappings[own].range.start), mappings[own].protection);
        if range.length != 0 && !range.overlaps(RESERVED) {
            self.journal.log(thread, &Event::Map { range, protection, backing: Backing::Zeros });
        }
        Ok(())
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
    }

    pub(super) fn forget_space(&self, space: &Space) {
        self.main.remove(space.id);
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
        Ok(())
    }
}

fn limit(thread: &Thread) -> io::Result<u64> {
    Ok(thread.task().soft_limit(RLIMIT_STACK)?.min(LARGEST_STACK))
}
