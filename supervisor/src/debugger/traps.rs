//! Breakpoints, watchpoints and [`Catches`], which together are *traps*.
//!
//! This is the list that the client has asked for. `arming.rs` puts it into a running task.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::PathBuf;

use blake3::{Hash, Hasher};
use linux_raw_sys::general::PROT_WRITE;
use rrpage::layout::RESERVED;
use trace_format::{Addr, Event, Span};

use super::catches::Catches;
use super::inspect::read_memory;
use crate::executor::{Access, Condition, Watchpoint};
use crate::procfs::maps;
use crate::replay::{self, AddressSpace};
use crate::tracee::Task;

pub const ADDRESS_REGISTERS: usize = 4;

/// The kernel refuses to watch anything higher.
pub const USER_SPACE_END: Addr = Addr((1 << 47) - 4096);

/// The aligned bytes around a breakpoint, by which its code is known again.
type Surroundings = [u8; 64];

#[derive(Clone, Default)]
pub struct Traps {
    /// In order of address.
    breakpoints: Vec<Addr>,
    conditions: Vec<Condition>,
    /// The code that each breakpoint was first put into. Other code may lie there at other moments,
    /// also when the client takes the breakpoint out and puts it back, so this outlasts it.
    code: BTreeMap<Addr, Surroundings>,
    watchpoints: Vec<Watchpoint>,
    /// The parts of watchpoints whose memory may also be mapped elsewhere.
    shared: Vec<SharedPart>,
    /// Those of `watchpoints` that are on another view of the client's, each with the client's.
    views: Vec<(Watchpoint, Watchpoint)>,
    pub catches: Catches,
    /// It is set once the program has been found to read its own code.
    pub forbids_int3: bool,
}

#[derive(Clone)]
struct SharedPart {
    owner: Watchpoint,
    /// The name of the object's file in a task's list of mappings.
    file: PathBuf,
    /// The watched offsets in that file.
    offsets: Span,
}

fn surroundings(address: Addr, space: &AddressSpace) -> Option<Surroundings> {
    let mut code = [0; size_of::<Surroundings>()];
    (read_memory(space, address - address.0 % code.len() as u64, &mut code) > 0).then_some(code)
}

/// The part of `inner` that lies in `outer`, moved so that the start of `outer` comes to be `to`.
fn translate(inner: Span, outer: Span, to: Addr) -> Option<Span> {
    let part = Span::between(inner.start.max(outer.start), inner.end().min(outer.end()));
    (part.length > 0).then(|| Span { start: to + (part.start - outer.start), ..part })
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
    pub const NONE: &Self = &Self {
        breakpoints: Vec::new(),
        conditions: Vec::new(),
        code: BTreeMap::new(),
        watchpoints: Vec::new(),
        shared: Vec::new(),
        views: Vec::new(),
        catches: Catches::NONE,
        forbids_int3: false,
    };

    /// Whether there is no breakpoint and no watchpoint.
    pub fn is_empty(&self) -> bool {
        self.breakpoints.is_empty() && self.watchpoints.is_empty()
    }

    /// Removes the breakpoints and the watchpoints.
    pub fn clear(&mut self) {
        let catches = std::mem::take(&mut self.catches);
        *self = Self { catches, forbids_int3: self.forbids_int3, ..Self::default() };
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

    pub fn watchpoints(&self) -> &[Watchpoint] {
        &self.watchpoints
    }

    pub fn has_watchpoints(&self) -> bool {
        !self.watchpoints.is_empty()
    }

    pub fn insert_breakpoint(
        &mut self,
        address: Addr,
        conditions: Vec<Condition>,
        space: &AddressSpace,
    ) {
        self.conditions.retain(|other| other.address() != address);
        self.conditions.extend(conditions);
        if let Entry::Vacant(room) = self.code.entry(address) {
            surroundings(address, space).map(|code| room.insert(code));
        }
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

    /// In other code than it was meant for, an `int3` might land inside an instruction, or in data.
    pub fn allows_int3(&self, breakpoint: Addr, space: &AddressSpace) -> bool {
        !self.forbids_int3
            && self
                .code
                .get(&breakpoint)
                .is_some_and(|code| Some(*code) == surroundings(breakpoint, space))
    }

    pub fn remove_watchpoint(&mut self, watchpoint: Watchpoint) {
        if let Some(place) = self.watchpoints.iter().position(|other| *other == watchpoint) {
            self.watchpoints.remove(place);
        }
        self.shared.retain(|part| self.watchpoints.contains(&part.owner));
    }

    /// Refuses memory that no program could have, and returns whether it took the watchpoint.
    pub fn insert_watchpoint(&mut self, watchpoint: Watchpoint, task: Task) -> bool {
        let range = watchpoint.range;
        if range.length == 0 || range.end() > USER_SPACE_END || range.overlaps(RESERVED) {
            return false;
        }
        self.watchpoints.push(watchpoint);
        // A private view follows its file until it is written to.
        let follows_file =
            |it: &maps::Mapping| it.inode != 0 && (it.shared || it.protection & PROT_WRITE == 0);
        for mapping in maps::read(task).into_iter().flatten().filter(follows_file) {
            if let Some(offsets) = translate(range, mapping.range, Addr(mapping.offset)) {
                self.shared.push(SharedPart { owner: watchpoint, file: mapping.name, offsets });
            }
        }
        true
    }

    /// Whether watched memory may be reached through other addresses, which any change to the
    /// mappings can add or remove.
    pub fn watches_shared_memory(&self) -> bool {
        !self.shared.is_empty()
    }

    /// These traps, and a watchpoint on each other view that a task has of watched memory.
    pub fn with_other_views(&self, task: Task) -> Self {
        let mut all = self.clone();
        for mapping in maps::read(task).into_iter().flatten().filter(|mapping| mapping.shared) {
            let offsets = Span { start: Addr(mapping.offset), ..mapping.range };
            for part in self.shared.iter().filter(|part| part.file == mapping.name) {
                if let Some(range) = translate(part.offsets, offsets, mapping.range.start)
                    && !range.overlaps(part.owner.range)
                {
                    all.watchpoints.push(Watchpoint { range, ..part.owner });
                    all.views.push((Watchpoint { range, ..part.owner }, part.owner));
                }
            }
        }
        all
    }

    /// The client's watchpoint that `hit` is, or is another view of.
    pub fn owner_of(&self, hit: Watchpoint) -> Watchpoint {
        self.views.iter().find(|(view, _)| *view == hit).map_or(hit, |(_, owner)| *owner)
    }

    /// A client may go by the address of the watchpoint that a stop names. The smallest one's address
    /// also lies in those that enclose it, so the client notices them all.
    pub fn one_to_report(&self, hits: impl Iterator<Item = Watchpoint>) -> Option<Watchpoint> {
        hits.map(|hit| self.owner_of(hit)).min_by_key(|watchpoint| watchpoint.range.length)
    }

    /// Whether the watchpoints are beyond the debug registers, which are few, and cannot tell a read
    /// from a write.
    pub fn need_executor(&self) -> bool {
        self.registers().nth(ADDRESS_REGISTERS).is_some()
            || self.watchpoints.iter().any(|watchpoint| watchpoint.access == Access::Read)
    }

    /// What each debug register would watch, and for which watchpoint.
    pub fn registers(&self) -> impl Iterator<Item = (Span, Watchpoint)> {
        self.watchpoints.iter().flat_map(|owner| pieces(owner.range).map(|piece| (piece, *owner)))
    }

    /// Whether an effect involves memory that has a trap in it.
    pub fn are_touched_by(&self, event: &Event) -> bool {
        self.watches_shared_memory() && replay::changes_mappings(event)
            || !self.is_empty()
                && replay::ranges(event).into_iter().flatten().any(|range| {
                    self.breakpoints.iter().any(|address| range.contains(*address))
                        || self
                            .watchpoints
                            .iter()
                            .any(|watchpoint| watchpoint.range.overlaps(range))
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
        self.one_to_report(changed.map(|(watchpoint, _)| *watchpoint))
    }

    /// The watchpoint that an effect sets off, by changing its memory.
    pub fn changed_by(&self, event: &Event) -> Option<Watchpoint> {
        let changed = match *event {
            Event::Input { .. }
            | Event::Output { .. }
            | Event::Protect { .. }
            | Event::Detour(_) => return None,
            Event::Remap { from, to, .. } if from.start == to.start => {
                let (old, new) = (from.end(), to.end());
                [Some(Span::between(old.min(new), old.max(new))), None]
            }
            _ => replay::ranges(event),
        };
        self.one_to_report(self.watchpoints.iter().copied().filter(|watchpoint| {
            watchpoint.access != Access::Read
                && (self.owner_of(*watchpoint) == *watchpoint || !replay::changes_mappings(event))
                && changed.iter().flatten().any(|range| range.overlaps(watchpoint.range))
        }))
    }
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
