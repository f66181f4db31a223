//! Resumes every stop.

use std::collections::{HashMap, HashSet};
use std::io::{self, Write};
use std::mem::offset_of;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use linux_raw_sys::general::{__NR_clone, __NR_clone3, SI_KERNEL};
use trace_format::syscalls::{Handler, SlowCall};
use trace_format::{Addr, Instruction, Registers};

use super::filters;
use super::inspections::Inspections;
use super::release::Release;
use super::rings;
use super::shortcuts::{self, Shortcuts};
use super::ticks::{self, Ticks};
use crate::cpu::Shown;
use crate::record::call::{Call, CloneRequest, is_in_syscall, restart};
use crate::record::instructions::{emulate, emulate_other};
use crate::record::model::Thread;
use crate::record::recorder::Foundation;
use crate::record::seccomp::Trapped;
use crate::record::signals::{Disposition, init};
use crate::record::stops::Polling;
use crate::record::undo::{Entry, Position, UndoLog};
use crate::tracee::{Memory, Resume, Signal, Stop, Stopped, Task, Waited, is_gone};

/// How soon a time limit is noticed.
const LONGEST_SLEEP: Duration = Duration::from_millis(10);

pub struct PassThrough<'a> {
    base: &'a Foundation,
    undo: &'a UndoLog,
    cpu: Shown,
    /// When each task's last call began, in case it has to be restarted with the rest of its timeout.
    calls_began: HashMap<Task, u64>,
    /// The tasks that have called `exec` since the trace ended.
    left_their_spaces: HashSet<Task>,
    shortcuts: Shortcuts,
    ticks: Ticks,
    inspections: Inspections<'a>,
}

impl<'a> PassThrough<'a> {
    pub fn new(base: &'a Foundation, undo: &'a UndoLog, cpu: Shown) -> Self {
        let threads = base.threads.filter(|_| true);
        // The fast path notes the time only for a call that has a timeout among its arguments.
        let began = |thread: &Thread| match thread.call_in_kernel() {
            Some(call) if call.row.timeout(&call.args).is_none() => restart::now(),
            _ => thread.slot.wait_began.load(Relaxed),
        };
        let calls_began = threads.iter().map(|it| (it.task(), began(it))).collect();
        // Syscall User Dispatch looks at where a call comes from.
        let dispatching = threads.iter().filter(|it| it.undo.user_dispatch().is_some());
        let shortcuts = Shortcuts::except(dispatching.map(|it| it.space().id));
        Self {
            base,
            undo,
            cpu,
            calls_began,
            left_their_spaces: HashSet::new(),
            shortcuts,
            ticks: Ticks::default(),
            inspections: Inspections::new(&base.stops),
        }
    }

    /// Runs until the last task has ended. `when_outlived` is as for the recorder.
    pub fn run(mut self, when_outlived: impl Fn()) -> io::Result<()> {
        let (Foundation { stops, parent, .. }, mut polling) = (self.base, Polling::default());
        self.begin();
        while stops.collect()? {
            if parent.is_outlived() {
                when_outlived();
            }
            self.claim_orphans();
            let with_rings = self.base.rings.tasks();
            with_rings.iter().for_each(|task| self.base.rings.exchange(*task));
            let has_muted = self.ticks.keep_time(Instant::now());
            if !stops.is_empty() {
                while let Some((task, waited)) = stops.pop() {
                    self.take(task, waited);
                }
                self.inspections.summon();
                polling.expect_more(Instant::now());
            } else if !polling.goes_on(Instant::now()) {
                parent.sleep(if has_muted {
                    ticks::LONGEST_MUTE
                } else if with_rings.is_empty() {
                    LONGEST_SLEEP
                } else {
                    rings::POLLING_INTERVAL
                });
            }
            parent.enforce_limits(Instant::now());
        }
        Ok(())
    }

    fn begin(&mut self) {
        let entries = self.undo.all();
        // No thread may be released while another of its address space can still enter `rrpage`.
        entries
            .iter()
            .for_each(|(task, entry)| Release::new(self.base, *task, entry).restore_surroundings());
        self.base.threads.filter(|_| true).iter().for_each(|thread| thread.recall());
        rings::await_fast_paths(self.base);
        let newborn =
            entries.iter().filter(|(_, it)| matches!(*it.position(), Position::Newborn(_)));
        newborn.for_each(|(task, _)| rings::adopt(&self.base.rings, *task));
        for (task, entry) in entries.iter().filter(|(task, _)| !self.base.stops.has_news_of(*task))
        {
            match entry.take_stranded() {
                // If this fails it has been killed, and more will be heard of it.
                Some(stopped) => {
                    if let Ok(stop) = stopped.reason() {
                        self.take(*task, Waited::Stopped(stopped, stop));
                    }
                }
                None if entry.signals().owed() != 0
                    || entry.call_in_kernel().is_some_and(|it| it.is_emulated) =>
                {
                    entry.interrupt(*task)
                }
                None => {}
            }
        }
    }

    /// Lets the new tasks go on whose parents will never name them.
    fn claim_orphans(&self) {
        for task in self.base.stops.unclaimed() {
            if self.undo.get(task).is_some() || !self.is_fork_unreleased() {
                self.undo.open(task);
                self.base.stops.requeue_newborn(task);
            }
        }
    }

    /// Whether a task may be born that has inherited the recorder's changes.
    fn is_fork_unreleased(&self) -> bool {
        let forks = |entry: &Entry| {
            entry
                .call_in_kernel()
                .is_some_and(|it| it.row.handler() == Handler::Slow(SlowCall::Clone))
        };
        self.undo
            .all()
            .iter()
            .any(|(_, entry)| !entry.is_restored() && !entry.has_named_child() && forks(entry))
    }

    fn take(&mut self, task: Task, waited: Waited) {
        self.base.counters.count_stop("unrecorded");
        let outcome = match waited {
            Waited::Dead(_) => {
                self.forget(task);
                Ok(())
            }
            Waited::Stopped(stopped, Stop::Exiting) => {
                self.forget(task);
                stopped.let_die()
            }
            Waited::Stopped(stopped, stop) => self.on_stop(stopped, stop),
        };
        if let Err(error) = outcome
            && !is_gone(&error)
            && !task.is_zombie()
            && !matches!(
                task.poll().map(|it| it.map(|it| self.base.stops.push(task, it))),
                Ok(Some(())) | Err(_)
            )
        {
            let _ = writeln!(
                io::stderr(),
                "backspin: cannot restore thread {}, so its process is killed: {error}",
                task.0
            );
            let _ = task.send(Signal::SIGKILL);
        }
    }

    fn forget(&mut self, task: Task) {
        self.undo.close(task);
        self.base.rings.forget(task);
        self.ticks.forget(task);
        self.inspections.forget(task);
        self.calls_began.remove(&task);
        self.left_their_spaces.remove(&task);
        self.base.threads.get(task).inspect(|thread| self.base.threads.remove(thread));
    }

    fn on_stop(&mut self, stopped: Stopped, stop: Stop) -> io::Result<()> {
        if self.ticks.unmute(&stopped, stop)? {
            return stopped.resume(Resume::Continue);
        }
        let Some(mut stopped) = self.inspections.hold(stopped, stop)? else { return Ok(()) };
        let (task, parent) = (stopped.task(), &self.base.parent);
        if stop == Stop::Exec
            && let former = Task(stopped.event_message()? as i32)
            && former != task
        {
            self.base.rings.forget(former);
            self.base.threads.rename(former, task);
            self.base.stops.forget(former);
            self.calls_began.remove(&former);
        }
        match stop {
            Stop::GroupStop(_) | Stop::Interrupted => {
                parent.note_job_control(task.0, stop != Stop::Interrupted)
            }
            Stop::Spawned => self.adopt(Task(stopped.event_message()? as i32)),
            Stop::Exec => {
                self.base.rings.forget(task);
                self.left_their_spaces.insert(task);
            }
            Stop::Seccomp if self.answers_for_filters(&mut stopped)? => {
                return stopped.resume(Resume::Continue);
            }
            _ => {}
        }
        // Nobody saw when a call through a shortcut began.
        if matches!(stop, Stop::Signal(_)) && shortcuts::leave(&stopped)? {
            self.calls_began.insert(task, restart::now());
        }
        let is_new = !self.calls_began.contains_key(&task);
        self.adopt(task);
        let ring_user_call = self.serve_rings(&mut stopped, stop)?;
        if let Some(call) = ring_user_call.clone().filter(rings::concerns_ring) {
            let entry = self.undo.open(task);
            let began = self.calls_began.get(&task).copied().filter(|_| entry.is_restarting());
            self.calls_began.insert(task, began.unwrap_or_else(restart::now));
            return rings::enter(&self.base.rings, stopped, call, &entry, began);
        }
        if let Some(entry) = self.undo.get(task) {
            return self.release(stopped, stop, &entry);
        }
        match stop {
            Stop::Interrupted | Stop::GroupStop(_) if is_new && self.is_fork_unreleased() => {
                self.base.stops.keep_newborn(stopped, stop);
                Ok(())
            }
            Stop::GroupStop(_) => stopped.resume(Resume::Listen),
            Stop::Seccomp => {
                self.calls_began.insert(task, restart::now());
                let Some(stopped) = self.inspections.serve(stopped)? else { return Ok(()) };
                keep_child_traced(&stopped)?;
                // A filter of the program's may look at where a call comes from.
                let is_unfiltered = |it: &Rc<Thread>| !it.slot.allowed.has_filters();
                if let Some(thread) = self.base.threads.get(task).filter(is_unfiltered)
                    && !self.base.rings.is_used_by(task)
                {
                    self.shortcuts.make(&thread, &self.base.threads, self.undo);
                }
                stopped.resume(rings::way_into(ring_user_call.as_ref()))
            }
            Stop::Signal(Signal::SIGSEGV)
                if emulate_trapped(self.cpu, &stopped).unwrap_or(false) =>
            {
                stopped.resume(Resume::Continue)
            }
            // Natively it would not have woken the thread.
            Stop::Signal(_)
                if Disposition::of(&stopped.signal_info()?, task)? == Disposition::Ignore
                    && !stopped.is_32_bit()?
                    && is_in_syscall(&stopped.registers()?) =>
            {
                let entry = self.undo.open(task);
                entry.note_restored();
                self.release(stopped, stop, &entry)
            }
            Stop::Signal(_) => self.deliver(stopped),
            _ => stopped.resume(Resume::Continue),
        }
    }

    /// Gives a task that has made no call yet the rings that it has inherited.
    fn adopt(&self, task: Task) {
        if !self.calls_began.contains_key(&task) && !self.left_their_spaces.contains(&task) {
            rings::adopt(&self.base.rings, task);
        }
    }

    /// Brings a task's rings up to date. If it has any and is released, gives the call that it has entered.
    fn serve_rings(&self, stopped: &mut Stopped, stop: Stop) -> io::Result<Option<Call>> {
        let (task, all, entry) = (stopped.task(), &self.base.rings, self.undo.get(stopped.task()));
        entry.iter().try_for_each(|entry| rings::leave(all, stopped, stop, entry))?;
        all.exchange(task);
        if stop != Stop::Seccomp || !all.is_used_by(task) || !entry.is_none_or(is_released) {
            return Ok(None);
        }
        rings::entered_call(stopped)
    }

    fn deliver(&mut self, stopped: Stopped) -> io::Result<()> {
        let (task, info) = (stopped.task(), stopped.signal_info()?);
        if !init::survives(task, &info)? || Disposition::of(&info, task)? != Disposition::Kill {
            return self.ticks.deliver(stopped, &info);
        }
        if !stopped.is_32_bit()? {
            stopped.set_registers(&init::raising_again(&stopped, &info)?)?;
        }
        self.forget(task);
        stopped.detach()
    }

    /// Deals with a seccomp stop if it concerns the program's own filters, and says whether it has.
    fn answers_for_filters(&self, stopped: &mut Stopped) -> io::Result<bool> {
        let (task, why) = (stopped.task(), Trapped::of(stopped)?);
        if why.is_refused() {
            return filters::refuse(stopped, why).map(|()| true);
        }
        // A task that is not released yet will make the call again once it is.
        if why != Trapped::Native || !self.undo.get(task).is_none_or(is_released) {
            return Ok(false);
        }
        let Some(request) = filters::request(stopped)? else { return Ok(false) };
        // A process that is no longer dumpable can be reached only through the recorder's handle.
        let recorded =
            self.base.threads.get(task).filter(|_| !self.left_their_spaces.contains(&task));
        match (Memory::open(task), recorded) {
            (Ok(memory), _) => filters::install(stopped, &memory, request)?,
            (Err(_), Some(thread)) => filters::install(stopped, &thread.space().memory, request)?,
            (Err(_), None) => {}
        }
        Ok(true)
    }

    fn release(&mut self, stopped: Stopped, stop: Stop, entry: &Entry) -> io::Result<()> {
        let task = stopped.task();
        if stop == Stop::Spawned {
            return self.on_unreleased_spawn(stopped, entry);
        }
        if stop == Stop::Seccomp && entry.is_restored() && !entry.is_restarting() {
            self.calls_began.insert(task, restart::now());
        }
        let began = *self.calls_began.entry(task).or_default();
        if Release::new(self.base, task, entry).on_stop(stopped, stop, began)? {
            self.undo.close(task);
        }
        Ok(())
    }

    fn on_unreleased_spawn(&self, parent: Stopped, entry: &Entry) -> io::Result<()> {
        let (child, call) =
            (Task(parent.event_message()? as i32), entry.call_in_kernel().map(|it| it.clone()));
        if let Some(call) = call.filter(|_| !entry.is_restored() && !entry.has_named_child())
            && let Some(request) = CloneRequest::read(parent.task(), &call)?
            && self.base.stops.await_newborn(child)?.is_some()
        {
            self.undo.open_for_child(child, entry, &call, &request);
        }
        parent.resume(Resume::ToSyscallExit)
    }
}

fn is_released(entry: Rc<Entry>) -> bool {
    entry.is_restored() && matches!(*entry.position(), Position::Live)
}

/// The flag that this clears stays cleared, which only the program's own registers could show.
fn keep_child_traced(stopped: &Stopped) -> io::Result<()> {
    let number = stopped.user_word(offset_of!(Registers, orig_rax))? as u32;
    if ![__NR_clone, __NR_clone3].contains(&number) || stopped.is_32_bit()? {
        return Ok(());
    }
    let mut registers = stopped.registers()?;
    let mut call = Call::new(number, &registers);
    // A process that is not dumpable keeps `clone3`'s flags from the tracer.
    if let Ok(Some(request)) = CloneRequest::read(stopped.task(), &call)
        && registers.rcx == registers.rip
    {
        request.keep_traced(stopped.task(), &mut call)?;
        registers.set_syscall_args(call.kernel_args);
        stopped.set_registers(&registers)?;
    }
    Ok(())
}

/// For a task whose traps could not be taken away. It works word by word, as that is the same for
/// 32-bit tasks.
fn emulate_trapped(cpu: Shown, task: &Stopped) -> io::Result<bool> {
    if task.signal_info()?.code() != SI_KERNEL as i32 {
        return Ok(false);
    }
    let ip = Addr(task.user_word(offset_of!(Registers, rip))?);
    let mut code = [0; 15];
    task.read_some(ip, &mut code)?;
    let Some(kind) = Instruction::decode(&code) else {
        let Some(other) = crate::rewrite::input_at(&code) else { return Ok(false) };
        return task.set_registers(&emulate_other(cpu, &other, task.registers()?)?).map(|()| true);
    };
    let offsets = [
        offset_of!(Registers, rax),
        offset_of!(Registers, rbx),
        offset_of!(Registers, rcx),
        offset_of!(Registers, rdx),
    ];
    let mut values = [0; 4];
    for (value, offset) in values.iter_mut().zip(offsets) {
        *value = task.user_word(offset)?;
    }
    for (value, offset) in emulate(cpu, kind, values).into_iter().zip(offsets) {
        task.set_user_word(offset, value)?;
    }
    task.set_user_word(offset_of!(Registers, rip), (ip + kind.length()).0)?;
    Ok(true)
}
