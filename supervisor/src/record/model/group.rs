//! Threads that share memory, and so take turns.

use std::cell::Cell;
use std::ops::Deref;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use rrpage::record::{Arena, GroupSlot, Head, Holder};
use rustix::thread::futex;

use super::slots::Slot;

pub struct Group {
    arena: &'static Arena,
    slot: Slot<GroupSlot>,
    /// How much of the log has been read.
    read: Cell<Head>,
    /// The log's head at the last look, and when that was.
    seen: Cell<(Head, Instant)>,
    /// Its last stop event was no earlier than this.
    progressed: Cell<Instant>,
}

impl Group {
    pub(super) fn new(arena: &'static Arena, slot: Slot<GroupSlot>) -> Self {
        slot.members.store(0, Relaxed);
        slot.baton.reset(Holder::Nobody);
        slot.log.clear();
        let now = Instant::now();
        let seen = Cell::new((Head::default(), now));
        Self { arena, slot, read: Cell::default(), seen, progressed: Cell::new(now) }
    }

    pub fn index(&self) -> u32 {
        self.slot.index
    }

    pub fn size(&self) -> u32 {
        self.members.load(Relaxed)
    }

    pub fn unread_bytes(&self) -> usize {
        self.log.head().length().saturating_sub(self.read.get().length())
    }

    /// The heads between which the events lie that were published since the last call.
    pub fn take_unread(&self) -> (Head, Head) {
        let head = self.log.head();
        (self.read.replace(head), head)
    }

    /// Only once all is read, and while a stopped thread holds the baton.
    pub fn clear_log(&self) {
        self.log.clear();
        self.read.take();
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

    /// No less than the time since its last stop event.
    pub fn quiet_for(&self) -> Duration {
        self.progressed.get().elapsed()
    }

    /// Wakes the baton's new holder, if it sleeps in `rrpage`. A stopped thread needs no waking.
    pub fn wake(&self, holder: Option<u32>) {
        if let Some(thread) = holder.map(|slot| self.arena.thread(slot))
            && !thread.waits_stopped.load(SeqCst)
        {
            thread.wakeups.fetch_add(1, SeqCst);
            let _ = futex::wake(&thread.wakeups, futex::Flags::empty(), 1);
        }
    }

    /// A thread that was stopped for good in `rrpage` may have named a new holder and not woken it.
    pub fn wake_holder(&self) {
        if let Holder::Firm(holder) = self.baton.holder() {
            self.wake(Some(holder));
        }
    }
}

impl Deref for Group {
    type Target = GroupSlot;
    fn deref(&self) -> &GroupSlot {
        &self.slot
    }
}
