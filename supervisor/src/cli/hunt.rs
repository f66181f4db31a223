//! `record --until-fail`: records again and again, and keeps the first run that fails.
//!
//! Each attempt is a recorder of its own, which waits for all that its program starts. It writes to
//! a folder inside the trace's directory.
//! The program may keep its own results in that directory, so the folders have names that it will
//! not choose, and nothing else there is deleted or replaced.

use std::env;
use std::ffi::{CString, OsString};
use std::fs::{self, File};
use std::io::{self, Seek};
use std::num::{NonZeroU64, NonZeroUsize};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};

use super::complain;
use super::home::{self, NewTrace};
use super::record::{OWN_FAILURE, end_as, shell_status};
use crate::progress::Progress;
use crate::sys::process::{self, StringArray};
use crate::tracee::{Signal, SignalInfo, Task};
use crate::{record, trace, units};

const INTERRUPTING: u64 =
    Signal::mask(&[Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM, Signal::SIGHUP]);
/// These act on the hunt itself.
const NOT_PASSED_ON: u64 = Signal::mask(&[
    Signal::SIGTSTP,
    Signal::SIGTTIN,
    Signal::SIGTTOU,
    Signal::SIGCONT,
    Signal::SIGPIPE,
]);
/// How long the runs of a hunt that is interrupted get to clean up.
const TIME_TO_CLEAN_UP: Duration = Duration::from_secs(2);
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
    /// Be this attempt of a hunt, and record to this directory
    #[arg(long, hide = true, num_args = 2)]
    attempt: Vec<OsString>,
}

/// Dropping one ends it, and removes the trace that it has left in its directory.
struct Attempt {
    number: u64,
    /// Until it has been waited for.
    pid: Option<i32>,
    began: Instant,
    /// Until its trace has been kept.
    directory: Option<PathBuf>,
    stdout: File,
    stderr: File,
}

enum Outcome {
    Failed(Attempt, u8),
    /// `unfinished` is how long the oldest run had lasted when the time was up.
    NoneFailed {
        runs: u64,
        unfinished: Option<Duration>,
    },
    Interrupted(Signal),
}

impl Hunt {
    /// The number and directory of the attempt that this process is.
    pub fn as_attempt(&self) -> Result<Option<(u64, PathBuf)>> {
        let [number, directory] = &self.attempt[..] else { return Ok(None) };
        Ok(Some((number.to_string_lossy().parse()?, directory.into())))
    }

    pub fn run(&self, trace: NewTrace) -> Result<u8> {
        let began = Instant::now();
        let status = match self.search(trace.path(), began) {
            Ok(Outcome::Failed(mut attempt, status)) => {
                attempt.show_output();
                // One that could not start has explained why, and left no trace.
                if let Some(kept) = attempt.keep_trace_in(trace.path())? {
                    let (run, seconds) = (attempt.number + 1, began.elapsed().as_secs_f64());
                    let command = home::replay_command(&kept);
                    complain(format_args!(
                        "run {run} failed with status {status}, after {seconds:.1} s; replay it with\n  {command}"
                    ));
                    return Ok(status);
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
                trace.discard();
                return Ok(end_as(ExitStatus::from_raw(signal.0.into())));
            }
            Err(error) => Err(error),
        };
        trace.discard();
        status
    }

    fn search(&self, directory: &Path, began: Instant) -> Result<Outcome> {
        // Once blocked, even a signal that is ignored, as under `nohup`, would be taken.
        let [ignored] = Task(std::process::id() as i32).status_masks(["SigIgn"])?;
        let waking = !NOT_PASSED_ON & !ignored | Signal::SIGCHLD.bit();
        let mask = process::block_signals(waking)?;
        crate::sys::query::set_ignored(Signal::SIGCHLD.0.into(), false)?;
        let most_runs = self.max_runs.map_or(u64::MAX, NonZeroU64::get);
        let jobs = self.jobs.map_or(1, NonZeroUsize::get);
        let progress = Progress::new("recording until a run fails");
        let (mut running, mut started, mut passed) = (Vec::new(), 0, 0);
        while passed < most_runs && self.max_time.is_none_or(|limit| began.elapsed() < limit) {
            // One at a time, so that a failure or a signal need not wait for many to start.
            let has_room = started < most_runs && running.len() < jobs;
            if has_room {
                let attempt = Attempt::start(started, directory, mask);
                running.push(attempt.context("cannot start a run (try fewer --jobs)")?);
                started += 1;
            }
            progress.count(passed, "passed");
            let ended = process::wait(-1, false)?;
            let sleep = if has_room || ended.is_some() { Duration::ZERO } else { LONGEST_SLEEP };
            let ended = ended.and_then(|(pid, status)| Some((take(&mut running, pid)?, status)));
            if let Some(signal) = relay_signal(&running, waking, sleep) {
                let_clean_up(running, waking)?;
                return Ok(Outcome::Interrupted(signal));
            }
            let Some((attempt, status)) = ended else { continue };
            match shell_status(ExitStatus::from_raw(status)) {
                0 => passed += 1,
                status => return Ok(Outcome::Failed(attempt, status)),
            }
        }
        let unfinished = running.first().map(|attempt| attempt.began.elapsed());
        Ok(Outcome::NoneFailed { runs: passed, unfinished })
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

impl Attempt {
    fn start(number: u64, parent: &Path, signal_mask: u64) -> Result<Self> {
        let directory =
            parent.join(format!("{}{number}-{:08x}", trace::RUN_PREFIX, fastrand::u32(..)));
        let mut words: Vec<OsString> = env::args_os().collect();
        words.splice(
            2..2,
            ["--attempt".into(), number.to_string().into(), directory.clone().into()],
        );
        let words = words.into_iter().map(|word| CString::new(word.into_vec()));
        let (arguments, environment) =
            (StringArray::new(words.collect::<Result<_, _>>()?), StringArray::environment()?);
        let file = |name| memfd_create(name, MemfdFlags::CLOEXEC).map(File::from);
        let (stdin, stdout, stderr) = (file("stdin")?, file("stdout")?, file("stderr")?);
        let pid = process::fork(|| {
            // In a group of its own, a run that signals its group spares the others.
            let prepared = rustix::process::setpgid(None, None)
                .and_then(|()| {
                    rustix::process::set_parent_process_death_signal(Some(
                        rustix::process::Signal::KILL,
                    ))
                })
                .and_then(|()| dup2_stdin(&stdin))
                .and_then(|()| dup2_stdout(&stdout))
                .and_then(|()| dup2_stderr(&stderr));
            if prepared.is_ok() && process::set_signal_mask(signal_mask).is_ok() {
                process::execve(c"/proc/self/exe", &arguments, &environment);
            }
            OWN_FAILURE.into()
        })?;
        let (pid, directory) = (Some(pid), Some(directory));
        Ok(Self { number, pid, began: Instant::now(), directory, stdout, stderr })
    }

    fn show_output(&mut self) {
        // The trace repeats the output, so a closed stream loses nothing.
        let _ = self.stdout.rewind().and_then(|()| io::copy(&mut self.stdout, &mut io::stdout()));
        let _ = io::Write::flush(&mut io::stdout());
        let _ = self.stderr.rewind().and_then(|()| io::copy(&mut self.stderr, &mut io::stderr()));
    }

    /// Returns where the trace now is, if there is one. It stays in its own folder if the program
    /// has taken one of its files' names in `target`.
    fn keep_trace_in(&mut self, target: &Path) -> Result<Option<PathBuf>> {
        let Some(directory) = self.directory.take() else { return Ok(None) };
        let Ok(entries) = fs::read_dir(&directory) else { return Ok(None) };
        let names = entries.map(|it| Ok(it?.file_name())).collect::<io::Result<Vec<_>>>()?;
        if names.iter().any(|name| target.join(name).symlink_metadata().is_ok()) {
            return Ok(Some(directory));
        }
        names.iter().try_for_each(|name| fs::rename(directory.join(name), target.join(name)))?;
        fs::remove_dir(&directory)?;
        Ok(Some(target.into()))
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        if let Some(pid) = self.pid {
            // Its tracer dies with it, and its program with that.
            let _ = process::signal_process(pid, Signal::SIGKILL.0.into());
            let _ = process::wait(pid, true);
        }
        if let Some(directory) = &self.directory {
            // A tracer that has been killed may be about to make one more file.
            let began = Instant::now();
            while trace::is_being_recorded(directory) && began.elapsed() < TIME_TO_CLEAN_UP {
                std::thread::sleep(Duration::from_millis(1));
            }
            let _ = trace::discard(directory).and_then(|()| fs::remove_dir(directory));
        }
    }
}
