//! Goes straight to the start or to an event. Nothing is hit on the way, and no output is repeated.
//!
//! A timeline covers only one program of the debugged process, and begins again at each `exec`. To
//! reach an event of another program, the replay starts over from one of the two checkpoints that
//! are kept here for good, and a new timeline starts at that program.
//!
//! Another process can become the debugged one at any moment. The timeline is then moved to the start
//! of that process's program, but only once someone goes backward, since that takes a replay.

use anyhow::{Context, Result};
use trace_format::ProcessId;

use super::alarm::{Alarm, Interrupted};
use super::run::Run;
use super::start::{self, Origin};
use super::timeline::{Moment, Timeline};
use super::travel;
use crate::replay::{Checkpoint, Replayer};
use crate::trace::census::Census;

/// The debugged process.
#[derive(Clone, Copy)]
pub struct Subject {
    pub process: ProcessId,
    /// The process at whose present program the timeline starts, if it is still known to.
    timeline_is_of: Option<ProcessId>,
}

impl Subject {
    fn new(process: ProcessId) -> Self {
        Self { process, timeline_is_of: Some(process) }
    }

    pub fn has_timeline(self) -> bool {
        self.timeline_is_of == Some(self.process)
    }

    /// While another process is debugged, the timeline's own may pass an `exec` unnoticed.
    pub fn note_motion(&mut self) {
        self.timeline_is_of = self.timeline_is_of.filter(|_| self.has_timeline());
    }

    pub fn note_new_timeline(&mut self) {
        *self = Self::new(self.process);
    }
}

pub struct StartingPoints {
    origin: Origin,
    /// The replay before its first event.
    trace_start: Checkpoint,
    /// The replay at the first instruction after the origin, and the index of its next event.
    beginning: (Checkpoint, u64),
    pub subject: Subject,
}

impl StartingPoints {
    /// Plays a new replayer to the first instruction after `origin`.
    pub fn reach(replayer: &mut Replayer, origin: Origin) -> Result<Self> {
        let trace_start = replayer.checkpoint()?;
        start::play_to(replayer, origin, &Alarm::new(&mut || false)?)?;
        let beginning = (replayer.checkpoint()?, replayer.position().index());
        Ok(Self { origin, trace_start, beginning, subject: Subject::new(origin.process) })
    }

    /// The debugged process.
    pub fn process(&self) -> ProcessId {
        self.subject.process
    }

    /// Goes back to the first instruction after the origin, and so to the origin's process.
    pub fn restart(&mut self, replayer: &mut Replayer, timeline: &mut Timeline) -> Result<()> {
        self.subject = Subject::new(self.origin.process);
        replayer.restore(&self.beginning.0)?;
        timeline.start_again(replayer)
    }

    /// Makes the timeline start at the debugged process's present program, which began with the
    /// event at `program`. Returns false if that program has yet to run.
    pub fn move_timeline(
        &mut self,
        replayer: &mut Replayer,
        timeline: &mut Timeline,
        program: u64,
        alarm: &Alarm,
    ) -> Result<bool> {
        let present = replayer.checkpoint()?;
        let first = self
            .play_to_program(replayer, timeline, program, alarm)
            .and_then(|()| Ok((replayer.position().index(), replayer.checkpoint()?)));
        replayer.restore(&present)?;
        let (index, state) = first?;
        let has_run = index <= timeline.now().index;
        if has_run {
            timeline.begin_at(index, state);
            self.subject.note_new_timeline();
        }
        Ok(has_run)
    }

    /// Goes to the first instruction of the debugged process's program that began with the event at
    /// `program`. After an error, the replayer has to be restored.
    fn play_to_program(
        &self,
        replayer: &mut Replayer,
        timeline: &Timeline,
        program: u64,
        alarm: &Alarm,
    ) -> Result<()> {
        let ((beginning, first_index), process) = (&self.beginning, self.process());
        if process == self.origin.process && (self.origin.index..*first_index).contains(&program) {
            return replayer.restore(beginning);
        }
        let kept = if program < *first_index { &self.trace_start } else { beginning };
        replayer.restore(timeline.state_before(program).unwrap_or(kept))?;
        start::play_to(replayer, Origin { process, index: program }, alarm)
    }

    /// Goes to the event that a census looked for.
    pub fn go_to_position(
        &mut self,
        replayer: &mut Replayer,
        timeline: &mut Timeline,
        census: &Census,
        interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<()> {
        let (_pinned, alarm) = (replayer.pin(), Alarm::new(interrupted)?);
        let (process, index) = (self.process(), census.position.map_or(0, |it| it.index));
        let life = census.processes.get(&process).context("the trace has lost the process")?;
        let program = life.program_start(index);
        // The census may end before the timeline starts.
        let start = timeline.start().index;
        if !self.subject.has_timeline()
            || program != life.program_start(start)
            || census.end < start
        {
            let present = replayer.checkpoint()?;
            if let Err(error) = self.play_to_program(replayer, timeline, program, &alarm) {
                // The process may not even exist where that leaves the replay.
                return replayer.restore(&present).and(Err(error));
            }
            timeline.start_again(replayer)?;
            self.subject.note_new_timeline();
        }
        let mut run = Run::new(replayer, timeline, process, alarm);
        run.rewind(Moment::at(index))?;
        let reached = match run.timeline().has_snapshots() {
            true => run.with_sparse_checkpoints(|run| travel::run_to_event(run, index)),
            false => travel::run_to_event(&mut run, index),
        };
        run.tidy_timeline();
        let Err(error) = reached else { return Ok(()) };
        run.begin_tidying_up();
        if error.is::<Interrupted>() {
            return travel::leave_rrpage(&mut run).and(Err(error));
        }
        run.rewind(run.timeline().start()).and(Err(error))
    }
}
