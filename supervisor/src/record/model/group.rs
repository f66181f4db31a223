//! Threads that share memory, and so take turns.

use std::cell::{Cell, RefCell};
use std::ops::Deref;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use rrpage::record::{GroupSlot, Holder, Run, Sleeper};
use rustix::thread::futex;

use crate::record::arena::{Index, Slots, SpaceArena};

/// How long a group is looked at on every tick after it last did anything.
pub(super) const LIVELY_FOR: Duration = Duration::from_millis(20);

pub struct Group {
    slots: Rc<Slots>,
    place: Index,
    size: Cell<u32>,
    /// The arenas whose logs have unread events, or may get some without a notice.
    logs: RefCell<Vec<Rc<SpaceArena>>>,
    bytes_read: Cell<u64>,
    /// How much it had logged at the last look, and when that was.
    seen: Cell<(u64, Instant)>,
    /// Its last stop event was no earlier than this.
    progressed: Cell<Instant>,
    /// When it was last seen to do anything, while it is among the groups that every tick looks at.
    pub(super) stirred: Cell<Option<Instant>>,
}

impl Group {
    pub(super) fn new(slots: Rc<Slots>, place: Index) -> Self {
        let (now, (size, logs, bytes_read, stirred)) = (Instant::now(), Default::default());
        let group = Self {
            slots,
            place,
            size,
            logs,
            bytes_read,
            stirred,
            seen: (0, now).into(),
            progressed: now.into(),
        };
        group.members.store(0, Relaxed);
        // A log that is in no segment has zero.
        group.segment.store(1, Relaxed);
        group.baton.reset(Holder::Nobody);
        group
    }

    pub fn index(&self) -> u32 {
        self.place.0
    }

    pub fn size(&self) -> u32 {
        self.size.get()
    }

    pub(super) fn add_member(&self) {
        self.resize(self.size() + 1);
    }

    pub(super) fn remove_member(&self) {
        self.resize(self.size() - 1);
    }

    /// For the arena of a member that has posted a notice.
    pub(super) fn add_log(&self, arena: &Rc<SpaceArena>) {
        if !arena.is_listed.replace(true) {
            self.logs.borrow_mut().push(arena.clone());
        }
    }

    /// For an address space that leaves the group. Its log must have been drained, and nobody may be
    /// appending to it.
    pub fn remove_log(&self, arena: &Rc<SpaceArena>) {
        arena.log.end_segment();
        if arena.is_listed.replace(false) {
            self.logs.borrow_mut().retain(|known| !Rc::ptr_eq(known, arena));
        }
    }

    pub fn unread_bytes(&self) -> usize {
        self.logs.borrow().iter().map(|arena| arena.unread_bytes()).sum()
    }

    /// Passes `take` the unread events up to those of segment `latest`, in the order of their turns.
    pub(super) fn read_logs(&self, latest: u64, mut take: impl FnMut(Run, &Rc<SpaceArena>)) {
        let mut logs = self.logs.borrow_mut();
        let mut runs = Vec::new();
        for arena in logs.iter() {
            runs.extend(std::iter::from_fn(|| Some((arena.read_log(latest)?, arena))));
        }
        runs.sort_by_key(|(run, _)| run.segment);
        for (run, arena) in runs {
            self.bytes_read.update(|bytes| bytes + run.events.len() as u64);
            take(run, arena);
        }
        logs.retain(|arena| {
            arena.is_listed.set(arena.log.may_grow(latest) || arena.unread_bytes() != 0);
            arena.is_listed.get()
        });
    }

    pub fn note_progress(&self, now: Instant) {
        self.progressed.set(now);
    }

    /// Whether the fast path has logged anything since the last look.
    pub fn look(&self, now: Instant) -> bool {
        let logged = self.bytes_read.get() + self.unread_bytes() as u64;
        let (old, then) = self.seen.replace((logged, now));
        if logged != old {
            self.progressed.set(self.progressed.get().max(then));
            self.stirred.update(|stirred| stirred.and(Some(now)));
        }
        logged != old
    }

    pub(super) fn is_lively(&self, now: Instant) -> bool {
        let has_stirred = self.stirred.get().is_some_and(|then| now - then < LIVELY_FOR);
        self.size() != 0
            && (has_stirred || self.baton.has_waiters() || self.baton.overdue.load(Relaxed))
    }

    /// Makes a thread that is in a ptrace stop a waiter for the baton.
    pub fn queue_stopped(&self, thread: u32) {
        self.sleeper(thread).waits_stopped.store(true, SeqCst);
        self.baton.start_waiting(thread);
        self.slots.commons().notices.post(thread);
    }

    /// No less than the time since its last stop event.
    pub fn quiet_for(&self) -> Duration {
        self.progressed.get().elapsed()
    }

    pub fn sleeper(&self, thread: u32) -> &Sleeper {
        self.slots.commons().sleeper(thread)
    }

    /// Wakes the baton's new holder, if it sleeps in `rrpage`. A stopped thread needs no waking.
    pub fn wake(&self, holder: Option<u32>) {
        if let Some(sleeper) = holder.map(|thread| self.sleeper(thread))
            && !sleeper.waits_stopped.load(SeqCst)
        {
            sleeper.wakeups.fetch_add(1, SeqCst);
            let _ = futex::wake(&sleeper.wakeups, futex::Flags::empty(), i32::MAX as u32);
        }
    }

    /// Wakes a thread that sleeps in `rrpage`, whatever the commons say of it.
    pub fn rouse(&self, thread: u32) {
        self.sleeper(thread).waits_stopped.store(false, SeqCst);
        self.wake(Some(thread));
    }

    /// A thread that was stopped for good in `rrpage` may have named a new holder and not woken it.
    pub fn wake_holder(&self) {
        if let Holder::Firm(holder) = self.baton.holder() {
            self.wake(Some(holder));
        }
    }

    fn resize(&self, size: u32) {
        self.size.set(size);
        self.members.store(size, SeqCst);
    }
}

impl Deref for Group {
    type Target = GroupSlot;
    fn deref(&self) -> &GroupSlot {
        self.slots.commons().group(self.index())
    }
}
