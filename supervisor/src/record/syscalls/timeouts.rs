//! Ends a socket's wait on time, though tracing has made the kernel start it afresh.
//!
//! `SO_RCVTIMEO` and `SO_SNDTIMEO` are no arguments, so a restarted call cannot be given only the rest of
//! its time. It gets all of it, and is interrupted when the rest has passed.

use std::cell::Cell;
use std::io;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rrpage::record::Phase;
use trace_format::ThreadId;

use crate::record::call::{Call, last_fast_call, restart, sockets};
use crate::record::model::{Halted, State, Thread, Threads};
use crate::record::table::Table;

/// How often the calls on the fast path are looked at, and so how late their beginning may be dated.
const LOOK_INTERVAL: Duration = Duration::from_millis(20);
/// Each thread adds this to the interval, so that looking at thousands takes no larger share of the time.
const INTERVAL_PER_THREAD: Duration = Duration::from_micros(20);

pub struct SocketTimeouts {
    threads: Rc<Threads>,
    waits: Table<ThreadId, Wait>,
    /// The fast call that each thread was last seen in, by its count, and when it was first seen.
    seen: Table<ThreadId, (u64, Instant)>,
    next_look: Cell<Instant>,
}

#[derive(Clone, Copy)]
struct Wait {
    since: Instant,
    /// `None` until the socket has been asked.
    timeout: Option<Option<Duration>>,
}

impl Wait {
    fn is_over(&self, now: Instant) -> bool {
        self.timeout.flatten().is_some_and(|it| now.saturating_duration_since(self.since) >= it)
    }
}

impl SocketTimeouts {
    pub fn new(threads: Rc<Threads>) -> Self {
        let (waits, seen) = Default::default();
        Self { threads, waits, seen, next_look: Instant::now().into() }
    }

    /// For a slow call that begins, and for a transfer that has made progress.
    pub(super) fn start(&self, thread: &Thread) {
        self.waits.set(thread.id, Wait { since: Instant::now(), timeout: None });
    }

    /// For a call that has been waiting since before the recording.
    pub(super) fn backdate(&self, thread: &Thread, waited: Duration) {
        let since = Instant::now().checked_sub(waited).unwrap_or_else(Instant::now);
        self.waits.set(thread.id, Wait { since, timeout: None });
    }

    /// For a call that is taken from the fast path.
    pub(super) fn take_over(&self, thread: &Thread) {
        let count = thread.slot.fast_calls.load(Relaxed);
        let seen = self.seen.remove(thread.id).filter(|(then, _)| *then == count);
        let since = seen.map_or_else(Instant::now, |(_, since)| since);
        // The fast path has noted the time only if the call has a timeout among its arguments.
        let call = last_fast_call(&thread.slot);
        if call.row.timeout(&call.args).is_none() {
            let began = restart::now().saturating_sub(since.elapsed().as_nanos() as u64);
            thread.slot.wait_began.store(began, Relaxed);
        }
        self.waits.set(thread.id, Wait { since, timeout: None });
    }

    /// For a thread that enters the kernel once more for the same call.
    pub(super) fn resume(&self, halted: &mut Halted, call: &Call) -> io::Result<()> {
        let thread = halted.thread();
        let Some(wait) = self.waits.get(thread.id).map(|it| *it).filter(|it| it.timeout.is_none())
        else {
            return Ok(());
        };
        let timeout = Some(sockets::ask_timeout(halted, call, thread.slot.spare())?);
        self.waits.set(thread.id, Wait { timeout, ..wait });
        Ok(())
    }

    pub(super) fn is_over(&self, thread: &Thread) -> bool {
        self.waits.get(thread.id).is_some_and(|wait| wait.is_over(Instant::now()))
    }

    pub(super) fn forget(&self, thread: &Thread) {
        self.waits.remove(thread.id);
        self.seen.remove(thread.id);
    }

    pub(super) fn tick(&self, now: Instant) {
        if now < self.next_look.get() {
            return;
        }
        self.next_look.set(now + LOOK_INTERVAL + INTERVAL_PER_THREAD * self.threads.count() as u32);
        for thread in self.threads.filter(|_| true) {
            let count = thread.slot.fast_calls.load(Relaxed);
            if thread.state() == State::InCall && self.is_over(&thread) {
                thread.interrupt();
            } else if thread.slot.phase() == Phase::Entered
                && self.seen.get(thread.id).is_none_or(|seen| seen.0 != count)
            {
                self.seen.set(thread.id, (count, Instant::now()));
            }
        }
    }
}
