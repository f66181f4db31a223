//! All recorded threads and their groups.
//!
//! There may be thousands, most of them idle. So what happens at each stop or tick looks a thread up
//! by its id, its index or its process, and only rare events search them all.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::fs;
use std::io;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use rrpage::record::{Class, Holder, Run};
use trace_format::{ProcessId, ThreadId};

use super::group::{Group, LIVELY_FOR};
use super::space::Space;
use super::thread::{Links, Process, Thread};
use crate::procfs::ProcDir;
use crate::record::arena::{DescriptorTable, OwnSlot, Slots, SpaceArena};
use crate::record::call::{Call, CloneRequest};
use crate::record::failure::{Result, refusable};
use crate::record::files;
use crate::record::table::Table;
use crate::record::undo::UndoLog;
use crate::tracee::Task;

/// How many groups a tick looks at in rotation, besides the lively ones.
const GROUPS_PER_TICK: usize = 32;

pub struct Threads {
    slots: Rc<Slots>,
    undo: Rc<UndoLog>,
    all: RefCell<HashMap<Task, Rc<Thread>>>,
    processes: Table<ProcessId, Vec<Rc<Thread>>>,
    /// These two go by the index in the commons.
    by_index: RefCell<Vec<Option<Rc<Thread>>>>,
    groups: RefCell<Vec<Option<Rc<Group>>>>,
    lively: RefCell<Vec<Rc<Group>>>,
    next_in_rotation: Cell<usize>,
    last_thread: Cell<u32>,
    last_process: Cell<u32>,
}

impl Threads {
    pub fn new(slots: Rc<Slots>, undo: Rc<UndoLog>) -> Self {
        let (all, processes, by_index, groups, lively, next_in_rotation) = Default::default();
        let (last_thread, last_process) = Default::default();
        Self {
            slots,
            undo,
            all,
            processes,
            by_index,
            groups,
            lively,
            next_in_rotation,
            last_thread,
            last_process,
        }
    }

    /// Adds a thread to `process`, or else as the first of a new one.
    pub fn add(&self, task: Task, process: Option<Process>, links: Links) -> Result<Rc<Thread>> {
        let next = |last: &Cell<u32>| last.replace(last.get() + 1) + 1;
        let slot = OwnSlot::new(self.slots.thread()?, &links.space.slot)?;
        let process = process.unwrap_or_else(|| self.new_process(task.0));
        let identity = (ThreadId(next(&self.last_thread)), process, task);
        let thread = Rc::new(Thread::new(identity, slot, self.undo.open(task), links));
        self.all.borrow_mut().insert(task, thread.clone());
        self.processes.row(process.id).push(thread.clone());
        place(&mut self.by_index.borrow_mut(), thread.slot.index, Some(thread.clone()));
        Ok(thread)
    }

    /// Gives a process its id. One that was found running may have no thread with its pid.
    pub fn new_process(&self, pid: i32) -> Process {
        self.last_process.update(|last| last + 1);
        Process { id: ProcessId(self.last_process.get()), pid }
    }

    /// Opens the undo log's entry for a child that is about to be added.
    pub fn expect_child(&self, task: Task, parent: &Thread, call: &Call, request: &CloneRequest) {
        self.undo.open_for_child(task, &parent.undo, call, request);
    }

    /// For a child that has died before it could be added.
    pub fn forget_unadopted(&self, task: Task) {
        self.undo.close(task);
    }

    pub fn remove(&self, thread: &Thread) {
        self.all.borrow_mut().remove(&thread.task());
        place(&mut self.by_index.borrow_mut(), thread.slot.index, None);
        self.processes.row(thread.process.id).retain(|it| !std::ptr::eq(&**it, thread));
        if self.count_in(thread.process) == 0 {
            self.processes.remove(thread.process.id);
        }
        self.undo.close(thread.task());
        thread.unlink();
    }

    /// A thread that calls `exec` takes its leader's id.
    pub fn rename(&self, former: Task, leader: Task) {
        self.undo.rename(former, leader);
        let mut all = self.all.borrow_mut();
        if let Some(thread) = all.remove(&former) {
            thread.task.set(leader);
            all.insert(leader, thread);
        }
    }

    pub fn get(&self, task: Task) -> Option<Rc<Thread>> {
        self.all.borrow().get(&task).cloned()
    }

    pub fn find(&self, mut wanted: impl FnMut(&Thread) -> bool) -> Option<Rc<Thread>> {
        self.all.borrow().values().find(|thread| wanted(thread)).cloned()
    }

    pub fn filter(&self, mut wanted: impl FnMut(&Thread) -> bool) -> Vec<Rc<Thread>> {
        self.all.borrow().values().filter(|thread| wanted(thread)).cloned().collect()
    }

    /// The thread that holds the group's baton firmly.
    pub fn holder_in(&self, group: &Rc<Group>) -> Option<Rc<Thread>> {
        let Holder::Firm(index) = group.baton.holder() else { return None };
        self.with_index(index).filter(|thread| thread.is_in(group))
    }

    pub fn with_index(&self, index: u32) -> Option<Rc<Thread>> {
        self.by_index.borrow().get(index as usize)?.clone()
    }

    pub fn count(&self) -> usize {
        self.all.borrow().len()
    }

    pub fn count_in(&self, process: Process) -> u32 {
        self.processes.get(process.id).map_or(0, |threads| threads.len() as u32)
    }

    /// The threads of the process that has this id in the recorder's namespace.
    pub fn of_pid(&self, pid: i32) -> Vec<Rc<Thread>> {
        match self.get(Task(pid)) {
            Some(leader) if leader.process.pid == pid => self.of_process(leader.process),
            Some(_) => Vec::new(),
            None => self.filter(|it| it.process.pid == pid),
        }
    }

    fn of_process(&self, process: Process) -> Vec<Rc<Thread>> {
        self.processes.get(process.id).map_or_else(Vec::new, |threads| threads.clone())
    }

    /// The other threads of its process.
    pub fn siblings(&self, thread: &Thread) -> Vec<Rc<Thread>> {
        let mut all = self.of_process(thread.process);
        all.retain(|other| other.id != thread.id);
        all
    }

    /// Whether another process is in its address space, as after `vfork`.
    pub fn has_foreign_sharer(&self, thread: &Thread) -> bool {
        thread.space().users.get() > self.count_in(thread.process)
    }

    /// Whether another process is in its group.
    pub fn has_foreign_member(&self, thread: &Thread) -> bool {
        thread.group().size() > self.count_in(thread.process)
    }

    /// The other threads of its address space.
    pub fn sharers(&self, thread: &Thread) -> Vec<Rc<Thread>> {
        if !self.has_foreign_sharer(thread) {
            return self.siblings(thread);
        }
        self.filter(|other| other.shares_space_with(thread) && other.id != thread.id)
    }

    /// For an address space that runs no code meanwhile, and may come to hold an `rdtsc` with no trap.
    pub fn expect_unknown_time_stamps(&self, thread: &Thread) {
        if !thread.space().has_unknown_time_stamps.replace(true) {
            self.recall_sharers(thread);
        }
    }

    /// Makes the other threads of its address space come to rest before they run the program's code again.
    pub fn recall_sharers(&self, thread: &Thread) {
        self.sharers(thread).iter().for_each(|it| it.slot.needs_help.store(true, SeqCst));
    }

    /// The threads of its group, itself included.
    pub fn members(&self, thread: &Thread) -> Vec<Rc<Thread>> {
        if !self.has_foreign_member(thread) {
            return self.of_process(thread.process);
        }
        let group = thread.group();
        self.filter(|other| other.is_in(&group))
    }

    /// The thread that `caller` knows as `tid`, or one that has outlived the leader with that id.
    pub fn known_as(&self, caller: &Thread, tid: i32) -> io::Result<Option<Rc<Thread>>> {
        let viewer = caller.task().proc();
        let theirs =
            viewer.namespace("pid").filter(|it| ProcDir::own().namespace("pid") != Some(*it));
        let Some(namespace) = theirs else {
            return Ok(self.get(Task(tid)).or_else(|| self.find(|it| it.process.pid == tid)));
        };
        let (depth, mut found) = (viewer.namespace_depth()?, Vec::new());
        for thread in self.filter(|_| true) {
            match refusable(thread.task().proc().has_id_in(namespace, depth, tid)) {
                Ok(Ok(true)) => found.push(thread),
                Err(error) if !crate::tracee::is_gone(&error) => return Err(error),
                _ => {}
            }
        }
        Ok(found.into_iter().min_by_key(|thread| thread.task().0 != thread.process.pid))
    }

    /// The address space of `task`, which is new or else a fork of `parent`.
    pub fn new_space(&self, task: Task, parent: Option<&Space>) -> Result<Rc<Space>> {
        Space::new(task, parent).map(Rc::new)
    }

    pub fn slots(&self) -> &Slots {
        &self.slots
    }

    /// A copy of the thread's descriptor table, for use in `space`.
    pub fn copy_descriptors(&self, thread: &Thread, space: &Space) -> Result<Rc<DescriptorTable>> {
        self.slots.descriptors(&space.slot, thread.descriptors().known())
    }

    /// `exec` unshares the table, and closes some of it.
    pub fn descriptors_after_exec(
        &self,
        thread: &Thread,
        space: &Space,
    ) -> Result<Rc<DescriptorTable>> {
        let is_open = |fd| fs::symlink_metadata(files::link(thread.task(), fd)).is_ok();
        let old = thread.descriptors();
        self.slots.descriptors(
            &space.slot,
            old.known().filter(|(fd, class)| *class != Class::Plain && is_open(*fd)),
        )
    }

    /// `None` if there are too many. The caller then uses a group that exists, which is slower and no
    /// less correct.
    pub fn add_group(&self) -> Option<Rc<Group>> {
        let group = Rc::new(Group::new(self.slots.clone(), self.slots.group()?));
        place(&mut self.groups.borrow_mut(), group.index(), Some(group.clone()));
        Some(group)
    }

    pub fn remove_group(&self, group: &Rc<Group>) {
        place(&mut self.groups.borrow_mut(), group.index(), None);
    }

    pub fn group(&self, index: u32) -> Option<Rc<Group>> {
        self.groups.borrow().get(index as usize)?.clone()
    }

    pub fn groups(&self) -> Vec<Rc<Group>> {
        self.groups.borrow().iter().flatten().cloned().collect()
    }

    /// The groups that a tick is to look at: those that have done something lately or have waiters, and
    /// a few others in rotation.
    pub fn groups_to_watch(&self, now: Instant) -> Vec<Rc<Group>> {
        self.take_notices();
        self.lively.borrow_mut().retain(|group| {
            group.stirred.update(|stirred| stirred.filter(|_| group.is_lively(now)));
            group.stirred.get().is_some()
        });
        let (groups, first) = (self.groups.borrow(), self.next_in_rotation.get());
        let end = (first + GROUPS_PER_TICK).min(groups.len());
        self.next_in_rotation.set(if end < groups.len() { end } else { 0 });
        // Such a group stays among the lively ones only if this look finds that it has moved.
        for group in groups[first..end].iter().flatten() {
            self.enliven(group, now.checked_sub(LIVELY_FOR).unwrap_or(now));
        }
        self.lively.borrow().clone()
    }

    /// Passes `take` the events that a group has published since the last call, in their order.
    pub fn read_logs(&self, group: &Group, take: impl FnMut(Run, &Rc<SpaceArena>)) {
        // Every earlier segment is complete and has had its notice. Later ones wait for the next call.
        let latest = group.segment.load(SeqCst);
        self.take_notices();
        group.read_logs(latest, take);
    }

    fn take_notices(&self) {
        let limit = self.by_index.borrow().len();
        self.slots.commons().notices.take(limit, |index| {
            if let Some(thread) = self.with_index(index) {
                let group = thread.group();
                group.add_log(&thread.space().slot);
                self.enliven(&group, Instant::now());
            }
        });
    }

    fn enliven(&self, group: &Rc<Group>, since: Instant) {
        let before = group.stirred.get();
        group.stirred.set(before.max(Some(since)));
        if before.is_none() {
            self.lively.borrow_mut().push(group.clone());
        }
    }
}

fn place<T>(places: &mut Vec<Option<T>>, index: u32, value: Option<T>) {
    places.resize_with(places.len().max(index as usize + 1), || None);
    places[index as usize] = value;
}
