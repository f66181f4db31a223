//! Writes a trace. The recorder only fills buffers; one other thread compresses, hashes and copies.
//!
//! That thread works strictly in order, so a chunk reaches the disk only after every copy that it
//! names. After its first failure it writes nothing more, so the trace is always a valid prefix.

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::UNIX_EPOCH;
use std::{io, mem};

use anyhow::{Context, Result, anyhow, bail};
use trace_format::{Bytes, Event, Header, MAX_PAYLOAD, ObjectId};

use super::chunks::ChunkWriter;
use super::cpu;
use super::files::{Directory, EVENTS};
use super::objects::ObjectWriter;
use crate::sys::process::{block_signals, set_signal_mask};

/// A buffer is handed over once it holds this much. Larger chunks compress little better, and every
/// checkpoint of a replay keeps one.
const CHUNK_TARGET: usize = 256 << 10;
/// How many buffers may wait for the thread. With the one being filled, they are all there are.
const SPARE_BUFFERS: usize = 5;
/// A queued copy holds a descriptor.
const MAX_QUEUED_JOBS: usize = 64;

enum Job {
    Chunk(Vec<u8>),
    Store {
        id: ObjectId,
        file: File,
        size: u64,
    },
    /// Dropping the sender tells the recorder that the earlier jobs are done.
    Report(SyncSender<()>),
}

pub struct TraceWriter {
    buffer: Vec<u8>,
    spare_buffers: Receiver<Vec<u8>>,
    jobs: SyncSender<Job>,
    copies_pending: bool,
    failure: Arc<OnceLock<String>>,
    thread: JoinHandle<u64>,
}

impl TraceWriter {
    /// `directory` exists and is empty.
    pub fn create(directory: &Path, command: &[OsString]) -> Result<Self> {
        let files = Files::create(directory).with_context(|| {
            format!("cannot write a trace in {directory:?}; choose another place with -o")
        })?;
        let (jobs, queue) = mpsc::sync_channel(MAX_QUEUED_JOBS);
        let (recycler, spare_buffers) = mpsc::sync_channel(SPARE_BUFFERS + 1);
        for _ in 0..SPARE_BUFFERS {
            recycler.send(Vec::new())?;
        }
        let failure = Arc::new(OnceLock::new());
        let worker = Worker { files, recycler, failure: failure.clone() };
        let command = command.to_vec();
        let thread = spawn_without_signals(move || worker.run(&command, queue))
            .context("cannot start the thread that writes the trace")?;
        Ok(Self { buffer: Vec::new(), spare_buffers, jobs, copies_pending: false, failure, thread })
    }

    pub fn append(&mut self, event: &Event) {
        postcard::to_io(event, &mut self.buffer).expect("every event has an encoding");
        self.flush_if_full();
    }

    /// Appends whole events that are already encoded: at most 2 MiB of them.
    pub fn append_encoded(&mut self, events: &[u8]) {
        self.buffer.extend_from_slice(events);
        self.flush_if_full();
    }

    /// Queues a copy of the first `size` bytes of `file`. Call it before appending the object's
    /// event. The copy moves the file's offset, so the program must not share that.
    pub fn store(&mut self, id: ObjectId, file: File, size: u64) {
        self.copies_pending = true;
        self.send(Job::Store { id, file, size });
    }

    /// Returns once the stored files may change.
    pub fn wait_for_copies(&mut self) {
        if mem::take(&mut self.copies_pending) {
            let (sender, done) = mpsc::sync_channel(0);
            self.send(Job::Report(sender));
            let _ = done.recv();
        }
    }

    /// Hands over what is buffered, so that it soon survives the recorder's death.
    pub fn flush(&mut self) {
        if !self.buffer.is_empty() {
            let spare = self.spare_buffers.recv().unwrap_or_default();
            let full = mem::replace(&mut self.buffer, spare);
            self.send(Job::Chunk(full));
        }
    }

    /// Why the trace no longer grows, if that is so.
    pub fn failure(&self) -> Option<String> {
        self.failure.get().cloned()
    }

    /// Returns the size of the trace, holes aside, or its [`Self::failure`].
    pub fn finish(mut self) -> Result<u64> {
        self.flush();
        drop(self.jobs);
        let size = self.thread.join().map_err(|_| anyhow!("the trace's writer panicked"))?;
        if let Some(failure) = self.failure.get() {
            bail!("{failure}");
        }
        Ok(size)
    }

    fn flush_if_full(&mut self) {
        if self.buffer.len() >= CHUNK_TARGET {
            self.flush();
        }
    }

    fn send(&self, job: Job) {
        if self.jobs.send(job).is_err() {
            self.failure.get_or_init(|| "the trace's writer stopped".into());
        }
    }
}

/// Signals are the recorder's business, so the thread starts with all of them blocked.
fn spawn_without_signals(
    work: impl FnOnce() -> u64 + Send + 'static,
) -> io::Result<JoinHandle<u64>> {
    let mask = block_signals(u64::MAX)?;
    let thread = thread::Builder::new().name("trace-writer".into()).spawn(|| {
        // glibc unblocks its own two signals in a new thread.
        let _ = block_signals(u64::MAX);
        work()
    });
    set_signal_mask(mask)?;
    thread
}

struct Files {
    events: ChunkWriter,
    objects: ObjectWriter,
}

impl Files {
    fn create(path: &Path) -> io::Result<Self> {
        let directory = Directory::open(path)?;
        let events = ChunkWriter::new(directory.create(EVENTS)?)?;
        Ok(Self { events, objects: ObjectWriter::create(directory)? })
    }
}

struct Worker {
    files: Files,
    recycler: SyncSender<Vec<u8>>,
    failure: Arc<OnceLock<String>>,
}

impl Worker {
    fn run(mut self, command: &[OsString], queue: Receiver<Job>) -> u64 {
        self.attempt(|files| files.events.append(&encode_header(command)?));
        for job in queue {
            match job {
                Job::Chunk(mut buffer) => {
                    self.attempt(|files| files.events.append(&buffer));
                    buffer.clear();
                    let _ = self.recycler.send(buffer);
                }
                Job::Store { id, file, size } => self.attempt(|files| {
                    files.objects.store(id, &file, size).context("copying a mapped file")
                }),
                Job::Report(sender) => drop(sender),
            }
        }
        self.files.events.length() + self.files.objects.length()
    }

    fn attempt(&mut self, write: impl FnOnce(&mut Files) -> Result<()>) {
        if self.failure.get().is_none()
            && let Err(error) = write(&mut self.files)
        {
            self.failure.get_or_init(|| format!("cannot write the trace: {error:#}"));
        }
    }
}

fn encode_header(command: &[OsString]) -> Result<Vec<u8>> {
    let words = command.iter().flat_map(|word| word.as_bytes().iter().copied().chain([0]));
    let command: Vec<u8> = words.take(MAX_PAYLOAD).collect();
    Ok(postcard::to_stdvec(&Header {
        recorder: env!("CARGO_PKG_VERSION"),
        command: Bytes(&command),
        started: UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64,
        cpu: cpu::this_cpu(),
    })?)
}
