//! What the lanes tell each other. It makes their output and their verdict those of a single lane.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use anyhow::Result;

use super::MAX_LANES;
use crate::progress::Progress;

/// As a position, it holds nobody up.
const NOWHERE: u64 = u64::MAX;

pub struct Board {
    lanes: AtomicUsize,
    /// By lane: it has played all its events before this index.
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

impl Board {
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
        Lane { board: self.clone(), number: self.lanes.fetch_add(1, SeqCst) }
    }

    /// Returns how many of these programs no lane has reached yet.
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
    board: Arc<Board>,
    number: usize,
}

impl Lane {
    /// The first lane plays every program that is not independent, and reads the trace to its end.
    pub fn is_first(&self) -> bool {
        self.number == 0
    }

    pub fn progress(&self) -> MutexGuard<'_, Progress> {
        self.board.progress.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Before each event. Returns whether there is any point in going on.
    pub fn move_to(&self, index: u64, has_programs: bool) -> bool {
        let (board, is_needed) = (&self.board, has_programs || self.is_first());
        self.publish(if is_needed { index } else { NOWHERE });
        let may_claim = || board.claimed.load(SeqCst) <= board.last_independent.load(SeqCst);
        index <= board.failed_at.load(SeqCst) && (is_needed || may_claim())
    }

    /// Whether this lane is to play the program that starts at `index`.
    pub fn claim(&self, index: u64) -> bool {
        let ledger = self.board.ledger();
        let is_independent = ledger.independent.contains(&index);
        if !is_independent && !self.is_first() {
            return false;
        }
        self.position().fetch_min(index, SeqCst);
        self.board.claimed.fetch_max(index + 1, SeqCst) <= index || !is_independent
    }

    /// Waits until all earlier events have been played. Returns false if one of them failed.
    pub fn await_turn(&self) -> bool {
        let (board, index) = (&self.board, self.position().load(SeqCst));
        let is_behind = |position: &AtomicU64| position.load(SeqCst) < index;
        let mut ledger = board.ledger();
        loop {
            board.awaited.fetch_min(index, SeqCst);
            if board.failed_at.load(SeqCst) < index || !board.positions.iter().any(is_behind) {
                return board.failed_at.load(SeqCst) >= index;
            }
            ledger = board.moved.wait(ledger).unwrap_or_else(PoisonError::into_inner);
        }
    }

    pub fn finish(self, outcome: Result<()>) {
        let (board, index) = (&self.board, self.position().load(SeqCst));
        let mut ledger = board.ledger();
        // A lane with no program has met only what the first will meet too.
        if let Err(error) = outcome
            && index < board.failed_at.fetch_min(index, SeqCst)
        {
            ledger.failure = Some(error);
        }
        if self.is_first() {
            board.claimed.store(NOWHERE, SeqCst);
        }
        drop(ledger);
        self.publish(NOWHERE);
    }

    fn position(&self) -> &AtomicU64 {
        &self.board.positions[self.number]
    }

    fn publish(&self, index: u64) {
        if self.position().swap(index, SeqCst) != index && index >= self.board.awaited.load(SeqCst)
        {
            self.board.wake_all();
        }
    }
}
