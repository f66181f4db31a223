//! Hands out the places in the commons.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::{Rc, Weak};

use anyhow::Context;
use rrpage::layout::COMMONS;
use rrpage::record::{Class, Commons};
use trace_format::Span;

use super::delivery::Piece;
use super::space::{DescriptorTable, SpaceArena};
use crate::record::failure::{Failure, Result};
use crate::sys::arena::{Shared, create};

pub struct Slots {
    commons: Shared<Commons>,
    file: OwnedFd,
    threads: Rc<RefCell<Pool>>,
    groups: Rc<RefCell<Pool>>,
    descriptors: RefCell<Vec<Weak<DescriptorTable>>>,
}

#[derive(Default)]
struct Pool {
    ever_used: u32,
    free: BTreeSet<u32>,
}

/// A place that is in use. It holds whatever its last user left.
pub struct Index(pub u32, Rc<RefCell<Pool>>);

impl Slots {
    pub fn new() -> anyhow::Result<Self> {
        let made = create(size_of::<Commons>()).and_then(|file| Ok((Shared::map(&file, 0)?, file)));
        let (commons, file) = made.with_context(|| {
            format!(
                "cannot make {} MiB of shared memory; raise the limits on address space and file size \
                 (`ulimit -v`, `ulimit -f`)",
                size_of::<Commons>().div_ceil(1 << 20)
            )
        })?;
        let (threads, groups, descriptors) = Default::default();
        Ok(Self { commons, file, threads, groups, descriptors })
    }

    pub fn commons(&self) -> &Commons {
        &self.commons
    }

    /// What a new program has to map.
    pub fn commons_piece(&self) -> Piece<'_> {
        let range = Span { start: COMMONS, length: size_of::<Commons>() as u64 };
        Piece { file: self.file.as_fd(), range, is_inherited: true }
    }

    pub fn thread(&self) -> Result<Index> {
        let too_many = || format!("the program has more than {} threads at once", Commons::THREADS);
        take(&self.threads, Commons::THREADS).ok_or_else(|| Failure::MustEnd(too_many()))
    }

    pub fn group(&self) -> Option<Index> {
        take(&self.groups, Commons::GROUPS)
    }

    /// A descriptor table in `arena`, with those of `entries` that lead to stdout and stderr.
    pub fn descriptors(
        &self,
        arena: &Rc<SpaceArena>,
        entries: impl Iterator<Item = (u32, Class)>,
    ) -> Result<Rc<DescriptorTable>> {
        let table = Rc::new(DescriptorTable::new(arena)?);
        for (fd, class) in entries.filter(|(_, class)| matches!(class, Class::Output(_))) {
            table.set(fd, class);
        }
        let mut all = self.descriptors.borrow_mut();
        if all.len() == all.capacity() {
            all.retain(|table| table.strong_count() != 0);
        }
        all.push(Rc::downgrade(&table));
        Ok(table)
    }

    /// Makes the fast path look at every descriptor again before it writes to it.
    pub fn invalidate_descriptors(&self) {
        for table in self.descriptors.borrow().iter().filter_map(Weak::upgrade) {
            table.known().for_each(|(fd, _)| table.invalidate(fd));
        }
    }
}

/// The lowest free place, since that one's page is the likeliest to exist already.
fn take(pool: &Rc<RefCell<Pool>>, limit: usize) -> Option<Index> {
    let mut state = pool.borrow_mut();
    let index =
        state.free.pop_first().or(Some(state.ever_used).filter(|next| (*next as usize) < limit))?;
    state.ever_used = state.ever_used.max(index + 1);
    Some(Index(index, pool.clone()))
}

impl Drop for Index {
    fn drop(&mut self) {
        self.1.borrow_mut().free.insert(self.0);
    }
}
