//! An address space.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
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
use crate::tracee::{Memory, Task};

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
    /// Where threads have come to rest between syscalls. One may yet resume at any of them, if only
    /// by returning from a signal handler, so no patch may cover them.
    resting_places: RefCell<BTreeSet<Addr>>,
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
        Ok(Self {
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

    pub fn note_resting_place(&self, address: Addr) {
        self.resting_places.borrow_mut().insert(address);
    }

    pub fn resting_places_in(&self, range: Span) -> Vec<Addr> {
        self.resting_places.borrow().range(range.start..range.end()).copied().collect()
    }

    /// For code that is no longer there.
    pub fn forget_resting_places(&self, range: Span) {
        let mut places = self.resting_places.borrow_mut();
        places.extract_if(range.start..range.end(), |_| true).for_each(drop);
    }
}
