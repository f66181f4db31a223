//! The two ways of running forward a little: natively, and under the counting executor.

use std::io;
use std::time::Instant;

use anyhow::{Result, ensure};
use iced_x86::{Decoder, DecoderOptions};
use linux_raw_sys::general::{SI_KERNEL, TRAP_HWBKPT};
use trace_format::{Addr, Event, ProcessId, Registers};

use super::alarm::{Alarm, Interrupted};
use super::timeline::{Moment, Timeline};
use super::traps::{Armed, Planted, Traps};
use super::{Stop, StopReason};
use crate::executor::{Breakpoints, OnHit, Outcome, Reason, Request};
use crate::points::Search;
use crate::replay::{Observer, Patches, Played, Replayer};
use crate::trace::Entry;
use crate::tracee::{self, Signal, Stopped, Task, Waited};

/// One request of the debugger, while it is carried out.
pub struct Run<'a> {
    pub replayer: &'a mut Replayer,
    pub timeline: &'a mut Timeline,
    pub process: ProcessId,
    pub alarm: Alarm<'a>,
    /// Whether checkpoints are taken as time passes.
    pub takes_checkpoints: bool,
}

/// How far to run under the executor. The default runs to the end of the stretch.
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

impl Run<'_> {
    pub fn now(&self) -> Moment {
        self.timeline.now()
    }

    /// Whether the next event belongs to the debugged process.
    pub fn is_ours(&self) -> bool {
        self.replayer.thread().is_ok_and(|thread| thread.process.id == self.process)
    }

    /// The current thread's next instruction.
    pub fn ip(&mut self) -> Result<Addr> {
        let (thread, space) = self.replayer.current()?;
        Ok(space.patches.origin(thread.registers.ip()))
    }

    pub fn stop(&self, reason: StopReason) -> Stop {
        Stop { thread: self.replayer.state.current, reason }
    }

    pub fn next_event(&mut self) -> Result<Entry> {
        self.replayer.peek()?.ok_or_else(|| anyhow::anyhow!("ran past the end of the trace"))
    }

    pub fn checkpoint(&mut self) -> Result<()> {
        self.timeline.checkpoint(self.replayer)
    }

    /// Makes some progress towards the event at `horizon`, as fast as the traps allow.
    ///
    /// A hit by an effect comes back after that effect; it is then the only event that was played.
    /// A change that another process or a write to a file makes is seen only by its result.
    pub fn advance(&mut self, traps: &Traps, horizon: u64) -> Result<Option<StopReason>> {
        self.prepare()?;
        let entry = self.next_event()?;
        let event = entry.event();
        if self.is_ours()
            && !matches!(event, Event::ObjectWrite { .. } | Event::ObjectResize { .. })
        {
            return self.advance_from(&event, traps, horizon);
        }
        let before = self.own_task().map_or(Vec::new(), |task| traps.values(task));
        self.advance_from(&event, Traps::NONE, horizon)?;
        let changed = self.own_task().and_then(|task| traps.changed_since(&before, task));
        Ok(changed.map(StopReason::Watchpoint))
    }

    /// The debugged process's, for looking only.
    fn own_task(&self) -> Option<Task> {
        let state = &self.replayer.state;
        let (_, thread) = state.threads_of(self.process).next()?;
        Some(state.spaces[&thread.space].view().task())
    }

    fn advance_from(
        &mut self,
        event: &Event,
        traps: &Traps,
        horizon: u64,
    ) -> Result<Option<StopReason>> {
        if !event.is_stop() {
            // It may change the very code that would hold an `int3`, so no thread runs after it.
            let horizon = if traps.is_empty() { horizon } else { 0 };
            self.play(traps, horizon, None, &Planted::default())?;
            return Ok(traps.changed_by(event).map(StopReason::Watchpoint));
        }
        let needs_executor = traps.need_executor() || self.replayer.needs_executor(event)?;
        let (_, space) = self.replayer.current()?;
        space.host()?;
        let planted = if needs_executor { None } else { Planted::new(&traps.breakpoints, space) };
        let Some(planted) = planted else { return self.advance_counted(traps, Leg::default()) };

        let armed = Armed::new(traps, &space.view().stopped())?;
        let space = self.replayer.thread()?.space;
        let claimed = self.play(traps, horizon, Some(&armed), &planted);
        armed.disarm(&self.replayer.state.spaces[&space].view().stopped());
        planted.remove(&self.replayer.state.spaces[&space])?;
        let Some(claim) = claimed? else { return Ok(None) };
        self.timeline.ran_uncounted();
        let hit = match claim {
            Claim::Watchpoint(status) => armed.culprit(status).map(StopReason::Watchpoint),
            Claim::Breakpoint | Claim::Alarm => None,
        };
        if let Claim::Breakpoint = claim {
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
        if counted.has_arrived() {
            self.replayer.arrive(counted.outcome.reason)?;
            self.timeline.passed_events(self.replayer.state.index);
        }
        Ok(counted.hit)
    }

    /// Runs a leg, or some of it. The next event is a stop, and stays the next.
    pub fn count(&mut self, traps: &Traps, leg: Leg) -> Result<Counted> {
        self.prepare()?;
        self.count_now(if self.is_ours() { traps } else { Traps::NONE }, leg)
    }

    fn count_now(&mut self, traps: &Traps, leg: Leg) -> Result<Counted> {
        let armed = Armed::new(traps, &self.replayer.current()?.1.host()?.stopped())?;
        let Leg { budget, on_hit, skip_start, goal } = leg;
        let (addresses, conditions) = (&traps.breakpoints, &traps.conditions);
        let request = Request {
            budget,
            breakpoints: Breakpoints { addresses, conditions, on_hit, skip_start },
            watchpoints: armed.rest(),
            interrupt: Some(&|| self.alarm.is_ringing()),
            ..Request::default()
        };
        let began = Instant::now();
        let outcome = self.replayer.run_counted(request, goal);
        armed.disarm(&self.replayer.current()?.1.view().stopped());
        let outcome = outcome?;
        self.timeline.spent(began.elapsed());
        self.timeline.ran_counted(outcome.executed);
        let hit = match outcome.reason {
            Reason::Breakpoint => Some(StopReason::Breakpoint),
            Reason::Watchpoint { slots } => armed.culprit(slots).map(StopReason::Watchpoint),
            Reason::Access { watchpoint } => {
                Some(StopReason::Watchpoint(armed.most_telling(armed.rest()[watchpoint])))
            }
            _ => None,
        };
        Ok(Counted { outcome, hit, end: self.now() })
    }

    /// Heeds the alarm, and sets it again.
    fn prepare(&mut self) -> Result<()> {
        ensure!(!self.alarm.is_interrupted(), Interrupted);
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
        armed: Option<&Armed>,
        planted: &Planted,
    ) -> Result<Option<Claim>> {
        let patches = self.replayer.current().map(|(_, space)| space.patches.clone());
        let (patches, alarm) = (&patches.unwrap_or_default(), &self.alarm);
        let mut lookout = Lookout { traps, horizon, armed, planted, patches, alarm, claim: None };
        let began = Instant::now();
        let played = self.replayer.play(&mut lookout);
        self.timeline.spent(began.elapsed());
        self.timeline.passed_events(self.replayer.state.index);
        let is_claimed = played? == Played::Claimed;
        Ok(lookout.claim.filter(|_| is_claimed))
    }

    fn is_at_repeated_instruction(&mut self) -> Result<bool> {
        let (thread, space) = self.replayer.current()?;
        let mut code = [0; 15];
        space.view().memory.peek(thread.registers.ip(), &mut code);
        let instruction = Decoder::new(64, &code, DecoderOptions::NONE).decode();
        let repeats = instruction.has_rep_prefix() || instruction.has_repne_prefix();
        Ok(repeats && instruction.is_string_instruction())
    }
}

#[derive(Clone, Copy)]
enum Claim {
    Breakpoint,
    Watchpoint(u8),
    Alarm,
}

/// Watches over native running.
struct Lookout<'a, 'b> {
    traps: &'a Traps,
    horizon: u64,
    armed: Option<&'a Armed<'a>>,
    planted: &'a Planted,
    patches: &'a Patches,
    alarm: &'a Alarm<'b>,
    claim: Option<Claim>,
}

impl Observer for Lookout<'_, '_> {
    fn may_batch(&self, index: u64, event: &Event) -> bool {
        index < self.horizon && !self.traps.are_touched_by(event)
    }

    fn wait(&mut self, task: Task) -> io::Result<Waited> {
        self.alarm.wait(task)
    }

    fn claims(
        &mut self,
        task: &Stopped,
        stop: tracee::Stop,
        at: &mut Registers,
    ) -> io::Result<bool> {
        self.claim = match stop {
            tracee::Stop::Interrupted if self.alarm.is_ringing() => {
                self.patches.stands_for_program(at.ip()).then_some(Claim::Alarm)
            }
            tracee::Stop::Signal(Signal::SIGTRAP) => {
                match (task.signal_info()?.code() as u32, self.armed) {
                    (SI_KERNEL, _) if self.planted.is_at(at.ip() - 1) => {
                        at.rip -= 1;
                        Some(Claim::Breakpoint)
                    }
                    (TRAP_HWBKPT, Some(_)) => Some(Claim::Watchpoint(Armed::status(task)?)),
                    _ => None,
                }
            }
            _ => None,
        };
        Ok(self.claim.is_some())
    }
}
