//! Going backward: re-runs what lies between checkpoints, the latest part first, to find the last hit.

use anyhow::{Result, ensure};
use rrpage::layout::ENTRY;
use trace_format::{Event, ThreadId};

use super::run::{Leg, Run};
use super::timeline::Moment;
use super::traps::Traps;
use super::travel::{Seen, UNREPEATABLE};
use super::{Motion, Stop, StopReason};
use crate::executor::OnHit;

/// A hit costs ptrace stops. After this many, a scan skips half of what remains, and comes back to
/// that half only if the rest has no hit.
pub const PATIENCE: u32 = 8;

/// The last hit that a scan saw.
#[derive(Clone, Copy)]
enum Found {
    At(Moment, StopReason),
    /// Somewhere in the stretch that ends in this event.
    InStretch(u64),
    /// By this event, or by another process from this event on.
    Effect(u64, StopReason),
}

impl Run<'_> {
    pub fn backward(&mut self, traps: &Traps, motion: Motion) -> Result<Stop> {
        let reason = match motion {
            Motion::Step(thread) => return self.step_back(traps, thread),
            Motion::Continue if traps.is_empty() => None,
            Motion::Continue => self.search(traps, self.timeline.start())?,
        };
        if reason.is_none() {
            self.rewind(self.timeline.start())?;
        }
        Ok(self.stop(reason.unwrap_or(StopReason::Start)))
    }

    fn step_back(&mut self, traps: &Traps, thread: ThreadId) -> Result<Stop> {
        let from = self.replayer.state.registers(thread).map(|registers| registers.ip());
        loop {
            let is_running = self.replayer.state.current == thread;
            if is_running && !self.measure()?.is_between_events() {
                let hit = self.undo_instruction(traps)?;
                return Ok(self.stop(hit.unwrap_or(StopReason::Step)));
            }
            let last_stop = self.replayer.state.threads.get(&thread).and_then(|it| it.last_stop);
            let Some(index) = last_stop else {
                return Ok(Stop { thread, reason: StopReason::Start });
            };
            if !traps.is_empty()
                && let Some(reason) = self.search(traps, Moment::at(index + 1))?
            {
                return Ok(self.stop(reason));
            }
            self.go_to_end_of(index)?;
            let has_moved = match self.next_event()?.event() {
                Event::Point(_) => false,
                Event::Fault { .. } => Some(self.ip()?) != from,
                _ => self.ip()? != ENTRY,
            };
            if has_moved {
                return Ok(self.stop(StopReason::Step));
            }
        }
    }

    /// Goes back one instruction, and tells of a watchpoint that it sets off.
    fn undo_instruction(&mut self, traps: &Traps) -> Result<Option<StopReason>> {
        self.go_back_one()?;
        if traps.watchpoints.is_empty() {
            return Ok(None);
        }
        let before = self.now();
        let hit =
            self.count(traps, Leg { budget: Some(1), skip_start: true, ..Leg::default() })?.hit;
        self.go_to(before)?;
        Ok(hit)
    }

    /// Goes back to the last hit from `floor` on, which is between events. If there is none, it ends
    /// up no earlier than `floor`.
    fn search(&mut self, traps: &Traps, floor: Moment) -> Result<Option<StopReason>> {
        loop {
            match self.measure_with(traps)? {
                Seen::Unknown => {}
                Seen::NothingSince(moment) => {
                    self.rewind(moment)?;
                    continue;
                }
                Seen::LastHit(moment, reason) => return self.go_to(moment).map(|()| Some(reason)),
            }
            let end = self.now();
            if end <= floor {
                return Ok(None);
            }
            self.rewind(self.timeline.checkpoint_before(end))?;
            if self.now() < floor {
                self.go_to(floor)?;
            }
            match self.scan(traps, end)? {
                None => self.rewind(self.timeline.checkpoint_before(end))?,
                Some(Found::At(moment, reason)) => {
                    return self.go_to(moment).map(|()| Some(reason));
                }
                Some(Found::Effect(index, reason)) => {
                    return self.go_before_effect(index).map(|()| Some(reason));
                }
                Some(Found::InStretch(index)) => {
                    self.go_to_end_of(index)?;
                    if !self.ends_at_point()? && self.is_at_breakpoint(traps)? {
                        return Ok(Some(StopReason::Breakpoint));
                    }
                }
            }
        }
    }

    fn is_at_breakpoint(&mut self, traps: &Traps) -> Result<bool> {
        let (ip, before) = (self.ip()?, self.now());
        if !traps.is_conditional(ip) {
            return Ok(traps.breakpoints.contains(&ip));
        }
        let hit = self.count(traps, Leg { budget: Some(1), ..Leg::default() })?.hit;
        if self.now() != before {
            self.go_to(before)?;
        }
        Ok(hit == Some(StopReason::Breakpoint))
    }

    /// Goes to the syscall that had an effect, unless other threads have run since that.
    fn go_before_effect(&mut self, index: u64) -> Result<()> {
        self.go_to(Moment::at(index))?;
        let threads = self.replayer.state.threads_of(self.process);
        let latest = threads.filter_map(|(_, thread)| thread.last_stop).max();
        match self.replayer.thread()?.last_stop {
            Some(own) if Some(own) == latest => self.go_to_end_of(own),
            _ => Ok(()),
        }
    }

    /// Runs from a checkpoint to `end`. Returns the last hit since what is then the latest checkpoint.
    fn scan(&mut self, traps: &Traps, end: Moment) -> Result<Option<Found>> {
        self.takes_checkpoints = false;
        let found = self
            .scan_events(traps, end.index)
            .and_then(|found| self.scan_instructions(traps, end.count, found));
        self.takes_checkpoints = true;
        found
    }

    fn scan_events(&mut self, traps: &Traps, end: u64) -> Result<Option<Found>> {
        let (mut found, mut hits) = (None, 0);
        while self.now().index < end {
            let (before, is_stop) = (self.now().index, self.next_event()?.event().is_stop());
            let is_ours = self.is_ours();
            let Some(reason) = self.advance(traps, end)? else { continue };
            if is_stop && is_ours {
                found = Some(Found::InStretch(self.now().index));
                self.run_to_event(self.now().index + 1)?;
            } else {
                found = Some(Found::Effect(before, reason));
            }
            hits += 1;
            let middle = self.now().index.midpoint(end);
            if hits >= PATIENCE && middle > self.now().index {
                self.run_to_event(middle)?;
                self.checkpoint()?;
                (found, hits) = (None, 0);
            }
        }
        Ok(found)
    }

    fn scan_instructions(
        &mut self,
        traps: &Traps,
        end: u64,
        mut found: Option<Found>,
    ) -> Result<Option<Found>> {
        let mut hits = 0;
        while self.now().count < end && self.is_ours() {
            let budget = Some(end - self.now().count);
            let leg = Leg { budget, on_hit: OnHit::Note, ..Leg::default() };
            let counted = self.count(traps, leg)?;
            ensure!(!counted.has_arrived(), UNREPEATABLE);
            found =
                counted.latest_hit().map(|(moment, reason)| Found::At(moment, reason)).or(found);
            hits += u32::from(counted.hit.is_some());
            let middle = self.now().count.midpoint(end);
            if hits >= PATIENCE && middle > self.now().count {
                self.run_to_count(middle)?;
                self.checkpoint()?;
                (found, hits) = (None, 0);
            }
        }
        Ok(found)
    }
}
