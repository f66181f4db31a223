//! Breakpoints and watchpoints, which together are *traps*.
//!
//! [`Traps`] is the list that the client has asked for. Traps are put into a task just before it
//! runs and taken out when it stops, so neither a checkpoint nor the client ever sees one. A
//! breakpoint is then an `int3`, and a watchpoint is in debug registers. Where either cannot be,
//! the thread runs under the executor, which checks for both in translated code.

use std::io;

use blake3::{Hash, Hasher};
use rrpage::layout::RESERVED;
use trace_format::{Addr, Event, Span};

use crate::executor::{Access, Condition, Watchpoint};
use crate::replay::{self, AddressSpace};
use crate::tracee::{Stopped, Task};

const INT3: u8 = 0xcc;

const ADDRESS_REGISTERS: usize = 4;
const DEBUG_STATUS: usize = 6;
const DEBUG_CONTROL: usize = 7;

/// The kernel refuses to watch anything higher.
const USER_SPACE_END: Addr = Addr((1 << 47) - 4096);

#[derive(Default)]
pub struct Traps {
    /// In order of address.
    breakpoints: Vec<Addr>,
    conditions: Vec<Condition>,
    watchpoints: Vec<Watchpoint>,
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
    pub const NONE: &Self =
        &Self { breakpoints: Vec::new(), conditions: Vec::new(), watchpoints: Vec::new() };

    pub fn is_empty(&self) -> bool {
        self.breakpoints.is_empty() && self.watchpoints.is_empty()
    }

    pub fn is_conditional(&self, breakpoint: Addr) -> bool {
        self.conditions.iter().any(|condition| condition.address() == breakpoint)
    }

    pub fn breakpoints(&self) -> &[Addr] {
        &self.breakpoints
    }

    pub fn conditions(&self) -> &[Condition] {
        &self.conditions
    }

    pub fn has_watchpoints(&self) -> bool {
        !self.watchpoints.is_empty()
    }

    pub fn insert_breakpoint(&mut self, address: Addr, conditions: Vec<Condition>) {
        self.conditions.retain(|other| other.address() != address);
        self.conditions.extend(conditions);
        if let Err(place) = self.breakpoints.binary_search(&address)
            && !RESERVED.contains(address)
        {
            self.breakpoints.insert(place, address);
        }
    }

    pub fn remove_breakpoint(&mut self, address: Addr) {
        self.breakpoints.retain(|other| *other != address);
        self.conditions.retain(|other| other.address() != address);
    }

    pub fn remove_watchpoint(&mut self, watchpoint: Watchpoint) {
        if let Some(place) = self.watchpoints.iter().position(|other| *other == watchpoint) {
            self.watchpoints.remove(place);
        }
    }

    /// Refuses memory that no program could have, and returns whether it took the watchpoint.
    pub fn insert_watchpoint(&mut self, watchpoint: Watchpoint) -> bool {
        let range = watchpoint.range;
        let fits = range.length > 0 && range.end() <= USER_SPACE_END && !range.overlaps(RESERVED);
        self.watchpoints.extend(fits.then_some(watchpoint));
        fits
    }

    /// Whether the watchpoints are beyond the debug registers, which are few, and cannot tell a read
    /// from a write.
    pub fn need_executor(&self) -> bool {
        self.registers().nth(ADDRESS_REGISTERS).is_some()
            || self.watchpoints.iter().any(|watchpoint| watchpoint.access == Access::Read)
    }

    /// What each debug register would watch, and for which watchpoint.
    fn registers(&self) -> impl Iterator<Item = (Span, Watchpoint)> {
        self.watchpoints.iter().flat_map(|owner| pieces(owner.range).map(|piece| (piece, *owner)))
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
    pub fn values(&self, task: Task) -> Vec<Hash> {
        self.watchpoints.iter().map(|watchpoint| value(task, watchpoint)).collect()
    }

    /// The watchpoint that a change from earlier [`Self::values`] sets off.
    pub fn changed_since(&self, values: &[Hash], task: Task) -> Option<Watchpoint> {
        let all = self.watchpoints.iter().zip(values);
        let changed = all.filter(|(it, old)| it.access != Access::Read && value(task, it) != **old);
        smallest(changed.map(|(watchpoint, _)| *watchpoint))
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
        smallest(self.watchpoints.iter().copied().filter(|watchpoint| {
            watchpoint.access != Access::Read
                && changed.iter().flatten().any(|range| range.overlaps(watchpoint.range))
        }))
    }
}

/// Breakpoints, as `int3` instructions in an address space that no checkpoint shares.
#[derive(Default)]
pub struct InsertedBreakpoints(Vec<(Addr, u8)>);

impl InsertedBreakpoints {
    /// Fails where the program could overwrite an `int3`, or the memory cannot take one.
    pub fn new(breakpoints: &[Addr], space: &AddressSpace) -> Option<Self> {
        let (mut inserted, host) = (Self::default(), space.host_to_read());
        for place in breakpoints.iter().flat_map(|address| space.places_of(*address)) {
            let mut byte = [INT3];
            if host.memory().peek(place, &mut byte) == 0 || inserted.is_at(place) {
                continue;
            }
            let is_writable = host.task().write(place, &byte).is_ok();
            if is_writable || byte == [INT3] || host.memory().poke(place, &[INT3]).is_err() {
                let _ = inserted.remove(space);
                return None;
            }
            inserted.0.push((place, byte[0]));
        }
        Some(inserted)
    }

    pub fn is_at(&self, place: Addr) -> bool {
        self.0.iter().any(|(inserted, _)| *inserted == place)
    }

    pub fn remove(self, space: &AddressSpace) -> io::Result<()> {
        self.0
            .into_iter()
            .try_for_each(|(place, byte)| space.host_to_read().memory().poke(place, &[byte]))
    }
}

/// Watchpoints while a task runs: in its debug registers until [`Self::disarm`], if they can be.
pub struct ArmedWatchpoints<'a> {
    traps: &'a Traps,
    task: Task,
    is_in_registers: bool,
    /// What each watchpoint's memory held at first, if there are several to choose between.
    values: Vec<Hash>,
}

impl<'a> ArmedWatchpoints<'a> {
    pub fn new(traps: &'a Traps, stopped: &Stopped) -> io::Result<Self> {
        let task = stopped.task();
        let values = if traps.watchpoints.len() > 1 { traps.values(task) } else { Vec::new() };
        let mut control = 0;
        if !traps.need_executor() {
            for (register, (piece, watchpoint)) in traps.registers().enumerate() {
                let access = if watchpoint.access == Access::Write { 0b01 } else { 0b11 };
                let length = [0b00, 0b01, 0b11, 0b10][piece.length.ilog2() as usize];
                stopped.set_debug_register(register, piece.start.0)?;
                control |= 1 << (2 * register) | (access | length << 2) << (16 + 4 * register);
            }
        }
        if control != 0 {
            stopped.set_debug_register(DEBUG_CONTROL, control)?;
        }
        Ok(Self { traps, task, is_in_registers: control != 0, values })
    }

    /// The watchpoints that the executor has to check.
    pub fn rest(&self) -> &'a [Watchpoint] {
        if self.is_in_registers { &[] } else { &self.traps.watchpoints }
    }

    /// Which debug registers have just gone off, a bit for each.
    pub fn status(stopped: &Stopped) -> io::Result<u8> {
        Ok(stopped.debug_register(DEBUG_STATUS)? as u8 & 0xf)
    }

    /// The watchpoint behind a [`Self::status`].
    pub fn watchpoint_for(&self, status: u8) -> Option<Watchpoint> {
        let all = self.traps.registers().enumerate();
        let hits = all.filter(|(register, _)| status >> register & 1 != 0);
        smallest(hits.map(|(_, (_, watchpoint))| watchpoint)).map(|hit| self.best_to_report(hit))
    }

    /// The watchpoint to report when an instruction has set off `hit`, and perhaps others. A stop
    /// names only one, and a client may run on if that one's value is the same, so one whose value has
    /// changed is preferred.
    pub fn best_to_report(&self, hit: Watchpoint) -> Watchpoint {
        self.traps.changed_since(&self.values, self.task).unwrap_or(hit)
    }

    pub fn disarm(&self, stopped: &Stopped) {
        if self.is_in_registers {
            let _ = stopped.set_debug_register(DEBUG_CONTROL, 0);
        }
    }
}

/// A client may go by the address of the watchpoint that a stop names. The smallest one's address
/// also lies in those that enclose it, so the client notices them all.
fn smallest(hits: impl Iterator<Item = Watchpoint>) -> Option<Watchpoint> {
    hits.min_by_key(|watchpoint| watchpoint.range.length)
}

/// A hash of its memory, up to the first page that cannot be read.
fn value(task: Task, Watchpoint { range, .. }: &Watchpoint) -> Hash {
    let (mut hasher, mut buffer) = (Hasher::new(), vec![0; range.length.min(1 << 16) as usize]);
    let mut next = range.start;
    while next < range.end() {
        let wanted = buffer.len().min((range.end() - next) as usize);
        let Ok(length @ 1..) = task.read_some(next, &mut buffer[..wanted]) else { break };
        hasher.update(&buffer[..length]);
        next = next + length as u64;
    }
    hasher.finalize()
}
