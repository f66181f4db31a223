//! Writes a trace. The recorder only fills buffers; one other thread compresses, hashes and copies.
//!
//! That thread works strictly in order, so a chunk reaches the disk only after every copy that it
//! names. After its first failure it writes only `End`, so the trace is always a valid prefix.
//!
//! Nothing here waits for that thread, except at the program's end. The recorder bounds the queue
//! itself, by adding little while [`TraceWriter::is_behind`].

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::thread::JoinHandle;
use std::time::{SystemTime, UNIX_EPOCH};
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
use super::objects::ObjectWriter;
use super::reserve::Reserve;
use crate::cpu::{Level, Shown, this_cpu};
use crate::sys::process::spawn_without_signals;

/// A buffer is handed over once it holds this much. Larger chunks compress little better, and every
/// checkpoint of a replay keeps one.
const CHUNK_TARGET: usize = 256 << 10;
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

#[derive(Clone, Copy, Default)]
pub struct Settings {
    pub cpu: Shown,
    /// In bytes, holes aside.
    pub max_size: Option<u64>,
    /// The bytes to leave free on the disk, in place of the default.
    pub min_free: Option<u64>,
}

/// Takes the events that a job makes.
pub type Emit<'a> = &'a mut dyn FnMut(&Event);
type Producer = Box<dyn FnOnce(Emit) -> io::Result<()> + Send>;

enum Job {
    Chunk(Vec<u8>),
    Store {
        id: ObjectId,
        file: File,
        size: u64,
        modified: Option<SystemTime>,
    },
    Produce(Producer),
    /// Takes the size of the trace.
    KeepReplayable(SyncSender<u64>),
}

impl Job {
    fn cost(&self) -> Cost {
        match self {
            Self::Chunk(buffer) => Cost::Bytes(buffer.len()),
            Self::KeepReplayable(_) => Cost::Bytes(0),
            Self::Store { .. } | Self::Produce(_) => Cost::Descriptor,
        }
    }
}

pub struct TraceWriter {
    buffer: Vec<u8>,
    spare_buffers: Receiver<Vec<u8>>,
    backlog: Arc<Backlog>,
    /// Until the trace is finished.
    worker: Option<(Sender<Job>, JoinHandle<u64>)>,
}

impl TraceWriter {
    /// `directory` exists and is empty.
    pub fn create(directory: &Path, command: &[OsString], settings: Settings) -> Result<Self> {
        let files = Files::create(directory, settings).with_context(|| {
            format!("cannot write a trace in {directory:?}; choose another place with -o")
        })?;
        let (jobs, queue) = mpsc::channel();
        let (recycler, spare_buffers) = mpsc::sync_channel(SPARE_BUFFERS);
        let backlog = Arc::new(Backlog::for_this_thread());
        let worker = Worker { files, recycler, backlog: backlog.clone() };
        let command = command.to_vec();
        let work = move || worker.run(&command, settings.cpu, queue);
        let thread = spawn_without_signals("trace-writer", work)
            .context("cannot start the thread that writes the trace")?;
        Ok(Self { buffer: Vec::new(), spare_buffers, backlog, worker: Some((jobs, thread)) })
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

    /// Has the writer's thread make the next events, which suits ones that are long to read.
    pub fn append_later(
        &mut self,
        produce: impl FnOnce(Emit) -> io::Result<()> + Send + 'static,
    ) -> Ticket {
        self.flush();
        self.send(Job::Produce(Box::new(produce)))
    }

    /// Queues a copy of the first `size` bytes of `file`. Call it before appending the object's
    /// event. The copy moves the file's offset, so the program must not share that.
    pub fn store(&mut self, id: ObjectId, file: File, size: u64) -> Ticket {
        if size >= LARGE_COPY {
            self.flush();
        }
        let modified = file.metadata().and_then(|status| status.modified()).ok();
        self.send(Job::Store { id, file, size, modified })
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

    /// Waits until all is written. Returns the size of the trace, holes aside, or its [`Self::failure`].
    pub fn finish(&mut self) -> Result<u64, String> {
        self.flush();
        let thread = self.worker.take().map(|(_, thread)| thread);
        let size = thread.and_then(|thread| thread.join().ok()).unwrap_or(0);
        self.failure().map_or(Ok(size), Err)
    }

    fn flush_if_full(&mut self) {
        if self.buffer.len() >= CHUNK_TARGET {
            self.flush();
        }
    }

    fn send(&self, job: Job) -> Ticket {
        let ticket = self.backlog.add(job.cost());
        // If the thread has ended, the backlog says why.
        self.worker.iter().zip([job]).for_each(|((jobs, _), job)| drop(jobs.send(job)));
        ticket
    }
}

/// What is left of `room` after `bytes` more.
pub(super) fn spend(room: u64, bytes: usize) -> io::Result<u64> {
    room.checked_sub(bytes as u64).ok_or_else(|| io::Error::other("it has reached --max-size"))
}

struct Files {
    events: ChunkWriter,
    objects: ObjectWriter,
    /// What the files may hold, apart from a last event.
    limit: u64,
    reserve: Reserve,
    /// How much of the events file has its place on the disk.
    allocated: u64,
    has_provisional_end: bool,
}

impl Files {
    fn create(path: &Path, settings: Settings) -> io::Result<Self> {
        let directory = Directory::open(path)?;
        let start = size_of::<Preamble>() as u64;
        let events = directory.create(EVENTS)?;
        let reserve = Reserve::new(&events, settings.min_free);
        Ok(Self {
            events: ChunkWriter::new(events, start, COMPRESSION_LEVEL)?,
            objects: ObjectWriter::create(directory, reserve)?,
            limit: settings.max_size.unwrap_or(u64::MAX).saturating_sub(ROOM_FOR_END),
            reserve,
            allocated: 0,
            has_provisional_end: false,
        })
    }

    fn begin(&mut self, header: &[u8]) -> io::Result<()> {
        self.events.file.write_all_at(Preamble::CURRENT.as_bytes(), 0)?;
        self.append(header)
    }

    fn append(&mut self, contents: &[u8]) -> io::Result<()> {
        self.events.append_if(contents, |file, length| {
            spend(self.limit, (length + self.objects.length()) as usize)?;
            let wanted = (length + ROOM_FOR_END).next_multiple_of(PAGE_SIZE);
            if wanted > self.allocated {
                let more = wanted - self.allocated;
                // Without its header, the trace could not even say why it is empty.
                if self.allocated != 0 {
                    self.reserve.admit(file, more)?;
                }
                match fallocate(file, FallocateFlags::KEEP_SIZE, self.allocated, more) {
                    Err(full @ (Errno::NOSPC | Errno::DQUOT)) => return Err(full.into()),
                    // Not every file system can do this.
                    _ => self.allocated = wanted,
                }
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

    fn store(
        &mut self,
        id: ObjectId,
        file: &File,
        size: u64,
        modified: Option<SystemTime>,
    ) -> io::Result<()> {
        self.objects.store(id, file, size, self.limit.saturating_sub(self.length()))?;
        // A file that has grown is taken to have been appended to, which leaves the copy right.
        if file.metadata().is_ok_and(|now| now.len() <= size && now.modified().ok() != modified) {
            let gap =
                Event::Unrecorded("a mapped file was changed from outside while it was copied");
            self.append(&postcard::to_stdvec(&gap).map_err(io::Error::other)?)?;
        }
        Ok(())
    }

    /// Makes the trace whole after a failure, in the room that was kept for that.
    fn end_early(&mut self, why: &str) -> Result<()> {
        if self.events.length() > size_of::<Preamble>() as u64 {
            self.events.append(&postcard::to_stdvec(&Event::End { early: Some(why) })?)?;
            self.events.file.set_len(self.events.length())?;
        }
        Ok(())
    }

    fn length(&self) -> u64 {
        self.events.length() + self.objects.length()
    }
}

struct Worker {
    files: Files,
    recycler: SyncSender<Vec<u8>>,
    backlog: Arc<Backlog>,
}

impl Worker {
    fn run(mut self, command: &[OsString], shown: Shown, queue: Receiver<Job>) -> u64 {
        self.attempt(|files| files.begin(&encode_header(command, shown)));
        for job in queue {
            let cost = job.cost();
            match job {
                Job::Chunk(mut buffer) => {
                    self.attempt(|files| files.append(&buffer));
                    buffer.clear();
                    let _ = self.recycler.try_send(buffer);
                }
                Job::Store { id, file, size, modified } => {
                    self.attempt(|files| files.store(id, &file, size, modified))
                }
                Job::Produce(produce) => self.attempt(|files| append_produced(files, produce)),
                Job::KeepReplayable(size) => {
                    self.attempt(Files::end_provisionally);
                    let _ = size.send(self.files.length());
                }
            }
            self.backlog.remove(cost);
        }
        if self.files.has_provisional_end {
            self.attempt(|files| files.events.file.set_len(files.events.length()));
        }
        self.files.length()
    }

    fn attempt(&mut self, write: impl FnOnce(&mut Files) -> io::Result<()>) {
        if self.backlog.failure().is_none()
            && let Err(error) = write(&mut self.files)
        {
            let why = self.backlog.fail(format!("the trace cannot grow: {error}"));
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

/// Gives each event a chunk, since such events are long.
fn append_produced(files: &mut Files, produce: Producer) -> io::Result<()> {
    let (mut buffer, mut appended) = (Vec::new(), Ok(()));
    produce(&mut |event| {
        buffer.clear();
        postcard::to_io(event, &mut buffer).expect("every event has an encoding");
        if appended.is_ok() {
            appended = files.append(&buffer);
        }
    })?;
    appended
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
