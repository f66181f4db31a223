//! Waits for stops, and follows each thread until it runs again or has to wait.

use std::cell::Cell;
use std::mem::offset_of;
use std::ops::ControlFlow::{self, Break, Continue};
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use linux_raw_sys::general::{__NR_rt_sigaction, CLONE_VFORK};
use trace_format::{Event, Registers};

use super::clock::Clock;
use super::dispatch::Dispatch;
use super::owners::{Foundation, Owners};
use super::waiting::Waiting;
use crate::faults;
use crate::record::attach::{Adopted, Target};
use crate::record::failure::{Failure, Result};
use crate::record::model::{AtRest, Continuation, Halted, Links, Next, State, Thread, Turn};
use crate::record::parent::TimeLimit;
use crate::record::pauses::Cause;
use crate::record::pending::Pending;
use crate::record::stops::Polling;
use crate::record::undo::UndoLog;
use crate::tracee::{Signal, Stop, Stopped, Task, Waited, unfiltered};

pub struct Recorder<'a> {
    base: &'a Foundation,
    owners: Owners,
    clock: Clock,
    waiting: Waiting,
    /// Why the trace has ended, while the recorder stays.
    end: Cell<Option<Failure>>,
}

impl<'a> Recorder<'a> {
    pub fn new(base: &'a Foundation, owners: Owners) -> Self {
        Self {
            base,
            owners,
            clock: Clock::new(),
            waiting: Waiting::default(),
            end: Cell::default(),
        }
    }

    /// Records until the last task has ended. After a failure, every stop is in the undo log.
    /// `when_outlived` has to let the first process's death through, while others go on.
    pub fn run(self, when_outlived: impl Fn() -> Result<()>) -> Result<()> {
        self.adopt_root()
            .map_err(|failure| failure.context("cannot prepare the program for recording"))?;
        self.record(&when_outlived)
    }

    /// The same for a program that is running already, whose processes were last seen to be `family`.
    pub fn run_attached(self, target: &Target, family: &[i32], undo: &UndoLog) -> Result<()> {
        let (adopted, stopped_at) = self.owners.adoption.run(target, family, undo)?;
        self.owners.snapshots.take_first(stopped_at);
        for Adopted(at_rest, began) in adopted {
            let thread = at_rest.thread();
            self.owners.syscalls.note_wait(&thread, began);
            self.deal_with(&thread, || Ok(Next::WithBaton(Continuation::AtRest(at_rest))))?;
        }
        self.record(&|| Ok(()))
    }

    fn record(&self, when_outlived: &dyn Fn() -> Result<()>) -> Result<()> {
        let (Foundation { stops, journal, parent, pauses, counters, .. }, mut polling) =
            (self.base, Polling::default());
        self.release_waiting()?;
        while stops.collect()? {
            self.end_if(journal.check().and_then(|()| pauses.check()).err())?;
            if parent.is_outlived() {
                when_outlived()?;
            }
            let has_work = !stops.is_empty() && !journal.is_behind();
            let fuse_end = self.owners.scheduler.burn_fuses(Instant::now());
            if !has_work && !polling.goes_on(Instant::now()) {
                self.sleep(self.clock.until_next_tick_or(fuse_end));
            }
            pauses.begin_round(!has_work && !stops.is_empty());
            while !journal.is_behind() && self.take_stop()? {
                pauses.end_step(Cause::Stop(counters.last_cause()));
            }
            self.keep_time(Instant::now())?;
            self.release_waiting()?;
            self.take_snapshot()?;
            pauses.end_step(Cause::Work("the work between stops"));
            if has_work {
                polling.expect_more(Instant::now());
            }
        }
        Ok(())
    }

    fn sleep(&self, longest: Duration) {
        let Foundation { stops, parent, kill_switch, .. } = self.base;
        // A stop that has been collected, or the signal in one, would be lost with the tracer.
        let holds_stops = !stops.is_empty()
            || self.owners.signals.has_any_kept()
            || self.owners.snapshots.is_in_the_way();
        kill_switch.set_idle(!holds_stops);
        parent.sleep(longest);
        kill_switch.set_idle(false);
    }

    /// For an end that comes between two steps. A tracer within the recording needs the recorder, which
    /// therefore outlasts the trace, unless it has to detach.
    fn end_if(&self, failure: Option<Failure>) -> Result<()> {
        let (journal, earlier) = (&self.base.journal, self.end.take());
        let is_new = earlier.is_none();
        let Some(failure) = earlier.or(failure) else { return Ok(()) };
        if !self.owners.tracers.has_tracees() || unfiltered::is_chosen() {
            return Err(failure);
        }
        if is_new {
            let why = failure.reason();
            journal.warn(format!("the trace ends here, as {why}. The program's threads still take turns while it uses ptrace"));
            journal.close(why);
        }
        self.end.set(Some(failure));
        Ok(())
    }

    fn adopt_root(&self) -> Result<()> {
        let Foundation { stops, threads, .. } = self.base;
        let group =
            threads.add_group().ok_or_else(|| Failure::must_end("there is no room for a group"))?;
        let space = threads.new_space(stops.root(), None)?;
        let descriptors = self.owners.outputs.first_descriptors(&space)?;
        let thread = threads.add(stops.root(), None, Links { space, descriptors, group })?;
        let halted =
            Halted::new(thread.clone(), stops.take_newborn(stops.root()).ok_or(Failure::Died)?);
        self.deal_with(&thread, || self.owners.execs.start_first(halted))
    }

    /// Deals with the next stop or death, and says whether there was one.
    fn take_stop(&self) -> Result<bool> {
        let Foundation { stops, threads, .. } = self.base;
        self.let_signals_go_first()?;
        self.follow_exec_to_leader()?;
        let Some((task, waited)) = stops.pop() else { return Ok(false) };
        let thread = threads.get(task);
        let waited = match &thread {
            Some(thread) => self.owners.snapshots.intercept(thread, waited),
            None => Some(waited),
        };
        let Some(waited) = waited else { return Ok(true) };
        match (thread, waited) {
            (None, Waited::Dead(_)) => threads.forget_unadopted(task),
            // Its parent may have been killed too, and then will never report it.
            (None, Waited::Stopped(stopped, Stop::Exiting)) => {
                drop(faults::uncounted(|| stopped.let_die()))
            }
            (None, Waited::Stopped(stopped, stop)) => stops.keep_newborn(stopped, stop),
            (Some(thread), Waited::Dead(status)) => {
                self.owners.exits.settle_foreseen(&thread, true);
                self.bury(&thread, status);
            }
            (Some(thread), Waited::Stopped(stopped, stop)) => {
                let before = thread.state();
                let was_waiting = before == State::Halted && self.waiting.remove(&thread);
                let halted = Halted::new(thread.clone(), stopped);
                self.deal_with(&thread, || match stop {
                    Stop::Spawned => self.on_spawn(halted),
                    Stop::Exiting => self.on_exit_stop(halted, before, was_waiting),
                    _ => Dispatch::new(self.base, &self.owners).on_stop(halted, stop, before),
                })?;
            }
        }
        Ok(true)
    }

    /// A signal that has stopped one thread has to be seen before a sibling changes its action.
    fn let_signals_go_first(&self) -> Result<()> {
        let Foundation { stops, threads, .. } = self.base;
        let has_siblings =
            |task| threads.get(task).is_some_and(|it| threads.count_in(it.process) > 1);
        let changes_action = |stopped: &Stopped| {
            let number = faults::uncounted(|| stopped.user_word(offset_of!(Registers, orig_rax)));
            number.is_ok_and(|number| number == u64::from(__NR_rt_sigaction))
        };
        let must_sweep = stops.may_lack_some()
            && matches!(stops.peek().as_deref(), Some((task, Waited::Stopped(stopped, _)))
                if has_siblings(*task) && changes_action(stopped));
        if must_sweep {
            stops.collect_all()?;
        }
        Ok(())
    }

    /// If the next stop is that of a thread which has taken its leader's id, buries the rest of its process.
    fn follow_exec_to_leader(&self) -> Result<()> {
        let Foundation { stops, threads, .. } = self.base;
        let renamed = match stops.peek().as_deref() {
            Some((leader, Waited::Stopped(stopped, stop))) => {
                self.owners.execs.former_id(stopped, *stop)?.zip(Some(*leader))
            }
            _ => None,
        };
        let Some((former, leader)) = renamed else { return Ok(()) };
        for other in threads.of_pid(leader.0).into_iter().filter(|it| it.task() != former) {
            self.bury(&other, 0);
        }
        self.base.rings.forget(former);
        threads.rename(former, leader);
        if former != leader {
            stops.forget(former);
        }
        Ok(())
    }

    fn on_spawn(&self, parent: Halted) -> Result<Next> {
        self.base.counters.count_stop("new thread or process");
        let turn = Turn::of_running(parent)?;
        let is_vfork = self.owners.births.expects(&turn.thread(), CLONE_VFORK);
        self.adopt(&turn, Task(turn.event_message()? as i32))?;
        if is_vfork {
            self.owners.snapshots.note_vfork(&turn)?;
        }
        // After `vfork`, the parent sleeps in the kernel until its child has finished with the memory.
        if is_vfork { turn.release() } else { turn.keep() }.resume_in_call()?;
        Ok(Next::Resumed)
    }

    fn adopt(&self, parent: &Halted, task: Task) -> Result<()> {
        let Owners { births, scheduler, .. } = &self.owners;
        let is_vfork = births.expects(&parent.thread(), CLONE_VFORK);
        let Some(newborn) = births.adopt(parent, task)? else { return Ok(()) };
        let child = newborn.thread();
        scheduler.note_job_control(&child, newborn.is_job_stopped());
        scheduler.groups().place_child(&parent.thread(), &child, is_vfork);
        self.deal_with(&child, || births.start(&parent.thread(), newborn))
    }

    fn on_exit_stop(&self, halted: Halted, before: State, was_waiting: bool) -> Result<Next> {
        let (Owners { births, exits, signals, syscalls, .. }, thread) =
            (&self.owners, &halted.thread());
        self.base.counters.count_stop("exit");
        halted.note_exit_stop();
        exits.settle_foreseen(thread, false);
        let status = halted.exit_status()?;
        thread.undo.remove_patch(&thread.space().memory)?;
        if let Some(child) = births.unreported_child(&halted)? {
            self.adopt(&halted, child)?;
        }
        births.expect_no_more(thread);
        let is_replayed = syscalls.log_last_call(&halted, self.owners.kills.is_watched(thread))?;
        let was_held =
            was_waiting || matches!(before, State::EnteringHandler(_) | State::JobStopped);
        let mut may_have_run = !is_replayed && !was_held && !signals.is_doomed(thread);
        if may_have_run && before == State::Running {
            may_have_run = !self.owners.kills.name_point(&halted, status)?;
        }
        let last_point = self.owners.kills.pending_point(thread, status);
        Ok(exits.on_exit_stop(halted, status, may_have_run, last_point)?)
    }

    /// Follows a thread from its `first` step on. It may be killed at any point, which is no failure.
    fn deal_with(&self, thread: &Rc<Thread>, first: impl FnOnce() -> Result<Next>) -> Result<()> {
        self.base.stops.expect(thread.task());
        let Err(failure) = first().and_then(|next| self.follow(next)) else {
            if self.owners.signals.deadline(thread).is_some() || thread.state() == State::Dying {
                self.clock.hurry();
            }
            return Ok(());
        };
        let (stops, task) = (&self.base.stops, thread.task());
        match task.poll() {
            Ok(waited) => waited.into_iter().for_each(|waited| stops.push(task, waited)),
            Err(_) if stops.has_news_of(task) => {}
            // It was reaped while code was being injected.
            Err(_) => {
                stops.forget(task);
                self.bury(thread, Signal::SIGKILL.0.into());
                return Ok(());
            }
        }
        // Death can also show as a missing file in `/proc`, or as memory that cannot be read.
        if stops.has_news_of_death(task)
            || thread.was_killed_in_stop().unwrap_or(matches!(failure, Failure::Died))
        {
            return Ok(());
        }
        Err(failure.context(format_args!("cannot record thread {}", task.0)))
    }

    fn follow(&self, mut next: Next) -> Result<()> {
        loop {
            next = match next {
                Next::Resumed => return Ok(()),
                Next::Proceed(turn) => self.proceed(turn)?,
                Next::WithBaton(continuation) => match self.take_turn(continuation)? {
                    Continue(next) => next,
                    Break(continuation) => break self.waiting.add(None, continuation),
                },
                Next::After(pending, continuation) => {
                    break self.waiting.add(Some(self.base.pauses.watch(pending)), continuation);
                }
                Next::Gone(thread, status) => {
                    self.bury(&thread, status);
                    return Ok(());
                }
            }
        }
        self.clock.hurry();
        Ok(())
    }

    /// Goes on with a thread if it gets the baton, and else gives it back.
    fn take_turn(&self, continuation: Continuation) -> Result<ControlFlow<Continuation, Next>> {
        let (journal, Owners { syscalls, exits, .. }) = (&self.base.journal, &self.owners);
        Ok(Continue(match continuation {
            Continuation::AtRest(at_rest) => match Turn::take(at_rest) {
                Ok(turn) => Next::Proceed(journal.recycled(turn)),
                Err(at_rest) => return Ok(Break(Continuation::AtRest(at_rest))),
            },
            Continuation::Syscall(halted) => match Turn::take(halted) {
                Ok(turn) => syscalls.go_on(journal.recycled(turn))?,
                Err(halted) => return Ok(Break(Continuation::Syscall(halted))),
            },
            Continuation::Exit(halted) => match Turn::take(halted) {
                Ok(turn) => exits.log_exit(journal.recycled(turn))?,
                Err(halted) => return Ok(Break(Continuation::Exit(halted))),
            },
            Continuation::Death(halted) => exits.let_die(halted)?,
        }))
    }

    /// Asks each owner in turn what it has in store for a thread at rest, and lets it run if that is all.
    fn proceed(&self, mut turn: Turn<AtRest>) -> Result<Next> {
        let Owners { points, spaces, signals, scheduler, instructions, exits, .. } = &self.owners;
        let thread = &turn.thread();
        points.note_rest(&turn)?;
        thread.slot.mark_done();
        self.owners.completions.publish(&mut turn, signals.awaits_rest(thread))?;
        if let Some(reading) = self.base.journal.take_pending(thread) {
            return Ok(Next::After(reading, Continuation::AtRest(turn.keep())));
        }
        if let Some(spin) = scheduler.take_spin_loop(&turn)? {
            spaces.sites().trap_spin_loop(&turn, spin)?;
        }
        if points.wants_lap_site(thread)
            && let Some(site) = spaces.sites().count_laps(&mut turn)?
        {
            points.note_lap_site(thread, site);
        }
        let turn = Dispatch::new(self.base, &self.owners).abort_critical_section(turn)?;
        let turn = match spaces.admit(turn)? {
            Continue(turn) => turn,
            Break(next) => return Ok(next),
        };
        let turn = match self.owners.tracers.admit(turn)? {
            Continue(turn) => turn,
            Break(next) => return Ok(next),
        };
        let turn = match self.owners.snapshots.admit(turn) {
            Continue(turn) => turn,
            Break(next) => return Ok(next),
        };
        if let Some(info) = signals.take_kept(thread) {
            self.owners.tracers.note_delivery(thread);
            return Ok(signals.deliver_now(turn, info)?);
        }
        let mut turn = match scheduler.admit(turn)? {
            Continue(turn) => turn,
            Break(next) => return Ok(next),
        };
        self.base.trapping.prepare_to_run(&mut turn)?;
        instructions.prepare_to_run(&mut turn)?;
        points.prepare_to_run(&mut turn)?;
        signals.prepare_to_run(&turn)?;
        exits.prepare_to_run(&turn)?;
        Next::resume(turn.run())
    }

    fn release_waiting(&self) -> Result<()> {
        // One thread's turn can end in a handoff to another that waits.
        while !self.base.journal.is_behind() && !self.owners.snapshots.is_holding() {
            let ready = self.waiting.take_ready();
            if ready.is_empty() {
                break;
            }
            for continuation in ready {
                let (halted, thread) = (continuation.halted(), continuation.halted().thread());
                // One that was killed meanwhile would be resumed from its exit stop, unseen.
                if thread.state() != State::AtExit && halted.is_exiting() {
                    self.waiting.add(Some(Pending::until(|| false)), continuation);
                } else {
                    self.deal_with(&thread, || Ok(Next::WithBaton(continuation)))?;
                }
            }
        }
        Ok(())
    }

    /// Takes any snapshot that is under way a step further.
    fn take_snapshot(&self) -> Result<()> {
        let snapshots = &self.owners.snapshots;
        if snapshots.poll(Instant::now(), &|visit| self.waiting.visit(visit))? {
            self.release_waiting()?;
        }
        if snapshots.is_in_the_way() {
            self.clock.hurry();
        }
        Ok(())
    }

    fn keep_time(&self, now: Instant) -> Result<()> {
        let Foundation { slots, journal, parent, threads, .. } = self.base;
        let Owners { scheduler, signals, spaces, births, exits, snapshots, .. } = &self.owners;
        slots.commons().clock.store(journal.elapsed(now).as_nanos() as u64, Relaxed);
        if !self.clock.is_tick_due(now) {
            return Ok(());
        }
        if snapshots.has_failed_first() {
            let why = self.base.counters.why_snapshot_was_put_off();
            return Err(Failure::MustEnd(format!("its first snapshot cannot be taken: {why}")));
        }
        // The writer may be reading what only a waiting thread keeps from changing.
        if !snapshots.is_in_the_way()
            && let Some(why) = parent.wish_to_end(now)
            && !snapshots.has_yet_to_freeze_first()
            && !self.waiting.has_own_work()
        {
            self.end_if(Some(Failure::Over(why)))?;
        }
        if parent.enforce_limits(now) == TimeLimit::JustReached {
            journal.append(&Event::Warning("the program ran out of time (--timeout)"));
            threads.filter(|it| it.state() == State::Running).iter().for_each(|it| it.interrupt());
        }
        let mut is_urgent = self.waiting.has_pending();
        // Stops pile up while the writer is behind, and the rest would only add to them.
        if !journal.is_behind() && !snapshots.is_holding() {
            if !snapshots.is_gathering() && self.clock.take_flush(now) {
                journal.drain_all();
                spaces.objects().retire_unused();
                journal.flush();
                self.owners.points.samples().ask_for_stops(threads, now);
                self.owners.audit.run(self.waiting.for_baton())?;
                if let Some(Task(pid)) = births.orphan() {
                    return Err(Failure::MustEnd(format!(
                        "the parent of process {pid} was killed as it forked"
                    )));
                }
            }
            let groups = threads.groups_to_watch(now);
            journal.drain_early(&groups);
            self.owners.syscalls.tick(now);
            self.owners.points.tick(now);
            for (thread, deadline) in signals.deadlines() {
                is_urgent = true;
                if now >= deadline && !scheduler.is_job_stopped(&thread) {
                    thread.interrupt();
                }
            }
            let (is_any_dying, dead) = exits.dying();
            dead.iter().for_each(|(thread, status)| self.bury(thread, *status));
            is_urgent |=
                is_any_dying | scheduler.tick(&groups, now) | self.owners.completions.tick();
        }
        self.clock.schedule_tick(now, is_urgent);
        Ok(())
    }

    fn bury(&self, thread: &Thread, status: i32) {
        self.waiting.remove(thread);
        self.owners.births.expect_no_more(thread);
        self.owners.tracers.note_death(thread, status);
        self.owners.exits.bury(thread, status);
        self.owners.syscalls.forget(thread);
    }
}
