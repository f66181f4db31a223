//! `shmat` and `shmdt`: System V shared memory.

use std::io;
use std::rc::Rc;

use syscalls::Sysno;
use trace_format::{Addr, Bytes, Event, PAGE_SIZE, Span};

use crate::procfs::maps::{self, Mapping};
use crate::record::call::Call;
use crate::record::failure::{Failure, Result};
use crate::record::journal::Journal;
use crate::record::memory::{AddressSpaces, Placement};
use crate::record::model::Turn;
use crate::record::syscalls::family::{Family, Verdict};

pub struct Shmat(pub Rc<Journal>, pub Rc<AddressSpaces>);

impl Family for Shmat {
    fn after(&mut self, turn: &mut Turn, call: &Call, result: i64) -> Result<()> {
        let (Self(journal, spaces), thread) = (self, &turn.thread());
        let Ok(start) = u64::try_from(result).map(Addr) else { return Ok(()) };
        let mapping = maps::read_in_detail(thread.task())?
            .into_iter()
            .find(|(it, _)| it.range.start == start);
        let (Mapping { range, protection, .. }, details) =
            mapping.ok_or_else(|| Failure::must_end("an attached segment is not mapped"))?;
        spaces.note_protection(thread, protection);
        let segment = (thread.task().proc().namespace("ipc"), call.args[0] as u32);
        spaces.objects().make_room();
        let object = match spaces.objects().segment(segment) {
            Some(object) => object,
            None => {
                let object = spaces.objects().add_segment(segment, range.length);
                let pages = if details.is_partly_swapped {
                    (0..range.length).step_by(PAGE_SIZE as usize).collect()
                } else {
                    pages_in_memory(turn, range)?
                };
                let (id, task) = (object.id, thread.task());
                journal.log_read(thread, pages.len() as u64 * PAGE_SIZE, move |emit| {
                    for offset in pages {
                        let page: [u8; PAGE_SIZE as usize] = task.read_value(start + offset)?;
                        if page != [0; _] {
                            emit(&Event::ObjectWrite { id, offset, bytes: Bytes(&page) });
                        }
                    }
                    Ok(())
                })?;
                journal.last_read(thread).into_iter().for_each(|ticket| object.note_read(ticket));
                object
            }
        };
        Ok(spaces.log_view(
            thread,
            &object,
            Placement { range, protection, offset: 0, writes_through: true },
        )?)
    }
}

pub struct Shmdt(pub Rc<AddressSpaces>);

impl Family for Shmdt {
    fn before(&mut self, turn: &mut Turn, call: &mut Call) -> Result<Verdict> {
        let start = Addr(call.args[0]);
        if let Some(view) = self.0.views().at(&turn.thread().space(), start) {
            self.0.release(turn, Span { start, length: view.object.size() })?;
        }
        Ok(Verdict::Run)
    }

    fn after(&mut self, turn: &mut Turn, call: &Call, result: i64) -> Result<()> {
        let (thread, start) = (&turn.thread(), Addr(call.args[0]));
        let (views, space) = (self.0.views(), thread.space());
        let Some(first) =
            views.at(&space, start).filter(|it| result == 0 && it.range.start == start)
        else {
            return Ok(());
        };
        let whole = Span { start, length: first.object.size() };
        for view in
            views.overlapping(&space, whole).iter().filter(|it| it.object.id == first.object.id)
        {
            self.0.log(thread, &Event::Unmap(view.range))?;
        }
        Ok(())
    }
}

/// The offsets of the pages that shared memory has. Reading any other would allocate it.
fn pages_in_memory(turn: &mut Turn, range: Span) -> io::Result<Vec<u64>> {
    let (scratch, mut offsets) = (turn.thread().slot.scratch(), Vec::new());
    for first in (0..range.length).step_by((scratch.length * PAGE_SIZE) as usize) {
        let count = scratch.length.min((range.length - first) / PAGE_SIZE);
        turn.inject(Sysno::mincore, &[range.start.0 + first, count * PAGE_SIZE, scratch.start.0])?;
        let mut states = vec![0; count as usize];
        turn.read(scratch.start, &mut states)?;
        let present = (0..).zip(states).filter(|(_, state)| state & 1 != 0);
        offsets.extend(present.map(|(page, _)| first + page * PAGE_SIZE));
    }
    Ok(offsets)
}
