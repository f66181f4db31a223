//! Who traces whom, and the holding of tracees.

use std::cell::RefCell;
use std::ops::ControlFlow::{self, Break, Continue};
use std::rc::Rc;
use std::{fs, io};

use linux_raw_sys::auxvec::AT_SECURE;
use linux_raw_sys::errno::ENOSYS;
use linux_raw_sys::general::{
    __NR_clone, CAP_SYS_PTRACE, CLONE_PTRACE, CLONE_THREAD, CLONE_UNTRACED, CLONE_VFORK,
};
use linux_raw_sys::ptrace::*;
use trace_format::syscalls::Handler;
use trace_format::{Addr, ProcessId, Registers, Span, ThreadId};
use zerocopy::IntoBytes;

use super::stop::{Cause, Stop};
use super::tracee::{Mode, Tracee};
use crate::faults;
use crate::record::call::{Call, CloneRequest, restart};
use crate::record::journal::Journal;
use crate::record::memory::AddressSpaces;
use crate::record::model::{
    AtRest, Continuation, Halted, Next, Owner, Process, SlowPath, State, Thread, Threads, Turn,
};
use crate::record::pending::Pending;
use crate::record::schedule::Scheduler;
use crate::record::signals::Signals;
use crate::record::table::Table;
use crate::sys::process::signal_process;
use crate::tracee::{Signal, Task};

type Shared = Rc<RefCell<Tracee>>;

pub struct Tracers {
    threads: Rc<Threads>,
    journal: Rc<Journal>,
    scheduler: Rc<Scheduler>,
    signals: Rc<Signals>,
    spaces: Rc<AddressSpaces>,
    tracees: Table<ThreadId, Shared>,
    /// The tracees of each process's threads, with the dead ones that it has yet to wait for.
    by_tracer: Table<ProcessId, Vec<Shared>>,
    /// The threads that have been asked to come to rest.
    summoned: Table<ThreadId, ()>,
    /// The threads whose wait has found tracees and no real child, and is about to be made again.
    childless: Table<ThreadId, ()>,
}

/// What a wait finds among the caller's tracees.
pub enum Report {
    NoTracee,
    NothingYet,
    /// A tracee's id and its `wait` status.
    Status(i32, i32),
}

impl Tracers {
    pub fn new(
        threads: Rc<Threads>,
        journal: Rc<Journal>,
        scheduler: Rc<Scheduler>,
        signals: Rc<Signals>,
        spaces: Rc<AddressSpaces>,
    ) -> Self {
        let (tracees, by_tracer, summoned, childless) = Default::default();
        Self {
            threads,
            journal,
            scheduler,
            signals,
            spaces,
            tracees,
            by_tracer,
            summoned,
            childless,
        }
    }

    /// The two must be in one group, whose baton one of them holds.
    pub fn attach(&self, tracer: &Thread, thread: &Rc<Thread>) -> io::Result<Shared> {
        // A debugger reads code, sets a breakpoint, and later writes back what it has read.
        self.spaces.sites().take_back_jumps(thread)?;
        let tracee = self.add(thread, (tracer.id, tracer.process))?;
        if self.scheduler.is_job_stopped(thread) {
            self.summon(thread);
        }
        Ok(tracee)
    }

    /// Makes a tracee stop, as `PTRACE_INTERRUPT` does, or the `SIGSTOP` of `PTRACE_ATTACH`.
    pub fn interrupt(&self, tracee: &mut Tracee) {
        tracee.ask_to_stop();
        tracee.thread.upgrade().inspect(|thread| self.summon(thread));
    }

    pub fn has_tracees(&self) -> bool {
        self.by_tracer.count() != 0
    }

    /// Changes a tracee's memory, even where that is not writable. The caller holds its group's baton.
    pub fn poke(&self, tracee: &Thread, start: Addr, bytes: &[u8]) -> io::Result<()> {
        self.journal.poke(tracee, start, bytes)?;
        self.spaces.sites().note_overwritten(tracee, Span { start, length: bytes.len() as u64 })
    }

    /// The living tracee that `tracer` knows as `tid`.
    pub fn find(&self, tracer: &Thread, tid: i32) -> Option<Shared> {
        let is_it = |it: &Tracee| (it.tid, it.tracer.0, it.death) == (tid, tracer.id, None);
        self.by_tracer.get(tracer.process.id)?.iter().find(|it| is_it(&it.borrow())).cloned()
    }

    pub fn resume(&self, tracee: &Shared, mode: Mode, signal: Signal) {
        tracee.borrow_mut().resume(mode, signal, &self.signals);
        if mode == Mode::Detached {
            let thread = tracee.borrow().thread.upgrade();
            thread.inspect(|thread| thread.set_slow_path(SlowPath::Traced, false));
            self.remove(tracee);
        }
    }

    /// For a wait by one of the tracer's threads. With `consumes`, no later wait finds the same.
    pub fn report(
        &self,
        process: Process,
        wanted: &dyn Fn(&Tracee) -> bool,
        (wants_deaths, consumes): (bool, bool),
    ) -> Report {
        let (all, mut report) = (self.traced_by(process), Report::NoTracee);
        for shared in all.iter().filter(|it| wanted(&it.borrow())) {
            let tracee = shared.borrow();
            let is_sibling = |it: &Shared| it.borrow().process == tracee.process;
            // A leader's death comes after those of its threads.
            let death = tracee.death.filter(|_| {
                wants_deaths
                    && (!tracee.is_leader || all.iter().filter(|it| is_sibling(it)).count() == 1)
            });
            let stop = tracee.stop.as_ref().filter(|stop| !stop.is_reported);
            let stop = stop.map(|stop| (stop.code(tracee.options, tracee.is_seized) << 8) as i32);
            let Some(status) = death.or(stop.map(|status| status | 0x7f)) else {
                report = Report::NothingYet;
                continue;
            };
            let tid = tracee.tid;
            drop(tracee);
            if consumes && death.is_some() {
                self.remove(shared);
            } else if let Some(stop) = &mut shared.borrow_mut().stop {
                stop.is_reported = consumes;
            }
            return Report::Status(tid, status);
        }
        report
    }

    pub fn note_childless(&self, thread: &Thread) {
        self.childless.set(thread.id, ());
    }

    pub fn take_childless(&self, thread: &Thread) -> bool {
        self.childless.remove(thread.id).is_some()
    }

    /// Holds a thread at rest for each stop that its tracer is to see.
    pub fn admit(&self, mut turn: Turn<AtRest>) -> io::Result<ControlFlow<Next, Turn<AtRest>>> {
        let thread = &turn.thread();
        self.summoned.remove(thread.id).inspect(|()| self.scheduler.resume(thread));
        let Some(shared) = self.tracee(thread) else { return Ok(Continue(turn)) };
        if let Some(registers) = self.take_changes(&turn)? {
            turn = move_to(turn, &registers)?;
        }
        let mut tracee = shared.borrow_mut();
        if tracee.mode == Mode::Detached {
            self.tracees.remove(thread.id);
        } else if tracee.stop.is_none()
            && let Some(stop) = tracee.next_stop(&turn, &self.signals, &self.scheduler)?
        {
            self.post(&mut tracee, stop);
        }
        if tracee.stop.is_some() {
            return Ok(Break(Next::After(resumed(&shared), Continuation::AtRest(turn.release()))));
        }
        thread.undo.set_stepping(tracee.needs_trap_flag(&turn)?);
        Ok(Continue(turn))
    }

    pub fn note_call(&self, thread: &Thread, call: &Call) {
        // Natively the vDSO makes no call.
        if let Some(tracee) = self.tracee(thread).filter(|_| thread.is_traced())
            && !self.spaces.sites().is_in_vdso(&thread.space(), call.registers.ip())
        {
            tracee.borrow_mut().note_call(call);
        }
    }

    /// What a thread has to wait for before it makes the call that it has entered, if anything.
    pub fn hold_at_call(&self, thread: &Thread, call: &Call) -> Option<Pending> {
        let shared = self.tracee(thread).filter(|_| thread.is_traced())?;
        let mut tracee = shared.borrow_mut();
        let is_due = |it: &mut Cause| matches!(it, Cause::Entry | Cause::Event(..));
        let cause = tracee.queued.pop_front_if(is_due)?;
        let registers = Registers { rax: u64::from(ENOSYS).wrapping_neg(), ..call.registers };
        self.post(&mut tracee, Stop::new(cause, registers));
        Some(resumed(&shared))
    }

    /// Logs what the tracer has changed in the thread's last stop, and gives any new registers.
    pub fn take_changes(&self, halted: &Halted) -> io::Result<Option<Registers>> {
        let thread = &halted.thread();
        let changed = self.tracee(thread).and_then(|it| it.borrow_mut().take_changed(thread));
        let Some(Stop { registers, vectors, .. }) = changed else { return Ok(None) };
        vectors.iter().try_for_each(|state| halted.set_extended_state(state))?;
        self.journal.log_all_registers(halted, &registers)?;
        Ok(Some(registers))
    }

    pub fn note_delivery(&self, thread: &Thread) {
        self.tracee(thread).inspect(|tracee| tracee.borrow_mut().passed = None);
    }

    /// For a thread that the trap flag has stopped. Says whether its step is to end here.
    pub fn ends_step(&self, halted: &Halted, registers: &Registers) -> io::Result<bool> {
        let thread = &halted.thread();
        let Some(tracee) = self.tracee(thread) else { return Ok(true) };
        let is_over = tracee.borrow_mut().note_trap(halted, registers)?;
        Ok(is_over && !self.spaces.sites().is_stub(&thread.space(), registers.ip()))
    }

    pub fn note_exec(&self, thread: &Thread) -> io::Result<()> {
        let Some(shared) = self.tracee(thread).filter(|_| thread.is_traced()) else {
            return Ok(());
        };
        let tracer = shared.borrow().tracer.1;
        let (tid, tracer_task) = (id_for(tracer, thread.task())?, Task(tracer.pid));
        // The old leader's death is never reported.
        let is_old = |it: &&Shared| it.borrow().tid == tid && !Rc::ptr_eq(it, &shared);
        self.traced_by(tracer).iter().filter(is_old).for_each(|old| self.remove(old));
        shared.borrow_mut().note_exec(tid);
        // The kernel has granted privileges as the supervisor is the tracer. This one must not get them.
        let auxv = fs::read(thread.task().proc_path("auxv"))?;
        let is_secure = auxv.chunks(16).any(|it| it == [u64::from(AT_SECURE), 1].as_bytes());
        if is_secure && !tracer_task.has_capability(CAP_SYS_PTRACE).unwrap_or(false) {
            self.resume(&shared, Mode::Detached, Signal(0));
        }
        Ok(())
    }

    /// Comes before the thread is forgotten.
    pub fn note_death(&self, thread: &Thread, status: i32) {
        let Some(shared) = self.tracees.remove(thread.id).filter(|_| thread.is_traced()) else {
            return;
        };
        let mut tracee = shared.borrow_mut();
        (tracee.death, tracee.stop) = (Some(status), None);
        let (tracer, is_own_child) = (tracee.tracer.1, tracee.is_own_child && tracee.is_leader);
        drop(tracee);
        // The kernel itself tells a parent.
        if is_own_child { self.remove(&shared) } else { self.notify(tracer) }
    }

    fn tracee(&self, thread: &Thread) -> Option<Shared> {
        self.tracees.get(thread.id).map(|it| it.clone())
    }

    fn traced_by(&self, process: Process) -> Vec<Shared> {
        self.by_tracer.get(process.id).map_or_else(Vec::new, |all| all.clone())
    }

    fn add(&self, thread: &Rc<Thread>, tracer: (ThreadId, Process)) -> io::Result<Shared> {
        let (task, process) = (thread.task(), tracer.1);
        let mut tracee = Tracee::new(thread, id_for(process, task)?, tracer);
        tracee.is_own_child = task.parent()? == process.pid;
        // A tracer that has just detached may have left changes that the thread has yet to take over.
        tracee.ended = self.tracee(thread).and_then(|old| old.borrow_mut().ended.take());
        let shared = Rc::new(RefCell::new(tracee));
        self.tracees.set(thread.id, shared.clone());
        thread.set_slow_path(SlowPath::Traced, true);
        self.by_tracer.row(process.id).push(shared.clone());
        for waiter in self.threads.of_pid(process.pid) {
            waiter.set_slow_path(SlowPath::Tracing, true);
            if waiter.state() == State::Running && is_waiting(&waiter) {
                self.summon(&waiter);
            }
        }
        Ok(shared)
    }

    fn remove(&self, tracee: &Shared) {
        let process = tracee.borrow().tracer.1;
        self.by_tracer.row(process.id).retain(|it| !Rc::ptr_eq(it, tracee));
        if self.by_tracer.row(process.id).is_empty() {
            self.by_tracer.remove(process.id);
            let threads = self.threads.of_pid(process.pid);
            threads.iter().for_each(|it| it.set_slow_path(SlowPath::Tracing, false));
        }
        self.wake_waiters(process);
    }

    fn summon(&self, thread: &Thread) {
        self.summoned.set(thread.id, ());
        self.scheduler.suspend(thread);
        if thread.state() == State::JobStopped {
            thread.undo.interrupt(thread.task());
        }
    }

    fn post(&self, tracee: &mut Tracee, stop: Stop) {
        (tracee.stop, tracee.is_interrupted) = (Some(stop), false);
        self.notify(tracee.tracer.1);
    }

    fn notify(&self, tracer: Process) {
        // A signal that it would ignore would only cost a stop.
        let masks = faults::uncounted(|| Task(tracer.pid).status_masks(["SigCgt", "SigBlk"]));
        if masks.is_ok_and(|[caught, blocked]| (caught | blocked) & Signal::SIGCHLD.bit() != 0) {
            let _ = signal_process(tracer.pid, Signal::SIGCHLD.0.into());
        }
        self.wake_waiters(tracer);
    }

    fn wake_waiters(&self, tracer: Process) {
        let threads = self.threads.of_pid(tracer.pid);
        threads.iter().filter(|it| is_waiting(it)).for_each(|it| it.interrupt());
    }
}

impl Owner for Tracers {
    fn inherit(&self, parent: &Thread, child: &Thread) -> io::Result<()> {
        child.set_slow_path(SlowPath::Tracing, self.by_tracer.get(child.process.id).is_some());
        let Some(shared) = self.tracee(parent).filter(|_| parent.is_traced()) else {
            return Ok(());
        };
        let Some(call) = parent.call_in_kernel() else { return Ok(()) };
        let Some(request) = CloneRequest::read(child.task(), &call)? else { return Ok(()) };
        let has_other_signal = call.number == __NR_clone && call.args[0] as u8 != Signal::SIGCHLD.0;
        let event = match (request.has(CLONE_VFORK), request.has(CLONE_THREAD) || has_other_signal)
        {
            (true, _) => PTRACE_EVENT_VFORK,
            (false, true) => PTRACE_EVENT_CLONE,
            (false, false) => PTRACE_EVENT_FORK,
        };
        let mut tracee = shared.borrow_mut();
        let is_reported = tracee.reports(event) && !request.has(CLONE_UNTRACED);
        let tid = id_for(tracee.tracer.1, child.task())? as u64;
        if let Some(child) = self.threads.get(child.task())
            && (is_reported || request.has(CLONE_PTRACE))
        {
            let added = self.add(&child, tracee.tracer)?;
            let mut added = added.borrow_mut();
            (added.options, added.is_seized) = (tracee.options, tracee.is_seized);
            added.ask_to_stop();
        }
        if event != PTRACE_EVENT_VFORK {
            tracee.queued.extend(is_reported.then_some(Cause::Event(event, tid)));
            return Ok(());
        }
        // It comes to rest only after its child has run, for which the tracer may first want this stop.
        if is_reported {
            self.post(&mut tracee, Stop::new(Cause::Event(event, tid), call.registers));
        }
        tracee.queue_event(PTRACE_EVENT_VFORK_DONE, tid);
        Ok(())
    }

    /// A tracer's death detaches it.
    fn forget(&self, thread: &Thread) {
        self.summoned.remove(thread.id);
        self.childless.remove(thread.id);
        for shared in self.traced_by(thread.process) {
            let tracee = shared.borrow();
            if tracee.tracer.0 != thread.id {
                continue;
            }
            tracee.lose_tracer();
            let unseen = match tracee.stop {
                Some(Stop { cause: Cause::Signal(info), is_reported: false, .. }) => info.signal(),
                _ => Signal(0),
            };
            drop(tracee);
            self.resume(&shared, Mode::Detached, unseen);
        }
    }
}

/// Nothing plays the kernel's part once the recorder has gone.
impl Drop for Tracers {
    fn drop(&mut self) {
        let all = self.by_tracer.select(|_, all| Some(all.clone())).concat();
        if !all.is_empty() {
            faults::uncounted(|| all.iter().for_each(|tracee| tracee.borrow().lose_tracer()));
            self.journal.warn(
                "the program's own use of ptrace ends with the trace, as if its tracer had died",
            );
        }
    }
}

fn resumed(tracee: &Shared) -> Pending {
    let tracee = tracee.clone();
    Pending::until(move || tracee.borrow().stop.is_none())
}

/// A tracer can call off the restart of a call, and later bring it back.
fn move_to(turn: Turn<AtRest>, registers: &Registers) -> io::Result<Turn<AtRest>> {
    let (thread, turn) = (turn.thread(), turn.into_halted());
    if !restart::is_due(registers) {
        thread.undo.cancel_restart();
        return turn.rest_with(&registers.normalized());
    }
    thread.undo.expect_restart();
    // The kernel restarts a call only on its way through signal handling.
    turn.interrupt()?;
    turn.rest_after_call(registers)
}

fn is_waiting(thread: &Thread) -> bool {
    thread.call_in_kernel().is_some_and(|call| call.row.handler() == Handler::Wait4)
}

/// A task's id in the tracer's namespace.
fn id_for(tracer: Process, task: Task) -> io::Result<i32> {
    task.proc().id_at_depth(Task(tracer.pid).proc().namespace_depth().unwrap_or(1))
}
