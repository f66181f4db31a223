//! Adopts the children of `fork`, `vfork`, `clone` and `clone3`.

use std::io;
use std::rc::Rc;

use linux_raw_sys::general::{
    CLONE_CHILD_CLEARTID, CLONE_CHILD_SETTID, CLONE_FILES, CLONE_PARENT_SETTID, CLONE_PIDFD,
    CLONE_THREAD, CLONE_VM,
};
use trace_format::{Addr, Event, Span, Spawn, ThreadId};

use super::exits::Exits;
use crate::record::call::{CloneRequest, writable_start};
use crate::record::failure::{Failure, Result, refusable};
use crate::record::journal::Journal;
use crate::record::memory::AddressSpaces;
use crate::record::model::{Continuation, Halted, Links, Next, Owner, Thread, Threads};
use crate::record::stops::Stops;
use crate::record::table::Table;
use crate::record::trapping::{Trapping, forced};
use crate::tracee::{Stop, Task};

pub struct Births {
    threads: Rc<Threads>,
    stops: Rc<Stops>,
    journal: Rc<Journal>,
    trapping: Rc<Trapping>,
    spaces: Rc<AddressSpaces>,
    exits: Rc<Exits>,
    owners: Vec<Rc<dyn Owner>>,
    /// What each thread that is inside such a call has asked for, until its child is adopted.
    expected: Table<ThreadId, CloneRequest>,
}

/// A child that is a recorded thread, and is not ready to run yet.
pub struct Newborn {
    halted: Halted,
    request: CloneRequest,
    is_job_stopped: bool,
}

impl Newborn {
    pub fn thread(&self) -> Rc<Thread> {
        self.halted.thread()
    }

    pub fn is_job_stopped(&self) -> bool {
        self.is_job_stopped
    }
}

impl Births {
    pub fn new(
        threads: Rc<Threads>,
        stops: Rc<Stops>,
        journal: Rc<Journal>,
        trapping: Rc<Trapping>,
        spaces: Rc<AddressSpaces>,
        exits: Rc<Exits>,
        owners: Vec<Rc<dyn Owner>>,
    ) -> Self {
        Self {
            threads,
            stops,
            journal,
            trapping,
            spaces,
            exits,
            owners,
            expected: Table::default(),
        }
    }

    pub fn expect(&self, parent: &Thread, request: CloneRequest) {
        self.expected.set(parent.id, request);
    }

    /// Whether the thread is in a call that has this flag, and whose child is still to come.
    pub fn expects(&self, parent: &Thread, flag: u32) -> bool {
        self.expected.get(parent.id).is_some_and(|request| request.has(flag))
    }

    /// For the end of the parent's call, or of the parent.
    pub fn expect_no_more(&self, parent: &Thread) {
        self.expected.remove(parent.id);
    }

    /// A child whose parent was killed inside `fork`, before it could name it.
    pub fn orphan(&self) -> Option<Task> {
        let is_forking = self.expected.count() != 0;
        self.stops.unclaimed().into_iter().next().filter(|_| !is_forking)
    }

    /// A parent that is killed inside `fork` may have a child and make no stop to say so. This is for
    /// its exit stop, where the call's result is still in its registers.
    pub fn unreported_child(&self, parent: &Halted) -> io::Result<Option<Task>> {
        let is_forking =
            self.expected.get(parent.thread().id).is_some_and(|it| !it.has(CLONE_THREAD));
        if !is_forking || parent.thread().undo.call_in_kernel().is_none() {
            return Ok(None);
        }
        let pid = parent.registers()?.rax as i32;
        if pid <= 0 || parent.tid_in_own_namespace()? == parent.task().0 as u32 {
            return Ok((pid > 0).then_some(Task(pid)));
        }
        let children = refusable(parent.children())?.unwrap_or_default();
        Ok(children.into_iter().rfind(|it| self.threads.get(*it).is_none() && !it.is_zombie()))
    }

    /// Makes `task` a recorded thread, unless it has been killed already.
    pub fn adopt(&self, parent: &Halted, task: Task) -> Result<Option<Newborn>> {
        let thread = &parent.thread();
        let call = thread.undo.call_in_kernel().map(|call| call.clone());
        let Some((request, call)) = self.expected.remove(thread.id).zip(call) else {
            return Err(Failure::UnknownState(
                parent.task(),
                "it made a thread outside clone".into(),
            ));
        };
        // By its first stop, the kernel has written all that it writes for the child.
        let newborn = match self.stops.await_newborn(task)? {
            Some(stop) => {
                self.threads.expect_child(task, thread, &call, &request);
                let is_dying = || self.stops.newborn(task).is_none_or(|it| it.is_exiting());
                let halted = self
                    .add_child(thread, task, &request)
                    .or_else(|it| if is_dying() { Ok(None) } else { Err(it) })?;
                halted.map(|halted| Newborn {
                    halted,
                    request,
                    is_job_stopped: stop != Stop::Interrupted,
                })
            }
            None => None,
        };
        for (flag, address) in
            [(CLONE_PARENT_SETTID, request.parent_tid), (CLONE_PIDFD, request.pidfd)]
        {
            if request.has(flag) {
                self.log_word(thread, address)?;
            }
        }
        Ok(newborn)
    }

    /// Brings a child to rest at its first instruction.
    pub fn start(&self, parent: &Thread, newborn: Newborn) -> Result<Next> {
        let Newborn { halted, request, .. } = newborn;
        let child = &halted.thread();
        let mut registers = halted.registers()?;
        parent
            .undo
            .call_in_kernel()
            .inspect(|call| registers.set_syscall_args(call.registers.syscall_args()));
        request.restore(child.task())?;
        child.undo.signals().restore_mask(&halted)?;
        self.owners.iter().try_for_each(|owner| owner.inherit(parent, child))?;
        if request.has(CLONE_CHILD_CLEARTID) {
            self.exits.set_clear_child_tid(child, request.child_tid);
        }
        if request.has(CLONE_CHILD_SETTID) {
            self.log_word(child, request.child_tid)?;
        }
        forced::note_signal_mask(&halted)?;
        let mut at_rest = halted.rest_with(&registers)?;
        child.space().slot.deliver(&mut at_rest, &child.space().memory)?;
        self.trapping.arm(&mut at_rest)?;
        Ok(Next::WithBaton(Continuation::AtRest(at_rest)))
    }

    fn add_child(
        &self,
        parent: &Thread,
        task: Task,
        request: &CloneRequest,
    ) -> Result<Option<Halted>> {
        let Some(registers) = self.stops.newborn(task).map(|it| it.registers()).transpose()? else {
            return Ok(None);
        };
        let shares_space = request.has(CLONE_VM);
        let space = if shares_space {
            parent.space()
        } else {
            self.threads.new_space(task, Some(&parent.space()))?
        };
        let descriptors = if request.has(CLONE_FILES) {
            parent.descriptors()
        } else {
            self.threads.copy_descriptors(parent, &space)?
        };
        let shares_memory = shares_space || self.spaces.views().shares_memory(&parent.space());
        let group = (!shares_memory)
            .then(|| self.threads.add_group())
            .flatten()
            .unwrap_or_else(|| parent.group());
        let process = request.has(CLONE_THREAD).then_some(parent.process);
        let child = self.threads.add(task, process, Links { space, descriptors, group })?;
        let halted =
            self.stops.take_newborn(task).map(|stopped| Halted::new(child.clone(), stopped));
        let spawn = Spawn {
            thread: child.id,
            tid: task.0,
            process: child.process.id,
            pid: child.process.pid,
            shares_memory: shares_space,
            rsp: registers.rsp,
            fs_base: registers.fs_base,
        };
        self.journal.log(parent, &Event::Spawn(spawn));
        Ok(halted)
    }

    /// Logs an `int` that the kernel has tried to write.
    fn log_word(&self, thread: &Thread, address: Addr) -> io::Result<()> {
        self.journal
            .log_memory(thread, writable_start(thread.task(), Span { start: address, length: 4 })?)
    }
}
