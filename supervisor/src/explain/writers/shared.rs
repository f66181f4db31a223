//! Finds the other addresses, in any process, at which some shared memory has been mapped.

use std::ops::ControlFlow;

use anyhow::Result;
use trace_format::{Addr, Backing, Event, ObjectId, ProcessId, Span};

use crate::explain::navigator::Navigator;
use crate::explain::survey::Mark;

#[derive(Clone, Copy)]
struct View {
    process: ProcessId,
    range: Span,
    object: ObjectId,
    offset: u64,
    /// The index from which it was there.
    since: u64,
    /// The last moment at which it was there, unless it still is.
    until: Option<Mark>,
}

/// The views of one byte up to the present moment, each with the byte's address in it.
pub struct Views {
    all: Vec<(Addr, View)>,
    own: Option<View>,
    now: Option<Mark>,
}

impl Views {
    /// There are none if the memory at `address` is private.
    pub fn of(nav: &mut Navigator, address: Addr) -> Result<Self> {
        let (end, process) = (nav.debugger.event_index(), nav.debugger.process());
        let (mut open, mut closed, mut now) = (Vec::<View>::new(), Vec::new(), None);
        let last_exits: Vec<_> =
            nav.census.processes.values().filter_map(|it| Some(it.end?.index)).collect();
        nav.walk(&mut |event, mark, call| {
            if mark.index > end {
                return ControlFlow::Break(());
            }
            now = Some(mark);
            let everything = Span::between(Addr::NULL, Addr(u64::MAX));
            let lost = match *event {
                Event::Map { range, .. } | Event::Unmap(range) => Some(range),
                Event::Exec(_) => Some(everything),
                Event::Exit { .. } if last_exits.contains(&(mark.index - 1)) => Some(everything),
                _ => None,
            };
            if let Some(lost) = lost {
                let before = Mark { index: mark.index - 1, ..mark };
                let until = Some(call.map_or(before, |call| call.mark));
                let is_lost = |it: &mut View| it.process == mark.process && it.range.overlaps(lost);
                closed.extend(open.extract_if(.., is_lost).map(|view| View { until, ..view }));
            }
            match *event {
                Event::Map { range, backing: Backing::Shared { object, offset }, .. } => {
                    let (process, since) = (mark.process, mark.index);
                    open.push(View { process, range, object, offset, since, until: None });
                }
                Event::Spawn(spawn) if spawn.process != mark.process => {
                    let inherited = open.iter().filter(|view| view.process == mark.process);
                    let copy =
                        |view: &View| View { process: spawn.process, since: mark.index, ..*view };
                    open.extend(inherited.map(copy).collect::<Vec<_>>());
                }
                _ => {}
            }
            ControlFlow::Continue(())
        })?;
        let own =
            open.iter().find(|it| it.process == process && it.range.contains(address)).copied();
        let all = open.into_iter().chain(closed).filter_map(|view| {
            let own = own.filter(|own| own.object == view.object)?;
            let within = (own.offset + (address - own.range.start)).checked_sub(view.offset)?;
            (within < view.range.length).then_some((view.range.start + within, view))
        });
        Ok(Self { all: all.collect(), own, now })
    }

    pub fn addresses_in(&self, process: ProcessId) -> impl Iterator<Item = Addr> + use<> {
        let views =
            self.all.iter().filter(|(_, view)| view.process == process && view.until.is_none());
        views.map(|(address, _)| *address).collect::<Vec<_>>().into_iter()
    }

    /// Of the views that are older than the debugged process's, the one that lasted longest, with the
    /// latest moment at which it was there.
    pub fn latest_before_own(&self) -> Option<(Addr, Mark)> {
        let (own, now) = (self.own?, self.now?);
        let older = self.all.iter().filter(|(_, view)| view.since < own.since);
        let ends = older
            .map(|(at, view)| (*at, view.until.unwrap_or(Mark { process: view.process, ..now })));
        ends.max_by_key(|(_, mark)| mark.index)
    }
}
