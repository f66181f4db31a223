//! A recording of a program that is running already, from the attach to the detach.

use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::attach::Target;
use super::failure::{Failure, catching_panics};
use super::launch::{CannotStart, prepare_tracer};
use super::options::Options;
use super::outputs::Streams;
use super::parent::Front;
use super::pass_through::{Detach, standby};
use super::recorder::{Owners, Recorder};
use super::run::{lay_foundation, report_early_end};
use super::stats::Stats;
use super::stops::Stops;
use super::undo::UndoLog;
use crate::faults;
use crate::sys::descriptor;
use crate::trace::Trace;
use crate::tracee::{Signal, Task};

/// What has come of an attach whose trace can be replayed.
pub struct Attached {
    pub length: Duration,
    pub trace_bytes: u64,
    /// How the process that was named has ended, as `wait` gives it, if it has.
    pub status: Option<i32>,
    pub stats: Stats,
}

/// Attaches to `target`, whose examination has found the processes `family`, and writes its trace to
/// `directory`.
///
/// This splits the process. In the tracer it returns nothing but an error, after it has called `conclude`
/// if there is a trace. In the process that the user started it returns how the tracer has ended.
pub fn run_attached(
    (target, family): (&Target, &[i32]),
    directory: &Path,
    options: &Options,
    conclude: impl FnOnce(&Attached),
) -> Result<Option<ExitStatus>> {
    if let Some(front) = Front::split().map_err(CannotStart::NoTracer)? {
        let status = front.wait()?;
        if let Some(signal) = status.signal() {
            let is_saved = front.wait_for_standby() == Some(standby::SAVED);
            let fate = if is_saved { "runs on" } else { "could not be saved" };
            bail!(
                "the tracer has died of {}; the program {fate}, and any trace is cut short",
                Signal(signal as u8)
            );
        }
        return Ok(Some(status));
    }
    // A pipe has to reach its end when its other users close it.
    let _ = descriptor::close_inherited();
    prepare_tracer()?;
    let task = target.living_thread()?;
    let (stops, undo) = (Rc::new(Stops::for_running(Task(family[0]))), Rc::new(UndoLog::default()));
    let base = lay_foundation(&command_of(task), directory, options, None, &stops, &undo)?;

    let _standby = standby::start(&base, &undo, family);

    faults::begin();
    let recorded = catching_panics(|| {
        let owners = Owners::new(options, Streams::of(task), &base);
        Recorder::new(&base, owners).run_attached(target, family, &undo)
    });
    let (operations, length) = (faults::end(), base.parent.recorded_for());
    if let Err(Failure::UnknownState(task, _)) = &recorded {
        let _ = task.send(Signal::SIGKILL);
    }
    let shortfall = base.journal.finish_at_once(recorded.as_ref().err().map(Failure::reason));
    let (began, mut detach) = (Instant::now(), Detach::begin(&base, &undo));
    let mut is_any_left = detach.release_some()?;
    if !is_any_left {
        base.kill_switch.disarm();
    }
    base.pauses.note_work(began.elapsed(), "detaching");

    base.journal.final_size();
    let trace_bytes = replayable_size(directory);
    let has_trace = trace_bytes.is_some();
    if let Some(trace_bytes) = trace_bytes {
        report_early_end(&recorded, shortfall.as_deref());
        for thread in base.threads.filter(|_| true) {
            base.counters.count_fast_calls(thread.slot.fast_calls.load(Relaxed));
        }
        let stats = base.counters.finish(trace_bytes, operations, base.pauses.longest());
        conclude(&Attached { length, trace_bytes, status: stops.root_status(), stats });
    }
    while is_any_left {
        is_any_left = detach.release_some()?;
    }
    base.kill_switch.disarm();
    match recorded {
        Err(Failure::Refused(refusal)) => Err(refusal),
        Err(failure) if !has_trace => bail!("nothing was recorded: {}", failure.reason()),
        Ok(()) if !has_trace => {
            bail!("nothing was recorded: the program ended before its first snapshot was whole")
        }
        _ => Ok(None),
    }
}

/// `None` if the trace of an attach lacks its first snapshot, and so cannot be replayed.
pub fn replayable_size(directory: &Path) -> Option<u64> {
    Trace::open(directory).ok().filter(|trace| !trace.snapshots().is_empty())?.size().ok()
}

fn command_of(task: Task) -> Vec<OsString> {
    let line = fs::read(task.proc_path("cmdline")).unwrap_or_default();
    let end = line.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1);
    line[..end].split(|byte| *byte == 0).map(|word| OsString::from_vec(word.into())).collect()
}
