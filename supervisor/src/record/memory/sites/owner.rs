//! Reroutes sites, and takes their jumps back.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::rc::Rc;

use linux_raw_sys::general::{
    MAP_ANONYMOUS, MAP_FIXED_NOREPLACE, MAP_PRIVATE, PROT_EXEC, PROT_READ,
};
use memchr::memmem;
use syscalls::Sysno;
use trace_format::{Addr, Backing, Bytes, Detour, Event, HLT, Pairs, Span};

use super::spin_traps::{CONTEXT, SpinTraps};
use crate::procfs::maps;
use crate::record::chaos::ChaosTraps;
use crate::record::failure::refusable;
use crate::record::journal::Journal;
use crate::record::memory::views::{View, Views};
use crate::record::model::{Halted, Space, SpaceId, State, Thread, Threads, Turn};
use crate::record::table::Table;
use crate::record::undo::Position;
use crate::rewrite::{self, Code, MAX_STUB, Reroute};

const STUB_AREA: u64 = 64 << 10;
/// Half of what a 32-bit displacement spans, so that a stub reaches whatever its site does.
const REACH: u64 = 1 << 30;
const WINDOW: u64 = 1024;
/// Code below this is taken to have been linked for its address.
const FIXED_ADDRESSES: Addr = Addr(1 << 32);
const EVERYTHING: Span = Span { start: Addr::NULL, length: u64::MAX };

/// The loader's own `rdtsc` sites each run only once or twice.
const TRAPS_BEFORE_REROUTING: u32 = 8;

/// Makes a plan from a window of code, a site, a stub's address, all of the code, and the busy places.
pub(super) type Planner<'a> =
    &'a dyn Fn(Code, Addr, Addr, &dyn Fn() -> Option<(Addr, Vec<u8>)>, &[Addr]) -> Option<Reroute>;

pub struct Sites {
    threads: Rc<Threads>,
    pub(super) journal: Rc<Journal>,
    pub(super) views: Rc<Views>,
    chaos_traps: Rc<ChaosTraps>,
    pub(super) spaces: Table<SpaceId, Patches>,
}

#[derive(Clone, Default)]
pub(super) struct Patches {
    /// The sites that have been looked at, whatever came of it.
    pub(super) tried: BTreeSet<Addr>,
    /// How often each `rdtsc` has trapped.
    traps: BTreeMap<Addr, u32>,
    /// Each stub area, and where its free part starts.
    areas: Vec<(Span, Addr)>,
    origins: BTreeMap<Addr, Addr>,
    /// By the address of the jump.
    pub(super) detours: BTreeMap<Addr, Rc<Reroute>>,
    /// Those whose stubs differ between recording and replay. A stub outlasts its jump.
    own_stubs: Vec<Rc<Reroute>>,
    /// The views in which anything has been patched, by their start.
    pub(super) patched: BTreeMap<Addr, Span>,
    vdso: Option<Span>,
    pub(super) spin_traps: SpinTraps,
    /// The detours that count laps, by the index of their counter.
    pub(super) counted: Vec<Rc<Reroute>>,
}

impl Patches {
    pub(super) fn publish(&self, space: &Space) {
        let areas = self.areas.iter().map(|(area, _)| area);
        space.note_stub_areas(areas.clone().copied().chain(self.vdso).collect());
        let mut ranges: Vec<_> = self.patched.values().chain(areas).copied().collect();
        ranges.sort_by_key(|range| range.start);
        space.slot.patched.set(&ranges);
    }
}

impl Sites {
    pub(in crate::record::memory) fn new(
        threads: Rc<Threads>,
        journal: Rc<Journal>,
        views: Rc<Views>,
        chaos_traps: Rc<ChaosTraps>,
    ) -> Self {
        Self { threads, journal, views, chaos_traps, spaces: Table::default() }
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

    pub(in crate::record::memory) fn note_vdso(&self, space: &Space, range: Span) {
        let mut sites = self.spaces.row(space.id);
        sites.vdso = Some(range);
        sites.publish(space);
    }

    /// Returns whether it has just now patched the `syscall` at `site`, where the thread has trapped.
    pub fn reroute(&self, turn: &mut Turn, site: Addr) -> io::Result<bool> {
        let planner: Planner = &|window, site, stub, whole, busy| {
            rewrite::reroute_syscall(window, site, stub, whole, busy)
        };
        Ok(self.patch(turn, site, planner, Space::resting_places_in)?.is_some())
    }

    /// For an `rdtsc` at which the thread has trapped. If that is now patched, returns where in the
    /// stub the thread is to run it.
    pub fn reroute_time_stamp(&self, turn: &mut Turn, site: Addr) -> io::Result<Option<Addr>> {
        let thread = turn.thread();
        let traps = {
            let mut sites = self.spaces.row(thread.space().id);
            let traps = sites.traps.entry(site).or_default();
            *traps = traps.wrapping_add(1);
            *traps
        };
        if traps % TRAPS_BEFORE_REROUTING != 0
            || self.spaces.row(thread.space().id).tried.contains(&site)
            || self.has_thread_in(&thread, Span::between(site - MAX_STUB, site + MAX_STUB))
        {
            return Ok(None);
        }
        let function = self.function_around(&thread.space(), site);
        let planner: Planner = &|window, site, stub, whole, busy| {
            rewrite::reroute_time_stamp(window, site, stub, whole, function, busy)
        };
        let plan = self.patch(turn, site, planner, Space::resting_places_in)?;
        Ok(plan.and_then(|it| Some(it.recording.as_ref()?.tail.start)))
    }

    /// Where a thread leaves a stub that it spends most of a loop in, if `address` is in the tail of one.
    pub fn end_of_stub(&self, space: &Space, address: Addr) -> Option<Addr> {
        let sites = self.spaces.row(space.id);
        let has_it = |it: &&Rc<Reroute>| it.recording.iter().any(|it| it.tail.contains(address));
        sites.detours.values().find(has_it).map(|detour| detour.end)
    }

    /// The bytes that a replay has where the recording's stubs are its own.
    pub fn stubs_in_replay(&self, space: &Space) -> Vec<(Addr, u8)> {
        let mut bytes = Vec::new();
        for plan in &self.spaces.row(space.id).own_stubs {
            let length = plan.recording.as_ref().map_or(0, |it| it.code.len());
            let byte = |at: usize| plan.code.get(at).copied().unwrap_or(0);
            bytes.extend((0..length).map(|at| (plan.stub() + at as u64, byte(at))));
        }
        bytes
    }

    /// Where a thread is held after an earlier trap, no resting place has been noted.
    pub(super) fn has_thread_in(&self, thread: &Rc<Thread>, code: Span) -> bool {
        self.threads.sharers(thread).iter().filter(|it| it.id != thread.id).any(|other| {
            match &*other.undo.position() {
                Position::At(registers) => code.contains(registers.ip()),
                Position::Live => matches!(other.state(), State::Halted | State::JobStopped),
                _ => false,
            }
        })
    }

    /// See [`rewrite::function_around`].
    pub(super) fn function_around(&self, space: &Space, site: Addr) -> Option<(u64, u64)> {
        let view = self.views.at(space, site)?;
        view.object.function_around(view.offset + (site - view.range.start))
    }

    /// Reroutes a site that has not been tried yet, with the traps around it lifted meanwhile.
    pub(super) fn patch(
        &self,
        turn: &mut Halted,
        site: Addr,
        planner: Planner,
        busy: fn(&Space, Span) -> Vec<Addr>,
    ) -> io::Result<Option<Rc<Reroute>>> {
        let (thread, space) = (&turn.thread(), turn.thread().space());
        if self.spaces.row(space.id).tried.contains(&site) {
            return Ok(None);
        }
        let mut spins = Vec::new();
        if let Some(view) = self.views.at(&space, site).filter(|it| it.is_code) {
            let near = window(view.range, site);
            self.chaos_traps.remove(thread, near)?;
            spins = self.lift_spin_traps(thread, &mut self.spaces.row(space.id), near)?;
        }
        let plan = self.detour(turn, site, planner, busy)?;
        // A loop that spins usually lies beside the call in which it sleeps.
        spins.into_iter().try_for_each(|spin| self.set_spin_trap(thread, spin))?;
        Ok(plan)
    }

    /// `busy` gives the places that the jump must not cover.
    pub(super) fn detour(
        &self,
        turn: &mut Halted,
        site: Addr,
        planner: Planner,
        busy: fn(&Space, Span) -> Vec<Addr>,
    ) -> io::Result<Option<Rc<Reroute>>> {
        let (thread, space) = (&turn.thread(), turn.thread().space());
        let sites = &mut *self.spaces.row(space.id);
        let Some(view) = sites
            .tried
            .insert(site)
            .then(|| self.views.at(&space, site))
            .flatten()
            .filter(|it| it.is_code)
        else {
            return Ok(None);
        };
        let Some(area) = self.stub_area_near(turn, sites, site)? else { return Ok(None) };
        let (code, near) = (view.range, window(view.range, site));
        let read = |range| {
            let (start, mut bytes) = read(thread, range);
            sites.spin_traps.hide(start, &mut bytes);
            (start, bytes)
        };
        let (start, bytes) = read(near);
        let window = Code { start, bytes: &bytes };
        let data = LazyCell::new(|| {
            self.pointer_tables(&space, &view).map(|it| read(it).1).collect::<Vec<_>>()
        });
        let may_be_entered = |address: &Addr| {
            view.object.is_hand_written(view.offset + (site - code.start))
                || data.iter().any(|it| memmem::find(it, &address.0.to_le_bytes()).is_some())
        };
        let plan_at = |stub| {
            let mut busy = busy(&space, near);
            loop {
                let plan = planner(window, site, stub, &|| Some(read(code)), &busy)?;
                let entry = plan.covered().find(may_be_entered);
                match entry {
                    Some(entry) => busy.push(entry),
                    None => break Some(plan),
                }
            }
        };
        // A site that comes and goes must not use up room each time.
        let old = sites.own_stubs.iter().rfind(|it| it.site == site);
        let again =
            old.and_then(|old| plan_at(old.stub()).filter(|new| new.own_code() == old.own_code()));
        let is_new = again.is_none();
        let Some(plan) = again.or_else(|| plan_at(sites.areas[area].1)).map(Rc::new) else {
            return Ok(None);
        };
        self.install(thread, &plan)?;
        if is_new {
            let length = plan.own_code().len().max(plan.code.len());
            sites.areas[area].1 = plan.stub() + length.next_multiple_of(16) as u64;
            sites.origins.extend(
                plan.own_origins().iter().map(|[stub, origin]| (Addr(*stub), Addr(*origin))),
            );
            sites.own_stubs.extend(plan.recording.is_some().then(|| plan.clone()));
        }
        sites.detours.insert(plan.address, plan.clone());
        sites.patched.insert(code.start, code);
        sites.publish(&space);
        Ok(Some(plan))
    }

    fn install(&self, thread: &Thread, plan: &Reroute) -> io::Result<()> {
        let (space, traps) = (thread.space(), thread.undo.traps());
        space.memory.poke(plan.stub(), plan.own_code())?;
        if let Some((copy, opcode)) = plan.time_stamp().filter(|_| !space.has_unknown_time_stamps())
        {
            traps.note(copy, opcode);
            space.memory.poke(copy, &[HLT])?;
        }
        traps.forget(Span { start: plan.address, length: plan.jump.len() as u64 });
        traps.patches().note(&space.memory, plan.address, &plan.jump);
        traps.patches().note_origins(plan.own_origins());
        if let Some((address, off)) = plan.recording.as_ref().and_then(|it| it.switch) {
            traps.note_switch(address, off);
        }
        plan.hidden_targets().for_each(|target| space.note_hidden_entry(target));
        space.memory.poke(plan.address, &plan.jump)?;
        let detour = Detour {
            address: plan.address,
            original: Bytes(&plan.original),
            jump: Bytes(&plan.jump),
            stub: plan.stub(),
            code: Bytes(&plan.code),
            origins: Pairs::new(&plan.origins),
        };
        self.journal.log(thread, &Event::Detour(detour));
        Ok(())
    }

    /// Where the file of some code may keep pointers into it. Those to code that has been relocated
    /// are all in the file's last segment.
    fn pointer_tables(&self, space: &Space, code: &View) -> impl Iterator<Item = Span> {
        let views = self.views.reaching_past(space, &code.object, 0);
        let mut data: Vec<_> = views.iter().filter(|it| !it.is_code).map(|it| it.range).collect();
        data.sort_by_key(|range| range.start);
        let count = if code.range.start < FIXED_ADDRESSES { data.len() } else { 1 };
        data.into_iter().rev().take(count)
    }

    /// For a view that has traps.
    pub(in crate::record::memory) fn note_patched(&self, space: &Space, view: Span) {
        let mut sites = self.spaces.row(space.id);
        let known = sites.patched.entry(view.start).or_insert(view);
        known.length = known.length.max(view.length);
        sites.publish(space);
    }

    /// Comes before a call on `range`, which is to find it as it is natively: this unmaps the stubs
    /// there, and takes back their jumps. With `changes_code`, it also takes back the jumps there.
    /// No thread rests in a stub, so none is left in one.
    pub fn withdraw(&self, turn: &mut Turn, range: Span, changes_code: bool) -> io::Result<()> {
        let (thread, space) = (&turn.thread(), turn.thread().space());
        if !space.slot.patched.overlaps(range) {
            return Ok(());
        }
        let sites = &mut *self.spaces.row(space.id);
        if changes_code {
            self.lift_spin_traps(thread, sites, range)?;
        }
        let areas: Vec<_> =
            sites.areas.extract_if(.., |(area, _)| area.overlaps(range)).map(|it| it.0).collect();
        let must_go = |_: &Addr, it: &mut Rc<Reroute>| {
            (changes_code && it.moved().overlaps(range))
                || areas.iter().any(|area| area.contains(it.stub()))
        };
        for (_, detour) in sites.detours.extract_if(.., must_go) {
            self.take_back(thread, &mut sites.tried, &detour)?;
        }
        for area in areas {
            // One that has passed the baton on from a stub would go back there.
            self.threads.recall_sharers(thread);
            turn.inject(Sysno::munmap, &[area.start.0, area.length])?;
            thread.undo.traps().forget(area);
            self.journal.log(thread, &Event::Unmap(area));
            sites.origins.retain(|copy, _| !area.contains(*copy));
            sites.own_stubs.retain(|it| !area.contains(it.stub()));
        }
        sites.publish(&space);
        Ok(())
    }

    /// For an address space that runs no code meanwhile. Its sites may be rerouted again later.
    pub fn take_back_jumps(&self, thread: &Thread) -> io::Result<()> {
        let sites = &mut *self.spaces.row(thread.space().id);
        self.lift_spin_traps(thread, sites, EVERYTHING)?;
        let all = std::mem::take(&mut sites.detours);
        all.values().try_for_each(|detour| self.take_back(thread, &mut sites.tried, detour))
    }

    pub(super) fn take_back(
        &self,
        thread: &Thread,
        tried: &mut BTreeSet<Addr>,
        detour: &Reroute,
    ) -> io::Result<()> {
        tried.remove(&detour.site);
        if holds(&thread.space(), detour.address, &detour.jump) {
            self.journal.poke(thread, detour.address, &detour.original)?;
        }
        if detour.time_stamp().is_some() {
            self.threads.expect_unknown_time_stamps(thread);
        }
        Ok(())
    }

    /// For code that is about to move, where such a trap could not be told from the program's own `hlt`.
    pub fn lift_time_stamp_traps(&self, thread: &Thread, range: Span) -> io::Result<()> {
        let traps = thread.undo.traps();
        for (address, _) in traps.within(range) {
            if !traps.hide_time_stamps(address, &mut context_at(thread, address)).is_empty() {
                self.threads.expect_unknown_time_stamps(thread);
                self.journal.poke(thread, address, &[0x0f])?;
            }
        }
        Ok(())
    }

    /// For code that the kernel has just written to for the program, as through `/proc/PID/mem`.
    /// Takes back the jumps that would go round it, but for the bytes that are new.
    pub fn note_overwritten(&self, thread: &Thread, written: Span) -> io::Result<()> {
        let space = thread.space();
        let sites = &mut *self.spaces.row(space.id);
        self.lift_spin_traps(thread, sites, written)?;
        if self.views.overlapping(&space, written).iter().any(|view| view.is_code) {
            self.threads.expect_unknown_time_stamps(thread);
        }
        for (start, detour) in sites.detours.extract_if(.., |_, it| it.moved().overlaps(written)) {
            let is_untouched = holds(&space, start, &detour.jump);
            for (address, byte) in (0..).map(|at| start + at).zip(&detour.original) {
                if is_untouched || !written.contains(address) {
                    self.journal.poke(thread, address, &[*byte])?;
                }
            }
        }
        Ok(())
    }

    /// A copy of patched code has the trap too, or the jump, which from there leads astray. If that is how
    /// a thread has come to fault at `ip`, this returns the copy's address and the bytes that belong there.
    pub fn copied_patch(&self, thread: &Thread, ip: Addr) -> Option<(Addr, Vec<u8>)> {
        let space = &thread.space();
        let sites = self.spaces.row(space.id);
        let jump = sites.detours.values().find_map(|detour| {
            let copy = Addr(ip.0.wrapping_sub(detour.stub().0).wrapping_add(detour.address.0));
            (copy != detour.address && holds(space, copy, &detour.jump))
                .then(|| (copy, detour.original.clone()))
        });
        let (code, traps) = (context_at(thread, ip), thread.undo.traps());
        let is_original = |(address, _): &(Addr, _)| {
            let mut original = context_at(thread, *address);
            original == code && traps.hide_time_stamps(*address, &mut original).contains(address)
        };
        let time_stamp =
            || traps.within(EVERYTHING).into_iter().find(is_original).map(|it| it.1[0]);
        let first = || sites.spin_traps.original_of_copy(&code).or_else(time_stamp);
        jump.or_else(|| Some((ip, vec![(code[0] == HLT).then(first)??])))
    }

    /// For code that is no longer there.
    pub(in crate::record::memory) fn forget(&self, space: &Space, range: Span) {
        let (mut sites, gone) = (self.spaces.row(space.id), range.start..range.end());
        sites.spin_traps.forget(range);
        sites.tried.extract_if(gone.clone(), |_| true).for_each(drop);
        sites.traps.extract_if(gone.clone(), |_, _| true).for_each(drop);
        sites.detours.extract_if(gone.clone(), |_, _| true).for_each(drop);
        if sites.patched.extract_if(gone, |_, view| view.end() <= range.end()).count() != 0 {
            sites.publish(space);
        }
    }

    pub(in crate::record::memory) fn inherit(&self, parent: &Space, child: &Space) {
        self.spaces.copy(parent.id, child.id);
        self.spaces.row(child.id).publish(child);
    }

    pub(in crate::record::memory) fn forget_space(&self, space: &Space) {
        self.spaces.remove(space.id);
    }

    /// The index of an area within reach of `site` that has room for one more stub.
    fn stub_area_near(
        &self,
        turn: &mut Halted,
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
        turn.thread().undo.traps().patches().note_stub_area(range);
        self.journal
            .log(&turn.thread(), &Event::Map { range, protection, backing: Backing::Zeros });
        sites.areas.push((range, range.start));
        sites.publish(&turn.thread().space());
        Ok(Some(sites.areas.len() - 1))
    }
}

pub(super) fn window(code: Span, around: Addr) -> Span {
    Span::between(code.start.max(around - WINDOW), code.end().min(around + WINDOW))
}

/// It shows each `rdtsc`, and not its trap.
pub(super) fn read(thread: &Thread, range: Span) -> (Addr, Vec<u8>) {
    let mut bytes = vec![0; range.length as usize];
    let length = thread.space().memory.peek(range.start, &mut bytes);
    bytes.truncate(length);
    thread.undo.traps().hide_time_stamps(range.start, &mut bytes);
    (range.start, bytes)
}

fn context_at(thread: &Thread, address: Addr) -> [u8; CONTEXT] {
    let mut code = [0; _];
    thread.space().memory.peek(address, &mut code);
    code
}

fn holds(space: &Space, address: Addr, bytes: &[u8]) -> bool {
    let mut present = vec![0; bytes.len()];
    space.memory.peek(address, &mut present) == bytes.len() && present == bytes
}
