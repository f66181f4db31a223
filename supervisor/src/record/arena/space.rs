//! One address space's arena.

use std::cell::{Cell, RefCell};
use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::{Rc, Weak};
use std::sync::atomic::Ordering::Relaxed;

use rrpage::layout::SPACE_SLOT;
use rrpage::record::{Cursor, Descriptors, Run, SpaceSlot, ThreadSlot};
use trace_format::{Addr, Span};

use super::commons::Index;
use super::delivery::Piece;
use crate::sys::arena::{Shared, create};
use crate::tracee::{Memory, Stopped};

/// The pages that reading any of a log touches.
const LEAST_RESIDENT: usize = 16 << 10;

pub struct SpaceArena {
    slot: Shared<SpaceSlot>,
    cursor: Cell<Cursor>,
    /// Whether its group has its log among those that it reads.
    pub is_listed: Cell<bool>,
    /// How much of its log counts towards the supervisor's resident memory.
    resident: Cell<usize>,
    /// A bit for each descriptor table that is in use.
    tables: Cell<u32>,
    /// Where the address space will have the next file.
    end: Cell<Addr>,
    /// The slots that no thread has, with their addresses there.
    idle: RefCell<Vec<(Shared<ThreadSlot>, Addr)>>,
    /// The files that it has yet to map.
    undelivered: RefCell<Vec<(OwnedFd, Span)>>,
}

impl SpaceArena {
    /// It comes with a slot for its first thread.
    pub fn new() -> io::Result<Self> {
        let (first, size) =
            (size_of::<SpaceSlot>(), size_of::<SpaceSlot>() + size_of::<ThreadSlot>());
        let (file, range) = (create(size)?, Span { start: SPACE_SLOT, length: size as u64 });
        Ok(Self {
            slot: Shared::map(&file, 0)?,
            cursor: Cell::default(),
            is_listed: Cell::default(),
            resident: Cell::default(),
            tables: Cell::default(),
            end: range.end().into(),
            idle: vec![(Shared::map(&file, first)?, SPACE_SLOT + first as u64)].into(),
            undelivered: vec![(file, range)].into(),
        })
    }

    /// Makes slots for so many more threads in one file, which takes only one delivery.
    pub fn reserve(&self, threads: usize) -> io::Result<()> {
        let (size, start) = (size_of::<ThreadSlot>(), self.end.get());
        let (file, range) =
            (create(threads * size)?, Span { start, length: (threads * size) as u64 });
        let slot = |index| Ok((Shared::map(&file, index * size)?, start + (index * size) as u64));
        let slots = (0..threads).map(slot).collect::<io::Result<Vec<_>>>()?;
        self.idle.borrow_mut().extend(slots);
        self.end.set(range.end());
        self.undelivered.borrow_mut().push((file, range));
        Ok(())
    }

    /// Has one of its threads map what is new. The supervisor then keeps no descriptor for that.
    pub fn deliver(&self, stopped: &mut Stopped, memory: &Memory) -> io::Result<()> {
        self.undelivered.take().iter().try_for_each(|(file, range)| {
            Piece { file: file.as_fd(), range: *range, is_inherited: false }
                .deliver(stopped, memory)
        })
    }

    pub fn unread_bytes(&self) -> usize {
        self.slot.log.unread_bytes(self.cursor.get())
    }

    /// The log's next unread events, unless their segment is later than `latest`.
    pub fn read_log(&self, latest: u64) -> Option<Run<'_>> {
        let mut cursor = self.cursor.get();
        let run = self.slot.log.read(&mut cursor, latest);
        self.cursor.set(cursor);
        run
    }

    /// Only once all is read, and while a stopped thread holds the baton.
    pub fn clear_log(&self) {
        self.slot.log.clear();
        self.cursor.take();
    }

    /// Counts bytes that were read from its log. Returns how much was resident before, and is now.
    pub fn count_resident(&self, bytes: usize) -> (usize, usize) {
        let before = self.resident.get();
        self.resident.set((before + bytes).clamp(LEAST_RESIDENT, SpaceSlot::DATA.len()));
        (before, self.resident.get())
    }

    pub fn forget_pages(&self) {
        self.resident.take();
        self.slot.forget_pages();
    }

    /// Erases what a log that has been cleared still holds, and what threads that have ended left.
    pub fn wipe(&self) -> io::Result<()> {
        self.slot.wipe(SpaceSlot::DATA)?;
        self.idle.borrow().iter().try_for_each(|(slot, _)| slot.wipe(0..size_of::<ThreadSlot>()))
    }

    fn take_slot(&self) -> io::Result<(Shared<ThreadSlot>, Addr)> {
        if let Some(idle) = self.idle.borrow_mut().pop() {
            return Ok(idle);
        }
        let range = Span { start: self.end.get(), length: size_of::<ThreadSlot>() as u64 };
        let file = create(size_of::<ThreadSlot>())?;
        let slot = Shared::map(&file, 0)?;
        self.end.set(range.end());
        self.undelivered.borrow_mut().push((file, range));
        Ok((slot, range.start))
    }
}

impl Deref for SpaceArena {
    type Target = SpaceSlot;
    fn deref(&self) -> &SpaceSlot {
        &self.slot
    }
}

/// A thread's slot. It holds whatever an earlier thread of the same address space left.
pub struct OwnSlot {
    /// The thread's name in the commons.
    pub index: u32,
    _place: Index,
    /// Only dropping takes it.
    slot: Option<Shared<ThreadSlot>>,
    /// The arena that it is part of, and its address there.
    home: RefCell<(Weak<SpaceArena>, Addr)>,
}

impl OwnSlot {
    pub fn new(place: Index, arena: &Rc<SpaceArena>) -> io::Result<Self> {
        let (slot, address) = arena.take_slot()?;
        Ok(Self {
            index: place.0,
            _place: place,
            slot: Some(slot),
            home: (Rc::downgrade(arena), address).into(),
        })
    }

    /// Makes it a slot of `arena`, for a thread that has been through `exec`.
    pub fn move_to(&self, arena: &Rc<SpaceArena>) -> io::Result<()> {
        let (new, address) = arena.take_slot()?;
        new.allowed.reset(|number| self.allowed.needs_verdict(number));
        new.fast_calls.store(self.fast_calls.load(Relaxed), Relaxed);
        let old = self.shared().exchange(new)?;
        give_back(old, self.home.replace((Rc::downgrade(arena), address)));
        Ok(())
    }

    /// Where the thread itself has it.
    pub fn address(&self) -> Addr {
        self.home.borrow().1
    }

    pub fn scratch(&self) -> Span {
        ThreadSlot::scratch_at(self.address())
    }

    /// Room for the arguments of calls that the supervisor injects or changes.
    pub fn spare(&self) -> Addr {
        ThreadSlot::spare_at(self.address())
    }

    /// Erases what earlier calls have left. The thread must be stopped outside `rrpage`.
    pub fn wipe(&self) -> io::Result<()> {
        self.shared().wipe(ThreadSlot::DATA)
    }

    fn shared(&self) -> &Shared<ThreadSlot> {
        self.slot.as_ref().expect("only dropping takes the slot")
    }
}

impl Deref for OwnSlot {
    type Target = ThreadSlot;
    fn deref(&self) -> &ThreadSlot {
        self.shared()
    }
}

impl Drop for OwnSlot {
    fn drop(&mut self) {
        self.slot.take().into_iter().for_each(|slot| give_back(slot, self.home.take()));
    }
}

fn give_back(slot: Shared<ThreadSlot>, (home, address): (Weak<SpaceArena>, Addr)) {
    if let Some(home) = home.upgrade() {
        home.idle.borrow_mut().push((slot, address));
    }
}

/// The classes of a descriptor table's entries.
pub enum DescriptorTable {
    InArena(Rc<SpaceArena>, u32),
    /// The arena had no room, so only the supervisor has it.
    Apart(Shared<Descriptors>),
}

impl DescriptorTable {
    pub(super) fn new(arena: &Rc<SpaceArena>) -> io::Result<Self> {
        let index = arena.tables.get().trailing_ones();
        let Some(table) = arena.descriptors.get(index as usize) else {
            return Shared::map(create(size_of::<Descriptors>())?, 0).map(Self::Apart);
        };
        table.clear();
        arena.tables.update(|used| used | 1 << index);
        Ok(Self::InArena(arena.clone(), index))
    }

    /// Its index in `arena`, if it is there. Threads that cannot reach their table take the slow path.
    pub fn index_in(&self, arena: &Rc<SpaceArena>) -> Option<u32> {
        match self {
            Self::InArena(home, index) if Rc::ptr_eq(home, arena) => Some(*index),
            _ => None,
        }
    }
}

impl Deref for DescriptorTable {
    type Target = Descriptors;
    fn deref(&self) -> &Descriptors {
        match self {
            Self::InArena(arena, index) => &arena.descriptors[*index as usize],
            Self::Apart(table) => table,
        }
    }
}

impl Drop for DescriptorTable {
    fn drop(&mut self) {
        if let Self::InArena(arena, index) = self {
            arena.tables.update(|used| used & !(1 << *index));
        }
    }
}
