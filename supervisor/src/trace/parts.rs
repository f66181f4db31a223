//! The files of chunks that a trace may have besides `events`: segments, snapshots and their pages.

use std::fmt;
use std::fs::File;
use std::sync::Arc;

use anyhow::Result;

use super::Damaged;
use super::chunks::Chunk;
use super::files::{Directory, blame};

/// A snapshot has this name until it is whole.
pub const PARTIAL_SNAPSHOT: &str = "partial-snapshot";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PartName {
    /// The events from this offset on. Offsets run on from one segment to the next.
    Segment(u64),
    Snapshot(u32),
    /// The pages that were new to the snapshot with this number.
    Pages(u32),
}

impl PartName {
    pub fn parse(name: &str) -> Option<Self> {
        let parsed = match name.split_once('-')? {
            ("events", offset) => Self::Segment(offset.parse().ok()?),
            ("snapshot", number) => Self::Snapshot(number.parse().ok()?),
            ("pages", number) => Self::Pages(number.parse().ok()?),
            _ => return None,
        };
        (parsed.to_string() == name).then_some(parsed)
    }

    pub fn lost(self, cause: impl fmt::Display) -> Damaged {
        Damaged::BadContents(format!("its file {self} is lost ({cause})"))
    }
}

impl fmt::Display for PartName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Segment(offset) => write!(f, "events-{offset}"),
            Self::Snapshot(number) => write!(f, "snapshot-{number}"),
            Self::Pages(number) => write!(f, "pages-{number}"),
        }
    }
}

/// An open part, in a file of its own or inside a pack.
#[derive(Clone)]
pub struct Part {
    pub name: PartName,
    pub file: Arc<File>,
    /// Where in the file it starts, and the offset by which its chunks know that place.
    pub place: u64,
    pub offset: u64,
    pub length: u64,
}

impl Part {
    pub fn open(directory: &Directory, name: PartName) -> Result<Self> {
        let file = directory.read(&name.to_string()).map_err(|it| blame(it, |it| name.lost(it)))?;
        let offset = if let PartName::Segment(offset) = name { offset } else { 0 };
        Ok(Self { name, length: file.metadata()?.len(), file: file.into(), place: 0, offset })
    }

    /// `offset` is not before its first.
    pub fn chunk(&self, offset: u64) -> Result<Chunk> {
        let place = self.place.saturating_add(offset - self.offset);
        Chunk::read_from(&self.file, place, offset).map_err(|error| match error.downcast_ref() {
            // Only the events may end early for want of a recorder.
            Some(damage) if !matches!(self.name, PartName::Segment(_)) => {
                Damaged::BadContents(format!("{}: {}", self.name, Damaged::problem(damage))).into()
            }
            _ => error,
        })
    }
}

/// The stream of events, in one file or in several.
pub struct Segments {
    first: Arc<File>,
    /// The directory and the offsets of the segments, if the events are cut into any.
    later: Option<(Arc<Directory>, Vec<u64>)>,
    /// Where the events ended when the trace was opened.
    pub end: u64,
}

impl Segments {
    pub fn in_one(file: Arc<File>) -> Self {
        Self { end: file.metadata().map_or(0, |status| status.len()), first: file, later: None }
    }

    /// `names` are those of the directory's parts, in order.
    pub fn in_directory(events: Arc<File>, directory: &Arc<Directory>, names: &[PartName]) -> Self {
        let offset =
            |name: &PartName| if let PartName::Segment(it) = name { Some(*it) } else { None };
        let starts: Vec<_> = names.iter().filter_map(offset).collect();
        let Some(&last) = starts.last() else { return Self::in_one(events) };
        let length = Part::open(directory, PartName::Segment(last)).map_or(0, |it| it.length);
        let later = Some((directory.clone(), starts));
        Self { first: events, later, end: last.saturating_add(length) }
    }

    /// Where the oldest segment starts, if there are any.
    pub fn start(&self) -> Option<u64> {
        self.later.as_ref().map(|(_, starts)| starts[0])
    }

    pub fn chunk(&self, offset: u64) -> Result<Chunk> {
        if let Some((directory, starts)) = &self.later
            && let Some(start) = starts[..starts.partition_point(|it| *it <= offset)].last()
        {
            return Part::open(directory, PartName::Segment(*start))?.chunk(offset);
        }
        Chunk::read(&self.first, offset)
    }
}
