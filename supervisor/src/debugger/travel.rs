//! Reaching an earlier moment: restore a checkpoint, and run forward with no traps.

use anyhow::{Result, ensure};
use rrpage::layout::ENTRY;
use trace_format::Event;

use super::StopReason;
use super::backward::PATIENCE;
use super::run::{Leg, Run};
use super::timeline::Moment;
use super::traps::Traps;
use crate::executor::{OnHit, Reason};
use crate::tracee::Signal;

/// One step back is usually followed by more. So a journey leaves a checkpoint each time that this
/// share of it remains, until only a few events or instructions do.
const SHARE: u64 = 32;
const FEW_EVENTS: u64 = 32;
const FEW_INSTRUCTIONS: u64 = 128;

/// What a re-run up to the present showed of the traps.
pub enum Seen {
    Unknown,
    /// That moment has a checkpoint.
    NothingSince(Moment),
    LastHit(Moment, StopReason),
}

/// Where to leave the next checkpoint on the way between two counts.
fn waypoint(from: u64, to: u64, few: u64) -> Option<u64> {
    let distance = to.saturating_sub(from);
    (distance > 2 * few).then(|| to - few.max(distance / SHARE))
}

impl Run<'_> {
    pub fn rewind(&mut self, moment: Moment) -> Result<()> {
        self.timeline.rewind(self.replayer, moment)
    }

    /// Goes back to a moment that is measured from the checkpoint before it.
    pub fn go_to(&mut self, goal: Moment) -> Result<()> {
        self.rewind(goal)?;
        self.approach_event(goal.index)?;
        while let Some(count) = waypoint(self.now().count, goal.count, FEW_INSTRUCTIONS) {
            self.run_to_count(count)?;
            self.checkpoint()?;
        }
        self.run_to_count(goal.count)
    }

    /// Goes back to the last moment of the stretch that ends in the event at `index`: its thread is
    /// at the instruction that makes the call or faults, or at the point.
    pub fn go_to_end_of(&mut self, index: u64) -> Result<()> {
        self.rewind(self.timeline.checkpoint_before(Moment::at(index + 1)))?;
        self.approach_event(index)?;
        loop {
            let counted = self.count(Traps::NONE, Leg::default())?;
            if counted.outcome.reason == Reason::Fault(Signal::SIGTRAP) {
                // Unlike a fault, a trap comes after its instruction.
                return self.go_to(self.now().with_count(self.now().count.saturating_sub(1)));
            } else if counted.has_arrived() {
                return Ok(());
            }
        }
    }

    /// Takes back a jump to `rrpage`, since that is no place for the user to find a thread.
    pub fn leave_rrpage(&mut self) -> Result<()> {
        if self.is_ours() && self.ip()? == ENTRY { self.go_back_one() } else { Ok(()) }
    }

    /// Undoes the last instruction of a stretch that is under way.
    pub fn go_back_one(&mut self) -> Result<()> {
        let now = self.measure()?;
        self.go_to(now.with_count(now.count.saturating_sub(1)))
    }

    /// Gives the present moment a count from the checkpoint before it. Where native running has lost
    /// that, a re-run finds the moment by its state.
    pub fn measure(&mut self) -> Result<Moment> {
        self.measure_with(Traps::NONE)?;
        Ok(self.now())
    }

    /// The same, and if that takes a re-run, it looks out for `traps` on the way.
    pub fn measure_with(&mut self, mut traps: &Traps) -> Result<Seen> {
        let now = self.now();
        let earlier = self.timeline.checkpoint_before(now);
        if now.is_measured_from(earlier) {
            return Ok(Seen::Unknown);
        }
        let mut search = self.replayer.name_state()?;
        self.rewind(earlier)?;
        self.approach_event(now.index)?;
        let from = self.now();
        self.timeline.keep_checkpoint_for(from);
        let (mut seen, mut stops) = (Seen::NothingSince(from), 0);
        loop {
            let leg = Leg { goal: Some(&mut search), on_hit: OnHit::Note, ..Leg::default() };
            let counted = self.count(traps, leg)?;
            if let Some((moment, reason)) = counted.latest_hit() {
                self.timeline.keep_checkpoint_for(moment);
                seen = Seen::LastHit(moment, reason);
            }
            stops += u32::from(counted.hit.is_some());
            if stops >= PATIENCE {
                (traps, seen) = (Traps::NONE, Seen::Unknown);
            }
            if counted.has_arrived() {
                ensure!(counted.outcome.reason == Reason::Probe, UNREPEATABLE);
                break;
            }
        }
        if self.now() == from {
            // That checkpoint may have an anchor of its own.
            return self.measure_with(traps);
        }
        Ok(seen)
    }

    fn approach_event(&mut self, index: u64) -> Result<()> {
        if self.now().index == index {
            return Ok(());
        }
        while let Some(nearer) = waypoint(self.now().index, index, FEW_EVENTS) {
            self.run_to_event(nearer)?;
            self.checkpoint()?;
        }
        self.run_to_event(index)?;
        self.checkpoint()
    }

    /// Runs until the event at `index` is the next.
    pub fn run_to_event(&mut self, index: u64) -> Result<()> {
        while self.now().index < index {
            self.advance(Traps::NONE, index)?;
        }
        Ok(())
    }

    pub fn run_to_count(&mut self, count: u64) -> Result<()> {
        while self.now().count < count {
            let leg = Leg { budget: Some(count - self.now().count), ..Leg::default() };
            ensure!(!self.count(Traps::NONE, leg)?.has_arrived(), UNREPEATABLE);
        }
        Ok(())
    }

    /// Whether the present stretch ends by preemption, with no instruction of its own.
    pub fn ends_at_point(&mut self) -> Result<bool> {
        Ok(matches!(self.next_event()?.event(), Event::Point(_)))
    }
}

pub const UNREPEATABLE: &str = "a re-run of the program did not pass through the same moments: it \
    may use an instruction that cannot be replayed, such as `rdrand`, or read its own breakpoints";
