//! The trace writer's side of snapshots. It follows the events that are written, gives each snapshot
//! a thread of its own so that events keep flowing meanwhile, and holds the trace within its bounds.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::JoinHandle;

use trace_format::{Event, ObjectId};

use super::outline::Outline;
use super::pages::PageWriter;
use super::shelf::{Cut, Keep, Shelf};
use super::source::Source;
use super::writer::{Draft, Written};
use crate::sys::process::spawn_without_signals;
use crate::trace::files::Directory;
use crate::trace::objects::ObjectWriter;
use crate::trace::parts::PartName;
use crate::trace::reserve::Reserve;

/// Under `--keep-size`, a snapshot is due once events have taken this share of the room for them.
const SNAPSHOTS_PER_WINDOW: u64 = 4;

const TOO_SMALL: &str = "a snapshot does not fit in --keep-size, which needs room for the program's \
                         mapped files and two snapshots of its memory";

/// Tells the recorder that the trace needs another snapshot to stay within its size.
#[derive(Clone, Default)]
pub struct Urgency(Arc<AtomicBool>);

impl Urgency {
    pub fn is_urgent(&self) -> bool {
        self.0.load(Relaxed)
    }
}

/// The rest of the trace.
pub struct Usage<'a> {
    /// Where the events end.
    pub offset: u64,
    /// The bytes of the last segment, and any that are about to be written.
    pub segment: u64,
    pub copies: &'a mut ObjectWriter,
}

type Boxed = Box<dyn Source + Send>;

struct Running {
    number: u32,
    cut: Cut,
    bytes: Arc<AtomicU64>,
    thread: JoinHandle<(Boxed, PageWriter, io::Result<Written>)>,
}

pub struct Keeper {
    directory: Arc<Directory>,
    keep: Keep,
    urgency: Urgency,
    /// The events before the first snapshot lack the program's memory.
    starts_with_snapshot: bool,
    /// `None` after bytes that are no event, which only a program that scribbles on its log causes.
    outline: Option<Outline>,
    shelf: Shelf,
    pages: PageWriter,
    last_number: u32,
    running: Option<Running>,
    /// Objects that have been retired, each with the offset after that event.
    retired: VecDeque<(ObjectId, u64)>,
    /// The size of the copies that the last snapshot needs, and of all that had been made by then.
    copies_in_use: u64,
    copied_by_last: u64,
}

impl Keeper {
    pub fn new(
        directory: Arc<Directory>,
        keep: Keep,
        starts_with_snapshot: bool,
        urgency: Urgency,
    ) -> Self {
        Self {
            shelf: Shelf::new(directory.clone(), keep),
            directory,
            keep,
            urgency,
            starts_with_snapshot,
            outline: Some(Outline::default()),
            pages: PageWriter::default(),
            last_number: 0,
            running: None,
            retired: VecDeque::new(),
            copies_in_use: 0,
            copied_by_last: 0,
        }
    }

    /// Takes the events of a chunk that has been written, and ends at `offset`.
    pub fn follow(&mut self, mut events: &[u8], offset: u64) {
        let (Some(outline), is_bounded) = (&mut self.outline, self.keep.is_bounded()) else {
            return;
        };
        while let Some(event) = Event::take(&mut events) {
            outline.follow(&event);
            if let (Event::ObjectRetire(id), true) = (event, is_bounded) {
                self.retired.push_back((id, offset));
            }
            outline.skim(&mut events);
        }
        self.outline.take_if(|_| !events.is_empty());
    }

    /// The bytes of all files but the copies and the last segment.
    pub fn bytes(&self) -> u64 {
        self.shelf.bytes() + self.running.as_ref().map_or(0, |it| it.bytes.load(Relaxed))
    }

    /// Whether the events are cut into segments at all.
    pub fn has_segments(&self) -> bool {
        self.keep.is_bounded() || self.starts_with_snapshot
    }

    pub fn wants_segment(&self, offset: u64) -> bool {
        self.shelf.wants_segment(self.cut(offset))
    }

    /// Makes the file for the events from `offset` on, unless `prepare` fails for it.
    pub fn add_segment(
        &mut self,
        offset: u64,
        prepare: &dyn Fn(&File) -> io::Result<()>,
    ) -> io::Result<File> {
        let name = PartName::Segment(offset).to_string();
        let file = self.directory.create(&name)?;
        prepare(&file).inspect_err(|_| drop(self.directory.remove(&name)))?;
        self.shelf.add_segment(self.cut(offset));
        Ok(file)
    }

    /// Starts a snapshot of `source`, which is where the events are. It may take `room` bytes.
    /// `when_done` is called on its thread, and has to bring about a call of [`Self::settle`].
    pub fn begin(
        &mut self,
        mut source: Boxed,
        mut usage: Usage,
        (room, reserve): (u64, Reserve),
        when_done: impl FnOnce() + Send + 'static,
    ) -> io::Result<()> {
        self.settle()?;
        let Some(outline) = self.outline.clone() else { return Ok(()) };
        // The trace must have room for the new snapshot before it can do without the last.
        let last = self.shelf.latest().map_or(0, |(_, bytes)| bytes);
        self.drop_until_within_size(&mut usage, last);
        self.copies_in_use = usage.copies.length_of(outline.stored_objects().map(|(id, _)| id));
        self.copied_by_last = usage.copies.added();
        let bound = self.keep.size.filter(|_| !self.keep.is_elastic);
        let fits = bound.map_or(u64::MAX, |size| size.saturating_sub(self.copies_in_use + last));

        self.last_number += 1;
        let (number, cut) = (self.last_number, self.cut(usage.offset));
        let (directory, bytes) = (self.directory.clone(), Arc::new(AtomicU64::new(0)));
        let (mut pages, taken) = (std::mem::take(&mut self.pages), bytes.clone());
        let thread = spawn_without_signals("snapshot-writer", move || {
            let admit = |file: &File, bytes: u64| {
                if bytes > fits {
                    return Err(io::Error::new(io::ErrorKind::FileTooLarge, TOO_SMALL));
                }
                crate::trace::writer::spend(room, bytes as usize)?;
                reserve.admit(file, bytes.saturating_sub(taken.swap(bytes, Relaxed)))
            };
            let draft = Draft { outline, number, offset: cut.offset };
            let written = draft.write(&directory, &mut *source, &mut pages, &admit);
            when_done();
            (source, pages, written)
        })?;
        self.running = Some(Running { number, cut, bytes, thread });
        Ok(())
    }

    /// Waits for the snapshot that is being written, if there is one. It fails if the trace must end.
    pub fn settle(&mut self) -> io::Result<()> {
        let Some(Running { number, cut, thread, .. }) = self.running.take() else { return Ok(()) };
        let Ok((mut source, pages, written)) = thread.join() else {
            return Err(io::Error::other("the writer of a snapshot panicked"));
        };
        self.pages = pages;
        let outcome = written.map(|written| self.shelf.add_snapshot(number, cut, written));
        if outcome.is_ok() {
            self.urgency.0.store(false, Relaxed);
            if std::mem::take(&mut self.starts_with_snapshot) {
                self.shelf.drop_oldest();
            }
        }
        source.conclude(&outcome);
        match outcome {
            Err(error) if error.kind() == io::ErrorKind::FileTooLarge => Err(error),
            _ => Ok(()),
        }
    }

    /// Comes before the trace grows to `usage`. It fails if the trace must end.
    pub fn make_room(&mut self, mut usage: Usage) -> io::Result<()> {
        self.shelf.drop_older_than_window(self.cut(usage.offset).nanoseconds);
        // A snapshot grows on its own thread, and is likely to come out a little larger than the last.
        let likely =
            self.shelf.latest().map_or(0, |(_, bytes)| bytes) + self.size().unwrap_or(0) / 32;
        let to_come =
            self.running.as_ref().map_or(0, |it| likely.saturating_sub(it.bytes.load(Relaxed)));
        self.drop_until_within_size(&mut usage, to_come);
        if !self.drop_until_within_size(&mut usage, 0) && self.running.is_some() {
            // The program waits for the disk, as it does whenever the writer is behind.
            self.settle()?;
            self.drop_until_within_size(&mut usage, 0);
        }
        let Some(size) = self.size() else { return Ok(()) };
        // A snapshot rids the trace of the events before it, and of the files that are no longer mapped.
        let (cut, snapshot) = self.shelf.latest().unwrap_or_default();
        let grown = usage.offset - cut.offset + usage.copies.added() - self.copied_by_last;
        let room = size.saturating_sub(self.copies_in_use + 2 * snapshot);
        let share = (room / SNAPSHOTS_PER_WINDOW).max(size / 64);
        self.urgency.0.store(self.running.is_none() && grown > share, Relaxed);
        Ok(())
    }

    /// Makes room for `more` bytes, and says whether it could.
    fn drop_until_within_size(&mut self, usage: &mut Usage, more: u64) -> bool {
        let size = self.size().unwrap_or(u64::MAX);
        loop {
            let needless = self.retired.partition_point(|(_, at)| *at <= self.shelf.start());
            self.retired.drain(..needless).for_each(|(id, _)| _ = usage.copies.release(id));
            if self.bytes() + usage.segment + usage.copies.length() + more <= size {
                return true;
            } else if !self.shelf.drop_oldest() {
                return false;
            }
        }
    }

    fn size(&self) -> Option<u64> {
        let least = self.shelf.latest().filter(|_| self.keep.is_elastic).map(|(_, it)| 3 * it);
        self.keep.size.map(|size| size.max(least.unwrap_or(0)))
    }

    fn cut(&self, offset: u64) -> Cut {
        Cut {
            offset,
            nanoseconds: self.outline.as_ref().map_or(u64::MAX >> 8, |it| it.nanoseconds),
        }
    }
}
