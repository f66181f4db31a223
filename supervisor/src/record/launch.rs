//! Starts the program, traced and filtered, and stops it at the end of its `exec`.

use std::ffi::{CString, OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::{env, io};

use anyhow::Result;
use linux_raw_sys::errno::{EACCES, ENOENT, ENOEXEC};
use linux_raw_sys::ptrace::{PTRACE_O_TRACEEXIT, sock_filter};
use rrpage::layout::RR_PAGE;
use rustix::fs::{Access, access};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Resource, Rlimit, TimeStampCounterReadability, getrlimit, setrlimit};
use rustix::thread::set_no_new_privs;

use super::parent::Inherited;
use crate::rewrite;
use crate::sys::process::{self, StringArray};
use crate::tracee::{Resume, Signal, Stop, Stopped, Task, Waited};

const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
/// The child exits with its `errno` if `exec` fails, and with this if it does not get that far.
const FILTER_REFUSED: i32 = 255;

#[derive(Debug, thiserror::Error)]
pub enum CannotStart {
    #[error(
        "cannot run {0:?}: there is no such program, or its interpreter is missing; check the name and PATH"
    )]
    Missing(OsString),
    #[error("cannot run {0:?}: {1}; check that it is an executable file")]
    NotExecutable(OsString, io::Error),
    #[error(
        "cannot record {0:?}: it is a 32-bit program; Backspin records x86-64 only, so build it with -m64"
    )]
    ThirtyTwoBit(OsString),
    #[error(
        "cannot trace the program: ptrace was refused: {0}; run Backspin outside other tracers, set \
         kernel.yama.ptrace_scope to 0 or 1, and in a container allow ptrace (--cap-add=SYS_PTRACE)"
    )]
    PtraceRefused(io::Error),
    #[error(
        "cannot record: the kernel refused a seccomp filter or PR_SET_TSC; use a kernel with \
         CONFIG_SECCOMP_FILTER, and a sandbox that allows seccomp and prctl"
    )]
    FilterRefused,
    #[error("the program was killed by {0} before it started")]
    Killed(Signal),
}

impl CannotStart {
    pub fn exit_status(&self) -> u8 {
        match self {
            Self::Missing(_) => 127,
            Self::NotExecutable(..) => 126,
            Self::ThirtyTwoBit(_) | Self::PtraceRefused(_) | Self::FilterRefused => 125,
            Self::Killed(signal) => 128 + signal.0,
        }
    }
}

pub fn launch(command: &[OsString], inherited: Inherited) -> Result<Stopped> {
    let name = &command[0];
    let path = CString::new(
        find(name).ok_or_else(|| CannotStart::Missing(name.clone()))?.into_os_string().into_vec(),
    )?;
    let c_string = |string: &OsString| CString::new(string.as_bytes());
    let arguments = command.iter().map(c_string).collect::<Result<Vec<_>, _>>()?;
    let for_shell =
        [c"/bin/sh".into(), path.clone()].into_iter().chain(arguments[1..].iter().cloned());
    let for_shell = StringArray::new(for_shell.collect());
    let arguments = StringArray::new(arguments);
    let environment = StringArray::environment()?;
    let filter = seccomp_filter::record(RR_PAGE.start.0);

    let (wait_for_tracer, tracer_ready) = pipe_with(PipeFlags::CLOEXEC)?;
    let pid = process::fork(|| {
        let _ = rustix::io::read(&wait_for_tracer, &mut [0]);
        if inherited.restore().and_then(|()| confine(&filter)).is_err() {
            return FILTER_REFUSED;
        }
        let error = process::execve(&path, &arguments, &environment);
        // As `execvp` does, for a script with no `#!` line.
        if error.raw_os_error() == Some(ENOEXEC as i32) && is_text(&path) {
            process::execve(c"/bin/sh", &for_shell, &environment);
        }
        error.raw_os_error().unwrap_or(ENOEXEC as i32)
    })?;
    let task = Task::seize(pid, PTRACE_O_TRACEEXIT).map_err(|error| {
        kill(Task(pid));
        CannotStart::PtraceRefused(error)
    })?;
    rustix::io::write(&tracer_ready, &[0])?;
    // Not before the fork: a first thread changes the action of a signal.
    rewrite::prepare_decoder();
    // The recorder keeps a descriptor for each address space.
    let files = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files, maximum: files });

    let stopped = run_to_exec(task, name)?;
    if stopped.is_32_bit()? {
        kill(task);
        return Err(CannotStart::ThirtyTwoBit(name.clone()).into());
    }
    Ok(stopped)
}

/// Looks for a program as a shell does, preferring one that can be run.
fn find(name: &OsStr) -> Option<PathBuf> {
    if name.as_bytes().contains(&b'/') {
        return Some(name.into());
    }
    let path = env::var_os("PATH").unwrap_or_else(|| DEFAULT_PATH.into());
    let files: Vec<_> = env::split_paths(&path)
        .map(|folder| Path::new(".").join(folder).join(name))
        .filter(|file| file.is_file())
        .collect();
    files.iter().find(|file| access(*file, Access::EXEC_OK).is_ok()).or(files.first()).cloned()
}

/// Runs in the child, and so allocates nothing.
fn is_text(path: &std::ffi::CStr) -> bool {
    let mut start = [0; 128];
    let file = rustix::fs::open(path, rustix::fs::OFlags::CLOEXEC, rustix::fs::Mode::empty());
    file.and_then(|file| rustix::io::read(file, &mut start))
        .is_ok_and(|length| !start[..length].contains(&0))
}

fn confine(filter: &[sock_filter]) -> io::Result<()> {
    rustix::process::set_time_stamp_counter_readability(TimeStampCounterReadability::RaiseSIGSEGV)?;
    // Without privilege, a filter is allowed only to a process that can gain none.
    match process::install_filter(filter) {
        Err(error) if error.raw_os_error() == Some(EACCES as i32) => {
            set_no_new_privs(true)?;
            process::install_filter(filter)
        }
        result => result,
    }
}

fn run_to_exec(task: Task, name: &OsStr) -> Result<Stopped> {
    let status = loop {
        match task.wait()? {
            Waited::Stopped(stopped, Stop::Exec) => return Ok(stopped),
            Waited::Stopped(stopped, Stop::Signal(it)) => {
                stopped.resume_with(Resume::Continue, it)?
            }
            Waited::Stopped(stopped, Stop::Exiting) => stopped.let_die()?,
            Waited::Stopped(stopped, _) => stopped.resume(Resume::Continue)?,
            Waited::Dead(status) => break status,
        }
    };
    Err(match (status & 0x7f, status >> 8) {
        (0, FILTER_REFUSED) => CannotStart::FilterRefused,
        (0, errno) if errno == ENOENT as i32 => CannotStart::Missing(name.into()),
        (0, errno) => CannotStart::NotExecutable(name.into(), io::Error::from_raw_os_error(errno)),
        (signal, _) => CannotStart::Killed(Signal(signal as u8)),
    }
    .into())
}

fn kill(task: Task) {
    let _ = task.send(Signal::SIGKILL);
    while let Ok(Waited::Stopped(stopped, _)) = task.wait() {
        let _ = stopped.let_die();
    }
}
