//! `record --until-fail`: records again and again, and keeps the first run that fails.
//!
//! Each [`attempt`] writes to a folder of its own in the [`workshop`]. The program may keep its own
//! results in the trace's directory, so the folders have names that it will not choose, and nothing
//! else there is deleted or replaced.

mod attempt;
mod tally;
mod workshop;

use std::ffi::OsString;
use std::io;
use std::num::{NonZeroU64, NonZeroUsize};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use self::attempt::{Attempt, TIME_TO_CLEAN_UP};
use self::tally::{Failure, Tally};
use self::workshop::Workshop;
use super::complain;
use super::home::{self, NewTrace};
use super::record::{end_as, shell_status};
use crate::progress::Progress;
use crate::sys::process;
use crate::tracee::{Signal, SignalInfo, Task};
use crate::{record, units};

pub const INTERRUPTING: u64 =
    Signal::mask(&[Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM, Signal::SIGHUP]);
/// These act on the hunt itself.
const NOT_PASSED_ON: u64 = Signal::mask(&[
    Signal::SIGTSTP,
    Signal::SIGTTIN,
    Signal::SIGTTOU,
    Signal::SIGCONT,
    Signal::SIGPIPE,
]);
/// As for `timeout`. A hunt in which no run finished has shown nothing, so it must not succeed.
const NONE_FINISHED: u8 = 124;
/// How soon the time limit is noticed.
const LONGEST_SLEEP: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub struct Hunt {
    /// Repeat the run until it fails, and keep that trace
    #[arg(long)]
    pub until_fail: bool,
    /// Give up after this many runs
    #[arg(long, value_name = "N", requires = "until_fail")]
    max_runs: Option<NonZeroU64>,
    /// Give up after this long, such as 90, 1m30s or 2h
    #[arg(long, value_name = "TIME", requires = "until_fail", value_parser = units::duration)]
    max_time: Option<Duration>,
    /// Make this many runs at once [default: 1]
    #[arg(short, long, value_name = "N", requires = "until_fail")]
    jobs: Option<NonZeroUsize>,
    /// Be this attempt of a hunt, expect to take so many milliseconds, and record to this directory
    #[arg(long, hide = true, num_args = 3)]
    attempt: Vec<OsString>,
}

enum Outcome {
    Failed(Failure),
    /// `unfinished` is how long the oldest run had lasted when the time was up.
    NoneFailed {
        runs: u64,
        unfinished: Option<Duration>,
    },
    Interrupted(Signal),
}

impl Hunt {
    /// The number, the expected length and the directory of the attempt that this process is.
    pub fn as_attempt(&self) -> Result<Option<(u64, Option<Duration>, PathBuf)>> {
        let [number, expected, directory] = &self.attempt[..] else { return Ok(None) };
        let expected = Duration::from_millis(expected.to_string_lossy().parse()?);
        let expected = Some(expected).filter(|it| !it.is_zero());
        Ok(Some((number.to_string_lossy().parse()?, expected, directory.into())))
    }

    /// Returns the exit status, and the trace of the failure if there is one.
    pub fn run(&self, trace: NewTrace, is_chaotic: bool) -> Result<(u8, Option<PathBuf>)> {
        let (began, workshop) = (Instant::now(), Workshop::for_trace(trace.path()));
        let status = match self.search(workshop.path(), began, is_chaotic) {
            Ok(Outcome::Failed(mut failure)) => {
                let (run, status) = (failure.attempt.number + 1, failure.status);
                failure.attempt.show_output();
                // One that could not start has explained why, and left no trace.
                if let Some(kept) = failure.attempt.keep_trace_in(trace.path())? {
                    let seconds = began.elapsed().as_secs_f64();
                    failure.doubt(&kept).into_iter().for_each(complain);
                    let command = home::replay_command(&kept);
                    complain(format_args!(
                        "run {run} failed with status {status}, after {seconds:.1} s; replay it with\n  {command}"
                    ));
                    return Ok((status, Some(kept)));
                }
                Ok(status)
            }
            Ok(Outcome::NoneFailed { runs: 0, .. }) => {
                complain(
                    "no run finished within --max-time; allow more time, or add --timeout to count \
                     a hang as a failure and keep its trace",
                );
                Ok(NONE_FINISHED)
            }
            Ok(Outcome::NoneFailed { runs, unfinished }) => {
                let seconds = began.elapsed().as_secs_f64();
                let remark = unfinished.map_or(String::new(), |lasted| {
                    format!("; another was cut off after {:.1} s", lasted.as_secs_f64())
                });
                complain(format_args!("none of {runs} runs failed, in {seconds:.1} s{remark}"));
                Ok(0)
            }
            Ok(Outcome::Interrupted(signal)) => {
                drop(workshop);
                trace.discard();
                return Ok((end_as(ExitStatus::from_raw(signal.0.into())), None));
            }
            Err(error) => Err(error),
        };
        trace.discard();
        Ok((status?, None))
    }

    fn search(&self, directory: &Path, began: Instant, is_chaotic: bool) -> Result<Outcome> {
        // Once blocked, even a signal that is ignored, as under `nohup`, would be taken.
        let [ignored] = Task(std::process::id() as i32).status_masks(["SigIgn"])?;
        let waking = !NOT_PASSED_ON & !ignored | Signal::SIGCHLD.bit();
        let mask = process::block_signals(waking)?;
        crate::sys::query::set_ignored(Signal::SIGCHLD.0.into(), false)?;
        let most_runs = self.max_runs.map_or(u64::MAX, NonZeroU64::get);
        let jobs = self.jobs.map_or(1, NonZeroUsize::get);
        let progress = Progress::new("recording until a run fails");
        let (mut running, mut started, mut tally) = (Vec::new(), 0, Tally::new(is_chaotic));
        while tally.finished() < most_runs
            && tally.wants_more()
            && self.max_time.is_none_or(|limit| began.elapsed() < limit)
        {
            // One at a time, so that a failure or a signal need not wait for many to start.
            let has_room = started < most_runs && running.len() < jobs;
            if has_room {
                let attempt = Attempt::start(started, tally.expected_length(), directory, mask);
                running.push(attempt.context("cannot start a run (try fewer --jobs)")?);
                started += 1;
            }
            progress.count(tally.passed(), "passed");
            let ended = process::wait(-1, false)?;
            let sleep = if has_room || ended.is_some() { Duration::ZERO } else { LONGEST_SLEEP };
            let ended = ended.and_then(|(pid, status)| Some((take(&mut running, pid)?, status)));
            if let Some(signal) = relay_signal(&running, waking, sleep) {
                let_clean_up(running, waking)?;
                // After a failure, it has only cut the wait for more evidence short.
                return Ok(tally
                    .into_failure()
                    .map_or(Outcome::Interrupted(signal), Outcome::Failed));
            }
            if let Some((attempt, status)) = ended {
                tally.add(attempt, shell_status(ExitStatus::from_raw(status)));
            }
        }
        let unfinished = running.first().map(|attempt| attempt.began.elapsed());
        let none_failed = Outcome::NoneFailed { runs: tally.passed(), unfinished };
        Ok(tally.into_failure().map_or(none_failed, Outcome::Failed))
    }
}

/// Takes the attempt that has been reaped, if `pid` was one. As PID 1, a hunt also inherits orphans.
fn take(running: &mut Vec<Attempt>, pid: i32) -> Option<Attempt> {
    let mut attempt = running.extract_if(.., |attempt| attempt.pid == Some(pid)).next()?;
    attempt.pid = None;
    Some(attempt)
}

/// Waits for a signal, and passes it on to every run. Returns it if it interrupts the hunt.
fn relay_signal(running: &[Attempt], waking: u64, longest: Duration) -> Option<Signal> {
    let info = SignalInfo(process::take_signal(waking, longest)?);
    if info.signal() != Signal::SIGCHLD {
        running.iter().filter_map(|it| it.pid).for_each(|pid| record::pass_on(&info, pid));
    }
    Some(info.signal()).filter(|signal| signal.bit() & INTERRUPTING != 0)
}

/// Kills the runs that have not ended after a while, or at a second interruption.
fn let_clean_up(mut running: Vec<Attempt>, waking: u64) -> io::Result<()> {
    let began = Instant::now();
    while !running.is_empty() && began.elapsed() < TIME_TO_CLEAN_UP {
        match process::wait(-1, false)? {
            Some((pid, _)) => drop(take(&mut running, pid)),
            None if relay_signal(&running, waking, LONGEST_SLEEP).is_some() => break,
            None => {}
        }
    }
    Ok(())
}
