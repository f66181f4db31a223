//! Traps in the program's own code, at which a window two instructions wide can be hit.
//!
//! Each is a `hlt` over an instruction's first byte, and is taken away when it is hit. They change
//! nothing that the program computes, so the trace knows nothing of them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::rc::Rc;

use trace_format::{Addr, HLT, PAGE_SIZE, Span};

use super::temperament::Chaos;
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
        if is_library && is_system && chaos.rng().u8(..RUNS_PER_SYSTEM_RUN) != 0 {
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
        for address in
            rewrite::shared_accesses(&contents, offset + skipped, Code { start, bytes: &bytes })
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
        let Traps { hits: all, open } = &mut *traps;
        let Some(hits) = all.get_mut(&address).filter(|_| *open != Some(address)) else {
            return Ok(None);
        };
        *hits += 1;
        let hits = *hits;
        thread.undo.traps().lift(&space.memory, address)?;
        if let Some(previous) = open.replace(address).filter(|previous| all.contains_key(previous))
        {
            space.memory.poke(previous, &[HLT])?;
        }
        if hits >= chaos.borrow().hits_per_trap() {
            all.remove(&address);
        }
        Ok(Some(hits))
    }

    /// In order.
    pub fn all(&self, space: &Space) -> Vec<Addr> {
        self.spaces
            .get(space.id)
            .map_or_else(Vec::new, |traps| traps.hits.keys().copied().collect())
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
        traps.hits.extract_if(range.start..range.end(), |_, _| true).map(|(at, _)| at).collect()
    }
}
