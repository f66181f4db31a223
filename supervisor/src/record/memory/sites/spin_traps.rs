//! Traps in the loops in which threads wait for each other.
//!
//! Once a point has been named in such a loop, one of its instructions becomes a `hlt`, in the trace too.
//! A thread that has to wait there then passes the baton on at once, and needs no point. Each lap costs
//! a stop, so the trap is lifted when passing the baton has stopped bringing news.

use std::io;

use rustc_hash::FxHashMap;
use trace_format::{Addr, HLT, Registers, Span, ThreadId};

use crate::record::journal::Journal;
use crate::record::model::Thread;
use crate::record::schedule::SpinLoop;

/// How many laps may bring no news, beyond one for each thread of the group.
const MOST_IDLE_LAPS: u32 = 16;
/// A lap in which no other thread could run costs only its stop, so this many count as one.
const LONELY_LAPS_PER_LAP: u32 = 8;
/// A loop in which traps bring nothing gets one at no fewer than one in so many of its points.
const MOST_POINTS_SKIPPED: u32 = 256;

/// Those of one address space.
#[derive(Clone, Default)]
pub struct SpinTraps(Vec<SpinTrap>);

#[derive(Clone)]
struct SpinTrap {
    spin: SpinLoop,
    /// The program's bytes from the trap on. They tell a copy of this code from any other `hlt`.
    code: [u8; 12],
    is_set: bool,
    /// What each thread saw in the word that it waits for, when it last passed the baton on.
    seen: FxHashMap<ThreadId, u64>,
    /// In lonely laps.
    idle_laps: u32,
    points_to_skip: u32,
    /// How many to skip if it is lifted again before it has brought any news.
    penalty: u32,
}

/// Where a lap leads from a trap.
pub struct Lap {
    pub next: Addr,
    pub waits: bool,
}

impl SpinTraps {
    /// For a thread at rest. Returns whether the loop now has a trap.
    pub fn set(&mut self, journal: &Journal, thread: &Thread, spin: SpinLoop) -> io::Result<bool> {
        let (address, mut code) = (spin.address(), [0; _]);
        if thread.space().memory.peek(address, &mut code) != code.len() {
            return Ok(false);
        }
        let old = self.0.extract_if(.., |it| it.spin.address() == address).last();
        let (skips, penalty) = old.map_or((0, 0), |it| (it.points_to_skip, it.penalty));
        let (is_set, points_to_skip, seen) = (skips == 0, skips.saturating_sub(1), <_>::default());
        self.0.push(SpinTrap { spin, code, is_set, seen, idle_laps: 0, points_to_skip, penalty });
        if is_set {
            thread.undo.traps().note(address, [code[0], code[1]]);
            journal.poke(thread, address, &[HLT, code[1]])?;
        }
        Ok(is_set)
    }

    /// For a thread that has faulted with these registers.
    pub fn spring(&mut self, thread: &Thread, registers: Registers) -> Option<Lap> {
        let trap = self.0.iter_mut().find(|it| it.is_set && it.spin.address() == registers.ip())?;
        let (next, waits) = trap.spin.step(&registers);
        let word = trap.spin.awaited_word(&thread.space().memory, registers);
        let before =
            if waits { trap.seen.insert(thread.id, word) } else { trap.seen.remove(&thread.id) };
        let is_lonely = waits && !thread.group().baton.has_waiters();
        trap.idle_laps += if is_lonely { 1 } else { LONELY_LAPS_PER_LAP };
        if before.is_some_and(|before| before != word) {
            (trap.idle_laps, trap.penalty) = (0, 0);
        }
        Some(Lap { next, waits })
    }

    /// For a thread at rest, whose group has so many `members`.
    pub fn lift_idle(
        &mut self,
        journal: &Journal,
        thread: &Thread,
        members: u32,
    ) -> io::Result<()> {
        let is_idle = |it: &&mut SpinTrap| {
            it.is_set && it.idle_laps / LONELY_LAPS_PER_LAP > MOST_IDLE_LAPS + members
        };
        self.0.iter_mut().filter(is_idle).try_for_each(|trap| {
            trap.points_to_skip = trap.penalty;
            trap.penalty = (2 * trap.penalty).clamp(1, MOST_POINTS_SKIPPED);
            trap.lift(journal, thread)
        })
    }

    /// For code that is about to be read or changed, or that has just been written to.
    pub fn lift(&mut self, journal: &Journal, thread: &Thread, range: Span) -> io::Result<()> {
        let is_there = |it: &&mut SpinTrap| it.is_set && range.overlaps(it.spin.instruction());
        self.0.iter_mut().filter(is_there).try_for_each(|trap| trap.lift(journal, thread))
    }

    /// If the code at `ip` is a copy of a trapped instruction, the byte that belongs there.
    pub fn original_of_copy(&self, thread: &Thread, ip: Addr) -> Option<u8> {
        let mut code = [0; 12];
        thread.space().memory.peek(ip, &mut code);
        let is_copy = |it: &&SpinTrap| code[0] == HLT && code[1..] == it.code[1..];
        self.0.iter().find(is_copy).map(|it| it.code[0])
    }

    pub fn has_one_in(&self, range: Span) -> bool {
        self.0.iter().any(|it| it.is_set && range.contains(it.spin.address()))
    }

    /// For code that is no longer there.
    pub fn forget(&mut self, range: Span) {
        self.0.retain(|it| !range.contains(it.spin.address()));
    }
}

impl SpinTrap {
    fn lift(&mut self, journal: &Journal, thread: &Thread) -> io::Result<()> {
        let (address, mut present) = (self.spin.address(), [0]);
        self.is_set = false;
        thread.space().memory.peek(address, &mut present);
        if present == [HLT] { journal.poke(thread, address, &self.code[..1]) } else { Ok(()) }
    }
}
