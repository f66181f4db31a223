//! How far the writer's thread has got with its jobs, and how much more it may be given.
//!
//! A queue usually has a small allowance, which paces a program that outruns the compressor with
//! waits that are too short to notice. While the writer waits for the disk, or is taken up by one long
//! job, the allowance grows instead, so that the program runs on. It grows up to a fixed bound, and
//! only into memory that the program's cgroup can well spare. Afterwards it shrinks by half of what is
//! written, so that the program runs on while the queue drains too.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use linux_raw_sys::general::SIGCHLD;
use rustix::process::{Resource, getrlimit};

use crate::faults;
use crate::procfs::{Cgroups, ProcDir};
use crate::sys::{heap, process};

/// Enough to keep the writer busy for several of the recorder's ticks.
const USUAL_BYTES: usize = 2 << 20;
const MOST_BYTES: usize = 128 << 20;
/// What a queued file counts as, so that 64 of them take up the usual allowance.
const BYTES_PER_FILE: usize = USUAL_BYTES / 64;
/// A job that keeps a full queue waiting for longer than this is a long one.
const PATIENCE: Duration = Duration::from_millis(15);
/// A queue that could not grow for this long is not about to drain.
const LASTING: Duration = Duration::from_secs(1);
/// The queues grow only while this much memory is spare, and more than they hold.
const SPARE_TO_GROW: u64 = 96 << 20;
/// With less than this, the program may need all that is spare before the next look.
const SPARE_TO_KEEP: u64 = 32 << 20;
const BETWEEN_LOOKS: Duration = Duration::from_millis(2);

/// What a job holds while it is queued.
#[derive(Clone, Copy)]
pub enum Cost {
    Bytes(usize),
    Descriptor,
    /// Events that the reader's thread has made, which have a queue of their own.
    Read(usize),
}

pub struct Backlog {
    state: Mutex<State>,
    /// The reader's thread waits on this for room.
    progress: Condvar,
    failure: OnceLock<String>,
    cutoff: OnceLock<String>,
    /// The recorder's thread, and whether it wants to be woken when the next job is done.
    recorder: i32,
    is_awaited: AtomicBool,
}

#[derive(Default)]
struct State {
    queues: [Queue; 2],
    descriptors: usize,
    /// Whether the writer's last job had to wait for the disk.
    is_disk_slow: bool,
    /// When a queue was first refused more room, since they were last empty.
    first_refusal: Option<Instant>,
    has_overflowed: bool,
    has_grown: bool,
    cgroups: Option<Cgroups>,
    last_look: Option<(Instant, u64)>,
}

const JOBS: usize = 0;
const READS: usize = 1;

#[derive(Default)]
struct Queue {
    bytes: usize,
    /// How much more than the usual it may hold.
    extra: usize,
    /// When it was first found full, since a job last left it.
    full_since: Option<Instant>,
}

/// Says when a job has done with what it reads, which until then has to keep still.
#[derive(Clone)]
pub struct Ticket(Arc<AtomicBool>, Arc<Backlog>);

/// The job's side of a [`Ticket`], which is done once this is dropped.
pub struct Errand(Ticket);

impl Backlog {
    pub fn for_this_thread() -> Self {
        let (state, progress, failure, cutoff, is_awaited) = Default::default();
        let recorder = rustix::thread::gettid().as_raw_pid();
        Self { state, progress, failure, cutoff, recorder, is_awaited }
    }

    pub fn errand(self: &Arc<Self>) -> (Errand, Ticket) {
        let ticket = Ticket(Arc::default(), self.clone());
        (Errand(ticket.clone()), ticket)
    }

    pub fn add(&self, cost: Cost) {
        let (mut state, (queue, bytes, descriptors)) = (self.state(), cost.parts());
        state.queues[queue].bytes += bytes;
        state.descriptors += descriptors;
    }

    pub fn remove(&self, cost: Cost) {
        let (mut state, (queue, bytes, descriptors)) = (self.state(), cost.parts());
        state.descriptors -= descriptors;
        let queue = &mut state.queues[queue];
        queue.bytes -= bytes;
        queue.extra = queue.extra.saturating_sub(bytes / 2).min(queue.bytes);
        queue.full_since = None;
        let mut can_shrink = false;
        if state.bytes() < USUAL_BYTES / 2 {
            state.first_refusal = None;
            can_shrink = std::mem::take(&mut state.has_grown);
        }
        drop(state);
        self.progress.notify_one();
        self.wake_recorder();
        if can_shrink {
            heap::trim();
        }
    }

    pub fn note_disk(&self, is_slow: bool) {
        self.state().is_disk_slow = is_slow;
    }

    /// Whether the recorder should add no more jobs for now.
    pub fn is_full(&self) -> bool {
        !self.has(|| self.state().has_room(JOBS))
    }

    /// For the reader's thread.
    pub fn wait_for_room_to_read(&self) {
        let mut state = self.state();
        while self.failure().is_none() && !state.has_room(READS) {
            let woken = self.progress.wait_timeout(state, PATIENCE);
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    /// Whether the queues have ever been as full as they may be.
    pub fn has_overflowed(&self) -> bool {
        self.state().has_overflowed
    }

    /// Whether the queues have grown into memory that the program is about to need.
    pub fn is_in_the_way(&self) -> bool {
        let mut state = self.state();
        state.has_grown && state.spare_memory() < SPARE_TO_KEEP
    }

    /// Keeps the first reason, and returns it.
    pub fn fail(&self, why: String) -> &str {
        self.failure.get_or_init(|| why)
    }

    pub fn failure(&self) -> Option<&str> {
        self.failure.get().map(String::as_str)
    }

    /// From now on nothing keeps still for a job, so the trace ends at the first that needs that.
    pub fn cut_off(&self, why: &str) {
        self.cutoff.get_or_init(|| why.into());
    }

    pub fn cutoff(&self) -> Option<&str> {
        self.cutoff.get().map(String::as_str)
    }

    /// Tests a condition, and asks to be woken if it does not hold yet.
    fn has(&self, holds: impl Fn() -> bool) -> bool {
        holds() || {
            self.is_awaited.store(true, SeqCst);
            holds()
        }
    }

    fn wake_recorder(&self) {
        if self.is_awaited.swap(false, SeqCst) {
            // The recorder sleeps until this signal comes, as it does for a tracee's stop.
            let _ = process::signal_thread(self.recorder, SIGCHLD);
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn bytes(&self) -> usize {
        self.queues.iter().map(|queue| queue.bytes).sum()
    }

    /// Raises the queue's allowance if that is called for.
    fn has_room(&mut self, index: usize) -> bool {
        let (total, queue) = (self.bytes(), &mut self.queues[index]);
        let is_within = queue.bytes < USUAL_BYTES + queue.extra;
        let lacks_descriptors = index == JOBS
            && self.descriptors * BYTES_PER_FILE >= USUAL_BYTES
            && getrlimit(Resource::Nofile)
                .current
                .is_some_and(|it| self.descriptors as u64 >= it / 4);
        if is_within && !lacks_descriptors {
            return true;
        }
        let now = Instant::now();
        if now - *queue.full_since.get_or_insert(now) < PATIENCE && !self.is_disk_slow {
            return false;
        }
        if total >= MOST_BYTES
            || lacks_descriptors
            || self.spare_memory() < SPARE_TO_GROW.max(total as u64)
        {
            self.has_overflowed |=
                total >= MOST_BYTES || now - *self.first_refusal.get_or_insert(now) >= LASTING;
            return false;
        }
        self.queues[index].extra = self.queues[index].bytes;
        self.has_grown |= total >= 4 * USUAL_BYTES;
        true
    }

    fn spare_memory(&mut self) -> u64 {
        let recent = self.last_look.filter(|(time, _)| time.elapsed() < BETWEEN_LOOKS);
        let look = || {
            self.cgroups = self.cgroups.take().or_else(|| Cgroups::of(ProcDir::own()).ok());
            (Instant::now(), self.cgroups.as_ref().map_or(u64::MAX, Cgroups::memory_until_kill))
        };
        self.last_look = recent.or_else(|| Some(faults::uncounted(look)));
        self.last_look.map_or(0, |(_, spare)| spare)
    }
}

impl Cost {
    /// Its queue, its bytes and its descriptors.
    fn parts(self) -> (usize, usize, usize) {
        match self {
            Self::Bytes(bytes) => (JOBS, bytes, 0),
            Self::Descriptor => (JOBS, BYTES_PER_FILE, 1),
            Self::Read(bytes) => (READS, bytes, 0),
        }
    }
}

impl Ticket {
    pub fn is_done(&self) -> bool {
        self.1.has(|| self.0.load(SeqCst))
    }
}

impl Errand {
    /// Fails if what was just read may not have kept still.
    pub fn check(&self) -> std::io::Result<()> {
        self.0.1.cutoff().map_or(Ok(()), |why| Err(std::io::Error::other(why)))
    }
}

impl Drop for Errand {
    fn drop(&mut self) {
        self.0.0.store(true, SeqCst);
        self.0.1.wake_recorder();
    }
}
