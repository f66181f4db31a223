//! Reroutes syscall sites through `rrpage`, and keeps the stubs that this takes.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use linux_raw_sys::general::{
    MAP_ANONYMOUS, MAP_FIXED_NOREPLACE, MAP_PRIVATE, PROT_EXEC, PROT_READ,
};
use syscalls::Sysno;
use trace_format::{Addr, Backing, Bytes, Detour, Event, Pairs, Span};

use crate::record::model::Thread;
use crate::record::recorder::Recorder;
use crate::rewrite::{self, Code, MAX_STUB};
use crate::tracee::maps;

const STUB_AREA: u64 = 64 << 10;
/// Half of what a 32-bit displacement spans, so that a stub reaches whatever its site does.
const REACH: u64 = 1 << 30;
const WINDOW: u64 = 1024;

#[derive(Clone, Default)]
pub struct Sites {
    /// The sites that have been looked at, whatever came of it.
    tried: BTreeSet<Addr>,
    /// Each stub area, and where its free part starts.
    areas: Vec<(Span, Addr)>,
    origins: BTreeMap<Addr, Addr>,
    /// Where threads have come to rest between syscalls. One may yet resume at any of them, if
    /// only by returning from a signal handler.
    resting_places: BTreeSet<Addr>,
}

impl Sites {
    pub fn is_stub(&self, address: Addr) -> bool {
        self.areas.iter().any(|(area, _)| area.contains(address))
    }

    /// The instruction that the one at `address` in a stub stands for.
    pub fn origin(&self, address: Addr) -> Option<Addr> {
        self.origins.get(&address).copied()
    }

    pub fn note_resting_place(&mut self, address: Addr) {
        self.resting_places.insert(address);
    }

    /// For code that is no longer there.
    pub fn forget(&mut self, range: Span) {
        self.tried.extract_if(range.start..range.end(), |_| true).for_each(drop);
        self.resting_places.extract_if(range.start..range.end(), |_| true).for_each(drop);
    }
}

impl Recorder {
    /// Returns whether it has just now patched the `syscall` at `site`, where the thread has trapped.
    pub fn reroute_site(&mut self, thread: &Thread, site: Addr) -> Result<bool> {
        let (space, layout) = (&thread.space, &mut *thread.space.layout.borrow_mut());
        if !layout.sites.tried.insert(site) {
            return Ok(false);
        }
        let Some(code) = layout.views.iter().find(|view| view.is_code && view.range.contains(site))
        else {
            return Ok(false);
        };
        let (code, sites) = (code.range, &mut layout.sites);
        let near = Span::between(code.start.max(site - WINDOW), code.end().min(site + WINDOW));
        layout.traps.remove(&space.memory, near)?;
        let Some(area) = self.stub_area_near(thread, sites, site)? else { return Ok(false) };
        let stub = sites.areas[area].1;

        let read = |range: Span| {
            let mut bytes = vec![0; range.length as usize];
            let length = space.memory.peek(range.start, &mut bytes);
            bytes.truncate(length);
            (range.start, bytes)
        };
        let (start, bytes) = read(near);
        let busy: Vec<_> = sites.resting_places.range(near.start..near.end()).copied().collect();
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

    /// The index of an area within reach of `site` that has room for one more stub.
    fn stub_area_near(
        &mut self,
        thread: &Thread,
        sites: &mut Sites,
        site: Addr,
    ) -> Result<Option<usize>> {
        let fits = |(area, free): &(Span, Addr)| {
            area.end() - *free >= MAX_STUB && site.0.abs_diff(free.0) < REACH
        };
        if let Some(index) = sites.areas.iter().position(fits) {
            return Ok(Some(index));
        }
        // The nearest gap below, since the heap and the stack grow into those above.
        let mappings = maps::read(thread.task)?;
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
        if !fits(&(range, range.start)) || thread.task.inject(Sysno::mmap, &arguments).is_err() {
            return Ok(None);
        }
        self.journal.log(thread, &Event::Map { range, protection, backing: Backing::Zeros });
        sites.areas.push((range, range.start));
        Ok(Some(sites.areas.len() - 1))
    }
}
