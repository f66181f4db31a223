//! Decides which snapshots and segments a growing trace keeps, and deletes the others.
//!
//! Snapshots are thinned so that no gap is longer than a quarter of its age. That leaves a
//! logarithmic number. Under a bound, the trace's beginning moves up from one snapshot to the next.
//!
//! Files go in an order that leaves a trace which replays, wherever the recorder is killed: first the
//! events, then the snapshot before them, and last the pages that only it has named.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::writer::Written;
use crate::trace::files::Directory;
use crate::trace::parts::PartName;

const AGE_PER_GAP: u64 = 4;
/// A window is cut into about this many segments, since only whole ones can be dropped.
const SEGMENTS_PER_WINDOW: u64 = 8;

/// How much of a run to keep. With neither bound, it is all.
#[derive(Clone, Copy, Default)]
pub struct Keep {
    pub last: Option<Duration>,
    pub size: Option<u64>,
    /// Whether `size` gives way until it has room for three snapshots.
    pub is_elastic: bool,
}

impl Keep {
    pub fn is_bounded(self) -> bool {
        self.last.is_some() || self.size.is_some()
    }
}

/// A place between two chunks of events.
#[derive(Clone, Copy, Default)]
pub struct Cut {
    pub offset: u64,
    pub nanoseconds: u64,
}

struct Shelved {
    number: u32,
    cut: Cut,
    bytes: u64,
    stores: Vec<u32>,
}

pub struct Shelf {
    directory: Arc<Directory>,
    keep: Keep,
    /// Where each segment starts. There are none unless the trace is bounded.
    segments: VecDeque<Cut>,
    snapshots: Vec<Shelved>,
    /// The size of each store of pages.
    stores: BTreeMap<u32, u64>,
    is_trimmed: bool,
}

impl Shelf {
    pub fn new(directory: Arc<Directory>, keep: Keep) -> Self {
        let (segments, snapshots, stores) = Default::default();
        Self { directory, keep, segments, snapshots, stores, is_trimmed: false }
    }

    /// Whether a new segment should start at a snapshot that is taken here.
    pub fn wants_segment(&self, cut: Cut) -> bool {
        let Some(last) = self.segments.back().filter(|last| last.offset < cut.offset) else {
            return false;
        };
        let age = Duration::from_nanos((cut.nanoseconds - last.nanoseconds) * SEGMENTS_PER_WINDOW);
        self.segments.len() == 1
            || self.keep.last.is_some_and(|window| age >= window)
            || self.keep.size.is_some_and(|it| cut.offset - last.offset >= it / SEGMENTS_PER_WINDOW)
    }

    pub fn add_segment(&mut self, start: Cut) {
        self.segments.push_back(start);
    }

    pub fn add_snapshot(&mut self, number: u32, cut: Cut, written: Written) {
        let Written { own_bytes: bytes, page_bytes, stores } = written;
        self.stores.insert(number, page_bytes);
        self.snapshots.push(Shelved { number, cut, bytes, stores });
        for middle in (usize::from(self.is_trimmed)..self.snapshots.len() - 1).rev() {
            let time = |at: usize| self.snapshots[at].cut.nanoseconds;
            let (before, after) = (middle.checked_sub(1).map_or(0, time), time(middle + 1));
            if (after - before) * AGE_PER_GAP < cut.nanoseconds - after {
                self.remove_snapshot(middle);
            }
        }
    }

    /// The size of the snapshots, and of every segment but the last.
    pub fn bytes(&self) -> u64 {
        let ends = self.segments.front().zip(self.segments.back());
        ends.map_or(0, |(first, last)| last.offset - first.offset)
            + self
                .snapshots
                .iter()
                .map(|it| it.bytes)
                .chain(self.stores.values().copied())
                .sum::<u64>()
    }

    /// Where the latest snapshot is, and the size of all its files.
    pub fn latest(&self) -> Option<(Cut, u64)> {
        let Shelved { cut, bytes, stores, .. } = self.snapshots.last()?;
        Some((*cut, bytes + stores.iter().filter_map(|id| self.stores.get(id)).sum::<u64>()))
    }

    /// The offset before which no event can be replayed any more.
    pub fn start(&self) -> u64 {
        self.snapshots.first().filter(|_| self.is_trimmed).map_or(0, |first| first.cut.offset)
    }

    /// Drops what `--keep-last` does not ask for.
    pub fn drop_older_than_window(&mut self, now: u64) {
        let Some(window) = self.keep.last else { return };
        let is_old = |it: Cut| Duration::from_nanos(now.saturating_sub(it.nanoseconds)) >= window;
        while self.next_start().is_some_and(|next| is_old(self.snapshots[next].cut)) {
            self.drop_oldest();
        }
    }

    /// Moves the beginning up to the next snapshot, and says whether there was one.
    pub fn drop_oldest(&mut self) -> bool {
        let Some(next) = self.next_start() else { return false };
        let start = self.snapshots[next].cut.offset;
        while self.segments.get(1).is_some_and(|second| second.offset <= start) {
            self.remove(PartName::Segment(self.segments[0].offset));
            self.segments.pop_front();
        }
        self.is_trimmed = true;
        (0..next).for_each(|_| self.remove_snapshot(0));
        true
    }

    /// A reader takes a trace for whole as long as it has its first segment.
    fn next_start(&self) -> Option<usize> {
        if self.is_trimmed {
            return (self.snapshots.len() > 1).then_some(1);
        }
        let second = self.segments.get(1)?;
        self.snapshots.iter().position(|it| it.cut.offset >= second.offset)
    }

    fn remove_snapshot(&mut self, position: usize) {
        let Shelved { number, stores, .. } = self.snapshots.remove(position);
        self.remove(PartName::Snapshot(number));
        for store in stores.into_iter().chain([number]) {
            if !self.snapshots.iter().any(|it| it.stores.contains(&store)) {
                self.stores.remove(&store);
                self.remove(PartName::Pages(store));
            }
        }
    }

    /// A file that cannot be deleted costs only room.
    fn remove(&self, name: PartName) {
        let _ = self.directory.remove(&name.to_string());
    }
}
