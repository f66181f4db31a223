//! What the user chooses: the process to debug, where to start, and what checkpoints may cost.

use anyhow::{Context, Result, anyhow, bail};
use trace_format::ProcessId;

use super::start::Origin;
use crate::replay::OutputOptions;
use crate::trace::Trace;
use crate::trace::census::{Census, Position, Process, Program};
use crate::tracee::Signal;

const SEE_PS: &str = "`backspin ps` lists the trace's processes";

#[derive(clap::Args, Default)]
#[group(id = "debugging")]
pub struct Options {
    /// Start just after this event, in the process that it belongs to
    #[arg(short, long, value_name = "EVENT", conflicts_with_all = ["autopilot", "end"])]
    pub goto: Option<u64>,
    /// Start at the end of the process
    #[arg(short, long, conflicts_with = "autopilot")]
    pub(super) end: bool,
    /// Debug this process from its last exec, or one that runs this program, preferring one that failed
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
            return Ok((Origin::first(trace), None));
        }
        let mut census = match (self.goto, &self.onprocess, self.onfork) {
            (Some(event), None, None) => Census::around(trace, event, &|| false),
            _ => Census::take(trace, self.goto),
        };
        let position = self.goto.map(|event| locate(trace, &mut census, event)).transpose()?;
        let origin = self.choose(trace, &census, position);
        let origin = origin.map_err(|error| blame_damage(&mut census, error))?;
        let is_beyond = position.is_some_and(|position| position.index > origin.index);
        if is_beyond {
            check_alive(&census, origin.process)?;
        }
        Ok((origin, is_beyond.then_some(census)))
    }

    fn choose(&self, trace: &Trace, census: &Census, position: Option<Position>) -> Result<Origin> {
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
            return Ok(origin.unwrap_or(Origin::first(trace)));
        };
        if let Ok(pid) = name.parse() {
            let process = with_pid(pid)?;
            // With an event, the program that the process ran then; else the one that it ended up in.
            let is_started = |it: &&Program| position.is_none_or(|at| it.index < at.index);
            let program = process.programs.iter().rfind(is_started).or(process.programs.first());
            let program = program.with_context(|| {
                format!("process {pid} never calls exec; debug it from its fork with `-f {pid}`")
            })?;
            return Ok(at(process, program.index));
        }
        // A script's name follows its interpreter's, and perhaps one option.
        let by_argument = |argument| {
            let runs = census.processes.values().filter_map(|process| {
                let mut programs =
                    process.programs.iter().filter(|it| is_named(it, argument, name));
                // `env` may stand before the script's real interpreter.
                let program = if argument == 0 { programs.next() } else { programs.next_back() }?;
                Some((process, program.index))
            });
            runs.min_by_key(|(process, index)| (failure_rank(process), *index))
        };
        let chosen = (0..3).find_map(by_argument).map(|(process, index)| at(process, index));
        chosen.with_context(|| format!("no process runs {name:?}; {SEE_PS}"))
    }
}

/// Whether the program's argument with this index is `name`, or a path that ends in it.
fn is_named(program: &Program, argument: usize, name: &str) -> bool {
    let path = program.command.split(|byte| *byte == 0).nth(argument).unwrap_or_default();
    path.strip_suffix(name.as_bytes()).is_some_and(|rest| rest.is_empty() || rest.ends_with(b"/"))
}

/// It is lowest for a process that failed, and next for one that was still running when the recording
/// ended, as a hung one is. Those that were only told to end, as a test runner tells the rest after a
/// failure, come after both.
fn failure_rank(process: &Process) -> u8 {
    let Some(end) = process.end else { return 1 };
    match Signal(end.status as u8 & 0x7f) {
        _ if end.status == 0 => 3,
        Signal::SIGTERM | Signal::SIGKILL | Signal::SIGINT | Signal::SIGPIPE => 2,
        _ => 0,
    }
}

/// The position of the event that a census looked for. Event 0 is the start of the trace.
pub(super) fn locate(trace: &Trace, census: &mut Census, event: u64) -> Result<Position> {
    if event == 0 {
        return Ok(Position { index: 0, process: trace.first_process() });
    }
    trace.check_kept(event)?;
    census.position.ok_or_else(|| {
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
