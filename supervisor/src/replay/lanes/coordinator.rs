//! What the lanes tell each other. It makes their output and their verdict those of a single lane.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use anyhow::Result;

use crate::progress::Progress;

/// Each lane has its own copy of every object, so there are only a few.
pub const MAX_LANES: usize = 4;

/// The position of a lane that nobody has to wait for.
const NOWHERE: u64 = u64::MAX;

pub struct Coordinator {
    lanes: AtomicUsize,
    /// For each lane, the index before which it has played all its events.
    positions: [AtomicU64; MAX_LANES],
    /// The lowest position that a lane is waiting for the others to reach.
    awaited: AtomicU64,
    failed_at: AtomicU64,
    /// Every `exec` before this index has its lane, or is bound to the first.
    claimed: AtomicU64,
    last_independent: AtomicU64,
    ledger: Mutex<Ledger>,
    moved: Condvar,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Ledger {
    /// The programs that any lane may play.
    independent: BTreeSet<u64>,
    failure: Option<anyhow::Error>,
}

impl Coordinator {
    pub fn new() -> Self {
        Self {
            lanes: 0.into(),
            positions: [NOWHERE; MAX_LANES].map(AtomicU64::new),
            awaited: NOWHERE.into(),
            failed_at: NOWHERE.into(),
            claimed: 0.into(),
            last_independent: 0.into(),
            ledger: Mutex::default(),
            moved: Condvar::new(),
            progress: Progress::new("replaying").into(),
        }
    }

    pub fn add_lane(self: &Arc<Self>) -> Lane {
        Lane { coordinator: self.clone(), number: self.lanes.fetch_add(1, SeqCst) }
    }

    /// Lets any lane claim these programs, and returns how many of them no lane has reached yet.
    pub fn offer(&self, independent: BTreeSet<u64>) -> usize {
        let mut ledger = self.ledger();
        self.last_independent.store(independent.last().copied().unwrap_or(0), SeqCst);
        ledger.independent = independent;
        ledger.independent.range(self.claimed.load(SeqCst)..).count()
    }

    /// Whether the first lane has ended.
    pub fn is_over(&self) -> bool {
        self.claimed.load(SeqCst) == NOWHERE
    }

    /// The index before which every event has been played, and has not failed.
    pub fn settled(&self) -> u64 {
        // The first lane is read first, since it passes no program before another lane has claimed it.
        let slowest = self.positions.iter().map(|position| position.load(SeqCst)).min();
        slowest.unwrap_or(NOWHERE).min(self.failed_at.load(SeqCst).saturating_add(1))
    }

    /// The failure that comes first in the trace, once every lane has ended.
    pub fn outcome(&self) -> Result<()> {
        self.ledger().failure.take().map_or(Ok(()), Err)
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wake_all(&self) {
        let _ledger = self.ledger();
        self.awaited.store(NOWHERE, SeqCst);
        self.moved.notify_all();
    }
}

#[derive(Clone)]
pub struct Lane {
    coordinator: Arc<Coordinator>,
    number: usize,
}

impl Lane {
    /// The first lane plays every program that is not independent, and reads the trace to its end.
    pub fn is_first(&self) -> bool {
        self.number == 0
    }

    pub fn progress(&self) -> MutexGuard<'_, Progress> {
        self.coordinator.progress.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Is called before each event, and returns whether this lane has any reason to go on.
    pub fn move_to(&self, index: u64, has_programs: bool) -> bool {
        let (coordinator, is_needed) = (&self.coordinator, has_programs || self.is_first());
        self.publish(if is_needed { index } else { NOWHERE });
        let may_claim =
            || coordinator.claimed.load(SeqCst) <= coordinator.last_independent.load(SeqCst);
        index <= coordinator.failed_at.load(SeqCst) && (is_needed || may_claim())
    }

    /// Whether this lane is to play the program that starts at `index`.
    pub fn claim(&self, index: u64) -> bool {
        let ledger = self.coordinator.ledger();
        let is_independent = ledger.independent.contains(&index);
        if !is_independent && !self.is_first() {
            return false;
        }
        self.position().fetch_min(index, SeqCst);
        self.coordinator.claimed.fetch_max(index + 1, SeqCst) <= index || !is_independent
    }

    /// Waits until all earlier events have been played. Returns false if one of them failed.
    pub fn await_turn(&self) -> bool {
        let (coordinator, index) = (&self.coordinator, self.position().load(SeqCst));
        let is_behind = |position: &AtomicU64| position.load(SeqCst) < index;
        let mut ledger = coordinator.ledger();
        loop {
            coordinator.awaited.fetch_min(index, SeqCst);
            if coordinator.failed_at.load(SeqCst) < index
                || !coordinator.positions.iter().any(is_behind)
            {
                return coordinator.failed_at.load(SeqCst) >= index;
            }
            ledger = coordinator.moved.wait(ledger).unwrap_or_else(PoisonError::into_inner);
        }
    }

    pub fn finish(self, outcome: Result<()>) {
        let (coordinator, index) = (&self.coordinator, self.position().load(SeqCst));
        let mut ledger = coordinator.ledger();
        // A lane with no program is at `NOWHERE`, so its failure is dropped. The first lane reads the
        // same events, and will fail too.
        if let Err(error) = outcome
            && index < coordinator.failed_at.fetch_min(index, SeqCst)
        {
            ledger.failure = Some(error);
        }
        if self.is_first() {
            coordinator.claimed.store(NOWHERE, SeqCst);
        }
        drop(ledger);
        self.publish(NOWHERE);
    }

    fn position(&self) -> &AtomicU64 {
        &self.coordinator.positions[self.number]
    }

    fn publish(&self, index: u64) {
        if self.position().swap(index, SeqCst) != index
            && index >= self.coordinator.awaited.load(SeqCst)
        {
            self.coordinator.wake_all();
        }
    }
}
