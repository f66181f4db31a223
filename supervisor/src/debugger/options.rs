//! What the user chooses: the process to debug, where to start, and what checkpoints may cost.

use anyhow::{Context, Result, anyhow, bail};
use trace_format::ProcessId;

use super::start::Origin;
use crate::replay::OutputOptions;
use crate::trace::Trace;
use crate::trace::census::{Census, Position, Process, Program};

const SEE_PS: &str = "`backspin ps` lists the trace's processes";

#[derive(clap::Args)]
#[group(id = "debugging")]
pub struct Options {
    /// Start just after this event, in the process that it belongs to
    #[arg(short, long, value_name = "EVENT", conflicts_with_all = ["autopilot", "end"])]
    pub goto: Option<u64>,
    /// Start at the end of the process
    #[arg(short, long, conflicts_with = "autopilot")]
    pub(super) end: bool,
    /// Debug this process, or the first to run this program, from its exec
    #[arg(short = 'p', long, value_name = "PID|NAME", conflicts_with_all = ["autopilot", "onfork"])]
    onprocess: Option<String>,
    /// Debug this process from its fork
    #[arg(short = 'f', long, value_name = "PID", conflicts_with = "autopilot")]
    onfork: Option<i32>,
    /// Drop automatic checkpoints while they hold more memory than this, such as 500M
    #[arg(long, value_name = "SIZE", value_parser = crate::units::size, conflicts_with = "autopilot")]
    pub(super) checkpoint_memory: Option<u64>,
    #[command(flatten)]
    pub output: OutputOptions,
}

impl Options {
    /// The process that `-p` or `-f` names, if either is given.
    pub fn named_process(&self, trace: &Trace) -> Result<Option<ProcessId>> {
        let is_named = self.onprocess.is_some() || self.onfork.is_some();
        is_named.then(|| Ok(self.origin(trace)?.0.process)).transpose()
    }

    /// Where the debugged process begins, and the trace's census if an event lies beyond that.
    pub(super) fn origin(&self, trace: &Trace) -> Result<(Origin, Option<Census>)> {
        if self.goto.is_none() && self.onprocess.is_none() && self.onfork.is_none() {
            return Ok((Origin::FIRST, None));
        }
        let mut census = Census::take(trace, self.goto);
        let position = self.goto.map(|event| locate(&mut census, event)).transpose()?;
        let origin = self.choose(&census, position);
        let origin = origin.map_err(|error| blame_damage(&mut census, error))?;
        let is_beyond = position.is_some_and(|position| position.index > origin.index);
        if is_beyond {
            check_alive(&census, origin.process)?;
        }
        Ok((origin, is_beyond.then_some(census)))
    }

    fn choose(&self, census: &Census, position: Option<Position>) -> Result<Origin> {
        let at = |process: &Process, index| Origin { process: process.id, index };
        let with_pid = |pid| {
            let process = census.processes.values().find(|process| process.pid == pid);
            process.with_context(|| format!("there is no process {pid}; {SEE_PS}"))
        };
        if let Some(pid) = self.onfork {
            return with_pid(pid).map(|process| at(process, process.birth));
        }
        let Some(name) = &self.onprocess else {
            let origin = position.and_then(|Position { index, process }| {
                census.processes.get(&process).map(|it| at(it, it.program_start(index)))
            });
            return Ok(origin.unwrap_or(Origin::FIRST));
        };
        if let Ok(pid) = name.parse() {
            let process = with_pid(pid)?;
            let program = process.programs.first().with_context(|| {
                format!("process {pid} never calls exec; debug it from its fork with `-f {pid}`")
            })?;
            return Ok(at(process, program.index));
        }
        let origins = census.processes.values().filter_map(|process| {
            let program = process.programs.iter().find(|program| is_named(program, name))?;
            Some(at(process, program.index))
        });
        let first = origins.min_by_key(|origin| origin.index);
        first.with_context(|| format!("no process runs {name:?}; {SEE_PS}"))
    }
}

fn is_named(program: &Program, name: &str) -> bool {
    let path = program.command.split(|byte| *byte == 0).next().unwrap_or_default();
    path.strip_suffix(name.as_bytes()).is_some_and(|rest| rest.is_empty() || rest.ends_with(b"/"))
}

/// The position of the event that a census looked for. Event 0 is the start of the trace.
pub(super) fn locate(census: &mut Census, event: u64) -> Result<Position> {
    let start = (event == 0).then_some(Position { index: 0, process: Origin::FIRST.process });
    census.position.or(start).ok_or_else(|| {
        let error = anyhow!("there is no event {event}: the last is {}", census.events);
        blame_damage(census, error)
    })
}

/// Fails if the process is gone by the event that a census looked for.
pub(super) fn check_alive(census: &Census, process: ProcessId) -> Result<()> {
    if let Some(Process { pid, end: Some(end), .. }) = census.processes.get(&process)
        && census.position.is_some_and(|position| position.index > end.index)
    {
        bail!("process {pid} ends at event {}; choose an event no later than that", end.event);
    }
    Ok(())
}

/// What was not found may lie beyond the damage.
fn blame_damage(census: &mut Census, error: anyhow::Error) -> anyhow::Error {
    match census.damage.take() {
        Some(damage) => damage.context(error),
        None => error,
    }
}
