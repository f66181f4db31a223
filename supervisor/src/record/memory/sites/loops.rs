//! Patches the loops in which points have been named, so that later ones are cheap or not needed.

use std::io;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use iced_x86::Instruction;
use rrpage::record::Laps;
use trace_format::{Addr, Registers, Span};

use super::owner::{Patches, Planner, Sites, read, window};
use super::spin_traps::Lap;
use crate::record::call::UNMOVED;
use crate::record::model::{AtRest, Space, Thread, Turn};
use crate::record::schedule::{SpinLoop, spins_at};
use crate::rewrite::{self, Code};
use crate::tracee::unfiltered;

/// Each try may have to read all of a file's code.
const MOST_LAP_SITES_TRIED: usize = 3;
/// Searching more code for the branches that lead under a jump would be a long pause itself.
const MOST_CODE_SEARCHED: u64 = 16 << 20;
/// No instructions that one jump replaces are longer together.
const LONGEST_RUN: u64 = 19;

impl Sites {
    pub fn trap_spin_loop(&self, turn: &Turn<AtRest>, spin: SpinLoop) -> io::Result<()> {
        self.set_spin_trap(&turn.thread(), spin)
    }

    /// The thread must not have passed the place since its last stop.
    pub(super) fn set_spin_trap(&self, thread: &Thread, spin: SpinLoop) -> io::Result<()> {
        let space = thread.space();
        let sites = &mut *self.spaces.row(space.id);
        let is_moved = sites.detours.values().any(|it| it.moved().contains(spin.address()));
        if let Some(view) = self.views.at(&space, spin.address()).filter(|it| it.is_code)
            && !is_moved
            && sites.spin_traps.set(&self.journal, thread, spin)?
        {
            sites.patched.insert(view.range.start, view.range);
            sites.publish(&space);
        }
        Ok(())
    }

    /// If the thread has faulted at the trap of a loop in which it spins, where it is to go on.
    pub fn spring_spin_trap(&self, thread: &Thread, registers: Registers) -> Option<Lap> {
        self.spaces.row(thread.space().id).spin_traps.spring(thread, registers)
    }

    pub fn lift_idle_spin_traps(&self, turn: &Turn<AtRest>) -> io::Result<()> {
        let thread = &turn.thread();
        let sites = &mut *self.spaces.row(thread.space().id);
        let idle = sites.spin_traps.give_up_idle(thread.group().members.load(Relaxed));
        idle.into_iter().try_for_each(|trap| self.lift_spin_traps(thread, sites, trap).map(drop))
    }

    /// A stub that stands in for a trap goes with it. Returns the loops that had traps.
    pub(super) fn lift_spin_traps(
        &self,
        thread: &Thread,
        sites: &mut Patches,
        range: Span,
    ) -> io::Result<Vec<SpinLoop>> {
        let lifted = sites.spin_traps.lift(&self.journal, thread, range)?;
        if !lifted.is_empty() {
            let was_lifted = |site| lifted.iter().any(|spin| spin.address() == site);
            for (_, detour) in sites.detours.extract_if(.., |_, it| was_lifted(it.site)) {
                self.take_back(thread, &mut sites.tried, &detour)?;
            }
        }
        Ok(lifted)
    }

    /// Gives a loop that has a trap a stub too, if there is room for the jump.
    pub fn reroute_spin(&self, turn: &mut Turn<AtRest>, spin: SpinLoop) -> io::Result<()> {
        let (thread, space) = (&turn.thread(), turn.thread().space());
        let (site, approach) = (spin.address(), spin.site.approach);
        let is_free = {
            let sites = self.spaces.row(space.id);
            sites.spin_traps.has_one_in(spin.instruction())
                && !sites.spin_traps.has_one_in(approach)
                && !sites.detours.values().any(|it| it.moved().overlaps(approach))
        };
        // Other threads rest in such a loop, so only the places where they are now have to be spared.
        let inside = Span::between(approach.start + 1, approach.end());
        if !is_free
            || !may_have_own_stubs(thread)
            || self.has_thread_in(thread, inside)
            || inside.contains(turn.registers()?.ip())
        {
            return Ok(());
        }
        let function = self.function_around(&space, approach.start);
        let planner: Planner = &|window, _, stub, whole, busy| {
            rewrite::reroute_spin(window, spin.site, stub, whole, function, busy)
        };
        self.detour(turn, site, planner, Space::hidden_entries_in).map(drop)
    }

    /// The index of the counter of the site at `address`, if that counts laps.
    pub fn lap_counter_at(&self, space: &Space, address: Addr) -> Option<usize> {
        let sites = self.spaces.row(space.id);
        let present = sites.detours.get(&address)?;
        sites.counted.iter().position(|it| Rc::ptr_eq(it, present))
    }

    /// Where a thread at `ip` must go first, so that its loop can get a counted site.
    pub fn way_out_of_lap_sites(&self, thread: &Thread, ip: Addr) -> Option<Addr> {
        let view = self.views.at(&thread.space(), ip).filter(|it| it.is_code)?;
        rewrite::way_out_of_lap_sites(&likely_path(thread, window(view.range, ip), ip))
            .filter(|_| may_have_own_stubs(thread))
    }

    /// Finds or makes a counted site on the way that a thread is about to take.
    pub fn count_laps(&self, turn: &mut Turn<AtRest>) -> io::Result<Option<Addr>> {
        let (thread, space, registers) = (turn.thread(), turn.thread().space(), turn.registers()?);
        let (ip, index) = (registers.ip(), self.spaces.row(space.id).counted.len());
        let Some(view) = self.views.at(&space, ip).filter(|it| it.is_code) else { return Ok(None) };
        let near = window(view.range, ip);
        if self.spaces.row(space.id).spin_traps.has_one_in(near) {
            return Ok(None);
        }
        let path = likely_path(&thread, near, ip);
        let mut ahead = path.iter().map(|it| Addr(it.ip()));
        let known = ahead.find(|address| self.lap_counter_at(&space, *address).is_some());
        if known.is_some()
            || index == Laps::SITES
            || registers.orig_rax != UNMOVED
            || !may_have_own_stubs(&thread)
        {
            return Ok(known);
        }
        let is_free = |site: &Addr| {
            let (sites, room) =
                (self.spaces.row(space.id), Span { start: *site, length: LONGEST_RUN });
            // A jump would hide from the scheduler that a loop only spins.
            !sites.tried.contains(site)
                && !spins_at(&space.memory, *site)
                && !sites.detours.values().any(|it| it.moved().overlaps(room))
                && !self.has_thread_in(&thread, Span::between(*site + 1, room.end()))
        };
        // It does not matter where the loop has been interrupted before, unless a handler may return there.
        let sites = rewrite::lap_sites(&path, &[space.hidden_entries_in(near), vec![ip]].concat());
        for site in sites.into_iter().filter(is_free).take(MOST_LAP_SITES_TRIED) {
            let function = self.function_around(&space, site);
            let planner: Planner = &|window, site, stub, whole, busy| {
                rewrite::reroute_lap(
                    window,
                    site,
                    stub,
                    || (view.range.length <= MOST_CODE_SEARCHED).then(whole)?,
                    function,
                    &[busy, &[ip]].concat(),
                    Laps::counter(index),
                )
            };
            if let Some(plan) = self.patch(turn, site, planner, Space::hidden_entries_in)? {
                self.spaces.row(space.id).counted.push(plan);
                return Ok(Some(site));
            }
        }
        Ok(None)
    }
}

fn likely_path(thread: &Thread, near: Span, ip: Addr) -> Vec<Instruction> {
    let (start, bytes) = read(thread, near);
    rewrite::likely_path(Code { start, bytes: &bytes }, ip)
}

/// These are not safe in parallel. After an attach the program outlives a tracer that is killed, which
/// could not switch them off.
fn may_have_own_stubs(thread: &Thread) -> bool {
    !thread.is_traced() && !unfiltered::is_chosen()
}
