//! Stores pages by their content, and reads them back.
//!
//! Each snapshot writes the pages that its predecessor did not have to a *store*, a file of its own.
//! A store goes when no snapshot names it. So that a few lasting pages cannot keep a whole store
//! alive, one that has lost half of its use is passed over, and its remaining pages are stored anew.
//!
//! A page that is known not to have changed is *carried* over by its address, with no look at it.

use std::collections::{BTreeMap, HashMap};
use std::io;

use anyhow::{Result, ensure};
use rustc_hash::FxHashMap;
use trace_format::{Addr, PAGE_SIZE, Pages, Span};

use crate::trace::chunks::Chunk;
use crate::trace::files::Directory;
use crate::trace::parts::{Part, PartName};
use crate::trace::{Damaged, Trace};

pub const PAGE: usize = PAGE_SIZE as usize;
/// Every chunk of a store but the last has this many.
const PAGES_PER_CHUNK: u32 = 64;
/// A snapshot names no more stores than this, besides its own.
const MOST_STORES: usize = 24;

/// The start of a keyed hash. The program never learns the key, so its input cannot forge a match.
type Key = [u8; 12];

/// A page, by its store and its number there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub store: u32,
    number: u32,
}

impl Place {
    /// Whether it lies in the same chunk as `first`, this many pages further on.
    fn follows(self, first: Self, pages: u32) -> bool {
        self.shares_chunk_with(first) && self.number == first.number + pages
    }

    pub fn shares_chunk_with(self, other: Self) -> bool {
        let chunk = |place: Self| (place.store, place.number / PAGES_PER_CHUNK);
        chunk(self) == chunk(other)
    }

    /// How `Event::Pages` gives a run of pages that starts here.
    pub fn as_run(self, pages: u32) -> u64 {
        u64::from(self.number % PAGES_PER_CHUNK) | u64::from(pages) << 32
    }
}

/// Pages that are neighbours both in their target and in a chunk of a store.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Run {
    pub first: Place,
    pub start: u64,
    pub pages: u32,
}

impl Run {
    /// Adds a page to a list of runs.
    pub fn add(runs: &mut Vec<Self>, start: u64, place: Place) {
        match runs.last_mut() {
            Some(run) if start == run.end() && place.follows(run.first, run.pages) => {
                run.pages += 1
            }
            _ => runs.push(Self { first: place, start, pages: 1 }),
        }
    }

    fn end(self) -> u64 {
        self.start + u64::from(self.pages) * PAGE_SIZE
    }

    fn within(self, span: Span) -> Option<Self> {
        let (start, end) = (self.start.max(span.start.0), self.end().min(span.end().0));
        let pages = (end.saturating_sub(start) / PAGE_SIZE) as u32;
        let number = self.first.number + ((start - self.start) / PAGE_SIZE) as u32;
        (pages != 0).then_some(Self { first: Place { number, ..self.first }, start, pages })
    }
}

/// The runs of each address space, by the index of the event that made that.
pub type Spaces = FxHashMap<u64, Vec<Run>>;

#[derive(Default)]
struct Store {
    /// Whether no further snapshot is to name it.
    is_passed_over: bool,
    /// The offset of each chunk.
    chunks: Vec<u64>,
    /// For each page, whether the snapshot that is being written has it.
    is_used: Vec<bool>,
}

impl Store {
    fn used(&self) -> usize {
        self.is_used.iter().filter(|it| **it).count()
    }
}

/// Knows the pages of the latest snapshot, and of the one that is being written.
pub struct PageWriter {
    key: [u8; 32],
    places: HashMap<Key, Place>,
    stores: BTreeMap<u32, Store>,
    /// Where the latest snapshot has its pages, in order of address.
    latest: Spaces,
    /// The pages of the new store's next chunk.
    buffer: Vec<u8>,
}

/// Writes one chunk to the new store, and returns its offset.
pub type Append<'a> = &'a mut dyn FnMut(&[u8]) -> io::Result<u64>;

impl Default for PageWriter {
    fn default() -> Self {
        let mut key = [0; 32];
        fastrand::fill(&mut key);
        let (places, stores, latest, buffer) = Default::default();
        Self { key, places, stores, latest, buffer }
    }
}

impl PageWriter {
    /// `store` is the number of the snapshot that is being written.
    pub fn add(&mut self, store: u32, page: &[u8], append: Append) -> io::Result<Place> {
        let hash = blake3::keyed_hash(&self.key, page);
        let key = *hash.as_bytes().first_chunk().expect("a hash is longer than a key");
        if let Some(&place) = self.places.get(&key)
            && let Some(known) = self.stores.get_mut(&place.store)
        {
            known.is_used[place.number as usize] = true;
            return Ok(place);
        }
        let new = self.stores.entry(store).or_default();
        let place = Place { store, number: new.is_used.len() as u32 };
        new.is_used.push(true);
        self.places.insert(key, place);
        self.buffer.extend_from_slice(page);
        if self.buffer.len() == PAGES_PER_CHUNK as usize * PAGE {
            self.flush(store, append)?;
        }
        Ok(place)
    }

    /// The runs that the latest snapshot has within `spans` of an address space. It lacks only zeros.
    pub fn latest_within(&self, space: u64, spans: &[Span]) -> Vec<Run> {
        let (runs, mut found) =
            (self.latest.get(&space).map_or(&[][..], Vec::as_slice), Vec::new());
        for span in spans {
            let first = runs.partition_point(|run| run.end() <= span.start.0);
            found.extend(runs[first..].iter().map_while(|run| run.within(*span)));
        }
        found
    }

    /// Gives the snapshot that is being written some runs of the latest, and returns their new places.
    pub fn carry(
        &mut self,
        (directory, store): (&Directory, u32),
        mut runs: Vec<Run>,
        append: Append,
    ) -> io::Result<Vec<Run>> {
        runs.sort_unstable();
        let mut carried = Vec::new();
        for runs in runs.chunk_by(|a, b| a.first.shares_chunk_with(b.first)) {
            let first = runs[0].first;
            if let Some(old) = self.stores.get_mut(&first.store).filter(|it| !it.is_passed_over) {
                for run in runs {
                    old.is_used[run.first.number as usize..][..run.pages as usize].fill(true);
                }
                carried.extend(runs);
                continue;
            }
            let part = Part::open(directory, PartName::Pages(first.store));
            let chunk =
                part.and_then(|it| it.chunk(self.chunk_of(first))).map_err(io::Error::other)?;
            for run in runs {
                let skipped = (run.first.number % PAGES_PER_CHUNK) as usize;
                let pages = chunk.contents.chunks_exact(PAGE).skip(skipped);
                for (start, page) in (run.start..run.end()).step_by(PAGE).zip(pages) {
                    Run::add(&mut carried, start, self.add(store, page, append)?);
                }
            }
        }
        Ok(carried)
    }

    pub fn flush(&mut self, store: u32, append: Append) -> io::Result<()> {
        if !self.buffer.is_empty() {
            self.stores.entry(store).or_default().chunks.push(append(&self.buffer)?);
            self.buffer.clear();
        }
        Ok(())
    }

    /// The offset of the chunk that holds a page, once that has been flushed.
    pub fn chunk_of(&self, place: Place) -> u64 {
        self.stores[&place.store].chunks[(place.number / PAGES_PER_CHUNK) as usize]
    }

    /// The stores that the snapshot needs.
    pub fn used_stores(&self) -> Vec<u32> {
        self.stores.iter().filter(|(_, store)| store.used() != 0).map(|(id, _)| *id).collect()
    }

    /// For a snapshot that is whole: forgets all that the next one is not to share with it.
    pub fn commit(&mut self, mut spaces: Spaces) {
        self.stores.retain(|_, store| store.used() != 0);
        let mut stores: Vec<_> = self.stores.values_mut().map(|it| (it.used(), it)).collect();
        stores.sort_unstable_by_key(|(used, _)| usize::MAX - used);
        for (rank, (used, store)) in stores.into_iter().enumerate() {
            store.is_passed_over = rank >= MOST_STORES || 2 * used < store.is_used.len();
        }
        spaces.values_mut().for_each(|runs| runs.sort_unstable_by_key(|run| run.start));
        self.latest = spaces;
        self.forget_stores_that_went();
    }

    /// For one that has failed.
    pub fn abandon(&mut self, store: u32) {
        self.buffer.clear();
        self.stores.remove(&store);
        self.forget_stores_that_went();
    }

    fn forget_stores_that_went(&mut self) {
        self.places
            .retain(|_, place| self.stores.get(&place.store).is_some_and(|it| !it.is_passed_over));
        self.stores.values_mut().for_each(|store| store.is_used.fill(false));
    }
}

/// Plays `Pages` events. It keeps the last store open.
#[derive(Default)]
pub struct PageReader(Option<(u32, Part)>);

impl PageReader {
    /// Gives `take` each run of pages, with its address or its offset.
    pub fn read(
        &mut self,
        trace: &Trace,
        pages: &Pages,
        take: &mut dyn FnMut(Addr, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let (_, part) = match self.0.take().filter(|(store, _)| *store == pages.store) {
            Some(open) => self.0.insert(open),
            None => self.0.insert((pages.store, trace.part(PartName::Pages(pages.store))?)),
        };
        let Chunk { contents, .. } = part.chunk(pages.chunk)?;
        for (start, run) in pages.runs.iter() {
            let (first, count) = (run as u32 as usize, (run >> 32) as usize);
            let bytes = contents.get(first * PAGE..(first + count) * PAGE).unwrap_or_default();
            ensure!(
                !bytes.is_empty(),
                Damaged::BadContents("a snapshot names pages that it lacks".into())
            );
            take(start, bytes)?;
        }
        Ok(())
    }
}
