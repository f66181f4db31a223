//! Breakpoints and watchpoints. They are in a task only while it runs, so no checkpoint has them.

use std::io;

use rrpage::layout::RESERVED;
use trace_format::{Addr, Event, Span};

use super::{Access, Watchpoint};
use crate::replay::{self, Space};
use crate::tracee::Task;

const INT3: u8 = 0xcc;

const ADDRESS_REGISTERS: usize = 4;
const DEBUG_STATUS: usize = 6;
const DEBUG_CONTROL: usize = 7;

/// The kernel refuses to watch anything higher.
const USER_SPACE_END: Addr = Addr((1 << 47) - 4096);

#[derive(Default)]
pub struct Traps {
    pub breakpoints: Vec<Addr>,
    pub watchpoints: Vec<Watchpoint>,
}

/// The aligned pieces of 1, 2, 4 or 8 bytes that debug registers take.
fn pieces(range: Span) -> impl Iterator<Item = Span> {
    let mut start = range.start;
    std::iter::from_fn(move || {
        let fits = |length: &u64| start.0.is_multiple_of(*length) && *length <= range.end() - start;
        let piece = Span { start, length: [8, 4, 2, 1].into_iter().find(fits)? };
        start = piece.end();
        Some(piece)
    })
}

impl Traps {
    pub const NONE: &Self = &Self { breakpoints: Vec::new(), watchpoints: Vec::new() };

    pub fn is_empty(&self) -> bool {
        self.breakpoints.is_empty() && self.watchpoints.is_empty()
    }

    /// Says whether the debug registers can take it.
    pub fn add_watchpoint(&mut self, watchpoint: Watchpoint) -> bool {
        let range = watchpoint.range;
        let needed = self.registers().count() + pieces(range).take(ADDRESS_REGISTERS + 1).count();
        let fits = needed <= ADDRESS_REGISTERS
            && range.end() <= USER_SPACE_END
            && !range.overlaps(RESERVED);
        self.watchpoints.extend(fits.then_some(watchpoint));
        fits
    }

    /// What each debug register watches, and for which of the watchpoints.
    fn registers(&self) -> impl Iterator<Item = (Span, usize)> {
        let all = self.watchpoints.iter().enumerate();
        all.flat_map(|(owner, watchpoint)| pieces(watchpoint.range).map(move |it| (it, owner)))
    }

    /// Whether an effect involves memory that has a trap in it.
    pub fn are_touched_by(&self, event: &Event) -> bool {
        !self.is_empty()
            && replay::ranges(event).into_iter().flatten().any(|range| {
                self.breakpoints.iter().any(|address| range.contains(*address))
                    || self.watchpoints.iter().any(|watchpoint| watchpoint.range.overlaps(range))
            })
    }

    /// What each watchpoint's memory holds.
    pub fn values(&self, task: Task) -> Vec<Vec<u8>> {
        self.watchpoints.iter().map(|watchpoint| value(task, watchpoint)).collect()
    }

    /// The watchpoint that a change of [`Self::values`] sets off.
    pub fn changed_between(&self, before: &[Vec<u8>], after: &[Vec<u8>]) -> Option<Watchpoint> {
        let mut all = self.watchpoints.iter().zip(before.iter().zip(after));
        let changed =
            all.find(|(it, (before, after))| it.access != Access::Read && before != after);
        changed.map(|(watchpoint, _)| *watchpoint)
    }

    /// The watchpoint that an effect sets off, by changing its memory.
    pub fn changed_by(&self, event: &Event) -> Option<Watchpoint> {
        let changed = match *event {
            Event::Output { .. } | Event::Protect { .. } | Event::Detour(_) => return None,
            Event::Remap { from, to, .. } if from.start == to.start => {
                let (old, new) = (from.end(), to.end());
                [Some(Span::between(old.min(new), old.max(new))), None]
            }
            _ => replay::ranges(event),
        };
        self.watchpoints.iter().copied().find(|watchpoint| {
            watchpoint.access != Access::Read
                && changed.iter().flatten().any(|range| range.overlaps(watchpoint.range))
        })
    }
}

/// Breakpoints, as `int3` instructions in an address space that no checkpoint shares.
#[derive(Default)]
pub struct Planted(Vec<(Addr, u8)>);

impl Planted {
    /// Fails where the program could overwrite an `int3`, or the memory cannot take one.
    pub fn new(breakpoints: &[Addr], space: &Space) -> Option<Self> {
        let (mut planted, host) = (Self::default(), space.view());
        for place in breakpoints.iter().flat_map(|address| space.places_of(*address)) {
            let mut byte = [INT3];
            if host.memory.peek(place, &mut byte) == 0 || planted.is_at(place) {
                continue;
            }
            let is_writable = host.task().write(place, &byte).is_ok();
            if is_writable || byte == [INT3] || host.memory.poke(place, &[INT3]).is_err() {
                let _ = planted.remove(space);
                return None;
            }
            planted.0.push((place, byte[0]));
        }
        Some(planted)
    }

    pub fn is_at(&self, place: Addr) -> bool {
        self.0.iter().any(|(planted, _)| *planted == place)
    }

    pub fn remove(self, space: &Space) -> io::Result<()> {
        self.0.into_iter().try_for_each(|(place, byte)| space.view().memory.poke(place, &[byte]))
    }
}

/// Watchpoints, in a task's debug registers until this is dropped.
pub struct Armed<'a> {
    traps: &'a Traps,
    task: Task,
    /// What each watchpoint's memory held at first.
    values: Vec<Vec<u8>>,
}

impl<'a> Armed<'a> {
    pub fn new(traps: &'a Traps, task: Task) -> io::Result<Self> {
        let values = traps.values(task);
        let mut control = 0;
        for (register, (piece, owner)) in traps.registers().enumerate() {
            let access = if traps.watchpoints[owner].access == Access::Write { 0b01 } else { 0b11 };
            let length = [0b00, 0b01, 0b11, 0b10][piece.length.ilog2() as usize];
            task.set_debug_register(register, piece.start.0)?;
            control |= 1 << (2 * register) | (access | length << 2) << (16 + 4 * register);
        }
        if control != 0 {
            task.set_debug_register(DEBUG_CONTROL, control)?;
        }
        Ok(Self { traps, task, values })
    }

    /// Which debug registers have just gone off, a bit for each.
    pub fn status(&self) -> io::Result<u8> {
        Ok(self.task.debug_register(DEBUG_STATUS)? as u8 & 0xf)
    }

    /// The watchpoint behind a [`Self::status`]. The CPU cannot watch for reads alone, so an access
    /// that changed the value is taken not to be one.
    pub fn culprit(&self, status: u8) -> Option<Watchpoint> {
        let owners = self.traps.registers().enumerate();
        owners.filter(|(register, _)| status >> register & 1 != 0).find_map(|(_, (_, owner))| {
            let watchpoint = self.traps.watchpoints[owner];
            let is_unchanged = || value(self.task, &watchpoint) == self.values[owner];
            (watchpoint.access != Access::Read || is_unchanged()).then_some(watchpoint)
        })
    }
}

impl Drop for Armed<'_> {
    fn drop(&mut self) {
        if !self.traps.watchpoints.is_empty() {
            let _ = self.task.set_debug_register(DEBUG_CONTROL, 0);
        }
    }
}

fn value(task: Task, watchpoint: &Watchpoint) -> Vec<u8> {
    let mut bytes = vec![0; watchpoint.range.length as usize];
    let _ = task.read_some(watchpoint.range.start, &mut bytes);
    bytes
}
