//! What a client needs in order to move the replay on errands of its own, unseen by the user.

use anyhow::Result;
use trace_format::ProcessId;

use super::{Bookmark, Debugger};
use crate::debugger::alarm::Alarm;
use crate::debugger::run::Run;
use crate::debugger::timeline::Moment;
use crate::debugger::traps::Traps;
use crate::debugger::travel;
use crate::trace::Entry;
use crate::trace::census::{Census, Position};

impl Debugger {
    /// During `work`, the client's traps are set aside and no output is repeated.
    pub fn unobserved<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let kept = (std::mem::take(&mut self.traps), std::mem::take(&mut self.echoes));
        self.replayer.output().set_echo(false);
        let result = work(self);
        (self.traps, self.echoes) = kept;
        result
    }

    /// The index of the next event. Unlike event numbers, indices count effects too.
    pub fn event_index(&self) -> u64 {
        self.replayer.position().index()
    }

    /// The events to come, up to any damage.
    pub fn upcoming_events(&self) -> impl Iterator<Item = Entry> {
        self.replayer.position().upcoming()
    }

    /// Unlike [`Self::bookmark`], it keeps every checkpoint, so that going back from it stays cheap.
    /// It holds more memory, and is not for keeping.
    pub fn brief_bookmark(&mut self) -> Result<Bookmark> {
        let bookmark = self.bookmark()?;
        Ok(Bookmark { timeline: self.timeline.ending_as(&bookmark.timeline), ..bookmark })
    }

    /// The debugged process.
    pub fn process(&self) -> ProcessId {
        self.starts.process()
    }

    /// If the process is shown partway through a repeated instruction, goes to just before that.
    pub fn go_to_start_of_instruction(&mut self) -> Result<()> {
        self.leave_partway().map(drop)
    }

    /// Goes to just before the event at an index, and debugs a process that is alive there. Traps
    /// are removed. After an error, only a bookmark or another jump makes the replay usable again.
    pub fn visit(
        &mut self,
        census: &mut Census,
        goal: Position,
        interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<()> {
        self.leave_partway()?;
        (self.traps, self.last_stop) = (Traps::default(), None);
        self.starts.subject.process = goal.process;
        let program = |index| census.processes.get(&goal.process).map(|it| it.program_start(index));
        let is_ahead = self.starts.subject.has_timeline()
            && self.timeline.now() <= Moment::at(goal.index)
            && program(self.timeline.start().index) == program(goal.index);
        if !is_ahead {
            census.position = Some(goal);
            return self.go_to_position(census, interrupted);
        }
        let (_pinned, alarm) = (self.replayer.pin(), Alarm::new(interrupted)?);
        let mut run = Run::new(&mut self.replayer, &mut self.timeline, goal.process, alarm);
        // A snapshot on the way is such a checkpoint.
        if run.timeline().checkpoint_before(Moment::at(goal.index + 1)) > run.now() {
            run.rewind(Moment::at(goal.index))?;
        }
        travel::run_to_event(&mut run, goal.index)
    }
}
