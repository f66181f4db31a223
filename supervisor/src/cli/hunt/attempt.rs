//! One run of a hunt: a recorder of its own, which waits for all that its program starts.

use std::env;
use std::ffi::{CString, OsString};
use std::fs::{self, File};
use std::io::{self, Seek};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};

use crate::record::OWN_FAILURE;
use crate::sys::process::{self, StringArray};
use crate::trace;
use crate::tracee::Signal;

/// How long the runs of a hunt that is interrupted get to clean up.
pub const TIME_TO_CLEAN_UP: Duration = Duration::from_secs(2);

/// Dropping one ends it, and removes the trace that it has left in its directory.
pub struct Attempt {
    pub number: u64,
    /// Until it has been waited for.
    pub pid: Option<i32>,
    pub began: Instant,
    /// Until its trace has been kept.
    directory: Option<PathBuf>,
    stdout: File,
    stderr: File,
}

impl Attempt {
    /// `expected` is how long it is likely to take.
    pub fn start(
        number: u64,
        expected: Option<Duration>,
        parent: &Path,
        signal_mask: u64,
    ) -> Result<Self> {
        let directory =
            parent.join(format!("{}{number}-{:08x}", trace::RUN_PREFIX, fastrand::u32(..)));
        let mut words: Vec<OsString> = env::args_os().collect();
        let expected = expected.unwrap_or_default().as_millis();
        let numbers = ["--attempt".into(), number.to_string(), expected.to_string()];
        words.splice(
            2..2,
            numbers.map(OsString::from).into_iter().chain([directory.clone().into()]),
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

    pub fn show_output(&mut self) {
        // The trace repeats the output, so a closed stream loses nothing.
        let _ = self.stdout.rewind().and_then(|()| io::copy(&mut self.stdout, &mut io::stdout()));
        let _ = io::Write::flush(&mut io::stdout());
        let _ = self.stderr.rewind().and_then(|()| io::copy(&mut self.stderr, &mut io::stderr()));
    }

    /// Returns where the trace now is, if there is one. It keeps its own folder if the program
    /// has taken one of its files' names in `target`. It stays where it is if it cannot be moved.
    pub fn keep_trace_in(&mut self, target: &Path) -> Result<Option<PathBuf>> {
        let Some(directory) = self.directory.take() else { return Ok(None) };
        let Ok(entries) = fs::read_dir(&directory) else { return Ok(None) };
        let names = entries.map(|it| Ok(it?.file_name())).collect::<io::Result<Vec<_>>>()?;
        let mut target = target.to_owned();
        if names.iter().any(|name| target.join(name).symlink_metadata().is_ok()) {
            target.extend(directory.file_name());
        }
        if target != directory
            && let Err(error) = trace::relocate(&directory, &target)
        {
            crate::cli::complain(format_args!("cannot move the trace to {target:?}: {error}"));
            return Ok(Some(directory));
        }
        Ok(Some(target))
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
