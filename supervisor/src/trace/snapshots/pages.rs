//! Stores pages by their content, and reads them back.
//!
//! Each snapshot writes the pages that its predecessor did not have to a *store*, a file of its own.
//! A store goes when no snapshot names it. So that a few lasting pages cannot keep a whole store
//! alive, one that has lost half of its use is passed over, and its remaining pages are stored anew.

use std::collections::{BTreeMap, HashMap};
use std::io;

use anyhow::{Result, ensure};
use trace_format::{Addr, PAGE_SIZE, Pages};

use crate::trace::chunks::Chunk;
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
    pub fn follows(self, first: Self, pages: u32) -> bool {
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

#[derive(Default)]
struct Store {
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
    /// The pages of the new store's next chunk.
    buffer: Vec<u8>,
}

/// Writes one chunk to the new store, and returns its offset.
pub type Append<'a> = &'a mut dyn FnMut(&[u8]) -> io::Result<u64>;

impl Default for PageWriter {
    fn default() -> Self {
        let mut key = [0; 32];
        fastrand::fill(&mut key);
        Self { key, places: HashMap::new(), stores: BTreeMap::new(), buffer: Vec::new() }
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
    pub fn commit(&mut self) {
        self.stores.retain(|_, store| 2 * store.used() >= store.is_used.len());
        while self.stores.len() > MOST_STORES {
            let smallest = self.stores.iter().min_by_key(|(_, store)| store.used());
            self.stores.remove(&smallest.map_or(0, |(id, _)| *id));
        }
        self.forget_stores_that_went();
    }

    /// For one that has failed.
    pub fn abandon(&mut self, store: u32) {
        self.buffer.clear();
        self.stores.remove(&store);
        self.forget_stores_that_went();
    }

    fn forget_stores_that_went(&mut self) {
        self.places.retain(|_, place| self.stores.contains_key(&place.store));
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
