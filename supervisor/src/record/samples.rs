//! Decides when a process's memory is sampled, so that replay notices bytes that have gone wrong.
//!
//! A sample is taken as a thread enters a slow call, once its process has used 300 times as much CPU
//! time as the last sample cost. A process that keeps to the fast path is made to take a slow call
//! now and then. A larger sample is taken at a fatal signal.
//!
//! Replay needs no sample, so one that cannot be taken is left out and the trace goes on.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use trace_format::{Addr, Event};

use super::journal::Journal;
use super::model::{SlowPath, Space, SpaceId, Thread, Threads};
use super::table::Table;
use crate::faults;
use crate::points::sample;

const WORK_PER_COST: u32 = 300;
/// The work before a process's first sample, and the least time between looks at its CPU time.
const LEAST_WORK: Duration = Duration::from_millis(100);
/// Time spent idle counts as this fraction of work, since the recorder's clock ticks through it. All
/// processes share that credit.
const IDLE_DIVISOR: u32 = 10;
/// A dearer sample was held up by something else, and does not put off the next any further.
const HIGHEST_COST: Duration = Duration::from_millis(10);
/// Reading this many bytes takes about half a millisecond.
const PERIODIC_BYTES: u64 = 1 << 20;
const FATAL_BYTES: u64 = 4 << 20;
/// How many threads are asked for a slow call at a time.
const MOST_ASKED: usize = 4;

pub struct Samples {
    journal: Rc<Journal>,
    rotations: Table<SpaceId, Rotation>,
    /// When threads were last asked, on the trace's clock.
    asked: Cell<u64>,
}

#[derive(Clone, Copy)]
struct Rotation {
    next: Addr,
    began: Instant,
    /// How much work the process must have done in all before the next sample.
    due: Duration,
    /// It cannot have done that before this time.
    next_look: Instant,
}

impl Samples {
    pub fn new(journal: Rc<Journal>) -> Self {
        Self { journal, rotations: Table::default(), asked: Cell::new(0) }
    }

    /// Sends the next call of a few busy threads down the slow path, where a sample may be due.
    pub fn ask_for_stops(&self, threads: &Threads, now: Instant) {
        let since = self.asked.replace(self.journal.elapsed(now).as_nanos() as u64);
        let mut busy = threads.filter(|thread| {
            thread.slot.logged_time.load(Relaxed) > since
                && self.rotation(thread, now).next_look <= now
        });
        fastrand::shuffle(&mut busy);
        busy.iter().take(MOST_ASKED).for_each(|it| it.set_slow_path(SlowPath::Sampled, true));
    }

    /// For a thread whose instructions need the fast path too, and that may make no call for long.
    pub fn excuse(&self, thread: &Thread) {
        thread.set_slow_path(SlowPath::Sampled, false);
    }

    /// For a thread that has the baton, and whose `Enter` has just been logged.
    pub fn at_call(&self, thread: &Thread, rsp: Addr) {
        self.excuse(thread);
        let now = Instant::now();
        let mut rotation = self.rotation(thread, now);
        if now < rotation.next_look {
            return;
        }
        let used = faults::uncounted(|| thread.task().proc().cpu_time()).unwrap_or_default();
        let work = used + (now - rotation.began) / (IDLE_DIVISOR * self.rotations.count() as u32);
        if work >= rotation.due {
            rotation.next = self.take(thread, rsp, rotation.next, PERIODIC_BYTES);
            rotation.due = work + (WORK_PER_COST * now.elapsed().min(HIGHEST_COST)).max(LEAST_WORK);
        }
        rotation.next_look = now + (rotation.due - work).max(LEAST_WORK);
        self.rotations.set(thread.space().id, rotation);
    }

    pub fn at_fatal_signal(&self, thread: &Thread, rsp: Addr) {
        self.take(thread, rsp, self.rotation(thread, Instant::now()).next, FATAL_BYTES);
    }

    pub fn forget(&self, space: &Space) {
        self.rotations.remove(space.id);
    }

    fn rotation(&self, thread: &Thread, now: Instant) -> Rotation {
        let id = thread.space().id;
        self.rotations.get(id).map(|it| *it).unwrap_or_else(|| {
            let (next, next_look) = (Addr::NULL, now + LEAST_WORK);
            let first = Rotation { next, began: now, due: LEAST_WORK, next_look };
            self.rotations.set(id, first);
            first
        })
    }

    fn take(&self, thread: &Thread, rsp: Addr, from: Addr, bytes: u64) -> Addr {
        let (space, mut log) = (thread.space(), |event: &Event| self.journal.log(thread, event));
        // Whether a sample is due depends on the time, and injected faults must not.
        faults::uncounted(|| sample((thread.task(), &space.memory), rsp, from, bytes, &mut log))
            .unwrap_or(from)
    }
}
