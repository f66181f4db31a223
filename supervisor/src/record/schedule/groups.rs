//! Splitting and merging groups.

use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;

use crate::record::model::{Group, Thread};
use crate::record::recorder::Recorder;

impl Recorder {
    /// `None` if there are too many. The caller then stays in the group that it has, which is slower
    /// and no less correct.
    pub fn new_group(&mut self) -> Option<Rc<Group>> {
        let group = Rc::new(Group::new(self.slots.groups.take().ok()?));
        self.groups.push(group.clone());
        Some(group)
    }

    /// After a thread has left `group`.
    pub fn retire_if_empty(&mut self, group: &Rc<Group>) {
        if group.size() == 0 {
            self.journal.drain(group);
            self.groups.retain(|other| !Rc::ptr_eq(other, group));
        }
    }

    /// Moves the thread, which holds the baton, and all its group into `target`. The old baton is
    /// never released: each member finds its new group when it next tries to take it.
    pub fn merge_into(&mut self, thread: &mut Thread, target: &Rc<Group>) {
        let old = thread.move_to(target);
        self.journal.drain(&old);
        let mut moved = Vec::new();
        for member in self.threads.values_mut().filter(|other| Rc::ptr_eq(&other.group, &old)) {
            let left = member.move_to(target);
            member.former_groups.push(left);
            if member.slot.waits_stopped.load(SeqCst) {
                target.baton.start_waiting(member.slot.index);
            }
            moved.push(member.slot.index);
        }
        moved.into_iter().for_each(|slot| self.wake(Some(slot)));
        self.retire_if_empty(&old);
        self.pin_group(thread);
    }
}
