//! Moves the replay while one request of the client is carried out.
//!
//! A [`Run`] is the only thing that moves the replayer, so it can keep the timeline in step: it
//! notes every event and every instruction that passes, and takes a checkpoint when one is due. It
//! goes forward a little at a time, and goes back only to a checkpoint. `forward.rs`, `travel.rs` and
//! `backward.rs` build the client's motions from those moves.
//!
//! It runs natively where the traps allow that, and under the counting executor where they do not,
//! or where the caller needs a count. Traps apply only to the debugged process. Before each move it
//! checks whether the user has interrupted, and then fails with [`Interrupted`].

use std::rc::Rc;
use std::time::Instant;

use anyhow::{Result, ensure};
use iced_x86::{Decoder, DecoderOptions};
use trace_format::{Addr, Event, ProcessId};

use super::alarm::{Alarm, Interrupted};
use super::arming::{DebugRegisters, InsertedBreakpoints};
use super::catches::Syscalls;
use super::observer::{Claim, TrapObserver};
use super::stop::{Stop, StopReason};
use super::timeline::{Moment, Timeline};
use super::traps::Traps;
use super::{arguments, start};
use crate::executor::{Breakpoints, OnHit, Outcome, Reason, Request};
use crate::points::Search;
use crate::replay::{self, Played, Replayer, Unobserved};
use crate::trace::Entry;
use crate::tracee::Task;

pub struct Run<'a> {
    replayer: &'a mut Replayer,
    timeline: &'a mut Timeline,
    process: ProcessId,
    alarm: Alarm<'a>,
    /// Whether checkpoints are taken as time passes.
    takes_checkpoints: bool,
    /// The request's traps with those on other views of watched memory, until the mappings change.
    with_other_views: Option<Rc<Traps>>,
}

/// A *leg* is one run under the executor. The default runs to the end of the stretch.
#[derive(Default)]
pub struct Leg<'a> {
    pub budget: Option<u64>,
    pub on_hit: OnHit,
    /// Whether a breakpoint at the present moment is passed.
    pub skip_start: bool,
    /// A state to stop in.
    pub goal: Option<&'a mut Search>,
}

/// What a leg came to.
pub struct Counted {
    pub outcome: Outcome,
    /// The trap that ended it.
    pub hit: Option<StopReason>,
    /// The moment at which it ended.
    end: Moment,
}

impl Counted {
    /// The last trap that a leg which notes breakpoints met, with the moment before its instruction.
    pub fn latest_hit(&self) -> Option<(Moment, StopReason)> {
        let before_end = |instructions| self.end.with_count(self.end.count - instructions);
        let Outcome { executed, latest_hit, .. } = self.outcome;
        let noted = latest_hit.map(|count| (before_end(executed - count), StopReason::Breakpoint));
        self.hit.map(|reason| (before_end(1), reason)).or(noted)
    }

    /// Whether the thread has reached its stop event, or the leg's goal.
    pub fn has_arrived(&self) -> bool {
        matches!(self.outcome.reason, Reason::Syscall | Reason::Fault(_) | Reason::Probe)
    }
}

impl<'a> Run<'a> {
    pub fn new(
        replayer: &'a mut Replayer,
        timeline: &'a mut Timeline,
        process: ProcessId,
        alarm: Alarm<'a>,
    ) -> Self {
        Self { replayer, timeline, process, alarm, takes_checkpoints: true, with_other_views: None }
    }

    pub fn replayer(&self) -> &Replayer {
        self.replayer
    }

    pub fn timeline(&self) -> &Timeline {
        self.timeline
    }

    pub fn process(&self) -> ProcessId {
        self.process
    }

    pub fn now(&self) -> Moment {
        self.timeline.now()
    }

    /// Whether the next event belongs to the debugged process.
    pub fn is_ours(&self) -> bool {
        self.replayer
            .processes()
            .current()
            .is_ok_and(|(thread, _)| thread.process.id == self.process)
    }

    /// The current thread's next instruction.
    pub fn ip(&self) -> Result<Addr> {
        let (thread, space) = self.replayer.processes().current()?;
        Ok(space.patches().origin(thread.registers.ip()))
    }

    pub fn stop(&self, reason: StopReason) -> Stop {
        Stop { thread: self.replayer.processes().current_id(), reason }
    }

    pub fn next_event(&mut self) -> Result<Entry> {
        self.replayer.peek()?.ok_or_else(|| anyhow::anyhow!("ran past the end of the trace"))
    }

    pub fn checkpoint(&mut self) -> Result<()> {
        self.timeline.checkpoint(self.replayer)
    }

    /// Whether the present stretch ends by preemption, with no instruction of its own.
    pub fn ends_at_point(&mut self) -> Result<bool> {
        Ok(matches!(self.next_event()?.event(), Event::Point(_)))
    }

    /// Goes back to the latest checkpoint that is not after `moment`.
    pub fn rewind(&mut self, moment: Moment) -> Result<()> {
        self.with_other_views = None;
        self.timeline.rewind(self.replayer, moment)
    }

    /// See [`Timeline::keep_checkpoint_for`].
    pub fn keep_checkpoint_for(&mut self, moment: Moment) {
        self.timeline.keep_checkpoint_for(moment);
    }

    /// During `work`, checkpoints are taken only on request.
    pub fn without_timed_checkpoints<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        self.takes_checkpoints = false;
        let result = work(self);
        self.takes_checkpoints = true;
        result
    }

    pub fn with_sparse_checkpoints<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        self.timeline.set_sparse(true);
        let outcome = work(self);
        self.timeline.set_sparse(false);
        outcome
    }

    /// From now on, no output is repeated and the user cannot interrupt.
    pub fn begin_tidying_up(&mut self) {
        self.replayer.output().set_echo(false);
        self.alarm.ignore_user();
    }

    /// See [`Timeline::tidy`].
    pub fn tidy_timeline(&mut self) {
        self.timeline.tidy(self.replayer);
    }

    /// A goal at which a later leg is in the present state.
    pub fn search_for_present(&mut self) -> Result<Search> {
        self.replayer.search_for_present()
    }

    /// Passes an `Exec`, and starts a timeline at the new program's first instruction.
    pub fn enter_program(&mut self) -> Result<()> {
        let reached = start::play_past(self.replayer, self.process);
        self.timeline.start_again(self.replayer)?;
        reached
    }

    /// Plays the rest of the registers and memory that a syscall returns, with no regard to traps.
    pub fn finish_syscall(&mut self) -> Result<()> {
        while let Ok(Some(entry)) = self.replayer.peek()
            && let Event::Write { .. }
            | Event::Return(_)
            | Event::SetRegisters { .. }
            | Event::Input { .. }
            | Event::Completion(_)
            | Event::Sample { .. }
            | Event::Warning(_) = entry.event()
        {
            arguments::play(self.replayer, &mut Unobserved)?;
            self.timeline.passed_events(self.replayer.position().index());
        }
        Ok(())
    }

    /// Makes some progress towards the event at `horizon`, as fast as the traps allow.
    ///
    /// A hit by an effect comes back after that effect; it is then the only event that was played.
    /// A change that another process or a write to a file makes is seen only by its result.
    pub fn advance(&mut self, traps: &Traps, horizon: u64) -> Result<Option<StopReason>> {
        self.prepare()?;
        let (entry, index) = (self.next_event()?, self.now().index);
        let event = entry.event();
        if self.is_ours()
            && !matches!(event, Event::ObjectWrite { .. } | Event::ObjectResize { .. })
        {
            let (caught, viewed) = (self.catch_after(traps, &event), self.add_other_views(traps));
            let horizon = if traps.catches.needs_look_at(&event) { 0 } else { horizon };
            let hit = self.advance_from(&event, viewed.as_deref().unwrap_or(traps), horizon)?;
            return Ok(hit.or(caught.filter(|_| self.now().index > index)));
        }
        let before = self.own_task().map_or(Vec::new(), |task| traps.values(task));
        self.advance_from(&event, Traps::NONE, horizon)?;
        let changed = self.own_task().and_then(|task| traps.changed_since(&before, task));
        Ok(changed.map(StopReason::Watchpoint))
    }

    /// The stop that the traps make just after `event`, which is the next one.
    pub fn catch_after(&self, traps: &Traps, event: &Event) -> Option<StopReason> {
        let (thread, _) = self.replayer.processes().current().ok().filter(|_| self.is_ours())?;
        traps.catches.after(event, thread, self.replayer.position())
    }

    fn add_other_views(&mut self, traps: &Traps) -> Option<Rc<Traps>> {
        let task = traps.watches_shared_memory().then(|| self.own_task()).flatten()?;
        Some(
            self.with_other_views
                .get_or_insert_with(|| traps.with_other_views(task).into())
                .clone(),
        )
    }

    /// The task of the debugged process, which is only to be read.
    fn own_task(&self) -> Option<Task> {
        let processes = self.replayer.processes();
        let (_, thread) = processes.threads_of(self.process).next()?;
        Some(processes.space_of(thread).host_to_read().task())
    }

    fn advance_from(
        &mut self,
        event: &Event,
        traps: &Traps,
        horizon: u64,
    ) -> Result<Option<StopReason>> {
        if !event.is_stop() {
            // An effect may change the very code that would hold an `int3`, or be part of a call that
            // is caught. So while there are traps, it is played alone, and no thread runs in its batch.
            let is_free = traps.is_empty() && traps.catches.syscalls == Syscalls::None;
            let horizon = if is_free { horizon } else { 0 };
            self.play(traps, horizon, false, &InsertedBreakpoints::default())?;
            return Ok(traps.changed_by(event).map(StopReason::Watchpoint));
        }
        let needs_executor = traps.need_executor() || self.replayer.needs_executor(event);
        let space = self.replayer.unshare_current_space()?;
        let inserted = if needs_executor {
            None
        } else {
            let registers = DebugRegisters::spare(traps, &space.host_to_read().stopped());
            InsertedBreakpoints::new(traps, space, registers)
        };
        let Some(inserted) = inserted else { return self.advance_counted(traps, Leg::default()) };

        let armed =
            DebugRegisters::arm(traps, &inserted.in_registers, &space.host_to_read().stopped())?;
        self.timeline.may_have_seen_int3 |= inserted.changes_memory();
        let claimed = self.play(traps, horizon, true, &inserted);
        // A batch keeps to one address space, so the current one is still the same.
        let (_, space) = self.replayer.processes().current()?;
        armed.disarm(&space.host_to_read().stopped());
        inserted.remove(space)?;
        let Some(claim) = claimed? else { return Ok(None) };
        self.timeline.ran_uncounted();
        let hit = match claim {
            Claim::DebugRegisters(status) => {
                armed.watchpoint_for(status).map(StopReason::Watchpoint)
            }
            Claim::Int3 | Claim::Alarm => None,
        };
        if let (Claim::Int3 | Claim::DebugRegisters(_), None) = (claim, hit) {
            // Where a condition is tested once it is often tested again, so the executor keeps the
            // thread until its next event, or the next checkpoint.
            return match traps.is_conditional(self.ip()?) {
                true => self.advance_counted(traps, Leg::default()),
                false => Ok(Some(StopReason::Breakpoint)),
            };
        }
        // A moment is never partway through an instruction.
        if !self.is_at_repeated_instruction()? {
            return Ok(hit);
        }
        let leg = Leg { budget: Some(1), skip_start: true, ..Leg::default() };
        Ok(hit.or(self.count_now(traps, leg)?.hit))
    }

    /// Runs a leg, and passes the stop event if it gets there.
    pub fn advance_counted(&mut self, traps: &Traps, leg: Leg) -> Result<Option<StopReason>> {
        let counted = self.count(traps, leg)?;
        if !counted.has_arrived() {
            return Ok(counted.hit);
        }
        let entry = self.next_event()?;
        let caught = self.catch_after(traps, &entry.event());
        self.replayer.arrive(counted.outcome.reason)?;
        self.timeline.passed_events(self.replayer.position().index());
        arguments::read(self.replayer, &entry.event())?;
        Ok(counted.hit.or(caught))
    }

    /// Runs a leg, or some of it. The next event is a stop, and stays the next.
    pub fn count(&mut self, traps: &Traps, leg: Leg) -> Result<Counted> {
        self.prepare()?;
        let traps = if self.is_ours() { traps } else { Traps::NONE };
        let viewed = self.add_other_views(traps);
        self.count_now(viewed.as_deref().unwrap_or(traps), leg)
    }

    fn count_now(&mut self, traps: &Traps, leg: Leg) -> Result<Counted> {
        let armed = DebugRegisters::arm(
            traps,
            &[],
            &self.replayer.unshare_current_space()?.host_to_read().stopped(),
        )?;
        let Leg { budget, on_hit, skip_start, goal } = leg;
        let (addresses, conditions) = (traps.breakpoints(), traps.conditions());
        let request = Request {
            budget,
            breakpoints: Breakpoints { addresses, conditions, on_hit, skip_start },
            watchpoints: armed.rest(),
            interrupt: Some(&|| self.alarm.is_ringing()),
            ..Request::default()
        };
        let began = Instant::now();
        let outcome = self.replayer.run_counted(request, goal);
        armed.disarm(&self.replayer.processes().current()?.1.host_to_read().stopped());
        let outcome = outcome?;
        self.timeline.spent(began.elapsed());
        self.timeline.ran_counted(outcome.executed);
        let hit = match outcome.reason {
            Reason::Breakpoint => Some(StopReason::Breakpoint),
            Reason::Watchpoint { slots } => armed.watchpoint_for(slots).map(StopReason::Watchpoint),
            Reason::Access { watchpoint } => {
                Some(StopReason::Watchpoint(armed.best_to_report(armed.rest()[watchpoint])))
            }
            _ => None,
        };
        Ok(Counted { outcome, hit, end: self.now() })
    }

    /// Fails with [`Interrupted`] if the user has asked for that.
    pub fn heed_user(&self) -> Result<()> {
        ensure!(!self.alarm.is_interrupted(), Interrupted);
        Ok(())
    }

    /// Heeds the alarm, and sets it again.
    fn prepare(&mut self) -> Result<()> {
        self.heed_user()?;
        if self.takes_checkpoints && self.timeline.until_checkpoint().is_zero() {
            self.checkpoint()?;
        }
        let deadline = Instant::now() + self.timeline.until_checkpoint();
        self.alarm.deadline.set(self.takes_checkpoints.then_some(deadline));
        Ok(())
    }

    fn play(
        &mut self,
        traps: &Traps,
        horizon: u64,
        is_armed: bool,
        inserted: &InsertedBreakpoints,
    ) -> Result<Option<Claim>> {
        // While shared memory is watched, a change to the mappings is always played alone.
        if self.with_other_views.is_some()
            && (!traps.watches_shared_memory()
                || replay::changes_mappings(&self.next_event()?.event()))
        {
            self.with_other_views = None;
        }
        let patches = self.replayer.processes().current().map(|(_, space)| space.patches().clone());
        let (patches, alarm) = (&patches.unwrap_or_default(), &self.alarm);
        let mut observer =
            TrapObserver { traps, horizon, is_armed, inserted, patches, alarm, claim: None };
        let began = Instant::now();
        let played = arguments::play(self.replayer, &mut observer);
        self.timeline.spent(began.elapsed());
        self.timeline.passed_events(self.replayer.position().index());
        let is_claimed = played? == Played::Claimed;
        Ok(observer.claim.filter(|_| is_claimed))
    }

    fn is_at_repeated_instruction(&self) -> Result<bool> {
        let (thread, space) = self.replayer.processes().current()?;
        let mut code = [0; 15];
        space.host_to_read().memory().peek(thread.registers.ip(), &mut code);
        let instruction = Decoder::new(64, &code, DecoderOptions::NONE).decode();
        let repeats = instruction.has_rep_prefix() || instruction.has_repne_prefix();
        Ok(repeats && instruction.is_string_instruction())
    }
}
