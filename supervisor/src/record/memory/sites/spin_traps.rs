//! Traps in the loops in which threads wait for each other.
//!
//! Once a point has been named in such a loop, one of its instructions becomes a `hlt`, in the trace too.
//! A thread that has to wait there then passes the baton on at once, and needs no point. Each lap costs
//! a stop, so the trap is lifted when passing the baton has stopped bringing news. While it does bring
//! news, a stub takes most laps to `rrpage` instead. Each still costs a stop in replay.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;
use trace_format::{Addr, HLT, Instruction, Registers, Span, ThreadId};

use crate::record::journal::Journal;
use crate::record::model::Thread;
use crate::record::schedule::SpinLoop;

/// How many laps may bring no news, beyond one for each thread of the group.
const MOST_IDLE_LAPS: u32 = 16;
/// A lap in which no other thread could run costs only its stop, so this many count as one.
const LONELY_LAPS_PER_LAP: u32 = 8;
/// A loop in which traps bring nothing gets one at no fewer than one in so many of its points.
const MOST_POINTS_SKIPPED: u32 = 256;
/// A trap that has brought news this often gets a stub, and one more try for it each time again.
const NEWS_FOR_STUB: u32 = 16;
/// How many laps may go through stubs before the next news.
const SPINS_PER_NEWS: u64 = 255;
/// So many bytes tell a copy of trapped code from any other `hlt`.
pub const CONTEXT: usize = 12;

/// Those of one address space.
#[derive(Clone, Default)]
pub struct SpinTraps(Vec<SpinTrap>);

#[derive(Clone)]
struct SpinTrap {
    spin: SpinLoop,
    /// The program's bytes from the trap on.
    code: [u8; CONTEXT],
    is_set: bool,
    /// What each thread saw in the word that it waits for, when it last passed the baton on.
    seen: FxHashMap<ThreadId, u64>,
    /// In lonely laps.
    idle_laps: u32,
    points_to_skip: u32,
    /// How many to skip if it is lifted again before it has brought any news.
    penalty: u32,
    news: u32,
}

/// Where a lap leads from a trap.
pub struct Lap {
    pub instruction: Instruction,
    pub waits: bool,
    /// The loop, if it is time for it to have a stub.
    pub wants_stub: Option<SpinLoop>,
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
        self.0.push(SpinTrap {
            spin,
            code,
            is_set,
            seen,
            idle_laps: 0,
            points_to_skip,
            penalty,
            news: 0,
        });
        if is_set {
            thread.undo.traps().note(address, [code[0], code[1]]);
            journal.poke(thread, address, &[HLT, code[1]])?;
        }
        Ok(is_set)
    }

    /// For a thread that has faulted with these registers.
    pub fn spring(&mut self, thread: &Thread, registers: Registers) -> Option<Lap> {
        let trap = self.0.iter_mut().find(|it| it.is_set && it.spin.address() == registers.ip())?;
        let instruction = Instruction::spin([trap.code[0], trap.code[1]], registers.eflags);
        let waits =
            registers.rip.wrapping_add(instruction.length()) == trap.spin.site.next_in_lap.0;
        let word = trap.spin.awaited_word(&thread.space().memory, registers);
        let before =
            if waits { trap.seen.insert(thread.id, word) } else { trap.seen.remove(&thread.id) };
        let is_lonely = waits && !thread.group().baton.has_waiters();
        trap.idle_laps += if is_lonely { 1 } else { LONELY_LAPS_PER_LAP };
        let is_news = before.is_some_and(|before| before != word);
        if is_news {
            (trap.idle_laps, trap.penalty, trap.news) = (0, 0, trap.news.wrapping_add(1));
            thread.space().slot.laps.spins_allowed.store(SPINS_PER_NEWS, Relaxed);
        }
        let wants_stub = (is_news && trap.news.is_multiple_of(NEWS_FOR_STUB)).then_some(trap.spin);
        Some(Lap { instruction, waits, wants_stub })
    }

    /// The instructions whose traps are no longer worth their stops, in a group with so many `members`.
    pub fn give_up_idle(&mut self, members: u32) -> Vec<Span> {
        let is_idle = |it: &&mut SpinTrap| {
            it.is_set && it.idle_laps / LONELY_LAPS_PER_LAP > MOST_IDLE_LAPS + members
        };
        let idle = self.0.iter_mut().filter(is_idle).map(|trap| {
            trap.points_to_skip = trap.penalty;
            trap.penalty = (2 * trap.penalty).clamp(1, MOST_POINTS_SKIPPED);
            trap.spin.instruction()
        });
        idle.collect()
    }

    /// For code that is about to be read or changed, or that has just been written to. Returns the
    /// loops that had traps.
    pub fn lift(
        &mut self,
        journal: &Journal,
        thread: &Thread,
        range: Span,
    ) -> io::Result<Vec<SpinLoop>> {
        let is_there = |it: &&mut SpinTrap| it.is_set && range.overlaps(it.spin.instruction());
        let there = self.0.iter_mut().filter(is_there);
        there.map(|trap| trap.lift(journal, thread).map(|()| trap.spin)).collect()
    }

    /// Puts the program's own bytes back in some code that was read at `start`.
    pub fn hide(&self, start: Addr, code: &mut [u8]) {
        for trap in self.0.iter().filter(|it| it.is_set) {
            let place = code.get_mut(trap.spin.address().0.wrapping_sub(start.0) as usize);
            place.into_iter().for_each(|byte| *byte = trap.code[0]);
        }
    }

    /// If the code at `ip` is a copy of a trapped instruction, the byte that belongs there.
    pub fn original_of_copy(&self, code: &[u8; CONTEXT]) -> Option<u8> {
        self.0.iter().find(|it| code[1..] == it.code[1..]).map(|it| it.code[0])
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
