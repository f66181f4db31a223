//! A recording from its start to its end.

use std::cell::Cell;
use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;
use std::rc::Rc;

use anyhow::Result;

use super::arena::Slots;
use super::failure::{Failure, catching_panics};
use super::journal::Journal;
use super::launch::{self, CannotStart, Program};
use super::model::Threads;
use super::options::Options;
use super::outputs::Streams;
use super::parent::{Arrangement, Line, Parent, Role};
use super::pass_through::PassThrough;
use super::pauses::Pauses;
use super::recorder::{Foundation, Owners, Recorder};
use super::stats::Stats;
use super::stops::Stops;
use super::trapping::Trapping;
use super::undo::UndoLog;
use crate::faults;
use crate::sys::descriptor;
use crate::trace::TraceWriter;
use crate::tracee::{Signal, Task};

/// How many of the processes that outlive the program are named.
const MOST_NAMED: usize = 3;

pub struct Recorded {
    /// As `wait` gives it.
    pub status: i32,
    pub stats: Stats,
}

/// What has become of the trace, and so whether to go on recording the processes that are left.
#[derive(PartialEq)]
pub enum Fate {
    Kept,
    Discarded,
}

/// Runs `command`, and writes its trace to `directory`.
///
/// This splits the process, and returns in each part that does not become the program, with the way
/// in which that part is to end. At most one part returns an error.
///
/// The tracer calls `conclude` once, when the trace can be replayed to the program's end and before
/// the user's process is seen to end. That process is a zombie meanwhile, and takes no Ctrl-C.
pub fn run(
    command: &[OsString],
    directory: &Path,
    options: &Options,
    conclude: impl FnOnce(&Recorded) -> Fate,
) -> Result<ExitStatus> {
    let (program, arrangement) = (Program::find(command)?, options.arrangement());
    let mut line = match arrangement.split().map_err(CannotStart::NoTracer)? {
        Role::Program(line) => return Err(program.exec(line).into()),
        Role::Relay(relay) => return Ok(relay.run()?),
        Role::Tracer(line) => line,
    };
    let streams = Streams::inherited();
    let Some(task) = line.seize() else { return Ok(ExitStatus::default()) };
    if arrangement == Arrangement::StandIn {
        task.hold_death();
    }
    // A pipe has to reach its end when the program closes it.
    let _ = descriptor::close_inherited();
    let Some(root) = program.follow_to_exec(task)? else { return Ok(ExitStatus::default()) };
    let (stops, undo) = (Rc::new(Stops::new(root)), Rc::new(UndoLog::default()));
    let base = lay_foundation(command, directory, options, Some(line), &stops, &undo)
        .inspect_err(|_| stops.take_newborn(task).into_iter().for_each(launch::call_off))?;
    trace(&base, &undo, options, streams, conclude)?;
    Ok(ExitStatus::from_raw(i32::from(base.parent.finish()) << 8))
}

/// There is no `line` to a process that is attached to.
pub(super) fn lay_foundation(
    command: &[OsString],
    directory: &Path,
    options: &Options,
    line: Option<Line>,
    stops: &Rc<Stops>,
    undo: &Rc<UndoLog>,
) -> Result<Foundation> {
    let slots = Rc::new(Slots::new()?);
    let writer = TraceWriter::create(directory, command, options.trace_settings())?;
    let threads = Rc::new(Threads::new(slots.clone(), undo.clone()));
    Ok(Foundation {
        parent: Rc::new(Parent::new(line, stops.clone(), options.timeout, options.duration)),
        journal: Rc::new(Journal::new(writer, threads.clone(), options.max_pause.is_none())),
        trapping: Rc::new(Trapping::new(!options.no_syscall_buffer)),
        rings: Rc::default(),
        counters: Rc::default(),
        kill_switch: Rc::default(),
        pauses: Rc::new(Pauses::new(options.max_pause)),
        stops: stops.clone(),
        slots,
        threads,
    })
}

/// Runs until the last traced process has ended. A death that is still held then is let through by
/// the tracer's own exit, so whoever sees it finds no tracer left.
fn trace(
    base: &Foundation,
    undo: &UndoLog,
    options: &Options,
    streams: Streams,
    conclude: impl FnOnce(&Recorded) -> Fate,
) -> io::Result<()> {
    let (conclude, is_discarded) = (Cell::new(Some(conclude)), Cell::new(false));
    let conclude = |trace_bytes, operations| {
        if let Some(conclude) = conclude.take() {
            let stats = base.counters.finish(trace_bytes, operations, base.pauses.longest());
            let fate = conclude(&Recorded { status: base.parent.status(), stats });
            is_discarded.set(fate == Fate::Discarded);
        }
    };
    let when_outlived = || {
        conclude(base.journal.make_replayable(), 0);
        if !is_discarded.get() {
            name_survivors(base);
        }
        let_death_through(base);
        if is_discarded.get() { Err(Failure::must_end("the trace is not wanted")) } else { Ok(()) }
    };

    faults::begin();
    let recorded = catching_panics(|| {
        let recorder = Recorder::new(base, Owners::new(options, streams, base));
        recorder.run(|| faults::uncounted(when_outlived))
    });
    let operations = faults::end();
    let shortfall = base.journal.finish(recorded.as_ref().err().map(Failure::reason));
    if !is_discarded.get() {
        report_early_end(&recorded, shortfall.as_deref());
    }
    let trace_bytes = || base.journal.final_size().unwrap_or(0);
    if recorded.is_err() {
        PassThrough::new(base, undo, options.cpu()).run(|| {
            conclude(trace_bytes(), operations);
            let_death_through(base);
        })?;
    }
    conclude(trace_bytes(), operations);
    Ok(())
}

pub(super) fn report_early_end(recorded: &Result<(), Failure>, shortfall: Option<&str>) {
    match (recorded, shortfall) {
        (Ok(()) | Err(Failure::Over(_)), None) => {}
        (Ok(()), Some(why)) => {
            warn(format_args!("recording stopped early: {why}. What was written replays"))
        }
        (Err(Failure::UnknownState(task, why)), _) => {
            warn(format_args!(
                "recording has stopped: {why}. That thread's state is unknown, so its process is killed"
            ));
            let _ = task.send(Signal::SIGKILL);
        }
        (Err(failure), _) => {
            // The writer's failure came first in the trace.
            let why = shortfall.unwrap_or(failure.reason());
            warn(format_args!(
                "recording has stopped: {why}. The program runs on, and the trace replays up to here"
            ));
        }
    }
}

fn name_survivors(base: &Foundation) {
    let mut pids: Vec<_> = base.threads.filter(|_| true).iter().map(|it| it.process.pid).collect();
    pids.sort_unstable();
    pids.dedup();
    let name = |pid: &i32| {
        let name = Task(*pid).proc().comm().unwrap_or_default();
        format!("{} (pid {pid})", String::from_utf8_lossy(&name).escape_debug())
    };
    let mut names: Vec<_> = pids.iter().take(MOST_NAMED).map(name).collect();
    names.extend((pids.len() > MOST_NAMED).then(|| format!("{} more", pids.len() - MOST_NAMED)));
    if !names.is_empty() {
        let _ = writeln!(
            io::stderr(),
            "backspin: still recording what the program left running: {}; --wait waits for that",
            names.join(", ")
        );
    }
}

/// Whoever reads the program's stderr to its end must not have to wait for the tracer.
fn let_death_through(base: &Foundation) {
    descriptor::close_stderr_if_piped();
    base.stops.root().release_death();
}

fn warn(message: std::fmt::Arguments) {
    let _ = writeln!(io::stderr(), "backspin: warning: {message}");
}
