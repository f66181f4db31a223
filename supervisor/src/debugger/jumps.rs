//! Goes straight to the start or to an event. Nothing is hit on the way, and no output is repeated.
//!
//! A timeline covers only one program of the debugged process, and begins again at each `exec`. To
//! reach an event of another program, the replay starts over from one of the two checkpoints that
//! are kept here for good, and a new timeline starts at that program.

use anyhow::{Context, Result};
use trace_format::ProcessId;

use super::alarm::{Alarm, Interrupted};
use super::run::Run;
use super::start::{self, Origin};
use super::timeline::{Moment, Timeline};
use super::travel;
use crate::replay::{Checkpoint, Replayer};
use crate::trace::census::Census;

pub struct StartingPoints {
    origin: Origin,
    /// The replay before its first event.
    trace_start: Checkpoint,
    /// The replay at the first instruction after the origin.
    beginning: Checkpoint,
}

impl StartingPoints {
    /// Plays a new replayer to the first instruction after `origin`.
    pub fn reach(replayer: &mut Replayer, origin: Origin) -> Result<Self> {
        let trace_start = replayer.checkpoint()?;
        start::play_to(replayer, origin, &Alarm::new(&mut || false)?)?;
        Ok(Self { origin, trace_start, beginning: replayer.checkpoint()? })
    }

    /// The debugged process.
    pub fn process(&self) -> ProcessId {
        self.origin.process
    }

    /// Goes back to the first instruction after the origin.
    pub fn restart(&self, replayer: &mut Replayer, timeline: &mut Timeline) -> Result<()> {
        replayer.restore(&self.beginning)?;
        timeline.start_again(replayer)
    }

    /// Goes to the event that a census looked for.
    pub fn go_to_position(
        &self,
        replayer: &mut Replayer,
        timeline: &mut Timeline,
        census: &Census,
        interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<()> {
        let (_pinned, alarm) = (replayer.pin(), Alarm::new(interrupted)?);
        let (process, index) = (self.origin.process, census.position.map_or(0, |it| it.index));
        let life = census.processes.get(&process).context("the trace has lost the process")?;
        let program = life.program_start(index);
        if program != life.program_start(timeline.start().index) {
            let is_earlier = program < self.origin.index;
            replayer.restore(if is_earlier { &self.trace_start } else { &self.beginning })?;
            let origin = Origin { process, index: program };
            if (is_earlier || program >= replayer.position().index())
                && let Err(error) = start::play_to(replayer, origin, &alarm)
            {
                // The process may not even exist where that leaves the replay.
                return self.restart(replayer, timeline).and(Err(error));
            }
            timeline.start_again(replayer)?;
        }
        let mut run = Run::new(replayer, timeline, process, alarm);
        run.rewind(Moment::at(index))?;
        let reached = travel::run_to_event(&mut run, index);
        run.tidy_timeline();
        let Err(error) = reached else { return Ok(()) };
        run.begin_tidying_up();
        if error.is::<Interrupted>() {
            return travel::leave_rrpage(&mut run).and(Err(error));
        }
        drop(run);
        self.restart(replayer, timeline).and(Err(error))
    }
}
