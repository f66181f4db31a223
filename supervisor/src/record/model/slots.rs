//! Hands out the arena's slots.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;

use anyhow::Context;
use rrpage::record::{Arena, Class, Descriptors, GroupSlot, SpaceSlot, ThreadSlot};

use crate::record::failure::{Failure, Result};
use crate::sys;

pub struct Slots {
    arena: &'static Arena,
    file: OwnedFd,
    threads: Pool<ThreadSlot>,
    groups: Pool<GroupSlot>,
    spaces: Pool<SpaceSlot>,
    descriptors: Pool<Descriptors>,
}

impl Slots {
    pub fn new() -> anyhow::Result<Self> {
        let (file, arena) = sys::arena::create().with_context(|| {
            let gibibytes = size_of::<Arena>().div_ceil(1 << 30);
            format!(
                "cannot reserve {gibibytes} GiB of sparse shared memory; \
                 lift the limits on address space and file size (`ulimit -v`, `ulimit -f`)"
            )
        })?;
        Ok(Self {
            arena,
            file,
            threads: Pool::new(&arena.threads),
            groups: Pool::new(&arena.groups),
            spaces: Pool::new(&arena.spaces),
            descriptors: Pool::new(&arena.descriptors),
        })
    }

    pub fn arena(&self) -> &'static Arena {
        self.arena
    }

    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    pub fn thread(&self) -> Result<Slot<ThreadSlot>> {
        self.threads.take()
    }

    pub fn group(&self) -> Result<Slot<GroupSlot>> {
        self.groups.take()
    }

    pub fn space(&self) -> Result<Slot<SpaceSlot>> {
        self.spaces.take()
    }

    /// A descriptor table's classes, with these entries for stdout and stderr.
    pub fn descriptors(
        &self,
        entries: impl Iterator<Item = (u32, Class)>,
    ) -> Result<Rc<Slot<Descriptors>>> {
        let descriptors = self.descriptors.take()?;
        descriptors.clear();
        for (fd, class) in entries.filter(|(_, class)| matches!(class, Class::Output(_))) {
            descriptors.set(fd, class);
        }
        Ok(Rc::new(descriptors))
    }

    /// Makes the fast path look at every descriptor again before it writes to it.
    pub fn invalidate_descriptors(&self) {
        for descriptors in self.descriptors.ever_used() {
            descriptors.known().for_each(|(fd, _)| descriptors.invalidate(fd));
        }
    }
}

struct Pool<T: 'static> {
    all: &'static [T],
    state: Rc<RefCell<PoolState>>,
}

#[derive(Default)]
struct PoolState {
    ever_used: u32,
    free: BTreeSet<u32>,
}

impl<T> Pool<T> {
    fn new(all: &'static [T]) -> Self {
        Self { all, state: Rc::default() }
    }

    /// The lowest free slot, since that one's pages are the likeliest to exist already.
    fn take(&self) -> Result<Slot<T>> {
        let mut state = self.state.borrow_mut();
        let index = state.free.pop_first().unwrap_or(state.ever_used);
        let too_many =
            || Failure::MustEnd(format!("the program has more than {index} threads at once"));
        let value = self.all.get(index as usize).ok_or_else(too_many)?;
        state.ever_used = state.ever_used.max(index + 1);
        Ok(Slot { index, value, pool: self.state.clone() })
    }

    fn ever_used(&self) -> &'static [T] {
        &self.all[..self.state.borrow().ever_used as usize]
    }
}

/// A slot that is in use. It holds whatever its last user left.
pub struct Slot<T: 'static> {
    pub index: u32,
    value: &'static T,
    pool: Rc<RefCell<PoolState>>,
}

impl<T> Deref for Slot<T> {
    type Target = T;
    fn deref(&self) -> &T {
        self.value
    }
}

impl<T> Drop for Slot<T> {
    fn drop(&mut self) {
        self.pool.borrow_mut().free.insert(self.index);
    }
}
