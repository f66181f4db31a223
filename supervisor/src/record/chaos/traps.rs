//! Traps in the program's own code, at which a window two instructions wide can be hit.
//!
//! Each is a `hlt` over an instruction's first byte, and is taken away when it is hit. They change
//! nothing that the program computes, so the trace knows nothing of them.
//!
//! A start-up with no company would use them all up, slowly. So there they are all disarmed after a
//! few hits. They are armed afresh when company comes, and in each new phase.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::rc::Rc;

use linux_raw_sys::general::{PROT_EXEC, PROT_WRITE};
use trace_format::{Addr, HLT, PAGE_SIZE, Span};

use super::temperament::{Chaos, Tactic};
use crate::procfs::maps;
use crate::record::model::{Space, SpaceId, Thread};
use crate::record::table::Table;
use crate::rewrite::{self, Code};
use crate::sys::arena::MappedFile;

/// Of a larger file, each run takes a random part.
const MOST_CODE: u64 = 2 << 20;
/// Races are seldom in these, and every process would pay for them.
const SYSTEM_FOLDERS: [&str; 4] = ["/usr/lib", "/usr/lib64", "/lib", "/lib64"];
/// One run in this many sets traps there too.
const RUNS_PER_SYSTEM_RUN: u8 = 16;
/// These libraries run the program's own code, wherever they lie.
const INTERPRETERS: [&str; 3] = ["libpython", "libruby", "libperl"];
/// After this many hits with no company, an address space's traps are disarmed.
const MOST_LONELY_HITS: u32 = 300;
/// After this many hits since they were armed, each trap is taken away at its next one.
const MOST_REPEATED_HITS: u32 = 5000;
/// In place of the count of a trap that has been taken away until all are armed again.
const SPENT: u8 = u8::MAX;

pub struct ChaosTraps {
    /// Without `--chaos` there is none, and no trap is set.
    chaos: Option<Rc<RefCell<Chaos>>>,
    spaces: Table<SpaceId, Traps>,
}

#[derive(Clone, Default)]
struct Traps {
    /// How often each has been hit.
    hits: BTreeMap<Addr, u8>,
    /// The last one hit. It goes back once the thread has moved on.
    open: Option<Addr>,
    /// The code in which they lie.
    ranges: Vec<Span>,
    /// The phase in which they were armed, or `None` if they are to be armed when there is company.
    phase: Option<u32>,
    all_hits: u32,
    lonely_hits: u32,
}

impl ChaosTraps {
    pub fn new(chaos: Option<Rc<RefCell<Chaos>>>) -> Self {
        Self { chaos, spaces: Table::default() }
    }

    /// For newly mapped code from `offset` in the file that `link` leads to.
    pub fn set(&self, thread: &Thread, link: &Path, range: Span, offset: u64) -> io::Result<()> {
        let Some(mut chaos) = self.chaos.as_ref().map(|it| it.borrow_mut()) else { return Ok(()) };
        let name = fs::read_link(link).unwrap_or_else(|_| link.into());
        let is_library = name != fs::read_link(thread.task().proc_path("exe"))?;
        let is_system = name.starts_with("/proc")
            || SYSTEM_FOLDERS.iter().any(|folder| name.starts_with(folder));
        let is_interpreter = name.file_name().is_some_and(|name| {
            INTERPRETERS.iter().any(|it| name.as_encoded_bytes().starts_with(it.as_bytes()))
        });
        if range.length > MOST_CODE || is_interpreter {
            chaos.note_large_code();
        }
        if chaos.tactic() == Tactic::Calls {
            return Ok(());
        }
        if is_library && is_system && !is_interpreter && chaos.rng().u8(..RUNS_PER_SYSTEM_RUN) != 0
        {
            return Ok(());
        }
        let skipped =
            chaos.rng().u64(..=range.length.saturating_sub(MOST_CODE)) / PAGE_SIZE * PAGE_SIZE;
        let (start, space) = (range.start + skipped, thread.space());
        let mut bytes = vec![0; range.length.min(MOST_CODE) as usize];
        let length = space.memory.peek(start, &mut bytes);
        bytes.truncate(length);

        let file = File::open(link)?;
        let Ok(contents) = MappedFile::new(&file, file.metadata()?.len() as usize) else {
            return Ok(());
        };
        let (mut traps, undo) = (self.spaces.row(space.id), thread.undo.traps());
        if traps.ranges.is_empty() {
            traps.phase = Some(chaos.phase());
        }
        let range = Span { start, length: length as u64 };
        traps.ranges.retain(|old| *old != range);
        traps.ranges.push(range);
        let mut code = bytes.clone();
        undo.hide_time_stamps(start, &mut code);
        for address in
            rewrite::shared_accesses(&contents, offset + skipped, Code { start, bytes: &code })
        {
            if let Some(original) = bytes[(address - start) as usize..].first_chunk_mut() {
                undo.note(address, *original);
                original[0] = HLT;
                traps.hits.insert(address, 0);
            }
        }
        space.memory.poke(start, &bytes)
    }

    /// Opens the trap at `address`, if there is one, and says how often it has now been hit.
    pub fn spring(&self, thread: &Thread, address: Addr) -> io::Result<Option<u8>> {
        let space = thread.space();
        let (Some(chaos), Some(mut traps)) = (&self.chaos, self.spaces.get(space.id)) else {
            return Ok(None);
        };
        let Traps { hits: all, open, all_hits, lonely_hits, .. } = &mut *traps;
        let Some(hits) = all.get_mut(&address).filter(|it| **it != SPENT && *open != Some(address))
        else {
            return Ok(None);
        };
        *hits += 1;
        let hits = *hits;
        thread.undo.traps().lift(&space.memory, address)?;
        if let Some(previous) =
            open.replace(address).filter(|it| all.get(it).is_some_and(|hits| *hits != SPENT))
        {
            space.memory.poke(previous, &[HLT])?;
        }
        *all_hits += 1;
        if hits >= chaos.borrow().hits_per_trap() || *all_hits > MOST_REPEATED_HITS {
            all.insert(address, SPENT);
        }
        *lonely_hits += u32::from(!chaos.borrow().company().is_kept_by(thread));
        if *lonely_hits >= MOST_LONELY_HITS {
            traps.reset(thread, None)?;
        }
        Ok(Some(hits))
    }

    /// Those that may be armed, in order.
    pub fn all(&self, space: &Space) -> Vec<Addr> {
        let Some(traps) = self.spaces.get(space.id) else { return Vec::new() };
        traps.hits.iter().filter(|(_, hits)| **hits != SPENT).map(|(at, _)| *at).collect()
    }

    /// Arms them afresh, for a thread that has the baton.
    pub(super) fn arm(&self, thread: &Thread) -> io::Result<()> {
        let (Some(chaos), Some(mut traps)) = (&self.chaos, self.spaces.get(thread.space().id))
        else {
            return Ok(());
        };
        traps.reset(thread, Some(chaos.borrow().phase()))
    }

    /// For a thread that has the baton, and is about to run.
    pub(super) fn arm_if_due(&self, thread: &Thread) -> io::Result<()> {
        let (Some(chaos), Some(mut traps)) = (&self.chaos, self.spaces.get(thread.space().id))
        else {
            return Ok(());
        };
        let (chaos, phase) = (chaos.borrow(), Some(chaos.borrow().phase()));
        if traps.phase != phase
            && chaos.tactic() == Tactic::Everywhere
            && chaos.affords_more_traps()
            && chaos.company().is_kept_by(thread)
        {
            traps.reset(thread, phase)?;
        }
        Ok(())
    }

    /// For code that is about to be read or patched.
    pub fn remove(&self, thread: &Thread, range: Span) -> io::Result<()> {
        let (space, undo) = (thread.space(), thread.undo.traps());
        self.take(&space, range)
            .into_iter()
            .try_for_each(|address| undo.lift(&space.memory, address))
    }

    /// For code that is no longer there.
    pub fn forget(&self, space: &Space, range: Span) {
        self.take(space, range);
    }

    pub fn inherit(&self, parent: &Space, child: &Space) {
        self.spaces.copy(parent.id, child.id);
    }

    pub fn forget_space(&self, space: &Space) {
        self.spaces.remove(space.id);
    }

    fn take(&self, space: &Space, range: Span) -> Vec<Addr> {
        let Some(mut traps) = self.spaces.get(space.id) else { return Vec::new() };
        let taken = traps.hits.extract_if(range.start..range.end(), |_, _| true);
        taken.filter(|(_, hits)| *hits != SPENT).map(|(at, _)| at).collect()
    }
}

impl Traps {
    /// Arms them all for `phase`, or else disarms them. The thread has the baton.
    fn reset(&mut self, thread: &Thread, phase: Option<u32>) -> io::Result<()> {
        (self.phase, self.open, self.all_hits, self.lonely_hits) = (phase, None, 0, 0);
        let (memory, undo) = (&thread.space().memory, thread.undo.traps());
        // The fast path unmaps code unseen, so other memory may have come to lie there.
        let mut code = maps::read(thread.task())?;
        code.retain(|it| it.inode != 0 && it.protection & (PROT_EXEC | PROT_WRITE) == PROT_EXEC);
        let parts = |range: &Span| {
            code.iter().filter_map(|it| it.range.intersection(*range)).collect::<Vec<_>>()
        };
        for range in self.ranges.iter().flat_map(parts) {
            let mut bytes = vec![0; range.length as usize];
            let length = memory.peek(range.start, &mut bytes);
            let mut changed = Vec::new();
            // From the top down, since a trap may be another's second byte.
            let mut above = (Addr::NULL, 0);
            for (address, original) in undo.within(range).into_iter().rev() {
                let at = (address - range.start) as usize;
                let Some((hits, &[first, second])) =
                    self.hits.get_mut(&address).zip(bytes[..length].get(at..at + 2))
                else {
                    continue;
                };
                // The program may have rewritten its code.
                let second = if above.0 == address + 1 { above.1 } else { second };
                let is_there = second == original[1] && (first == HLT || first == original[0]);
                let wanted = if phase.is_some() { HLT } else { original[0] };
                if is_there || first != HLT {
                    *hits = if is_there && phase.is_some() { 0 } else { SPENT };
                }
                if is_there && first != wanted {
                    bytes[at] = wanted;
                    changed.push(at / PAGE_SIZE as usize);
                }
                above = (address, original[0]);
            }
            changed.dedup();
            for page in changed.into_iter().map(|page| page * PAGE_SIZE as usize) {
                let end = (page + PAGE_SIZE as usize).min(length);
                memory.poke(range.start + page as u64, &bytes[page..end])?;
            }
        }
        Ok(())
    }
}
