//! Threads that share memory, and so take turns.

use std::cell::{Cell, RefCell};
use std::ops::Deref;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use rrpage::record::{GroupSlot, Holder, Run, Sleeper};
use rustix::thread::futex;

use crate::record::arena::{Index, Slots, SpaceArena};

pub struct Group {
    slots: Rc<Slots>,
    place: Index,
    size: Cell<u32>,
    /// The arenas of its address spaces, each with how many of its threads use it.
    arenas: RefCell<Vec<(Rc<SpaceArena>, u32)>>,
    /// The last segment that was read, and the place in `arenas` of the log that has it.
    last_read: Cell<Option<(u64, usize)>>,
    /// A sum over its logs at the last look, and when that was.
    seen: Cell<(u64, Instant)>,
    /// Its last stop event was no earlier than this.
    progressed: Cell<Instant>,
}

impl Group {
    pub(super) fn new(slots: Rc<Slots>, place: Index) -> Self {
        let (now, (size, arenas, last_read)) = (Instant::now(), Default::default());
        let group = Self {
            slots,
            place,
            size,
            arenas,
            last_read,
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

    /// Counts a thread that uses `arena`.
    pub(super) fn add_member(&self, arena: &Rc<SpaceArena>) {
        let mut arenas = self.arenas.borrow_mut();
        match arenas.iter_mut().find(|(known, _)| Rc::ptr_eq(known, arena)) {
            Some((_, users)) => *users += 1,
            None => {
                arena.log.end_segment();
                arenas.push((arena.clone(), 1));
            }
        }
        self.resize(self.size() + 1);
    }

    /// The log of an arena that this leaves unused must have been drained.
    pub(super) fn remove_member(&self, arena: &Rc<SpaceArena>) {
        self.arenas.borrow_mut().retain_mut(|(known, users)| {
            *users -= u32::from(Rc::ptr_eq(known, arena));
            *users != 0
        });
        self.last_read.take();
        self.resize(self.size() - 1);
    }

    pub fn logs(&self) -> usize {
        self.arenas.borrow().len()
    }

    pub fn unread_bytes(&self) -> usize {
        self.arenas.borrow().iter().map(|(arena, _)| arena.unread_bytes()).sum()
    }

    /// Passes `take` the events that were published since the last call, in the order of their turns.
    pub fn read_logs(&self, mut take: impl FnMut(Run)) {
        // Every earlier segment is complete by now, and later ones are left for the next call.
        let (latest, arenas) = (self.segment.load(SeqCst), self.arenas.borrow());
        let logs = match self.last_read.get() {
            Some((segment, log)) if segment == latest => log..log + 1,
            _ => 0..arenas.len(),
        };
        let runs_of = |log: usize| {
            let arena = &arenas[log].0;
            std::iter::from_fn(move || Some((arena.read_log(latest)?, log)))
        };
        let mut runs: Vec<_> = logs.flat_map(runs_of).collect();
        runs.sort_by_key(|(run, _)| run.segment);
        for (run, log) in runs {
            self.last_read.set(Some((run.segment, log)));
            take(run);
        }
    }

    /// Takes its logs out of the supervisor's resident memory.
    pub fn forget_pages(&self) {
        self.arenas.borrow().iter().for_each(|(arena, _)| arena.forget_pages());
    }

    pub fn note_progress(&self, now: Instant) {
        self.progressed.set(now);
    }

    /// Whether the fast path has logged anything since the last look.
    pub fn look(&self, now: Instant) -> bool {
        let lengths =
            self.arenas.borrow().iter().map(|(it, _)| it.log.head().length() as u64).sum();
        let (old, then) = self.seen.replace((lengths, now));
        if lengths != old {
            self.progressed.set(self.progressed.get().max(then));
        }
        lengths != old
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
