//! Going straight to a place: the start, an event, the end or a bookmark. Nothing is hit on the way,
//! no output is repeated, and breakpoints and watchpoints are gone afterwards.

use anyhow::{Context, Result};

use super::alarm::Alarm;
use super::run::Run;
use super::start::{self, Origin};
use super::timeline::{Moment, Timeline};
use super::traps::Traps;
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
        (self.traps, self.is_at_signal) = (Traps::default(), bookmark.is_at_signal);
        self.timeline.rewind(&mut self.replayer, bookmark.timeline.now())
    }

    /// Goes back to the first instruction that is debugged.
    pub fn restart(&mut self) -> Result<()> {
        self.replayer.restore(&self.beginning)?;
        (self.traps, self.is_at_signal) = (Traps::default(), false);
        self.timeline.start_again(&self.replayer)
    }

    /// Goes to just after an event, or to the process's start if that is later. Nothing moves if
    /// there is no such event in the process's life.
    pub fn go_to_event(&mut self, event: u64) -> Result<()> {
        let mut census = Census::take(&self.trace, Some(event));
        options::locate(&mut census, event)?;
        options::check_alive(&census, self.origin.process)?;
        // The process may not even exist where a failure leaves the replay.
        self.go_to_position(&census).or_else(|error| self.restart().and(Err(error)))
    }

    /// Goes to the event that a census looked for.
    pub(super) fn go_to_position(&mut self, census: &Census) -> Result<()> {
        let _pinned = self.replayer.pin();
        let (process, index) = (self.origin.process, census.position.map_or(0, |it| it.index));
        let life = census.processes.get(&process).context("the trace has lost the process")?;
        let program = life.program_start(index);
        (self.traps, self.is_at_signal) = (Traps::default(), false);
        if program != life.program_start(self.timeline.start().index) {
            let is_earlier = program < self.origin.index;
            self.replayer.restore(if is_earlier { &self.trace_start } else { &self.beginning })?;
            if is_earlier || program >= self.replayer.state.index {
                start::play_past(&mut self.replayer, Origin { process, index: program })?;
            }
            self.timeline.start_again(&self.replayer)?;
        }
        let (replayer, timeline, never) = (&mut self.replayer, &mut self.timeline, &mut || false);
        let alarm = Alarm::new(never)?;
        let mut run = Run { replayer, timeline, process, alarm, takes_checkpoints: true };
        run.rewind(Moment::at(index))?;
        run.run_to_event(index)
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
