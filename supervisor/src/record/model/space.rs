//! An address space.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd};
use std::rc::{Rc, Weak};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::process::{Resource, getrlimit};
use trace_format::{Addr, Span};

use super::group::Group;
use crate::record::arena::SpaceArena;
use crate::record::call::LargeScratch;
use crate::record::failure::{Failure, Result};
use crate::tracee::{Memory, Task, unfiltered};

/// Without descriptors for `/proc`, the recorder could not even keep the program running.
const SPARE_DESCRIPTORS: u64 = 32;

/// It never repeats.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SpaceId(u64);

pub struct Space {
    pub id: SpaceId,
    pub slot: Rc<SpaceArena>,
    pub memory: Memory,
    pub large_scratch: LargeScratch,
    /// How many recorded threads run in it.
    pub(super) users: Cell<u32>,
    /// They are all in this group.
    pub(super) group: RefCell<Weak<Group>>,
    /// It may hold an `rdtsc` that has no trap in its place, so the CPU has to trap them all.
    pub(super) has_unknown_time_stamps: Cell<bool>,
    /// Where threads have come to rest between syscalls. One may yet resume at any of them, so no patch may
    /// cover them. Each says whether that may also be by a way that nothing shows, as from a signal handler.
    resting_places: RefCell<BTreeMap<Addr, bool>>,
    /// Where the code lies that enters `rrpage`, which outlasts the trace.
    stub_areas: RefCell<Vec<Span>>,
}

impl Space {
    pub(super) fn new(task: Task, parent: Option<&Self>) -> Result<Self> {
        static LAST_ID: AtomicU64 = AtomicU64::new(0);
        let (slot, memory) = (Rc::new(SpaceArena::new()?), Memory::open(task)?);
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        if memory.as_fd().as_raw_fd() as u64 + SPARE_DESCRIPTORS.min(limit / 4) >= limit {
            return Err(Failure::MustEnd(format!(
                "the program has too many processes at once for a limit of {limit} open files; \
                 raise it with `ulimit -Hn`"
            )));
        }
        let old = parent.map(|parent| &parent.slot);
        slot.program_break.store(old.map_or(0, |it| it.program_break.load(Relaxed)), Relaxed);
        slot.has_fork_advice.store(old.is_some_and(|it| it.has_fork_advice.load(Relaxed)), Relaxed);
        slot.maps_shared.store(old.is_some_and(|it| it.maps_shared.load(Relaxed)), Relaxed);
        for (new, old) in slot.vdso.iter().zip(old.iter().flat_map(|it| &it.vdso)) {
            new.store(old.load(Relaxed), Relaxed);
        }
        // A program that is attached to may have run any code before.
        let is_unknown = parent.map_or_else(unfiltered::is_chosen, Self::has_unknown_time_stamps);
        Ok(Self {
            has_unknown_time_stamps: is_unknown.into(),
            id: SpaceId(LAST_ID.fetch_add(1, Relaxed)),
            slot,
            memory,
            large_scratch: LargeScratch::default(),
            users: Cell::default(),
            group: RefCell::default(),
            stub_areas: RefCell::default(),
            resting_places: parent.map(|it| it.resting_places.clone()).unwrap_or_default(),
        })
    }

    pub fn has_one_user(&self) -> bool {
        self.users.get() == 1
    }

    pub fn group(&self) -> Option<Rc<Group>> {
        self.group.borrow().upgrade()
    }

    pub fn is_unused(&self) -> bool {
        self.users.get() == 0
    }

    pub fn note_stub_areas(&self, areas: Vec<Span>) {
        self.stub_areas.replace(areas);
    }

    pub fn stub_areas(&self) -> Vec<Span> {
        self.stub_areas.borrow().clone()
    }

    pub fn has_unknown_time_stamps(&self) -> bool {
        self.has_unknown_time_stamps.get()
    }

    pub fn note_resting_place(&self, address: Addr) {
        self.resting_places.borrow_mut().entry(address).or_default();
    }

    /// For a place that a thread may come to by a way that nothing shows.
    pub fn note_hidden_entry(&self, address: Addr) {
        self.resting_places.borrow_mut().insert(address, true);
    }

    /// The hidden entries are among them.
    pub fn resting_places_in(&self, range: Span) -> Vec<Addr> {
        self.resting_places.borrow().range(range.start..range.end()).map(|it| *it.0).collect()
    }

    pub fn hidden_entries_in(&self, range: Span) -> Vec<Addr> {
        let places = self.resting_places.borrow();
        places.range(range.start..range.end()).filter(|it| *it.1).map(|it| *it.0).collect()
    }

    /// For code that is no longer there.
    pub fn forget_resting_places(&self, range: Span) {
        let mut places = self.resting_places.borrow_mut();
        places.extract_if(range.start..range.end(), |_, _| true).for_each(drop);
    }
}
