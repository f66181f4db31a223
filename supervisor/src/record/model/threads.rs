//! All recorded threads and their groups.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::fs;
use std::io;
use std::rc::Rc;

use rrpage::record::Class;
use trace_format::{ProcessId, ThreadId};

use super::group::Group;
use super::space::Space;
use super::thread::{Links, Process, Thread};
use crate::procfs::ProcDir;
use crate::record::arena::{DescriptorTable, OwnSlot, Slots};
use crate::record::call::{Call, CloneRequest};
use crate::record::failure::{Result, refusable};
use crate::record::files;
use crate::record::undo::UndoLog;
use crate::tracee::Task;

pub struct Threads {
    slots: Rc<Slots>,
    undo: Rc<UndoLog>,
    all: RefCell<HashMap<Task, Rc<Thread>>>,
    groups: RefCell<Vec<Rc<Group>>>,
    last_thread: Cell<u32>,
    last_process: Cell<u32>,
}

impl Threads {
    pub fn new(slots: Rc<Slots>, undo: Rc<UndoLog>) -> Self {
        let (all, groups) = Default::default();
        Self { slots, undo, all, groups, last_thread: 0.into(), last_process: 0.into() }
    }

    /// Adds a thread to `process`, or else as the first of a new one.
    pub fn add(&self, task: Task, process: Option<Process>, links: Links) -> Result<Rc<Thread>> {
        let next = |last: &Cell<u32>| last.replace(last.get() + 1) + 1;
        let slot = OwnSlot::new(self.slots.thread()?, &links.space.slot)?;
        let process = process
            .unwrap_or_else(|| Process { id: ProcessId(next(&self.last_process)), pid: task.0 });
        let identity = (ThreadId(next(&self.last_thread)), process, task);
        let thread = Rc::new(Thread::new(identity, slot, self.undo.open(task), links));
        self.all.borrow_mut().insert(task, thread.clone());
        Ok(thread)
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

    /// The other threads of its process.
    pub fn siblings(&self, thread: &Thread) -> Vec<Rc<Thread>> {
        self.filter(|other| other.process == thread.process && other.id != thread.id)
    }

    pub fn members(&self, group: &Rc<Group>) -> Vec<Rc<Thread>> {
        self.filter(|thread| thread.is_in(group))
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
        self.groups.borrow_mut().push(group.clone());
        Some(group)
    }

    pub fn remove_group(&self, group: &Rc<Group>) {
        self.groups.borrow_mut().retain(|other| !Rc::ptr_eq(other, group));
    }

    pub fn groups(&self) -> Vec<Rc<Group>> {
        self.groups.borrow().clone()
    }
}
