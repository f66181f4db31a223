//! The entries of all tasks.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use super::entry::Entry;
use crate::record::call::{Call, CloneRequest};
use crate::tracee::Task;

#[derive(Default)]
pub struct UndoLog(RefCell<HashMap<Task, Rc<Entry>>>);

impl UndoLog {
    pub fn get(&self, task: Task) -> Option<Rc<Entry>> {
        self.0.borrow().get(&task).cloned()
    }

    /// The task's entry, which is blank if it had none.
    pub fn open(&self, task: Task) -> Rc<Entry> {
        self.0.borrow_mut().entry(task).or_default().clone()
    }

    /// Opens an entry for the child that `call` has made, with what it inherits from its parent.
    pub fn open_for_child(&self, child: Task, parent: &Entry, call: &Call, request: &CloneRequest) {
        let mut entries = self.0.borrow_mut();
        entries.entry(child).or_insert_with(|| Rc::new(parent.for_child(call, request)));
    }

    /// Opens an entry for a thread that was found in the process of `sibling`.
    pub fn open_beside(&self, task: Task, sibling: &Entry) -> Rc<Entry> {
        self.0.borrow_mut().entry(task).or_insert_with(|| Rc::new(sibling.for_sibling())).clone()
    }

    /// A thread that calls `exec` takes its leader's id.
    pub fn rename(&self, former: Task, leader: Task) {
        let mut entries = self.0.borrow_mut();
        if let Some(entry) = entries.remove(&former) {
            entries.insert(leader, entry);
        }
    }

    pub fn close(&self, task: Task) {
        self.0.borrow_mut().remove(&task);
    }

    pub fn all(&self) -> Vec<(Task, Rc<Entry>)> {
        self.0.borrow().iter().map(|(task, entry)| (*task, entry.clone())).collect()
    }
}
