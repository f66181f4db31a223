//! Writes a trace. The recorder only fills buffers; one other thread compresses, hashes and copies.
//!
//! That thread works strictly in order, so a chunk reaches the disk only after every copy that it
//! names. After its first failure it writes only `End`, so the trace is always a valid prefix.
//!
//! Nothing here waits for that thread, except at the program's end. The recorder bounds the queue
//! itself, by adding little while [`TraceWriter::is_behind`].

use std::ffi::OsString;
use std::fs::File;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant, UNIX_EPOCH};
use std::{io, mem};

use anyhow::{Context, Result};
use rrpage::layout::{ENTRY, RESERVED};
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use trace_format::framing::Preamble;
use trace_format::{Bytes, Event, Header, MAX_PAYLOAD, ObjectId, PAGE_SIZE};
use zerocopy::IntoBytes;

use super::backlog::{Backlog, Cost, Ticket};
use super::chunks::ChunkWriter;
use super::files::{Directory, EVENTS};
use super::inbox::Inbox;
use super::objects::ObjectWriter;
use super::original::Original;
use super::reads::{Emit, Piece, Reader};
use super::reserve::Reserve;
use super::snapshots::{Keep, Keeper, Source, Urgency, Usage};
use crate::cpu::{Level, Shown, this_cpu};
use crate::sys::process::spawn_without_signals;
use crate::sys::{heap, query};

/// A buffer is handed over once it holds this much. Larger chunks compress little better, and every
/// checkpoint of a replay keeps one.
pub(super) const CHUNK_TARGET: usize = 256 << 10;
/// Longer runs of events are cut up, or each buffer would sooner or later grow to a whole log's size.
const LARGEST_PIECE: usize = 3 * CHUNK_TARGET;
/// How many emptied buffers are kept for reuse.
const SPARE_BUFFERS: usize = 4;
/// The fastest level that still models its input: the recorder must keep up with the program.
const COMPRESSION_LEVEL: i32 = 1;
/// Kept in hand, both on the disk and under the limit, for a chunk that says why the trace ends.
const ROOM_FOR_END: u64 = 1024;
/// A copy this large may well be what fills the disk, so the events before it are saved first.
const LARGE_COPY: u64 = 16 << 20;
/// A job that sleeps, and takes longer than this, has waited for the disk.
const SLOW_WRITE: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, Default)]
pub struct Settings {
    pub cpu: Shown,
    /// In bytes, holes aside.
    pub max_size: Option<u64>,
    /// The bytes to leave free on the disk, in place of the default.
    pub min_free: Option<u64>,
    /// Whether [`TraceWriter::snapshot`] may be called, for which every event has to be followed.
    pub takes_snapshots: bool,
    /// Whether the events before the first snapshot give only the program's layout, and are to go.
    pub starts_with_snapshot: bool,
    pub keep: Keep,
}

enum Job {
    Chunk(Vec<u8>),
    Store(ObjectId, Original),
    /// Stands for the pieces of the reader's next read.
    Read,
    /// It has a way to send [`Job::Settle`] once the snapshot is written.
    Snapshot(Box<dyn Source + Send>, Sender<Job>),
    /// Alone of these, it is not the recorder's, and is not in the backlog.
    Settle,
    /// The trace ends here, for this reason.
    End(String),
    /// Takes the size of the trace.
    KeepReplayable(SyncSender<u64>),
}

impl Job {
    fn cost(&self) -> Cost {
        match self {
            Self::Chunk(buffer) => Cost::Bytes(buffer.len()),
            Self::Snapshot(..) | Self::Settle | Self::End(_) | Self::KeepReplayable(_) => {
                Cost::Bytes(0)
            }
            Self::Store(..) | Self::Read => Cost::Descriptor,
        }
    }
}

pub struct TraceWriter {
    buffer: Vec<u8>,
    spare_buffers: Receiver<Vec<u8>>,
    reader: Reader,
    inboxes: (Inbox<Job>, Inbox<Piece>),
    backlog: Arc<Backlog>,
    urgency: Urgency,
    /// Until the trace is closed.
    jobs: Option<Sender<Job>>,
    /// Until the trace is finished, when it gives the size.
    worker: Option<JoinHandle<u64>>,
    size: u64,
}

impl TraceWriter {
    /// `directory` exists and is empty.
    pub fn create(directory: &Path, command: &[OsString], settings: Settings) -> Result<Self> {
        let urgency = Urgency::default();
        let files = Files::create(directory, settings, urgency.clone()).with_context(|| {
            format!("cannot write a trace in {directory:?}; choose another place with -o")
        })?;
        let (jobs, queue) = Inbox::new();
        let (recycler, spare_buffers) = mpsc::sync_channel(SPARE_BUFFERS);
        let backlog = Arc::new(Backlog::for_this_thread());
        let (reader, pieces) = Reader::new(backlog.clone());
        let inboxes = (queue.clone(), pieces.clone());
        let worker = Worker { files, recycler, pieces, backlog: backlog.clone(), has_ended: false };
        let command = command.to_vec();
        let work = move || worker.run(&command, settings.cpu, queue);
        let thread = spawn_without_signals("trace-writer", work)
            .context("cannot start the thread that writes the trace")?;
        let (buffer, jobs, worker) = (Vec::new(), Some(jobs), Some(thread));
        let mut writer = Self {
            urgency,
            buffer,
            spare_buffers,
            reader,
            inboxes,
            backlog,
            jobs,
            worker,
            size: 0,
        };
        if settings.starts_with_snapshot {
            writer.append(&Event::Unrecorded(
                "the recording ended before its first snapshot was whole",
            ));
        }
        Ok(writer)
    }

    pub fn append(&mut self, event: &Event) {
        postcard::to_io(event, &mut self.buffer).expect("every event has an encoding");
        self.flush_if_full();
    }

    /// Appends whole events that are already encoded: at most 2 MiB of them.
    pub fn append_encoded(&mut self, mut events: &[u8]) {
        let mut rest = events;
        while events.len() > LARGEST_PIECE && Event::take(&mut rest).is_some() {
            let length = events.len() - rest.len();
            if self.buffer.len() + length >= CHUNK_TARGET {
                self.buffer.extend_from_slice(&events[..length]);
                self.flush();
                events = rest;
            }
        }
        self.buffer.extend_from_slice(events);
        self.flush_if_full();
    }

    /// Has the reader's thread make the next events, which suits ones that are long to read.
    pub fn append_later(
        &mut self,
        produce: impl FnOnce(Emit) -> io::Result<()> + Send + 'static,
    ) -> Ticket {
        self.flush();
        self.send(Job::Read);
        self.reader.start(Box::new(produce))
    }

    /// Queues a copy of `size` bytes, which has `part` of `file` and is otherwise zeros. Call it before
    /// appending the object's event. It moves the file's offset, so the program must not share that.
    pub fn store(&mut self, id: ObjectId, file: File, size: u64, part: Range<u64>) -> Ticket {
        if part.end - part.start >= LARGE_COPY {
            self.flush();
        }
        let (errand, ticket) = self.backlog.errand();
        self.send(Job::Store(id, Original::new(file, size, part, errand)));
        ticket
    }

    /// Queues a snapshot of `source`, which stands where the events that were appended leave it.
    pub fn snapshot(&mut self, source: Box<dyn Source + Send>) {
        self.flush();
        if let Some(jobs) = self.jobs.clone() {
            self.send(Job::Snapshot(source, jobs));
        }
    }

    /// Whether the trace cannot keep to its size without another snapshot.
    pub fn needs_snapshot(&self) -> bool {
        self.urgency.is_urgent()
    }

    /// Hands over what is buffered, so that it soon survives the recorder's death.
    pub fn flush(&mut self) {
        if !self.buffer.is_empty() {
            let spare = self.spare_buffers.try_recv().unwrap_or_default();
            let full = mem::replace(&mut self.buffer, spare);
            self.send(Job::Chunk(full));
        }
    }

    pub fn is_behind(&self) -> bool {
        self.backlog.is_full()
    }

    /// Whether the writer has ever fallen as far behind as it may.
    pub fn has_overflowed(&self) -> bool {
        self.backlog.has_overflowed()
    }

    /// Gives up all that is queued, and so ends the trace, if the program is about to need the memory.
    pub fn make_way(&self) {
        if self.backlog.is_in_the_way() {
            self.backlog.fail("the disk is behind, and memory is too short to wait for it".into());
            self.inboxes.0.empty(|job| self.backlog.remove(job.cost()));
            self.inboxes.1.empty(|piece| {
                if let Piece::Events(events) = piece {
                    self.backlog.remove(Cost::Read(events.len()));
                }
            });
            heap::trim();
        }
    }

    /// Why the trace no longer grows, if that is so.
    pub fn failure(&self) -> Option<String> {
        self.backlog.failure().map(String::from)
    }

    /// Waits until all is written, and returns the size of the trace. From now on the trace always
    /// has an end, whose place the next chunk takes.
    pub fn keep_replayable(&mut self) -> u64 {
        self.flush();
        let (sender, size) = mpsc::sync_channel(1);
        self.send(Job::KeepReplayable(sender));
        size.recv().unwrap_or(0)
    }

    /// Ends the trace as a [`Self::failure`] would, once all that has been appended is written.
    pub fn end(&mut self, why: &str) {
        self.flush();
        self.send(Job::End(why.into()));
    }

    /// Lets the writer finish by itself. The program no longer keeps still for any [`Ticket`], so the
    /// trace ends before the first job that still needs that, and gives `why` as the reason.
    pub fn cut_off(&mut self, why: &str) {
        self.backlog.cut_off(why);
        self.flush();
        self.jobs = None;
    }

    /// Waits until all is written. Returns the size of the trace, holes aside, or its [`Self::failure`].
    pub fn finish(&mut self) -> Result<u64, String> {
        self.flush();
        self.jobs = None;
        self.size = self.worker.take().and_then(|thread| thread.join().ok()).unwrap_or(self.size);
        self.failure().map_or(Ok(self.size), Err)
    }

    fn flush_if_full(&mut self) {
        if self.buffer.len() >= CHUNK_TARGET {
            self.flush();
        }
    }

    fn send(&self, job: Job) {
        // If the thread has ended early, the backlog says why.
        let is_running = self.worker.as_ref().is_some_and(|thread| !thread.is_finished());
        if let Some(jobs) = self.jobs.as_ref().filter(|_| is_running) {
            self.backlog.add(job.cost());
            let _ = jobs.send(job);
        }
    }
}

/// What is left of `room` after `bytes` more.
pub(super) fn spend(room: u64, bytes: usize) -> io::Result<u64> {
    room.checked_sub(bytes as u64).ok_or_else(|| io::Error::other("it has reached --max-size"))
}

struct Files {
    events: ChunkWriter,
    objects: ObjectWriter,
    keeper: Option<Keeper>,
    /// What the files may hold, apart from a last event.
    limit: u64,
    reserve: Reserve,
    /// How much of the events file has its place on the disk.
    allocated: u64,
    has_provisional_end: bool,
}

impl Files {
    fn create(path: &Path, settings: Settings, urgency: Urgency) -> io::Result<Self> {
        let directory = Arc::new(Directory::open(path)?);
        let Settings { takes_snapshots, starts_with_snapshot, keep, .. } = settings;
        let start = size_of::<Preamble>() as u64;
        let events = directory.create(EVENTS)?;
        let reserve = Reserve::new(&events, settings.min_free);
        Ok(Self {
            events: ChunkWriter::new(events, start, COMPRESSION_LEVEL)?,
            objects: ObjectWriter::create(directory.clone(), reserve, keep.is_bounded())?,
            keeper: takes_snapshots
                .then(|| Keeper::new(directory, keep, starts_with_snapshot, urgency)),
            limit: settings.max_size.unwrap_or(u64::MAX).saturating_sub(ROOM_FOR_END),
            reserve,
            allocated: 0,
            has_provisional_end: false,
        })
    }

    fn begin(&mut self, header: &[u8]) -> io::Result<()> {
        self.events.file.write_all_at(Preamble::CURRENT.as_bytes(), 0)?;
        self.append_chunk(header)?;
        if self.keeper.as_ref().is_some_and(Keeper::has_segments) {
            self.begin_segment()
        } else {
            Ok(())
        }
    }

    fn append(&mut self, events: &[u8]) -> io::Result<()> {
        self.make_room(events.len() as u64)?;
        self.append_chunk(events)?;
        self.keeper.iter_mut().for_each(|keeper| keeper.follow(events, self.events.offset()));
        Ok(())
    }

    /// Drops the oldest part of a bounded trace, so that it can take this many more bytes.
    fn make_room(&mut self, bytes: u64) -> io::Result<()> {
        self.keeper_with_usage(bytes).map_or(Ok(()), |(keeper, usage)| keeper.make_room(usage))
    }

    fn keeper_with_usage(&mut self, more: u64) -> Option<(&mut Keeper, Usage<'_>)> {
        let (offset, segment) = (self.events.offset(), self.events.length() + more + ROOM_FOR_END);
        Some((self.keeper.as_mut()?, Usage { offset, segment, copies: &mut self.objects }))
    }

    /// If this fails, the events go on in their present file.
    fn begin_segment(&mut self) -> io::Result<()> {
        let Some(keeper) = &mut self.keeper else { return Ok(()) };
        let file =
            keeper.add_segment(self.events.offset(), &|file| allocate(file, 0, PAGE_SIZE))?;
        let length = self.events.length();
        self.allocated = PAGE_SIZE;
        let old = self.events.go_on_in(file);
        if self.has_provisional_end {
            self.end_provisionally()?;
        }
        old.set_len(length)
    }

    fn begin_snapshot(
        &mut self,
        source: Box<dyn Source + Send>,
        jobs: Sender<Job>,
    ) -> io::Result<()> {
        if self.keeper.as_ref().is_some_and(|keeper| keeper.wants_segment(self.events.offset())) {
            let _ = self.begin_segment();
        }
        let limits = (self.limit.saturating_sub(self.length()), self.reserve);
        let Some((keeper, usage)) = self.keeper_with_usage(0) else { return Ok(()) };
        keeper.begin(source, usage, limits, move || drop(jobs.send(Job::Settle)))
    }

    /// Waits for any snapshot that is being written, and drops what that makes needless.
    fn settle(&mut self) -> io::Result<()> {
        self.keeper.as_mut().map_or(Ok(()), Keeper::settle)?;
        self.make_room(0)
    }

    fn append_chunk(&mut self, contents: &[u8]) -> io::Result<()> {
        let others = self.length() - self.events.length();
        self.events.append_if(contents, |file, length| {
            spend(self.limit, (length + others) as usize)?;
            let wanted = (length + ROOM_FOR_END).next_multiple_of(PAGE_SIZE);
            if wanted > self.allocated {
                let more = wanted - self.allocated;
                // Without its header, the trace could not even say why it is empty.
                if self.allocated != 0 {
                    self.reserve.admit(file, more)?;
                }
                allocate(file, self.allocated, more)?;
                self.allocated = wanted;
            }
            Ok(())
        })?;
        if self.has_provisional_end { self.end_provisionally() } else { Ok(()) }
    }

    fn end_provisionally(&mut self) -> io::Result<()> {
        self.has_provisional_end = true;
        let early = Some("processes that outlived the program were still being recorded");
        let end = postcard::to_stdvec(&Event::End { early }).expect("every event has an encoding");
        self.events.append_provisionally(&end)
    }

    fn store(&mut self, id: ObjectId, original: &mut Original) -> io::Result<()> {
        self.make_room(original.most_data()?)?;
        self.objects.store(id, original, self.limit.saturating_sub(self.length()))?;
        if original.was_changed() {
            let gap =
                Event::Unrecorded("a mapped file was changed from outside while it was copied");
            self.append(&postcard::to_stdvec(&gap).map_err(io::Error::other)?)?;
        }
        Ok(())
    }

    /// Makes the trace whole after a failure, in the room that was kept for that.
    fn end_early(&mut self, why: &str) -> Result<()> {
        if self.events.offset() > size_of::<Preamble>() as u64 {
            self.events.append(&postcard::to_stdvec(&Event::End { early: Some(why) })?)?;
            self.events.file.set_len(self.events.length())?;
        }
        Ok(())
    }

    fn length(&self) -> u64 {
        self.events.length() + self.objects.length() + self.keeper.as_ref().map_or(0, Keeper::bytes)
    }
}

/// Gives a part of the file its place on the disk.
fn allocate(file: &File, offset: u64, length: u64) -> io::Result<()> {
    match fallocate(file, FallocateFlags::KEEP_SIZE, offset, length) {
        Err(full @ (Errno::NOSPC | Errno::DQUOT)) => Err(full.into()),
        // Not every file system can do this.
        _ => Ok(()),
    }
}

struct Worker {
    files: Files,
    recycler: SyncSender<Vec<u8>>,
    pieces: Inbox<Piece>,
    backlog: Arc<Backlog>,
    has_ended: bool,
}

impl Worker {
    fn run(mut self, command: &[OsString], shown: Shown, queue: Inbox<Job>) -> u64 {
        self.attempt(|files| files.begin(&encode_header(command, shown)));
        while let Some(job) = queue.take(|| true) {
            let cost = job.cost();
            match job {
                Job::Chunk(mut buffer) => {
                    self.attempt(|files| files.append(&buffer));
                    buffer.clear();
                    let _ = self.recycler.try_send(buffer);
                }
                Job::Store(id, mut original) => {
                    self.attempt(|files| files.store(id, &mut original))
                }
                Job::Read => self.append_read(),
                Job::Snapshot(source, jobs) => {
                    self.attempt(|files| files.begin_snapshot(source, jobs))
                }
                Job::Settle => {
                    self.attempt(Files::settle);
                    continue;
                }
                Job::End(why) => {
                    self.attempt(Files::settle);
                    self.backlog.fail(why);
                    self.attempt(|_| Ok(()));
                }
                Job::KeepReplayable(size) => {
                    self.attempt(Files::end_provisionally);
                    let _ = size.send(self.files.length());
                }
            }
            self.backlog.remove(cost);
        }
        self.attempt(|files| match files.has_provisional_end {
            true => files.events.file.set_len(files.events.length()),
            false => Ok(()),
        });
        self.files.length()
    }

    fn append_read(&mut self) {
        while let Some(piece) = self.pieces.take(|| self.backlog.failure().is_none()) {
            match piece {
                Piece::Events(events) => {
                    self.attempt(|files| files.append(&events));
                    self.backlog.remove(Cost::Read(events.len()));
                }
                Piece::End(outcome) => return self.attempt(|_| outcome),
            }
        }
    }

    fn attempt(&mut self, write: impl FnOnce(&mut Files) -> io::Result<()>) {
        let (began, sleeps) = (Instant::now(), query::voluntary_switches());
        if self.backlog.failure().is_none()
            && let Err(error) = write(&mut self.files)
        {
            let why = self.backlog.cutoff().map(String::from);
            self.backlog.fail(why.unwrap_or_else(|| format!("the trace cannot grow: {error}")));
        }
        self.backlog
            .note_disk(began.elapsed() > SLOW_WRITE && query::voluntary_switches() != sleeps);
        if let Some(why) = self.backlog.failure()
            && !mem::replace(&mut self.has_ended, true)
        {
            // Failing this too, the trace is merely cut short.
            let _ = self.files.end_early(why);
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.backlog.fail("the trace's writer panicked".into());
        }
    }
}

fn encode_header(command: &[OsString], shown: Shown) -> Vec<u8> {
    let words = command.iter().flat_map(|word| word.as_bytes().iter().copied().chain([0]));
    let command: Vec<u8> = words.take(MAX_PAYLOAD).collect();
    let level = shown.0.map(Level::name);
    let header = Header {
        recorder: env!("CARGO_PKG_VERSION"),
        command: Bytes(&command),
        started: UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64,
        cpu: this_cpu(),
        level: level.as_deref(),
        needs: shown.needs(),
        entry: ENTRY,
        reserved: RESERVED,
    };
    postcard::to_stdvec(&header).expect("every header has an encoding")
}
