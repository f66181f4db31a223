//! The snapshots that an open trace has.

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use trace_format::ProcessId;

use crate::trace::Damaged;
use crate::trace::parts::Part;

/// No recording has this many events, so sums of such numbers cannot overflow.
const LARGEST_COUNT: u64 = 1 << 60;

/// The first chunk of a snapshot. Readers ignore whatever follows the fields that they know.
#[derive(Clone, Serialize, Deserialize)]
pub struct Landmark {
    /// How many events were recorded before it, and how many of those are stops.
    pub index: u64,
    pub stops: u64,
    /// Of the chunk that holds the next event.
    pub offset: u64,
    /// The time since the recording began.
    pub nanoseconds: u64,
    /// The oldest process that is alive.
    pub first_process: ProcessId,
    /// How many events of its own follow, and in how many chunks.
    pub events: u64,
    pub chunks: u32,
    /// How many pages it holds, and the stores that they are in.
    pub pages: u64,
    pub stores: Vec<u32>,
}

#[derive(Clone)]
pub struct Snapshot {
    pub number: u32,
    /// The index of the event that follows it. Its own events have the indices just before that.
    pub index: u64,
    pub landmark: Landmark,
    /// The offset of the first chunk of its own events.
    pub(in crate::trace) first_chunk: u64,
}

/// A snapshot's file, and the offset of the events after it if a pack has moved those.
pub struct Listed {
    pub number: u32,
    pub part: Result<Part>,
    pub offset: Option<u64>,
}

#[derive(Default)]
pub struct Catalog {
    /// In order. If the trace is trimmed, it begins with the first.
    pub snapshots: Vec<Snapshot>,
    pub is_trimmed: bool,
    /// What is added to the recorded indices, to make room for each snapshot's own events.
    pub shift: u64,
    /// What is wrong with the first snapshot that cannot be listed.
    pub damage: Option<String>,
}

impl Catalog {
    /// The trace's events lie at the offsets from `start` to `end`.
    pub fn new(listed: Vec<Listed>, (start, end): (u64, u64), is_trimmed: bool) -> Result<Self> {
        let mut catalog = Self { is_trimmed, ..Self::default() };
        for listed in listed {
            match Snapshot::read(listed).map_err(anyhow::Error::downcast::<Damaged>) {
                Ok(snapshot) if (start..=end).contains(&snapshot.landmark.offset) => {
                    let last = catalog.snapshots.last();
                    let is_later = last.is_none_or(|last| last.precedes(&snapshot));
                    catalog.snapshots.extend(is_later.then_some(snapshot));
                }
                Ok(_) => {}
                Err(Ok(damage)) => _ = catalog.damage.get_or_insert(damage.problem()),
                Err(Err(shortage)) => return Err(shortage),
            }
        }
        if is_trimmed && catalog.snapshots.is_empty() {
            let lost = "its beginning was dropped, and it has no snapshot to start from";
            bail!(Damaged::BadContents(catalog.damage.unwrap_or(lost.into())));
        }
        let lacking = |it: &Snapshot| it.landmark.events.saturating_sub(it.landmark.index);
        catalog.shift = catalog.snapshots.iter().map(lacking).max().unwrap_or(0);
        catalog.snapshots.iter_mut().for_each(|it| it.index += catalog.shift);
        Ok(catalog)
    }
}

impl Snapshot {
    fn read(Listed { number, part, offset }: Listed) -> Result<Self> {
        let chunk = part?.chunk(0)?;
        let is_sound = |it: &Landmark| it.index.max(it.stops).max(it.events) < LARGEST_COUNT;
        let Some(mut landmark) = postcard::from_bytes(&chunk.contents).ok().filter(is_sound) else {
            bail!(Damaged::BadContents("it starts with no landmark".into()));
        };
        landmark.offset = offset.unwrap_or(landmark.offset);
        Ok(Self { number, index: landmark.index, landmark, first_chunk: chunk.end })
    }

    fn precedes(&self, other: &Self) -> bool {
        let (this, other) = (&self.landmark, &other.landmark);
        this.index < other.index && this.offset < other.offset && this.stops <= other.stops
    }

    /// The number of the latest stop before it.
    pub fn stops(&self) -> u64 {
        self.landmark.stops
    }
}
