//! Turns a process into the program, traced and filtered, and stops it at the end of its `exec`.

use std::ffi::{CString, OsStr, OsString};
use std::mem::offset_of;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::{env, io};

use anyhow::Result;
use linux_raw_sys::errno::{EACCES, ENOENT, ENOEXEC};
use linux_raw_sys::ptrace::sock_filter;
use rrpage::layout::RR_PAGE;
use rustix::fs::{Access, access};
use rustix::process::{Resource, Rlimit, TimeStampCounterReadability, getrlimit, setrlimit};
use rustix::thread::set_no_new_privs;
use trace_format::{Addr, Registers};

use super::parent::Line;
use crate::rewrite;
use crate::sys::process::{self, StringArray};
use crate::sys::query;
use crate::tracee::{Memory, Resume, Signal, Stop, Stopped, Task, Waited, is_gone};

const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
/// As for `env` and `timeout`: the highest status that a shell gives no meaning of its own.
pub const OWN_FAILURE: u8 = 125;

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
    #[error(
        "cannot start the process that records: {0}; check `ulimit -u`, `ulimit -n` and the \
         container's limit on processes"
    )]
    NoTracer(io::Error),
    #[error("the program was killed by {0} before it started")]
    Killed(Signal),
}

impl CannotStart {
    pub fn exit_status(&self) -> u8 {
        match self {
            Self::Missing(_) => 127,
            Self::NotExecutable(..) => 126,
            Self::ThirtyTwoBit(_)
            | Self::PtraceRefused(_)
            | Self::FilterRefused
            | Self::NoTracer(_) => OWN_FAILURE,
            Self::Killed(signal) => 128 + signal.0,
        }
    }
}

pub struct Program {
    name: OsString,
    path: CString,
    arguments: StringArray,
    /// The arguments for a script with no `#!` line, which `execvp` gives to the shell.
    for_shell: StringArray,
}

impl Program {
    pub fn find(command: &[OsString]) -> Result<Self> {
        let name = command[0].clone();
        let path = find(&name).ok_or_else(|| CannotStart::Missing(name.clone()))?;
        let path = CString::new(path.into_os_string().into_vec())?;
        let c_string = |string: &OsString| CString::new(string.as_bytes());
        let arguments = command.iter().map(c_string).collect::<Result<Vec<_>, _>>()?;
        let for_shell =
            [c"/bin/sh".into(), path.clone()].into_iter().chain(arguments[1..].iter().cloned());
        let for_shell = StringArray::new(for_shell.collect());
        Ok(Self { name, path, arguments: StringArray::new(arguments), for_shell })
    }

    /// Becomes the program, once the tracer has seized this process. Returns only on failure.
    pub fn exec(self, line: Line) -> CannotStart {
        let filter = seccomp_filter::record(RR_PAGE.start.0);
        let environment = match StringArray::environment() {
            Ok(environment) => environment,
            Err(error) => return CannotStart::NotExecutable(self.name, error),
        };
        match line.await_tracer() {
            Ok(Ok(())) => {}
            Ok(Err(error)) => return CannotStart::PtraceRefused(error),
            Err(error) => return CannotStart::NoTracer(error),
        }
        confine(&filter).map_or(CannotStart::FilterRefused, |()| {
            let error = process::execve(&self.path, &self.arguments, &environment);
            if error.raw_os_error() == Some(ENOEXEC as i32) && is_text(&self.path) {
                process::execve(c"/bin/sh", &self.for_shell, &environment);
            }
            if error.raw_os_error() == Some(ENOENT as i32) {
                return CannotStart::Missing(self.name);
            }
            CannotStart::NotExecutable(self.name, error)
        })
    }

    /// The tracer's side of [`Self::exec`]. Returns `None` if that has failed, and has said why.
    pub fn follow_to_exec(self, task: Task) -> Result<Option<Stopped>> {
        prepare_tracer()?;
        let Some(stopped) = run_to_exec(task)? else { return Ok(None) };
        if stopped.is_32_bit()? {
            call_off(stopped);
            return Err(CannotStart::ThirtyTwoBit(self.name).into());
        }
        Ok(Some(stopped))
    }
}

/// For the process that is to trace.
pub fn prepare_tracer() -> io::Result<()> {
    // A tracer that ignores `SIGCHLD` is not told of stops.
    query::set_ignored(Signal::SIGCHLD.0.into(), false)?;
    rewrite::prepare_decoder();
    // The recorder keeps a descriptor for each address space.
    let files = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files, maximum: files });
    Ok(())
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

fn is_text(path: &std::ffi::CStr) -> bool {
    let mut start = [0; 128];
    let file = rustix::fs::open(path, rustix::fs::OFlags::CLOEXEC, rustix::fs::Mode::empty());
    file.and_then(|file| rustix::io::read(file, &mut start))
        .is_ok_and(|length| !start[..length].contains(&0))
}

fn confine(filter: &[sock_filter]) -> io::Result<()> {
    // The recorder may have to make `rdtsc` fault later, so a refusal had better come now.
    for mode in [TimeStampCounterReadability::RaiseSIGSEGV, TimeStampCounterReadability::Readable] {
        rustix::process::set_time_stamp_counter_readability(mode)?;
    }
    // Without privilege, a filter is allowed only to a process that can gain none.
    match process::install_filter(filter) {
        Err(error) if error.raw_os_error() == Some(EACCES as i32) => {
            set_no_new_privs(true)?;
            process::install_filter(filter)
        }
        result => result,
    }
}

fn run_to_exec(task: Task) -> Result<Option<Stopped>> {
    loop {
        let resumed = match task.wait()? {
            Waited::Stopped(stopped, Stop::Exec) => return Ok(Some(stopped)),
            Waited::Stopped(stopped, stop) => carry_on(stopped, stop),
            Waited::Dead(status) if status & 0x7f == 0 => return Ok(None),
            Waited::Dead(status) => Err(CannotStart::Killed(Signal(status as u8 & 0x7f)))?,
        };
        resumed.or_else(|error| if is_gone(&error) { Ok(()) } else { Err(error) })?;
    }
}

fn carry_on(stopped: Stopped, stop: Stop) -> io::Result<()> {
    match stop {
        Stop::Signal(signal) => stopped.resume_with(Resume::Continue, signal),
        Stop::GroupStop(_) => stopped.resume(Resume::Listen),
        Stop::Exiting => stopped.let_die(),
        _ => stopped.resume(Resume::Continue),
    }
}

/// Has a program that is at the end of its `exec` exit with [`OWN_FAILURE`], or else kills it.
pub fn call_off(stopped: Stopped) {
    let task = stopped.task();
    let put_exit_first = || {
        // mov eax, exit_group; mov ebx or edi, STATUS; int 0x80 or syscall
        let code = if stopped.is_32_bit()? {
            [0xb8, 252, 0, 0, 0, 0xbb, OWN_FAILURE, 0, 0, 0, 0xcd, 0x80]
        } else {
            [0xb8, 231, 0, 0, 0, 0xbf, OWN_FAILURE, 0, 0, 0, 0x0f, 0x05]
        };
        let start = Addr(stopped.user_word(offset_of!(Registers, rip))?).page_down();
        Memory::open(task)?.poke(start, &code)?;
        stopped.set_user_word(offset_of!(Registers, rip), start.0)
    };
    if put_exit_first().and_then(|()| stopped.resume(Resume::Continue)).is_err() {
        let _ = task.send(Signal::SIGKILL);
    }
    while let Ok(Waited::Stopped(stopped, stop)) = task.wait() {
        let _ = carry_on(stopped, stop);
    }
}
