//! A recording from its start to its end.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;
use std::rc::Rc;

use anyhow::Result;

use super::arena::Slots;
use super::failure::{Failure, catching_panics};
use super::journal::Journal;
use super::launch::launch;
use super::model::Threads;
use super::options::Options;
use super::outputs::Streams;
use super::parent::{Parent, Relay};
use super::pass_through::PassThrough;
use super::recorder::{Foundation, Owners, Recorder};
use super::stats::Stats;
use super::stops::Stops;
use super::trapping::Trapping;
use super::undo::UndoLog;
use crate::faults;
use crate::trace::TraceWriter;
use crate::tracee::Signal;

pub struct Recorded {
    /// As `wait` gives it.
    pub status: i32,
    pub stats: Stats,
}

/// Runs `command` until its last process has ended, and writes its trace to `directory`.
pub fn run(command: &[OsString], directory: &Path, options: &Options) -> Result<Recorded> {
    let streams = Streams::inherited();
    // First, so that a limit on file size is an error and not a fatal signal.
    let (relay, inherited) = Relay::install()?;
    let (slots, undo) = (Rc::new(Slots::new()?), Rc::new(UndoLog::default()));
    let stops = Rc::new(Stops::new(launch(command, inherited)?));
    let writer = TraceWriter::create(directory, command, options.trace_settings())?;
    let threads = Rc::new(Threads::new(slots.clone(), undo.clone()));
    let base = Foundation {
        parent: Rc::new(Parent::new(stops.clone(), relay, options.timeout)),
        journal: Rc::new(Journal::new(writer, threads.clone())),
        trapping: Rc::new(Trapping::for_launched_program(!options.no_syscall_buffer)),
        counters: Rc::default(),
        slots,
        stops,
        threads,
    };

    faults::begin();
    let recorded =
        catching_panics(|| Recorder::new(&base, Owners::new(options, streams, &base)).run());
    let operations = faults::end();
    let written = base.journal.finish(recorded.as_ref().err().map(Failure::reason));
    match (&recorded, &written) {
        (Ok(()), Ok(_)) => {}
        (Ok(()), Err(why)) => {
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
            let why = written.as_ref().err().map_or(failure.reason(), String::as_str);
            warn(format_args!(
                "recording has stopped: {why}. The program runs on, and the trace replays up to here"
            ));
        }
    }
    if recorded.is_err() {
        PassThrough::new(&base, &undo, options.cpu()).run()?;
    }
    Ok(Recorded {
        status: base.parent.status(),
        stats: base.counters.finish(written.unwrap_or(0), operations),
    })
}

fn warn(message: std::fmt::Arguments) {
    let _ = writeln!(io::stderr(), "backspin: warning: {message}");
}
