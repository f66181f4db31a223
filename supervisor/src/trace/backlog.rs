//! How far the writer's thread has got with the recorder's jobs.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};

use linux_raw_sys::general::SIGCHLD;

use crate::sys::process;

/// Enough to keep the writer busy for several of the recorder's ticks.
const MOST_BYTES: usize = 2 << 20;
const MOST_DESCRIPTORS: usize = 64;

/// What a job holds while it is queued.
#[derive(Clone, Copy)]
pub enum Cost {
    Bytes(usize),
    Descriptor,
}

#[derive(Default)]
pub struct Backlog {
    added: AtomicU64,
    done: AtomicU64,
    bytes: AtomicUsize,
    descriptors: AtomicUsize,
    failure: OnceLock<String>,
    /// The recorder's thread, and whether it wants to be woken when the next job is done.
    recorder: i32,
    is_awaited: AtomicBool,
}

/// Stands for one job.
#[derive(Clone)]
pub struct Ticket(u64, Arc<Backlog>);

impl Backlog {
    pub fn for_this_thread() -> Self {
        Self { recorder: rustix::thread::gettid().as_raw_pid(), ..Self::default() }
    }

    pub fn add(self: &Arc<Self>, cost: Cost) -> Ticket {
        let (counter, amount) = self.counter_for(cost);
        counter.fetch_add(amount, SeqCst);
        Ticket(self.added.fetch_add(1, SeqCst) + 1, self.clone())
    }

    pub fn remove(&self, cost: Cost) {
        let (counter, amount) = self.counter_for(cost);
        counter.fetch_sub(amount, SeqCst);
        self.done.fetch_add(1, SeqCst);
        if self.is_awaited.swap(false, SeqCst) {
            // The recorder sleeps until this signal comes, as it does for a tracee's stop.
            let _ = process::signal_thread(self.recorder, SIGCHLD);
        }
    }

    pub fn is_full(&self) -> bool {
        !self.has(|| {
            self.bytes.load(SeqCst) < MOST_BYTES && self.descriptors.load(SeqCst) < MOST_DESCRIPTORS
        })
    }

    /// Keeps the first reason, and returns it.
    pub fn fail(&self, why: String) -> &str {
        self.failure.get_or_init(|| why)
    }

    pub fn failure(&self) -> Option<&str> {
        self.failure.get().map(String::as_str)
    }

    /// Tests a condition, and asks to be woken if it does not hold yet.
    fn has(&self, holds: impl Fn() -> bool) -> bool {
        holds() || {
            self.is_awaited.store(true, SeqCst);
            holds()
        }
    }

    fn counter_for(&self, cost: Cost) -> (&AtomicUsize, usize) {
        match cost {
            Cost::Bytes(bytes) => (&self.bytes, bytes),
            Cost::Descriptor => (&self.descriptors, 1),
        }
    }
}

impl Ticket {
    pub fn is_done(&self) -> bool {
        self.1.has(|| self.1.done.load(SeqCst) >= self.0)
    }
}
