//! Keeps each address space's namer, and keeps its list of written pages short.
//!
//! A point needs only the pages of its own stretch, but the kernel lists all that were written since it
//! was last asked. So it is asked again whenever a large, tracked heap has grown by much, and tracking starts
//! ahead of any point once a large heap has a second thread. Asking makes the next write to each listed
//! page fault, so it is done ever less often while it finds many pages besides the new ones.

use std::io;
use std::rc::{Rc, Weak};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use trace_format::ThreadId;

use crate::faults;
use crate::points::{DirtyTracking, Namer, Written};
use crate::record::call::UNMOVED;
use crate::record::model::{AtRest, Space, SpaceId, Thread};
use crate::record::table::Table;
use crate::tracee::Stopped;

/// The twin of a smaller heap is quick to make.
const LARGE_HEAP_PAGES: u64 = 128 << 10;
const LEAST_GROWTH_PAGES: u64 = 4 << 10;
/// Asking takes time in proportion to the whole heap, so it waits for growth by this fraction too.
const HEAP_PER_GROWTH: u64 = 64;
const SOONEST_LOOK: Duration = Duration::from_millis(4);
const LATEST_LOOK: Duration = Duration::from_millis(128);

pub struct Tracking {
    method: Option<DirtyTracking>,
    namers: Table<SpaceId, Namer>,
    heaps: Table<SpaceId, Heap>,
    /// The new threads whose heaps have yet to be measured.
    newcomers: Table<ThreadId, ()>,
}

/// A heap whose growth is watched.
struct Heap {
    /// Any thread that uses it.
    user: Weak<Thread>,
    /// Its resident pages when the kernel was last asked, and at the last look.
    asked: u64,
    seen: u64,
    least_growth: u64,
    interval: Duration,
    next_look: Instant,
}

impl Tracking {
    pub fn new(method: Option<DirtyTracking>) -> Self {
        let (namers, heaps, newcomers) = Default::default();
        Self { method, namers, heaps, newcomers }
    }

    pub fn with_namer<T>(&self, space: &Space, work: impl FnOnce(&mut Namer) -> T) -> T {
        space.slot.may_be_split.store(true, Relaxed);
        let mut namer = self.namers.remove(space.id).unwrap_or_else(|| Namer::new(self.method));
        let result = work(&mut namer);
        self.namers.set(space.id, namer);
        result
    }

    pub fn tracks_writes(&self, space: SpaceId) -> bool {
        self.namers.get(space).is_some_and(|namer| namer.tracks_writes())
    }

    /// For a thread whose written pages the kernel has just been asked for, with this many resident.
    pub fn note_asked(&self, thread: &Rc<Thread>, pages: u64) {
        let space = thread.space().id;
        if self.tracks_writes(space) {
            let user = Rc::downgrade(thread);
            let least_growth = self.heaps.get(space).map_or(0, |heap| heap.least_growth);
            let (interval, next_look) = (SOONEST_LOOK, Instant::now());
            let heap = Heap { user, asked: pages, seen: pages, least_growth, interval, next_look };
            self.heaps.set(space, heap);
        }
    }

    pub fn prepare_to_run(&self, at_rest: &mut AtRest) -> io::Result<()> {
        let thread = &at_rest.thread();
        let space = thread.space();
        if let Some(mut heap) = self.heaps.get(space.id) {
            heap.user = Rc::downgrade(thread);
        }
        if self.newcomers.remove(thread.id).is_some()
            && self.namers.get(space.id).is_none()
            && resident_pages(thread) >= LARGE_HEAP_PAGES
            && at_rest.registers()?.orig_rax == UNMOVED
        {
            self.with_namer(&space, |namer| namer.choose_method(at_rest))?;
            self.set_aside(thread);
        }
        Ok(())
    }

    /// Starts a record of the pages that are written, if the kernel can keep one. It may inject syscalls.
    pub fn add_reader(
        &self,
        thread: &Rc<Thread>,
        stopped: &mut Stopped,
    ) -> io::Result<Option<Written>> {
        let space = thread.space();
        self.with_namer(&space, |namer| namer.choose_method(stopped))?;
        if self.heaps.get(space.id).is_none() {
            self.set_aside(thread);
        }
        self.with_namer(&space, |it| {
            it.tracker().map(|it| it.add_reader(thread.task())).transpose()
        })
    }

    pub fn tick(&self, now: Instant) {
        for space in self.heaps.select(|space, heap| (heap.next_look <= now).then_some(space)) {
            let Some(mut heap) = self.heaps.get(space) else { continue };
            let Some(user) = heap.user.upgrade().filter(|it| it.space().id == space) else {
                continue;
            };
            let pages = resident_pages(&user);
            let is_growing = pages > std::mem::replace(&mut heap.seen, pages);
            heap.interval =
                if is_growing { SOONEST_LOOK } else { LATEST_LOOK.min(2 * heap.interval) };
            (heap.next_look, heap.asked) = (now + heap.interval, heap.asked.min(pages));
            let growth = pages - heap.asked;
            if pages >= LARGE_HEAP_PAGES
                && growth >= heap.least_growth.max(LEAST_GROWTH_PAGES).max(pages / HEAP_PER_GROWTH)
            {
                drop(heap);
                let found = self.set_aside(&user);
                if let Some(mut heap) = self.heaps.get(space) {
                    heap.least_growth = if found > 2 * growth { 2 * growth } else { 0 };
                }
            }
        }
    }

    /// Returns how many pages the kernel listed.
    fn set_aside(&self, thread: &Rc<Thread>) -> u64 {
        let space = thread.space();
        let stretch = || space.slot.laps.stretch();
        let ask = |namer: &mut Namer| namer.set_aside_written(thread.task(), stretch);
        let found = faults::uncounted(|| self.with_namer(&space, ask));
        self.note_asked(thread, resident_pages(thread));
        found
    }

    pub fn inherit(&self, parent: &Thread, child: &Thread) {
        let may_be_split = parent.space().slot.may_be_split.load(Relaxed);
        child.space().slot.may_be_split.store(may_be_split, Relaxed);
        if child.process == parent.process {
            self.newcomers.set(child.id, ());
        }
    }

    pub fn forget(&self, thread: &Thread) {
        self.newcomers.remove(thread.id);
    }

    pub fn forget_space(&self, space: &Space) {
        self.namers.remove(space.id);
        self.heaps.remove(space.id);
    }
}

pub fn resident_pages(thread: &Thread) -> u64 {
    faults::uncounted(|| thread.task().private_resident_pages()).unwrap_or(0)
}
