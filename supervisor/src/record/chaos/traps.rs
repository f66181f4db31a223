//! Traps in the program's own code, at which a window two instructions wide can be hit.
//!
//! Each is a `hlt` over an instruction's first byte, and is taken away when it is hit. They change
//! nothing that the program computes, so the trace knows nothing of them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::Path;

use trace_format::{Addr, HLT, PAGE_SIZE, Span};

use crate::record::model::Thread;
use crate::record::recorder::Recorder;
use crate::rewrite::{self, Code};
use crate::sys::arena::MappedFile;
use crate::tracee::Memory;

/// Of a larger file, each run takes a random part.
const MOST_CODE: u64 = 2 << 20;
/// Races are seldom in these, and every process would pay for them.
const SYSTEM_FOLDERS: [&str; 4] = ["/usr/lib", "/usr/lib64", "/lib", "/lib64"];
/// One run in this many sets traps there too.
const RUNS_PER_SYSTEM_RUN: u8 = 16;

#[derive(Clone, Default)]
pub struct Traps {
    /// The byte under each, and how often it has been hit.
    all: BTreeMap<Addr, (u8, u8)>,
    /// The last one hit. It goes back once the thread has moved on.
    open: Option<Addr>,
}

impl Traps {
    /// Opens the trap at `address`, if there is one, and says how often it has now been hit.
    fn spring(&mut self, memory: &Memory, address: Addr, most_hits: u8) -> io::Result<Option<u8>> {
        let Some((original, hits)) =
            self.all.get_mut(&address).filter(|_| self.open != Some(address))
        else {
            return Ok(None);
        };
        *hits += 1;
        let hits = *hits;
        memory.poke(address, &[*original])?;
        if let Some(previous) =
            self.open.replace(address).filter(|previous| self.all.contains_key(previous))
        {
            memory.poke(previous, &[HLT])?;
        }
        if hits >= most_hits {
            self.all.remove(&address);
        }
        Ok(Some(hits))
    }

    /// For code that is about to be read or patched.
    pub fn remove(&mut self, memory: &Memory, range: Span) -> io::Result<()> {
        let mut removed = self.all.extract_if(range.start..range.end(), |_, _| true);
        removed.try_for_each(|(address, (original, _))| memory.poke(address, &[original]))
    }

    /// For code that is no longer there.
    pub fn forget(&mut self, range: Span) {
        self.all.extract_if(range.start..range.end(), |_, _| true).for_each(drop);
    }
}

impl Recorder {
    /// For newly mapped code from `offset` in the file that `link` leads to.
    pub fn set_traps(
        &mut self,
        thread: &Thread,
        link: &Path,
        range: Span,
        offset: u64,
    ) -> io::Result<()> {
        let Some(chaos) = &mut self.chaos else { return Ok(()) };
        let name = fs::read_link(link).unwrap_or_else(|_| link.into());
        let is_library = name != fs::read_link(thread.task.proc_path("exe"))?;
        let is_system = name.starts_with("/proc")
            || SYSTEM_FOLDERS.iter().any(|folder| name.starts_with(folder));
        if is_library && is_system && chaos.rng.u8(..RUNS_PER_SYSTEM_RUN) != 0 {
            return Ok(());
        }
        let skipped =
            chaos.rng.u64(..=range.length.saturating_sub(MOST_CODE)) / PAGE_SIZE * PAGE_SIZE;
        let (start, memory) = (range.start + skipped, &thread.space.memory);
        let mut bytes = vec![0; range.length.min(MOST_CODE) as usize];
        let length = memory.peek(start, &mut bytes);
        bytes.truncate(length);

        let file = File::open(link)?;
        let Ok(contents) = MappedFile::new(&file, file.metadata()?.len() as usize) else {
            return Ok(());
        };
        let traps = &mut thread.space.layout.borrow_mut().traps;
        for address in
            rewrite::shared_accesses(&contents, offset + skipped, Code { start, bytes: &bytes })
        {
            let original = std::mem::replace(&mut bytes[(address - start) as usize], HLT);
            traps.all.insert(address, (original, 0));
        }
        memory.poke(start, &bytes)
    }

    pub fn spring_trap(&self, thread: &Thread, address: Addr) -> io::Result<Option<u8>> {
        let Some(chaos) = &self.chaos else { return Ok(None) };
        thread.space.layout.borrow_mut().traps.spring(
            &thread.space.memory,
            address,
            chaos.hits_per_trap,
        )
    }
}
