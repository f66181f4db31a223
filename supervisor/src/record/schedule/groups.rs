//! Which group each thread is in, and which core each group is on.

use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;

use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity};
use trace_format::ThreadId;

use crate::faults;
use crate::record::journal::Journal;
use crate::record::model::{Group, InStop, Owner, Space, SpaceId, Thread, Threads, Turn};
use crate::record::table::Table;

/// The field of `/proc/PID/stat` that names the core on which a task last ran.
const PROCESSOR_FIELD: usize = 39;

pub struct Groups {
    threads: Rc<Threads>,
    journal: Rc<Journal>,
    /// The core of each group that is pinned, by the group's index.
    cores: Table<u32, usize>,
    /// The one core of each address space that may hold a `cpuid` which cannot be trapped.
    bound_cores: Table<SpaceId, usize>,
    /// Groups that a thread was merged out of. It may still be looking at their batons, so their
    /// slots must not be reused.
    former: Table<ThreadId, Vec<Rc<Group>>>,
}

impl Groups {
    pub fn new(threads: Rc<Threads>, journal: Rc<Journal>) -> Self {
        let (cores, bound_cores, former) = Default::default();
        Self { threads, journal, cores, bound_cores, former }
    }

    /// Moves a thread and all its group into `target`. The old baton is never released: each member
    /// finds its new group when it next tries to take it.
    pub fn merge_into<T: InStop>(&self, turn: Turn<T>, target: &Rc<Group>) -> T {
        let thread = turn.halted().thread();
        let old = thread.group();
        let members = self.threads.members(&thread);
        // Its logs go with their threads.
        self.journal.drain(&old);
        members.iter().for_each(|member| old.remove_log(&member.space().slot));
        for member in &members {
            member.relink(|links| links.group = target.clone());
            self.former.row(member.id).push(old.clone());
            if target.sleeper(member.slot.index).waits_stopped.load(SeqCst) {
                member.queue_stopped();
            }
        }
        self.retire_if_empty(&old);
        members.iter().for_each(|member| target.wake(Some(member.slot.index)));
        self.pin(&thread);
        turn.keep()
    }

    /// Gives a thread that has been through `exec` a group of its own.
    pub fn split_off(&self, thread: &Thread) {
        self.former.remove(thread.id);
        leave_baton(thread);
        if let Some(group) = self.threads.add_group() {
            self.retire_if_empty(&thread.relink(|links| links.group = group).group);
            self.apply_affinity(thread);
        }
    }

    /// Pins a group that has got a second thread to run. A child in another group is not pinned.
    pub fn place_child(&self, parent: &Thread, child: &Thread, is_vfork: bool) {
        if !child.is_in(&parent.group()) {
            self.apply_affinity(child);
        } else if !is_vfork && !self.is_pinned(&parent.group()) {
            self.pin(parent);
        }
    }

    /// For a thread that was found running, and has inherited no affinity from its group.
    pub fn place_found(&self, thread: &Thread) {
        if thread.group().size() > 1 && !self.is_pinned(&thread.group()) {
            self.pin(thread);
        }
        self.apply_affinity(thread);
    }

    fn is_pinned(&self, group: &Group) -> bool {
        self.cores.get(group.index()).is_some()
    }

    /// Pins all of this thread's group.
    fn pin(&self, thread: &Thread) {
        let group = thread.group();
        if !self.is_pinned(&group)
            && let Some(core) = self.bound_core(thread).or_else(|| self.least_used_core(thread))
        {
            self.cores.set(group.index(), core);
        }
        self.threads.members(thread).iter().for_each(|member| self.apply_affinity(member));
    }

    /// Keeps the thread's address space on its group's core for good, whatever groups merge.
    pub fn bind_to_core(&self, thread: &Thread) -> Option<usize> {
        self.pin(thread);
        let core = *self.cores.get(thread.group().index())?;
        self.bound_cores.set(thread.space().id, core);
        Some(core)
    }

    /// Pins it to its address space's or its group's core, or else gives it its own affinity back.
    pub fn apply_affinity(&self, thread: &Thread) {
        // Pinning a group only saves time, so it does not overrule the program's own choice.
        let is_allowed = |core: &usize| own_affinity(thread).is_some_and(|own| own.is_set(*core));
        let groups = || self.cores.get(thread.group().index()).map(|it| *it).filter(is_allowed);
        let core = self.bound_core(thread).or_else(groups);
        thread.undo.pin(thread.task(), core);
    }

    fn bound_core(&self, thread: &Thread) -> Option<usize> {
        self.bound_cores.get(thread.space().id).map(|core| *core)
    }

    fn least_used_core(&self, thread: &Thread) -> Option<usize> {
        let task = thread.task();
        let allowed = own_affinity(thread)?;
        // The kernel has spread separate recordings over the cores already.
        let current = faults::uncounted(|| task.stat_field(PROCESSOR_FIELD).ok());
        let used = self.cores.select(|_, core| Some(*core));
        (0..CpuSet::MAX_CPU).filter(|core| allowed.is_set(*core)).min_by_key(|core| {
            (used.iter().filter(|it| *it == core).count(), current != Some(*core as u64))
        })
    }

    fn retire_if_empty(&self, group: &Rc<Group>) {
        if group.size() == 0 {
            self.cores.remove(group.index());
            self.threads.remove_group(group);
        }
    }
}

impl Owner for Groups {
    /// For a thread that has died, and has been taken out of its group's count.
    fn forget(&self, thread: &Thread) {
        self.former.remove(thread.id);
        leave_baton(thread);
        self.retire_if_empty(&thread.group());
    }

    fn forget_space(&self, space: &Space) {
        self.bound_cores.remove(space.id);
    }
}

fn own_affinity(thread: &Thread) -> Option<CpuSet> {
    thread.undo.own_affinity().or_else(|| sched_getaffinity(Pid::from_raw(thread.task().0)).ok())
}

/// For a thread that runs no more in its group, whatever it was doing.
fn leave_baton(thread: &Thread) {
    let (group, index) = (thread.group(), thread.slot.index);
    group.baton.stop_waiting(index);
    // A free baton is taken too: the thread may have died halfway through passing it on.
    if group.baton.try_take(index) {
        group.wake(group.baton.release(index));
    } else {
        group.wake_holder();
    }
}
