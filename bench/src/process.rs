//! Runs one command, and says what it cost.
#![allow(unsafe_code, reason = "neither std nor rustix has wait4")]

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{Read, Seek};
use std::mem::MaybeUninit;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use linux_raw_sys::general::rusage;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{
    Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, kill_process_group, pidfd_open, waitid,
};
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use syscalls::{Sysno, syscall};

const TIME_LIMIT: Timespec = Timespec { tv_sec: 600, tv_nsec: 0 };
/// How much of stderr a failure shows.
const LINES_QUOTED: usize = 12;

pub struct Run {
    /// `None` if it ran out of time.
    status: Option<ExitStatus>,
    pub seconds: f64,
    /// The resident size of the largest process, a tracer aside.
    pub peak_bytes: u64,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Run {
    pub fn succeeded(self) -> Result<Self> {
        let lines: Vec<_> = self.stderr.lines().collect();
        let last_words = lines[lines.len().saturating_sub(LINES_QUOTED)..].join("\n");
        let status = self.status.with_context(|| format!("it ran out of time\n{last_words}"))?;
        ensure!(status.success(), "it failed ({status})\n{last_words}");
        Ok(self)
    }
}

/// The path leaves out version managers, whose wrappers would be timed too.
pub fn command_in(home: &Path, program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.current_dir(home).env_clear();
    command.env("PATH", "/usr/bin:/bin:/usr/local/bin:/usr/sbin:/sbin").env("HOME", home);
    command
}

/// Runs a command that must succeed.
pub fn run(command: &mut Command) -> Result<Run> {
    attempt(command)?.succeeded().with_context(|| format!("{:?}", name(command)))
}

/// Runs a command, and ends whatever it leaves behind.
pub fn attempt(command: &mut Command) -> Result<Run> {
    let (stdout, stderr) = (tempfile::tempfile()?, tempfile::tempfile()?);
    command.stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
    let name = name(command);

    let start = Instant::now();
    let child = command.process_group(0).spawn().with_context(|| format!("cannot run {name:?}"))?;
    let pid = Pid::from_child(&child);
    let exit = pidfd_open(pid, PidfdFlags::empty())?;
    let in_time = poll(&mut [PollFd::new(&exit, PollFlags::IN)], Some(&TIME_LIMIT))? > 0;
    if in_time {
        // A pidfd shows a death that a tracer is still holding back, to finish its trace.
        waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT)?;
    }
    let seconds = start.elapsed().as_secs_f64();
    let _ = kill_process_group(pid, Signal::KILL);
    let (status, usage) = reap(pid)?;

    let stderr = String::from_utf8_lossy(&contents(stderr)?).into_owned();
    Ok(Run {
        status: in_time.then_some(status),
        seconds,
        peak_bytes: usage.ru_maxrss as u64 * 1024,
        stdout: contents(stdout)?,
        stderr,
    })
}

pub fn run_on_one_core(command: &mut Command) -> Result<Run> {
    let (all, mut one) = (sched_getaffinity(None)?, CpuSet::new());
    one.set(sched_getcpu());
    sched_setaffinity(None, &one)?;
    let result = run(command);
    sched_setaffinity(None, &all)?;
    result
}

fn name(command: &Command) -> OsString {
    let words: Vec<_> = [command.get_program()].into_iter().chain(command.get_args()).collect();
    words.join(" ".as_ref())
}

fn reap(pid: Pid) -> Result<(ExitStatus, rusage)> {
    let (mut status, mut usage) = (0i32, MaybeUninit::<rusage>::uninit());
    // SAFETY: the kernel writes an `int` and a `rusage`, to locals of those types.
    unsafe { syscall!(Sysno::wait4, pid.as_raw_pid(), &raw mut status, 0, usage.as_mut_ptr()) }
        .map_err(|errno| anyhow!("wait4: {errno}"))?;
    // SAFETY: a `wait4` that succeeds has filled in all of it.
    Ok((ExitStatus::from_raw(status), unsafe { usage.assume_init() }))
}

fn contents(mut file: File) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(bytes)
}
