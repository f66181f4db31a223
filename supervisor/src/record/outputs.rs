//! What the program writes to the recorder's stdout and stderr, which replay repeats.
//!
//! Each descriptor table has a class for each entry, which says whether it leads to one of the two
//! streams. Groups run in parallel, so a lock on each stream keeps the writes in the trace in the
//! order in which they happened. A thread holds it from before its write until that is logged.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use rrpage::record::Class;
use rustix::fs::{FileType, Stat, fstat, makedev, stat};
use trace_format::{Event, Span, Stream, digest_bytes};

use super::arena::{DescriptorTable, Slots};
use super::failure::Result;
use super::files::{self, FileId};
use super::journal::{Journal, read_memory};
use super::model::{Space, Thread, Threads};
use crate::tracee::Task;

const STREAMS: [(u32, Stream); 2] = [(1, Stream::Stdout), (2, Stream::Stderr)];

/// The files behind the recorder's stdout and stderr.
pub struct Streams {
    open: Vec<(u32, Class)>,
    /// Any descriptor for one of these files is that stream, as after opening `/dev/stdout`.
    files: Vec<(FileId, Stream)>,
}

impl Streams {
    pub fn inherited() -> Self {
        Self::with([rustix::stdio::stdout(), rustix::stdio::stderr()].map(|it| fstat(it).ok()))
    }

    /// Those of a process that is running already.
    pub fn of(task: Task) -> Self {
        Self::with(STREAMS.map(|(fd, _)| stat(files::link(task, fd)).ok()))
    }

    fn with(statuses: [Option<Stat>; 2]) -> Self {
        let mut streams = Self { open: Vec::new(), files: Vec::new() };
        for ((fd, stream), status) in STREAMS.into_iter().zip(statuses) {
            let Some(status) = status else { continue };
            streams.open.push((fd, Class::Output(stream)));
            let is_null = FileType::from_raw_mode(status.st_mode) == FileType::CharacterDevice
                && status.st_rdev == makedev(1, 3);
            if !is_null {
                streams
                    .files
                    .push((FileId { device: status.st_dev, inode: status.st_ino }, stream));
            }
        }
        streams
    }
}

pub struct Outputs {
    streams: Streams,
    slots: Rc<Slots>,
    threads: Rc<Threads>,
    journal: Rc<Journal>,
}

impl Outputs {
    pub fn new(
        streams: Streams,
        slots: Rc<Slots>,
        threads: Rc<Threads>,
        journal: Rc<Journal>,
    ) -> Self {
        let commons = slots.commons();
        streams.files.iter().for_each(|(file, _)| commons.watched.insert(file.device, file.inode));
        let are_one = matches!(streams.files[..], [(stdout, _), (stderr, _)] if stdout == stderr);
        commons.streams_are_one.store(are_one, Relaxed);
        Self { streams, slots, threads, journal }
    }

    /// The first process's descriptor table.
    pub fn first_descriptors(&self, space: &Space) -> Result<Rc<DescriptorTable>> {
        self.slots.descriptors(&space.slot, self.streams.open.iter().copied())
    }

    /// The table of any other process that was found running. Its files say which are the streams.
    pub fn found_descriptors(&self, space: &Space) -> Result<Rc<DescriptorTable>> {
        self.slots.descriptors(&space.slot, std::iter::empty())
    }

    pub fn stream_of(&self, file: FileId) -> Option<Stream> {
        self.streams.files.iter().find(|(known, _)| *known == file).map(|(_, stream)| *stream)
    }

    pub fn holds_lock(&self, thread: &Thread, stream: Stream) -> bool {
        self.slots.commons().output_lock(stream).is_held_by(&thread.slot)
    }

    pub fn is_writing(&self, thread: &Thread) -> bool {
        STREAMS.iter().any(|(_, stream)| self.holds_lock(thread, *stream))
    }

    pub fn try_lock(&self, thread: &Thread, stream: Stream) -> bool {
        let lock = self.slots.commons().output_lock(stream);
        let last_group = lock.last_group();
        if lock.try_lock(last_group, &thread.slot) {
            // That group's last write must come before this one in the trace.
            self.threads.group(last_group).inspect(|group| self.journal.drain(group));
        }
        lock.is_held_by(&thread.slot)
    }

    pub fn unlock(&self, thread: &Thread) {
        STREAMS
            .iter()
            .for_each(|(_, stream)| self.slots.commons().output_lock(*stream).unlock(&thread.slot));
    }

    /// Logs output that replay finds in its own memory.
    pub fn log_sent(&self, thread: &Thread, stream: Stream, span: Span) -> io::Result<()> {
        let mut bytes = vec![0; span.length as usize];
        let length = thread.task().read_some(span.start, &mut bytes)?;
        let (address, digest) = (span.start, digest_bytes(&bytes[..length]));
        self.journal.log(thread, &Event::Output { stream, address, length: length as u64, digest });
        if length < bytes.len() {
            self.journal
                .log(thread, &Event::Unrecorded("output was unmapped while it was written"));
        }
        Ok(())
    }

    /// Logs the bytes themselves, for a thread whose memory replay may no longer have.
    pub fn log_last_sent(&self, thread: &Thread, stream: Stream, span: Span) -> io::Result<()> {
        read_memory(thread.task(), span, |_, bytes| {
            self.journal.log(thread, &Event::OutputCopy { stream, bytes })
        })
    }

    /// Logs output that the kernel has copied from a file.
    pub fn log_copied(
        &self,
        thread: &Thread,
        stream: Stream,
        file: File,
        range: Range<u64>,
    ) -> io::Result<()> {
        self.journal
            .log_file(thread, file, range, move |_, bytes| Event::OutputCopy { stream, bytes })
    }
}
