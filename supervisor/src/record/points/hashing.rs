//! Decides who hashes a point's pages, and logs the point once that is done.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use trace_format::{Span, ThreadId};

use crate::points::Draft;
use crate::record::journal::Journal;
use crate::record::model::{Halted, Space, SpaceId, Thread};
use crate::record::pending::Pending;
use crate::record::table::Table;
use crate::record::twins::{Twin, Twins};
use crate::sys::process::spawn_without_signals;
use crate::tracee::Memory;

/// Hashing these takes about as long as waiting for another thread to do it.
const MOST_PAGES_AT_ONCE: u64 = 1024;
/// Hashing these takes some 20 ms. A twin is no better for fewer, since it makes every later write fault.
const LEAST_PAGES_FOR_TWIN: u64 = 16 << 10;
/// How many pages a `fork` copies the entries of while one page could be hashed.
const FORKED_PER_HASHED: u64 = 12;

pub struct Hashing {
    journal: Rc<Journal>,
    twins: Rc<Twins>,
    /// The points whose threads wait while their pages are hashed.
    jobs: Table<ThreadId, Job>,
    /// It is alive while the latest twin of each space is being hashed.
    twin_jobs: Table<SpaceId, Weak<()>>,
}

/// It ends with the CPU time that it took.
type Worker = JoinHandle<(Draft, Duration)>;

struct Job {
    worker: Rc<RefCell<Option<Worker>>>,
    frozen: Option<(Twin, Vec<Span>)>,
}

impl Hashing {
    pub fn new(journal: Rc<Journal>, twins: Rc<Twins>) -> Self {
        Self { journal, twins, jobs: Table::default(), twin_jobs: Table::default() }
    }

    /// Logs the point of a thread that holds the baton. If something is pending, the thread keeps the
    /// baton until that is done, and [`Self::finish`] comes next.
    pub fn begin(
        &self,
        halted: &mut Halted,
        mut draft: Draft,
        resident_pages: u64,
    ) -> io::Result<Option<Pending>> {
        let (thread, task) = (&halted.thread(), halted.task());
        let (space, mut frozen) = (thread.space(), None);
        let pages = draft.unhashed_pages();
        if pages >= LEAST_PAGES_FOR_TWIN
            && (LEAST_PAGES_FOR_TWIN..pages * FORKED_PER_HASHED).contains(&resident_pages)
            && let Some(twin) = self.twins.make(thread, halted)?
        {
            frozen =
                Some((twin, draft.take_private(task, space.slot.has_fork_advice.load(Relaxed))?));
        }
        if draft.unhashed_pages() <= MOST_PAGES_AT_ONCE {
            draft.hash(task, &space.memory);
            // This finds out whether the task lived until all its pages were read.
            halted.signal_info()?;
            return self.log(thread, draft, frozen).map(|()| None);
        }
        let memory = Memory::open(task)?;
        let worker = spawn_without_signals("page-hasher", move || {
            draft.hash(task, &memory);
            (draft, Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default())
        })?;
        let worker = Rc::new(RefCell::new(Some(worker)));
        self.jobs.set(thread.id, Job { worker: worker.clone(), frozen });
        let is_done = move || worker.borrow().as_ref().is_none_or(JoinHandle::is_finished);
        Ok(Some(Pending::until(is_done).for_own_work("hashing pages for a point")))
    }

    /// Logs the thread's point, if it has waited for one, and returns the CPU time that the hashing took.
    pub fn finish(&self, thread: &Thread) -> io::Result<Option<Duration>> {
        let Some(Job { worker, frozen }) = self.jobs.remove(thread.id) else { return Ok(None) };
        let Some((draft, time)) = worker.take().map(join).transpose()? else { return Ok(None) };
        self.log(thread, draft, frozen).map(|()| Some(time))
    }

    /// Whether any thread waits for a point that has yet to be logged.
    pub fn has_jobs(&self) -> bool {
        self.jobs.count() != 0
    }

    /// Whether a twin of this space is still being hashed.
    pub fn is_busy_with(&self, space: &Space) -> bool {
        self.twin_jobs.get(space.id).is_some_and(|job| job.strong_count() != 0)
    }

    fn log(
        &self,
        thread: &Thread,
        mut draft: Draft,
        frozen: Option<(Twin, Vec<Span>)>,
    ) -> io::Result<()> {
        let Some((twin, spans)) = frozen else {
            draft.emit(&mut |event| self.journal.log(thread, event));
            return Ok(());
        };
        let job = Arc::new(());
        self.twin_jobs.set(thread.space().id, Arc::downgrade(&job));
        // The writer's thread may be waiting for the disk, and the twin must not live that long.
        let worker = spawn_without_signals("page-hasher", move || {
            draft.hash_frozen(twin.memory(), spans, || twin.is_alive());
            drop(job);
            draft
        })?;
        self.journal.log_stop_later(thread, |emit| join(worker).map(|draft| draft.emit(emit)));
        Ok(())
    }

    pub fn forget(&self, thread: &Thread) {
        self.jobs.remove(thread.id);
    }

    pub fn forget_space(&self, space: &Space) {
        self.twin_jobs.remove(space.id);
    }
}

fn join<T>(worker: JoinHandle<T>) -> io::Result<T> {
    worker.join().map_err(|_| io::Error::other("the thread that hashes pages panicked"))
}
