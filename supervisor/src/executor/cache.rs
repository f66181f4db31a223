//! The supervisor's picture of one address space's code cache. Changes to the cache itself are
//! queued here, and reach the task in one call before it next runs.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::io;
use std::sync::Arc;

use linux_raw_sys::general::{
    MAP_ANONYMOUS, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, PROT_EXEC, PROT_READ, PROT_WRITE,
};
use syscalls::Sysno;
use trace_format::{Addr, PAGE_SIZE, Span};

use super::assembler::{INT3, jump};
use super::block::{Block, Ip, Mark, Role, State, Trap};
use super::condition::{self, Condition};
use super::emit::{self, Counted, Hooks, LOOKUP_REGISTERS, Link, Skip, Translation};
use super::layout::{self, BLOCKS, MAX_BLOCK_BYTES, MAX_BLOCK_INSTRUCTIONS, MISS, ONE_OFF, TABLE};
use super::path::{Kind, Path};
use super::probe::Probe;
use super::request::{Breakpoints, Request};
use super::source::{Executable, MAX_INSTRUCTION_LENGTH, Source};
use super::watch::{self, Access, Watchpoint};
use super::x87;
use crate::procfs::maps;
use crate::sys::scatter;
use crate::tracee::{Memory, Stopped, Task};

/// How many blocks one stop translates. A stop costs about as much as a few blocks do.
const BLOCKS_AT_ONCE: usize = 8;

#[derive(Clone, Default)]
pub struct Cache {
    mapped: bool,
    /// In order of their place in the cache. Retired ones stay until it is emptied.
    blocks: Vec<Arc<Block>>,
    one_off: Option<Arc<Block>>,
    entries: HashMap<Addr, Entry>,
    /// Pages of the program, each with the index of a block that was made from it.
    pages: BTreeSet<(Addr, usize)>,
    /// Addresses that have no block yet, each with a link that leads there.
    waiting: BTreeSet<(Addr, Addr)>,
    /// The table of indirect targets, where it is not empty.
    table: HashMap<u16, Addr>,
    /// Some of the executable mappings: those that have not changed since they were listed.
    executable: Vec<Executable>,
    hooks: Hooks,
    probe_routine: Vec<u8>,
    /// The conditions that have been compiled, and the routine for each of their addresses.
    conditions: Vec<Condition>,
    routines: HashMap<Addr, Addr>,
    /// The watchpoints that the tables in the task hold.
    watchpoints: Vec<Watchpoint>,
    has_x87_code: bool,
    counted: Option<Counted>,
    /// Their count, once somebody has asked for one.
    pub branches: Option<u64>,
    pieces: Vec<scatter::Piece>,
    piece_bytes: Vec<u8>,
}

/// How branches reach an address of the program. They always go to its first block, whose entry
/// jumps on to the current one, so that retiring a block need not find them.
#[derive(Clone, Copy)]
struct Entry {
    direct: Addr,
    indirect: Addr,
    /// [`Translation::wrong_target`], until the block is in the table.
    unlisted: Option<Addr>,
    current: Option<usize>,
}

impl Cache {
    /// Makes sure that the cache exists, has room, and has the hooks that `request` asks for.
    pub fn prepare(&mut self, task: &mut Stopped, request: &Request) -> io::Result<()> {
        let room = BLOCKS.end() - self.next_place();
        if !self.mapped || room < (BLOCKS_AT_ONCE as u64 + 1) * MAX_BLOCK_BYTES {
            self.start_afresh(task)?;
            self.set_hooks(request);
        }
        Ok(())
    }

    fn start_afresh(&mut self, task: &mut Stopped) -> io::Result<()> {
        *self = Self { counted: self.counted, branches: self.branches, ..Self::default() };
        let protection = PROT_READ | PROT_WRITE | PROT_EXEC;
        let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE;
        let Span { start, length } = layout::ALL;
        task.inject(Sysno::mmap, &[start.0, length, protection.into(), flags.into(), u64::MAX, 0])?;
        self.mapped = true;
        self.write(MISS, &[INT3]);
        Ok(())
    }

    pub fn count_from(&mut self, counted: Counted, count: u64) {
        self.branches = Some(count);
        let old = self.counted.replace(counted);
        // The blocks that exist count something else.
        for kind in old.into_iter().chain([counted]).filter(|_| old != Some(counted)) {
            match kind {
                Counted::Branches => self.mapped = false,
                Counted::Laps(start) => self.invalidate(Span { start, length: 1 }),
            }
        }
    }

    pub fn set_hooks(&mut self, request: &Request) {
        let Breakpoints { addresses, conditions, on_hit, .. } = request.breakpoints;
        self.set_conditions(conditions);
        self.set_watchpoints(request.watchpoints);
        let with_routine = |address: &Addr| (*address, self.routines.get(address).copied());
        let mut breakpoints: Vec<_> = addresses.iter().map(with_routine).collect();
        breakpoints.sort();
        let new = Hooks {
            probe: request.probe.map(Probe::site),
            breakpoints,
            watched: Access::among(request.watchpoints),
            on_hit,
            counted: self.counted,
        };
        let old = std::mem::replace(&mut self.hooks, new.clone());
        // Watching another kind of access changes nearly every block, so the cache starts afresh.
        self.mapped &= old.watched == new.watched || self.blocks.is_empty();
        for (one, other) in [(&old, &new), (&new, &old)] {
            let kept =
                |it| one.on_hit == other.on_hit && other.breakpoints.binary_search(it).is_ok();
            let breakpoints = one.breakpoints.iter().filter(|it| !kept(it)).map(|it| it.0);
            let probe = one.probe.filter(|_| one.probe != other.probe).map(|site| site.address);
            for start in breakpoints.chain(probe) {
                self.retire_within(Span { start, length: 1 });
            }
        }
        if let Some(routine) = request.probe.map(Probe::routine)
            && routine != self.probe_routine
        {
            self.write(layout::PROBE.start, &routine);
            self.probe_routine = routine;
        }
    }

    fn set_conditions(&mut self, conditions: &[Condition]) {
        if self.conditions != conditions {
            let (code, routines) = condition::compile(conditions);
            self.write(layout::CONDITIONS.start, &code);
            (self.conditions, self.routines) = (conditions.into(), routines.into_iter().collect());
        }
    }

    fn set_watchpoints(&mut self, watchpoints: &[Watchpoint]) {
        if self.watchpoints != watchpoints && !watchpoints.is_empty() {
            watch::tables(watchpoints).iter().for_each(|(place, bytes)| self.write(*place, bytes));
            self.watchpoints = watchpoints.into();
        }
    }

    /// The program's code at and near `address`.
    pub fn source<'a>(
        &mut self,
        task: Task,
        memory: &'a Memory,
        request: &Request<'a>,
        address: Addr,
    ) -> io::Result<Source<'a>> {
        let is_known = |address| self.executable.iter().any(|known| known.range.contains(address));
        if !is_known(address) || !is_known(address + MAX_INSTRUCTION_LENGTH as u64) {
            self.executable =
                Executable::among(&maps::read(task)?, request.may_change.unwrap_or(&|_| false));
        }
        Ok(Source::new(memory, request.overlay, &self.executable))
    }

    /// Where to run the program's `address` from, if it has a block.
    pub fn entry(&self, address: Addr) -> Option<Addr> {
        self.entries.get(&address).filter(|entry| entry.current.is_some()).map(|entry| entry.direct)
    }

    /// Translates a block at `address` and some that it leads to, and returns its entry.
    pub fn translate(&mut self, source: &mut Source, address: Addr) -> Addr {
        // Each address goes with whether a `ret` leads there.
        let mut wanted = VecDeque::from([(address, false)]);
        let mut translated = 0;
        while let Some((start, is_return)) = wanted.pop_front() {
            if self.entry(start).is_none() && translated < BLOCKS_AT_ONCE {
                let path = Path::choose(source, start, MAX_BLOCK_INSTRUCTIONS);
                // Only the block that is needed now is sure to have seen current mappings.
                if path.steps.is_empty() && start != address {
                    continue;
                }
                let links = self.add(start, &path);
                translated += 1;
                let likely = links.iter().filter(|link| link.likely);
                wanted.extend(likely.map(|link| (link.target, false)));
                wanted.extend(return_address(&path).map(|address| (address, true)));
            }
            if is_return {
                self.list(start);
            }
        }
        self.entries[&address].direct
    }

    fn add(&mut self, start: Addr, path: &Path) -> Vec<Link> {
        let place = self.next_place();
        let Translation { block, wrong_target, links, .. } =
            self.emit(start, path, place, Skip::default());
        let index = self.blocks.len();
        for span in &block.sources {
            let pages = (span.start.page_down().0..=span.end().0 - 1).step_by(PAGE_SIZE as usize);
            self.pages.extend(pages.map(|page| (Addr(page), index)));
        }
        let first = Entry {
            direct: block.entry,
            indirect: place,
            unlisted: Some(wrong_target),
            current: None,
        };
        let entry = self.entries.entry(start).or_insert(first);
        entry.current = Some(index);
        let direct = entry.direct;
        if direct != block.entry {
            self.write(direct, &jump(direct, block.entry));
        }
        self.blocks.push(Arc::new(block));

        let unlinked = links.iter().filter(|link| !self.entries.contains_key(&link.target));
        self.waiting.extend(unlinked.map(|link| (link.target, link.at)));
        let to_here = (start, Addr::NULL)..=(start, Addr(u64::MAX));
        for (_, link) in self.waiting.extract_if(to_here, |_| true).collect::<Vec<_>>() {
            self.write(link, &jump(link, direct));
        }
        links
    }

    /// Translates a block for a single use, and returns its entry.
    pub fn one_off(&mut self, source: &mut Source, start: Addr, limit: usize, skip: Skip) -> Addr {
        let path = Path::choose(source, start, limit);
        let block = self.emit(start, &path, ONE_OFF.start, skip).block;
        self.one_off.insert(Arc::new(block)).entry
    }

    /// Translates a path, links it to the blocks that there are, and queues its code.
    fn emit(&mut self, start: Addr, path: &Path, place: Addr, skip: Skip) -> Translation {
        self.has_x87_code |= path.steps.iter().any(|step| x87::is_x87(step.fetched.bytes()));
        let mut translation = emit::translate(start, path, place, &self.hooks, skip);
        for link in &translation.links {
            let own =
                (link.target == start && place != ONE_OFF.start).then_some(&translation.block);
            let other = self.entries.get(&link.target).map(|entry| entry.direct);
            if let Some(target) = own.map(|block| block.entry).or(other) {
                let bytes = jump(link.at, target);
                translation.bytes[(link.at - place) as usize..][..bytes.len()]
                    .copy_from_slice(&bytes);
            }
        }
        self.write(place, &translation.bytes);
        translation
    }

    fn next_place(&self) -> Addr {
        let end = self.blocks.last().map_or(BLOCKS.start, |last| last.code.end());
        Addr(end.0.next_multiple_of(16))
    }

    /// Lets indirect branches find the block at `address`, if there is one.
    pub fn list(&mut self, address: Addr) {
        let Some(entry) = self.entries.get_mut(&address) else { return };
        let Some(wrong_target) = entry.unlisted.take() else { return };
        let (indirect, row) = (entry.indirect, address.0 as u16);
        if let Some(next) = self.table.insert(row, indirect) {
            self.write(wrong_target, &jump(wrong_target, next));
        }
        self.write(TABLE.start + 4 * u64::from(row), &((indirect - MISS) as u32).to_le_bytes());
    }

    pub fn depends_on(&self, span: Span) -> bool {
        self.executable.iter().any(|known| known.range.overlaps(span))
            || self.blocks_near(span).next().is_some()
    }

    pub fn invalidate(&mut self, span: Span) {
        self.executable.retain(|known| !known.range.overlaps(span));
        self.retire_within(span);
    }

    fn blocks_near(&self, span: Span) -> impl Iterator<Item = (Addr, usize)> {
        self.pages.range((span.start.page_down(), 0)..(span.end(), 0)).copied()
    }

    fn retire_within(&mut self, span: Span) {
        for (page, index) in self.blocks_near(span).collect::<Vec<_>>() {
            let block = &self.blocks[index];
            let is_current = self.entries[&block.start].current == Some(index);
            if is_current && !block.sources.iter().any(|source| source.overlaps(span)) {
                continue;
            }
            self.pages.remove(&(page, index));
            if is_current {
                self.retire(block.start);
            }
        }
    }

    /// Stops using the block that starts at the program's `address`.
    pub fn retire(&mut self, address: Addr) {
        if let Some(entry) = self.entries.get_mut(&address) {
            entry.current = None;
            let direct = entry.direct;
            self.write(direct, &[INT3]);
        }
    }

    /// The block whose code is at this place in the cache.
    pub fn block_at(&self, place: Addr) -> Option<&Block> {
        let after = self.blocks.partition_point(|block| block.code.start <= place);
        let candidates = self.blocks[..after].last().into_iter().chain(&self.one_off);
        candidates.map(|block| &**block).find(|block| block.code.contains(place))
    }

    /// The states at this place. There can be several, since a `jmp` becomes no code at all: the
    /// first follows the instruction before this place, and the last precedes the one at it.
    pub fn marks_at(&self, place: Addr) -> impl Iterator<Item = Mark> {
        let marks = self.block_at(place).into_iter().flat_map(move |block| block.marks_at(place));
        marks.filter(|mark| !matches!(mark.role, Role::Trap(_)))
    }

    /// What the `int3` at this place means, unless it is the program's.
    pub fn trap_at(&self, place: Addr) -> Option<(Trap, State)> {
        if place == MISS {
            return Some((Trap::Miss, State::new(Ip::Target, 0).borrowing(LOOKUP_REGISTERS)));
        }
        let block = self.block_at(place)?;
        let entry = self.entries.get(&block.start);
        if entry.is_some_and(|entry| entry.direct == place && entry.current.is_none()) {
            return Some((Trap::Leave, State::new(Ip::At(block.start), 0)));
        }
        block.marks_at(place).find_map(|mark| match mark.role {
            Role::Trap(trap) => Some((trap, mark.state)),
            _ => None,
        })
    }

    pub fn has_x87_code(&self) -> bool {
        self.has_x87_code
    }

    pub fn write(&mut self, address: Addr, bytes: &[u8]) {
        self.pieces.push([address.0, bytes.len() as u64]);
        self.piece_bytes.extend_from_slice(bytes);
    }

    /// Carries out the queued writes.
    pub fn flush(&mut self, task: Task) -> io::Result<()> {
        let mut rest = &self.piece_bytes[..];
        for pieces in self.pieces.chunks(scatter::MAX_PIECES) {
            let (bytes, later) = rest.split_at(pieces.iter().map(|piece| piece[1] as usize).sum());
            if scatter::write(task.0, pieces, bytes)? < bytes.len() {
                return Err(io::Error::other("the executor's code cache is no longer mapped"));
            }
            rest = later;
        }
        self.pieces.clear();
        self.piece_bytes.clear();
        Ok(())
    }
}

/// Where the call that ends a path returns to.
fn return_address(path: &Path) -> Option<Addr> {
    let last = path.steps.last()?;
    let is_call = last.kind == Kind::Call || last.fetched.instruction.is_call_near_indirect();
    is_call.then(|| last.fetched.next())
}
