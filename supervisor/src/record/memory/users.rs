//! Who uses one object: the address spaces that map it, and the calls that reach it by a descriptor.

use std::collections::BTreeMap;
use std::rc::{Rc, Weak};

use crate::record::model::{Group, SpaceId, Thread};

/// A thread in such a call.
pub struct Caller {
    pub thread: Rc<Thread>,
    pub is_writer: bool,
}

#[derive(Default)]
pub struct Users {
    /// How many views each address space has. Those in `joined` have been seen in one group, and
    /// address spaces never part again, so any one of them stands for all.
    joined: BTreeMap<SpaceId, usize>,
    others: BTreeMap<SpaceId, usize>,
    callers: Vec<Weak<Caller>>,
}

impl Users {
    /// Returns whether it is the first in its address space.
    pub fn add_view(&mut self, space: SpaceId) -> bool {
        let count = self.map_of(space).entry(space).or_default();
        *count += 1;
        *count == 1
    }

    /// Returns whether it was the last in its address space.
    pub fn remove_view(&mut self, space: SpaceId) -> bool {
        let map = self.map_of(space);
        let count = map.entry(space).or_insert(1);
        *count -= 1;
        *count == 0 && map.remove(&space).is_some()
    }

    pub fn add_caller(&mut self, caller: &Rc<Caller>) {
        self.callers.retain(|other| other.strong_count() != 0);
        self.callers.push(Rc::downgrade(caller));
    }

    pub fn views_in(&self, space: SpaceId) -> usize {
        self.joined.get(&space).or(self.others.get(&space)).copied().unwrap_or(0)
    }

    pub fn spaces(&self) -> impl Iterator<Item = SpaceId> {
        self.joined.keys().chain(self.others.keys()).copied()
    }

    pub fn is_empty(&self) -> bool {
        self.spaces().next().is_none() && self.callers().next().is_none()
    }

    pub fn is_only(&self, space: SpaceId) -> bool {
        self.spaces().eq([space]) && self.callers().next().is_none()
    }

    pub fn has_writer(&self) -> bool {
        self.callers().any(|caller| caller.is_writer)
    }

    /// The group of any user that is not in `own`.
    pub fn other_group(
        &mut self,
        own: &Rc<Group>,
        group_of: &dyn Fn(SpaceId) -> Option<Rc<Group>>,
    ) -> Option<Rc<Group>> {
        let differs = |group: &Rc<Group>| !Rc::ptr_eq(group, own);
        let other = |space: &SpaceId| group_of(*space).filter(differs);
        if let Some(group) = self.joined.keys().next().and_then(other) {
            return Some(group);
        }
        while let Some(first) = self.others.first_entry() {
            if let Some(group) = other(first.key()) {
                return Some(group);
            }
            self.joined.extend([first.remove_entry()]);
        }
        self.callers().map(|caller| caller.thread.group()).find(differs)
    }

    fn callers(&self) -> impl Iterator<Item = Rc<Caller>> {
        self.callers.iter().filter_map(Weak::upgrade)
    }

    fn map_of(&mut self, space: SpaceId) -> &mut BTreeMap<SpaceId, usize> {
        if self.joined.contains_key(&space) { &mut self.joined } else { &mut self.others }
    }
}
