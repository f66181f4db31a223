//! Reroutes syscall sites through `rrpage`, and keeps the stubs that this takes.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::rc::Rc;

use linux_raw_sys::general::{
    MAP_ANONYMOUS, MAP_FIXED_NOREPLACE, MAP_PRIVATE, PROT_EXEC, PROT_READ,
};
use syscalls::Sysno;
use trace_format::{Addr, Backing, Bytes, Detour, Event, Pairs, Span};

use super::views::Views;
use crate::procfs::maps;
use crate::record::chaos::ChaosTraps;
use crate::record::failure::refusable;
use crate::record::journal::Journal;
use crate::record::model::{Space, SpaceId, Turn};
use crate::record::table::Table;
use crate::rewrite::{self, Code, MAX_STUB};

const STUB_AREA: u64 = 64 << 10;
/// Half of what a 32-bit displacement spans, so that a stub reaches whatever its site does.
const REACH: u64 = 1 << 30;
const WINDOW: u64 = 1024;

pub struct Sites {
    journal: Rc<Journal>,
    views: Rc<Views>,
    chaos_traps: Rc<ChaosTraps>,
    spaces: Table<SpaceId, Patches>,
}

#[derive(Clone, Default)]
struct Patches {
    /// The sites that have been looked at, whatever came of it.
    tried: BTreeSet<Addr>,
    /// Each stub area, and where its free part starts.
    areas: Vec<(Span, Addr)>,
    origins: BTreeMap<Addr, Addr>,
    vdso: Option<Span>,
}

impl Sites {
    pub(super) fn new(journal: Rc<Journal>, views: Rc<Views>, chaos_traps: Rc<ChaosTraps>) -> Self {
        Self { journal, views, chaos_traps, spaces: Table::default() }
    }

    pub fn is_stub(&self, space: &Space, address: Addr) -> bool {
        self.spaces.row(space.id).areas.iter().any(|(area, _)| area.contains(address))
    }

    /// The instruction that the one at `address` in a stub stands for.
    pub fn origin(&self, space: &Space, address: Addr) -> Option<Addr> {
        self.spaces.row(space.id).origins.get(&address).copied()
    }

    /// Whether a site is one that only the recorder's rewriting of the vDSO has made.
    pub fn is_in_vdso(&self, space: &Space, address: Addr) -> bool {
        self.spaces.row(space.id).vdso.is_some_and(|vdso| vdso.contains(address))
    }

    pub(super) fn note_vdso(&self, space: &Space, range: Span) {
        self.spaces.row(space.id).vdso = Some(range);
        space.note_stub_area(range);
    }

    /// Returns whether it has just now patched the `syscall` at `site`, where the thread has trapped.
    pub fn reroute(&self, turn: &mut Turn, site: Addr) -> io::Result<bool> {
        let (thread, space) = (&turn.thread(), turn.thread().space());
        let sites = &mut *self.spaces.row(space.id);
        if !sites.tried.insert(site) {
            return Ok(false);
        }
        let Some(code) = self.views.at(&space, site).filter(|it| it.is_code).map(|it| it.range)
        else {
            return Ok(false);
        };
        let near = Span::between(code.start.max(site - WINDOW), code.end().min(site + WINDOW));
        self.chaos_traps.remove(thread, near)?;
        let Some(area) = self.stub_area_near(turn, sites, site)? else { return Ok(false) };
        let stub = sites.areas[area].1;

        let read = |range: Span| {
            let mut bytes = vec![0; range.length as usize];
            let length = space.memory.peek(range.start, &mut bytes);
            bytes.truncate(length);
            (range.start, bytes)
        };
        let (start, bytes) = read(near);
        let busy = space.resting_places_in(near);
        let window = Code { start, bytes: &bytes };
        let Some(plan) = rewrite::reroute_syscall(window, site, stub, || Some(read(code)), &busy)
        else {
            return Ok(false);
        };

        space.memory.poke(stub, &plan.code)?;
        space.memory.poke(plan.address, &plan.jump)?;
        sites.areas[area].1 = stub + plan.code.len().next_multiple_of(16) as u64;
        sites
            .origins
            .extend(plan.origins.iter().map(|[stub, origin]| (Addr(*stub), Addr(*origin))));
        let detour = Detour {
            address: plan.address,
            original: Bytes(&plan.original),
            jump: Bytes(&plan.jump),
            stub,
            code: Bytes(&plan.code),
            origins: Pairs::new(&plan.origins),
        };
        self.journal.log(thread, &Event::Detour(detour));
        Ok(true)
    }

    /// For code that is no longer there.
    pub(super) fn forget(&self, space: &Space, range: Span) {
        self.spaces
            .row(space.id)
            .tried
            .extract_if(range.start..range.end(), |_| true)
            .for_each(drop);
    }

    pub(super) fn inherit(&self, parent: &Space, child: &Space) {
        self.spaces.copy(parent.id, child.id);
    }

    pub(super) fn forget_space(&self, space: &Space) {
        self.spaces.remove(space.id);
    }

    /// The index of an area within reach of `site` that has room for one more stub.
    fn stub_area_near(
        &self,
        turn: &mut Turn,
        sites: &mut Patches,
        site: Addr,
    ) -> io::Result<Option<usize>> {
        let fits = |(area, free): &(Span, Addr)| {
            area.end() - *free >= MAX_STUB && site.0.abs_diff(free.0) < REACH
        };
        if let Some(index) = sites.areas.iter().position(fits) {
            return Ok(Some(index));
        }
        // The nearest gap below, since the heap and the stack grow into those above.
        let mappings = maps::read(turn.task())?;
        let starts = mappings.iter().map(|mapping| mapping.range.start);
        let previous_ends =
            [maps::LOWEST].into_iter().chain(mappings.iter().map(|mapping| mapping.range.end()));
        let gaps = previous_ends.zip(starts).map(|(start, end)| Span::between(start, end));
        let Some(gap) = gaps.filter(|gap| gap.length >= STUB_AREA && gap.end() <= site).last()
        else {
            return Ok(None);
        };
        let range = Span { start: gap.end() - STUB_AREA, length: STUB_AREA };
        let (protection, flags) =
            (PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE);
        let arguments = [range.start.0, range.length, protection.into(), flags.into()];
        if !fits(&(range, range.start)) || refusable(turn.inject(Sysno::mmap, &arguments))?.is_err()
        {
            return Ok(None);
        }
        self.journal
            .log(&turn.thread(), &Event::Map { range, protection, backing: Backing::Zeros });
        sites.areas.push((range, range.start));
        turn.thread().space().note_stub_area(range);
        Ok(Some(sites.areas.len() - 1))
    }
}
