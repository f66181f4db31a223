//! The stops that the kernel has reported and that nobody has dealt with yet.
//!
//! All stops are collected before any is dealt with, so that no task starves. Among many tasks, one
//! may be found [a little later](super::leads). A new task's first stop may come before its parent has
//! said that it exists. That stop is kept aside until then.

use std::cell::{Cell, Ref, RefCell};
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::io;
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::leads::{FEW_TASKS, Leads};
use crate::tracee::{Stop, Stopped, Task, Waited, is_gone};

/// After this many finds among many tasks, asking after each is quicker than waiting for any again.
const MOST_SINGLE_FINDS: usize = 4;

pub struct Stops {
    leads: RefCell<Leads>,
    queue: RefCell<VecDeque<(Task, Waited)>>,
    newborn: RefCell<HashMap<Task, (Stopped, Stop)>>,
    /// Every task that has stopped at least once, and has not been reaped.
    tasks: RefCell<BTreeSet<Task>>,
    root: Task,
    root_status: Cell<Option<i32>>,
}

impl Stops {
    /// `root` is at the end of its first `exec`.
    pub fn new(root: Stopped) -> Self {
        let stops = Self::for_running(root.task());
        stops.note_seized(root.task());
        stops.keep_newborn(root, Stop::Exec);
        stops
    }

    /// For a process that has yet to be attached to.
    pub fn for_running(task: Task) -> Self {
        Self {
            leads: Leads::new().into(),
            queue: RefCell::default(),
            newborn: RefCell::default(),
            tasks: RefCell::default(),
            root: task,
            root_status: Cell::default(),
        }
    }

    /// For a task whose first stop was not collected here.
    pub fn note_seized(&self, task: Task) {
        self.tasks.borrow_mut().insert(task);
    }

    pub fn root(&self) -> Task {
        self.root
    }

    /// The `wait` status of the program's first process, once it has ended.
    pub fn root_status(&self) -> Option<i32> {
        self.root_status.get()
    }

    pub fn tasks(&self) -> Ref<'_, BTreeSet<Task>> {
        self.tasks.borrow()
    }

    /// For a task whose death no wait will report.
    pub fn forget(&self, task: Task) {
        self.tasks.borrow_mut().remove(&task);
        self.newborn.borrow_mut().remove(&task);
    }

    /// For a task that is likely to stop again soon.
    pub fn expect(&self, task: Task) {
        self.leads.borrow_mut().expect(task);
    }

    /// Sleeps until there may be a stop to collect, or `longest` has passed.
    pub fn sleep(&self, longest: Duration) {
        self.leads.borrow_mut().sleep(longest, self.tasks().len());
    }

    /// Whether [`Self::collect`] may leave a stop for later.
    pub fn may_lack_some(&self) -> bool {
        self.tasks().len() > FEW_TASKS
    }

    /// Takes the stops that are quick to find, and in time all. Returns false once no task is left.
    pub fn collect(&self) -> io::Result<bool> {
        if !self.may_lack_some() {
            return self.collect_all();
        }
        let leads = self.leads.borrow_mut().take();
        leads.into_iter().for_each(|task| self.ask_after(task));
        let due = self.leads.borrow().next_sweep(self.tasks().len());
        if due.is_some_and(|due| due <= Instant::now()) { self.collect_all() } else { Ok(true) }
    }

    /// Takes every stop there is. Returns false once no task is left.
    pub fn collect_all(&self) -> io::Result<bool> {
        self.leads.borrow_mut().note_sweep();
        let mut finds = 0;
        loop {
            if finds == MOST_SINGLE_FINDS && self.may_lack_some() {
                self.ask_after_each();
                // New tasks are not among those, and are left to the next sweep.
                self.leads.borrow_mut().note_life();
                return Ok(true);
            }
            finds += 1;
            match Task::poll_any() {
                Ok(Some((task, waited))) => self.push(task, waited),
                Ok(None) => {
                    self.collect_hidden();
                    return Ok(true);
                }
                Err(error) if Errno::from_io_error(&error) == Some(Errno::CHILD) => {
                    self.collect_hidden();
                    return Ok(!self.is_empty());
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Whether the first process has died, and its parent has yet to learn that.
    pub fn is_holding_death(&self) -> bool {
        self.root.is_death_held()
    }

    /// Takes the deaths that a held one hides from a wait for any task.
    fn collect_hidden(&self) {
        if self.is_holding_death() {
            self.ask_after_each();
        }
    }

    fn ask_after_each(&self) {
        let tasks = self.tasks().clone();
        tasks.into_iter().for_each(|task| self.ask_after(task));
    }

    fn ask_after(&self, task: Task) {
        task.poll().into_iter().flatten().for_each(|waited| self.push(task, waited));
    }

    pub fn push(&self, task: Task, waited: Waited) {
        self.forget(task);
        match waited {
            Waited::Stopped(..) => drop(self.tasks.borrow_mut().insert(task)),
            Waited::Dead(status) if task == self.root => {
                self.root_status.update(|it| it.or(Some(status)))
            }
            Waited::Dead(_) => {}
        }
        let mut queue = self.queue.borrow_mut();
        // A signal goes ahead of any call that would change its action.
        if matches!(waited, Waited::Stopped(_, Stop::Signal(_))) {
            queue.push_front((task, waited));
        } else {
            queue.push_back((task, waited));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.queue.borrow().is_empty()
    }

    /// The stop that [`Self::pop`] gives next. It stays queued, should looking at it fail.
    pub fn peek(&self) -> Option<Ref<'_, (Task, Waited)>> {
        Ref::filter_map(self.queue.borrow(), VecDeque::front).ok()
    }

    pub fn pop(&self) -> Option<(Task, Waited)> {
        self.queue.borrow_mut().pop_front()
    }

    pub fn has_news_of(&self, task: Task) -> bool {
        self.queue.borrow().iter().any(|(other, _)| *other == task)
    }

    /// Whether the queue has the end of the thread with this id. An `exec` ends its leader.
    pub fn has_news_of_death(&self, task: Task) -> bool {
        let is_end = |it: &Waited| {
            matches!(it, Waited::Dead(_) | Waited::Stopped(_, Stop::Exiting | Stop::Exec))
        };
        self.queue.borrow().iter().any(|(other, waited)| *other == task && is_end(waited))
    }

    /// Whether a task that is `wanted` has stopped for a signal, and waits to be dealt with.
    pub fn has_signal_for(&self, wanted: impl Fn(Task) -> bool) -> io::Result<bool> {
        self.collect_all()?;
        let is_signal = |waited: &Waited| matches!(waited, Waited::Stopped(_, Stop::Signal(_)));
        Ok(self.queue.borrow().iter().any(|(task, waited)| is_signal(waited) && wanted(*task)))
    }

    pub fn keep_newborn(&self, stopped: Stopped, stop: Stop) {
        self.newborn.borrow_mut().insert(stopped.task(), (stopped, stop));
    }

    /// Waits for a new task's first stop, which is never far off, and keeps it aside. Returns `None`
    /// for a task that was killed first.
    pub fn await_newborn(&self, task: Task) -> io::Result<Option<Stop>> {
        if let Some((_, stop)) = self.newborn.borrow().get(&task) {
            return Ok(Some(*stop));
        }
        let position = self.queue.borrow().iter().position(|(other, _)| *other == task);
        let queued = position.and_then(|position| self.queue.borrow_mut().remove(position));
        match queued.map_or_else(|| task.wait(), |(_, waited)| Ok(waited)) {
            Ok(Waited::Stopped(stopped, stop @ (Stop::Interrupted | Stop::GroupStop(_)))) => {
                self.tasks.borrow_mut().insert(task);
                self.keep_newborn(stopped, stop);
                return Ok(Some(stop));
            }
            Ok(waited) => self.push(task, waited),
            Err(error) if is_gone(&error) || Errno::from_io_error(&error) == Some(Errno::CHILD) => {
            }
            Err(error) => return Err(error),
        }
        Ok(None)
    }

    pub fn newborn(&self, task: Task) -> Option<Ref<'_, Stopped>> {
        Ref::filter_map(self.newborn.borrow(), |all| all.get(&task).map(|(stopped, _)| stopped))
            .ok()
    }

    pub fn take_newborn(&self, task: Task) -> Option<Stopped> {
        self.newborn.borrow_mut().remove(&task).map(|(stopped, _)| stopped)
    }

    /// The new tasks that are alive, and that no parent has named.
    pub fn unclaimed(&self) -> Vec<Task> {
        let newborn = self.newborn.borrow();
        let alive = newborn.iter().filter(|(_, (it, _))| !it.is_exiting());
        alive.map(|(task, _)| *task).collect()
    }

    /// Queues a first stop that was kept aside.
    pub fn requeue_newborn(&self, task: Task) {
        let first = self.newborn.borrow_mut().remove(&task);
        first
            .into_iter()
            .for_each(|(stopped, stop)| self.push(task, Waited::Stopped(stopped, stop)));
    }
}
