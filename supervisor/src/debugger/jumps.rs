//! Going straight to a place: the start, an event, the end or a bookmark. Nothing is hit on the way,
//! and no output is repeated.

use anyhow::{Context, Result, ensure};

use super::alarm::{Alarm, Interrupted};
use super::run::Run;
use super::start::{self, Origin};
use super::timeline::{Moment, Timeline};
use super::{Debugger, Direction, Motion, StopReason, options};
use crate::trace::Damaged;
use crate::trace::census::Census;

/// A moment that the user can return to, from anywhere and any number of times.
pub struct Bookmark {
    timeline: Timeline,
    is_at_signal: bool,
}

impl Debugger {
    pub fn bookmark(&self) -> Result<Bookmark> {
        let timeline = self.timeline.excerpt(&self.replayer)?;
        Ok(Bookmark { timeline, is_at_signal: self.is_at_signal })
    }

    pub fn go_to_bookmark(&mut self, bookmark: &Bookmark) -> Result<()> {
        self.timeline = bookmark.timeline.clone();
        self.is_at_signal = bookmark.is_at_signal;
        self.timeline.rewind(&mut self.replayer, bookmark.timeline.now())
    }

    /// Goes back to the first instruction that is debugged.
    pub fn restart(&mut self) -> Result<()> {
        self.replayer.restore(&self.beginning)?;
        self.is_at_signal = false;
        self.timeline.start_again(&self.replayer)
    }

    /// Goes to just after an event, or to the process's start if that is later. Nothing moves if
    /// there is no such event in the process's life. After [`Interrupted`], the process is somewhere
    /// on the way, and another call goes on from there.
    pub fn go_to_event(&mut self, event: u64, interrupted: &mut dyn FnMut() -> bool) -> Result<()> {
        let alarm = Alarm::new(interrupted)?;
        let mut census = Census::take_until(&self.trace, Some(event), &|| alarm.is_interrupted());
        ensure!(!alarm.is_interrupted(), Interrupted);
        options::locate(&mut census, event)?;
        options::check_alive(&census, self.origin.process)?;
        drop(alarm);
        self.go_to_position(&census, interrupted)
    }

    /// Goes to the event that a census looked for.
    pub(super) fn go_to_position(
        &mut self,
        census: &Census,
        interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<()> {
        let (_pinned, alarm) = (self.replayer.pin(), Alarm::new(interrupted)?);
        let (process, index) = (self.origin.process, census.position.map_or(0, |it| it.index));
        let life = census.processes.get(&process).context("the trace has lost the process")?;
        let program = life.program_start(index);
        self.is_at_signal = false;
        if program != life.program_start(self.timeline.start().index) {
            let is_earlier = program < self.origin.index;
            self.replayer.restore(if is_earlier { &self.trace_start } else { &self.beginning })?;
            let origin = Origin { process, index: program };
            if (is_earlier || program >= self.replayer.state.index)
                && let Err(error) = start::play_to(&mut self.replayer, origin, &alarm)
            {
                // The process may not even exist where that leaves the replay.
                return self.restart().and(Err(error));
            }
            self.timeline.start_again(&self.replayer)?;
        }
        let (replayer, timeline) = (&mut self.replayer, &mut self.timeline);
        let mut run = Run { replayer, timeline, process, alarm, takes_checkpoints: true };
        run.rewind(Moment::at(index))?;
        let reached = run.run_to_event(index);
        run.timeline.tidy(run.replayer);
        let Err(error) = reached else { return Ok(()) };
        run.alarm.ignore_user();
        if error.is::<Interrupted>() {
            return run.leave_rrpage().and(Err(error));
        }
        drop(run);
        self.restart().and(Err(error))
    }

    /// Damage is an end too. Going forward from there reports it.
    pub(super) fn go_to_end(&mut self) -> Result<()> {
        loop {
            match self.resume(Direction::Forward, Motion::Continue, &mut || false) {
                Ok(stop) if !matches!(stop.reason, StopReason::End { .. }) => {}
                Err(error) if !error.is::<Damaged>() => return Err(error),
                _ => return Ok(()),
            }
        }
    }
}
