//! Leaves a program that was attached to, with all that the undo log lists put back.
//!
//! Every thread is interrupted and [settled](super::settle). While they all stand still, their code is
//! restored and the recorder's memory unmapped, and then they are let go together. A thread that the
//! kernel holds, as in `vfork` or a wait for a disk, runs none of the program's code before it stops. So
//! the others go ahead of it, and only the unmapping waits.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::{self, Write};
use std::rc::Rc;
use std::time::{Duration, Instant};

use syscalls::Sysno;
use trace_format::Span;
use trace_format::syscalls::{Handler, SlowCall};

use super::release::Release;
use super::settle::{Settled, Stopping};
use crate::record::call::{Asleep, CloneRequest, sockets};
use crate::record::failure::refusable;
use crate::record::install;
use crate::record::recorder::Foundation;
use crate::record::undo::{Entry, Traps, UndoLog};
use crate::tracee::{Memory, Resume, Signal, Stop, Stopped, Task, Waited, is_gone};

/// How long a thread that has had to be resumed gets to run.
const ROUND: Duration = Duration::from_micros(200);
/// How long the others wait for a thread that the kernel holds.
const PATIENCE: Duration = Duration::from_millis(20);

pub struct Detach<'a> {
    base: &'a Foundation,
    undo: &'a UndoLog,
    settled: BTreeMap<Task, Settled>,
    /// The threads that have been interrupted since they were last resumed.
    asked: BTreeSet<Task>,
    asleep: HashMap<Task, Asleep>,
    /// The address spaces whose code is the program's own again.
    restored: Vec<Rc<Traps>>,
}

impl<'a> Detach<'a> {
    pub fn begin(base: &'a Foundation, undo: &'a UndoLog) -> Self {
        // Nothing has noted when a fast call began that waits for a socket.
        let on_sockets = base.threads.filter(|it| {
            it.undo.call_in_kernel().is_none()
                && it
                    .call_in_kernel()
                    .is_some_and(|call| sockets::timeout_of(it.task(), &call).is_some())
        });
        let asleep = on_sockets
            .iter()
            .filter_map(|it| Some((it.task(), Asleep::find(it.task())?)))
            .collect();
        let mut spaces = Vec::new();
        for (task, entry) in undo.all() {
            // A thread that has to run on for a moment must not enter `rrpage` again.
            if !spaces.iter().any(|other| Rc::ptr_eq(other, &entry.traps())) {
                spaces.push(entry.traps());
                let _ = Release::new(base, task, &entry).with_memory(install::close_fast_path);
            }
            if base.stops.has_news_of(task) {
                continue;
            }
            // If it has no reason to give it has been killed, and more will be heard of it.
            if let Some(stopped) = entry.take_stranded()
                && let Ok(stop) = stopped.reason()
            {
                base.stops.push(task, Waited::Stopped(stopped, stop));
            }
        }
        let (settled, asked, restored) = Default::default();
        Self { base, undo, settled, asked, asleep, restored }
    }

    /// Lets go of every thread that the kernel does not hold. Says whether any is left.
    pub fn release_some(&mut self) -> io::Result<bool> {
        let (stops, began) = (&self.base.stops, Instant::now());
        loop {
            let is_any_traced = stops.collect_all()?;
            while let Some((task, waited)) = stops.pop() {
                self.take(task, waited);
            }
            self.claim_orphans();
            let mut missing: Vec<_> = self.undo.all().into_iter().map(|(task, _)| task).collect();
            missing.retain(|task| is_any_traced && !self.settled.contains_key(task));
            let is_overdue = began.elapsed() >= PATIENCE;
            if is_overdue {
                missing
                    .extract_if(.., |task| task.is_zombie())
                    .for_each(|task| self.undo.close(task));
            }
            let is_held = |task: &Task| {
                self.asked.contains(task)
                    && task.proc().status_word("State").is_ok_and(|it| it == "D")
            };
            if stops.is_empty() && (missing.is_empty() || is_overdue && missing.iter().all(is_held))
            {
                self.release_settled();
                return Ok(!missing.is_empty());
            }
            if began.elapsed() >= ROUND && missing.iter().any(|task| !self.asked.contains(task)) {
                std::thread::sleep(ROUND);
            }
            for task in missing.into_iter().filter(|task| self.asked.insert(*task)) {
                // If it has been killed, a stop is on its way just the same.
                let _ = task.interrupt();
            }
            if stops.is_empty() {
                stops.sleep(ROUND * 5);
            }
        }
    }

    fn take(&mut self, task: Task, waited: Waited) {
        self.settled.remove(&task);
        self.asked.remove(&task);
        let outcome = match waited {
            Waited::Stopped(stopped, stop) if stop != Stop::Exiting => self.on_stop(stopped, stop),
            waited => {
                self.undo.close(task);
                waited.stopped().and_then(|(stopped, _)| stopped.detach())
            }
        };
        self.give_up_if_failed(task, outcome);
    }

    fn on_stop(&mut self, stopped: Stopped, stop: Stop) -> io::Result<()> {
        let (task, Foundation { stops, threads, .. }) = (stopped.task(), self.base);
        if stop == Stop::Exec
            && let former = Task(stopped.event_message()? as i32)
            && former != task
        {
            threads.rename(former, task);
            stops.forget(former);
        }
        let Some(entry) = self.undo.get(task) else {
            stops.keep_newborn(stopped, stop);
            return Ok(());
        };
        if stop == Stop::Spawned {
            let (child, call) = (
                Task(stopped.event_message()? as i32),
                entry.call_in_kernel().map(|it| it.clone()),
            );
            if let Some(call) = call.filter(|_| !entry.has_named_child())
                && let Some(request) = CloneRequest::read(task, &call)?
                && stops.await_newborn(child)?.is_some()
            {
                self.undo.open_for_child(child, &entry, &call, &request);
            }
            self.asked.insert(task);
            return stopped.resume(Resume::ToSyscallExit);
        }
        if stop == Stop::Exec {
            entry.note_exec();
            if stopped.is_32_bit()? {
                self.undo.close(task);
                return stopped.detach();
            }
        }
        let (thread, release) = (threads.get(task), Release::new(self.base, task, &entry));
        let stopping = Stopping {
            release,
            entry: &entry,
            thread: thread.as_deref(),
            asleep: self.asleep.remove(&task),
        };
        self.settled.extend(stopping.settle(stopped, stop)?.map(|settled| (task, settled)));
        Ok(())
    }

    /// A new task is heard once its parent has named it. One whose parent was killed first goes with that.
    fn claim_orphans(&self) {
        let forks = |entry: &Entry| {
            let is_clone = entry
                .call_in_kernel()
                .is_some_and(|it| it.row.handler() == Handler::Slow(SlowCall::Clone));
            is_clone && !entry.has_named_child()
        };
        for task in self.base.stops.unclaimed() {
            if self.undo.get(task).is_some() {
                self.base.stops.requeue_newborn(task);
            } else if !self.undo.all().iter().any(|(_, entry)| forks(entry)) {
                // It has never run, and nothing says which of the recorder's changes it has.
                let _ = task.send(Signal::SIGKILL);
            }
        }
    }

    fn release_settled(&mut self) {
        let mut spaces: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (task, settled) in std::mem::take(&mut self.settled) {
            if let Some(entry) = self.undo.get(task) {
                spaces.entry(Rc::as_ptr(&entry.traps())).or_default().push((task, entry, settled));
            }
        }
        let mut leaving = Vec::new();
        for mut threads in spaces.into_values() {
            threads.iter().for_each(|(task, ..)| self.undo.close(*task));
            let (first, entry) = (threads[0].0, threads[0].1.clone());
            let release = Release::new(self.base, first, &entry);
            let restored = release.with_memory(|memory| self.restore(&mut threads, memory));
            self.give_up_if_failed(first, restored);
            for (task, entry, mut settled) in threads {
                let signal = settled.prepare_to_leave(&entry);
                leaving.push((task, *signal.as_ref().unwrap_or(&Signal(0)), settled));
                self.give_up_if_failed(task, signal.map(drop));
            }
        }
        for (task, signal, settled) in leaving {
            // If it fails the thread has been killed, and goes when the tracer does.
            let _ = settled.leave(signal);
            self.base.stops.forget(task);
        }
    }

    /// For the settled threads of one address space.
    fn restore(
        &mut self,
        threads: &mut [(Task, Rc<Entry>, Settled)],
        memory: &Memory,
    ) -> io::Result<()> {
        let (traps, recorded) = (threads[0].1.traps(), self.base.threads.get(threads[0].0));
        for (_, entry, settled) in threads.iter_mut() {
            entry.remove_patch(memory)?;
            unless_gone(settled.hand_over(entry, memory))?;
        }
        if !self.restored.iter().any(|other| Rc::ptr_eq(other, &traps)) {
            self.restored.push(traps.clone());
            let is_occupied = |range: Span| {
                threads.iter().any(|(.., settled)| range.contains(settled.ip()))
                    || recorded
                        .as_ref()
                        .is_some_and(|it| !it.space().resting_places_in(range).is_empty())
            };
            install::close_fast_path(memory)?;
            traps.patches().restore(memory, is_occupied)?;
            traps.lift_all(memory)?;
        }
        for (_, entry, settled) in threads.iter_mut() {
            unless_gone(settled.restore_settings(entry, memory))?;
        }
        if !self.undo.all().iter().any(|(_, other)| Rc::ptr_eq(&other.traps(), &traps)) {
            let stopped = threads[0].2.stopped();
            for area in traps.patches().stub_areas() {
                refusable(stopped.inject(Sysno::munmap, &[area.start.0, area.length]))?.ok();
            }
            refusable(install::uninstall(stopped))?.ok();
        }
        Ok(())
    }

    /// A thread that cannot be put back could do anything if it ran on.
    fn give_up_if_failed(&self, task: Task, outcome: io::Result<()>) {
        let Err(error) = unless_gone(outcome) else { return };
        let is_killed = task
            .status_masks(["SigPnd", "ShdPnd"])
            .is_ok_and(|[own, shared]| (own | shared) & Signal::SIGKILL.bit() != 0);
        if !is_killed && !task.is_zombie() {
            let _ = writeln!(
                io::stderr(),
                "backspin: cannot restore thread {}, so its process is killed: {error}",
                task.0
            );
            let _ = task.send(Signal::SIGKILL);
        }
    }
}

fn unless_gone(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if is_gone(&error) { Ok(()) } else { Err(error) })
}
