//! Threads that share memory, and so take turns.

use std::cell::Cell;
use std::ops::Deref;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rrpage::record::{self as shared, Head, Holder};

use super::Slot;

pub struct Group {
    slot: Slot<shared::Group>,
    /// How much of the log is in the trace.
    pub drained: Cell<Head>,
    /// The core that it is pinned to.
    pub core: Cell<Option<usize>>,
    /// The turn that has kept another thread waiting, and since when.
    pub contested: Cell<Option<(u32, Instant)>>,
    /// How old that turn is to be when the clock next looks whether its thread spins.
    pub next_look: Cell<Duration>,
    /// The log's head at the last look, and when that was.
    seen: Cell<(Head, Instant)>,
    /// Its last stop was no earlier than this.
    progressed: Cell<Instant>,
}

impl Group {
    pub fn new(slot: Slot<shared::Group>) -> Self {
        slot.members.store(0, Relaxed);
        slot.baton.reset(Holder::Nobody);
        slot.log.clear();
        let now = Instant::now();
        Self {
            slot,
            drained: Cell::default(),
            core: Cell::default(),
            contested: Cell::default(),
            next_look: Cell::default(),
            seen: Cell::new((Head::default(), now)),
            progressed: Cell::new(now),
        }
    }

    pub fn index(&self) -> u32 {
        self.slot.index
    }

    pub fn size(&self) -> u32 {
        self.members.load(Relaxed)
    }

    pub fn undrained(&self) -> usize {
        self.log.head().length().saturating_sub(self.drained.get().length())
    }

    pub fn note_progress(&self, now: Instant) {
        self.progressed.set(now);
    }

    /// Whether the fast path has logged anything since the last look.
    pub fn look(&self, now: Instant) -> bool {
        let head = self.log.head();
        let (old_head, then) = self.seen.replace((head, now));
        if head != old_head {
            self.progressed.set(self.progressed.get().max(then));
        }
        head != old_head
    }

    /// No less than the time since its last stop.
    pub fn quiet_for(&self) -> Duration {
        self.progressed.get().elapsed()
    }
}

impl Deref for Group {
    type Target = shared::Group;
    fn deref(&self) -> &shared::Group {
        &self.slot
    }
}
