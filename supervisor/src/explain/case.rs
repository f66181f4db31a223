//! Chooses the failure to explain.

use anyhow::{Context, Result};
use trace_format::ProcessId;

use super::survey::{Called, Mark, Survey};
use crate::debugger::{Signal, SignalInfo};
use crate::trace::census::{Census, Process};

/// How a process ended, if that was a failure.
#[derive(Clone, Copy)]
pub enum Ending {
    /// By a fault or an abort, marked just before the signal's delivery.
    Crashed(Mark, SignalInfo),
    /// By some other signal, marked while all its threads are still there.
    Killed(Mark, Signal),
    Exited(Called, i32),
}

/// The failure, and the other processes that were killed along with it.
pub struct Case {
    pub ending: Ending,
    pub also_killed: Vec<Mark>,
}

fn ending(survey: &Survey, process: &Process) -> Option<Ending> {
    let (life, status) = (survey.processes.get(&process.id)?, process.end?.status);
    let is_crash = |signal: Signal| {
        signal.bit() & (Signal::FAULTS | Signal::SIGABRT.bit() | Signal::SIGSYS.bit()) != 0
    };
    match (Signal(status as u8 & 0x7f), life.fatal) {
        _ if status == 0 => None,
        (Signal(0), _) => Some(Ending::Exited(life.exit?, status >> 8 & 0xff)),
        (signal, Some((mark, info))) if is_crash(signal) => Some(Ending::Crashed(mark, info)),
        (signal, fatal) => {
            Some(Ending::Killed(fatal.map(|(mark, _)| mark).or(life.killed)?, signal))
        }
    }
}

/// Where a process was killed by a `SIGKILL` that no recorded process sent, as `--timeout`'s is.
fn killed_from_outside(survey: &Survey, process: &Process) -> Option<Mark> {
    let is_sent = survey.kill_targets.iter().any(|target| *target == process.pid || *target <= 0);
    match ending(survey, process)? {
        Ending::Killed(mark, Signal::SIGKILL) if !is_sent || process.id == ProcessId(1) => {
            Some(mark)
        }
        _ => None,
    }
}

/// `wanted` is a process id, or the name of a program.
pub fn choose(survey: &Survey, census: &Census, wanted: Option<&str>) -> Result<Option<Case>> {
    let is_wanted = |process: &&Process| wanted.is_none_or(|wanted| is_called(process, wanted));
    let processes: Vec<_> = census.processes.values().filter(is_wanted).collect();
    if let Some(wanted) = wanted {
        let lack = || {
            format!("no process is called {wanted:?}; `backspin ps` lists the trace's processes")
        };
        processes.first().with_context(lack)?;
    }
    let crashes = processes.iter().filter_map(|process| match ending(survey, process)? {
        crash @ Ending::Crashed(mark, _) => Some((mark.index, crash)),
        _ => None,
    });
    if let Some((_, ending)) = crashes.min_by_key(|(index, _)| *index) {
        return Ok(Some(Case { ending, also_killed: Vec::new() }));
    }
    let mut killed = processes.iter().filter_map(|process| killed_from_outside(survey, process));
    if let Some(first) = killed.next() {
        return Ok(Some(Case {
            ending: Ending::Killed(first, Signal::SIGKILL),
            also_killed: killed.collect(),
        }));
    }
    let candidates =
        processes.iter().filter(|process| wanted.is_some() || process.id == ProcessId(1));
    let ending = candidates.filter_map(|process| ending(survey, process)).next();
    Ok(ending.map(|ending| Case { ending, also_killed: Vec::new() }))
}

fn is_called(process: &Process, wanted: &str) -> bool {
    let mut paths =
        process.programs.iter().filter_map(|it| it.command.split(|byte| *byte == 0).next());
    let is_named = |path: &[u8]| {
        path.strip_suffix(wanted.as_bytes())
            .is_some_and(|rest| rest.is_empty() || rest.ends_with(b"/"))
    };
    wanted.parse().map_or_else(|_| paths.any(is_named), |pid: i32| pid == process.pid)
}

/// Of the processes that ended before this one, the last that exited with a failure.
pub fn earlier_failure(census: &Census, exit: Mark) -> Option<(i32, i32)> {
    let ends = census.processes.values().filter_map(|process| Some((process.pid, process.end?)));
    let failed =
        ends.filter(|(_, end)| end.index < exit.index && end.status != 0 && end.status & 0x7f == 0);
    failed.max_by_key(|(_, end)| end.index).map(|(pid, end)| (pid, end.status >> 8 & 0xff))
}
