//! Backspin as the program's parent. Whoever sends it a signal means the program.
//!
//! The program has a process group of its own, so no signal reaches both, and every signal that
//! comes here is passed on. That group takes over the terminal, and this process stops when the
//! program does, so a shell sees one job.

use std::fs::File;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use linux_raw_sys::general::{SI_KERNEL, SI_TKILL};
use rustix::io::Errno;
use rustix::process::{self as own, Pid, WaitOptions};
use rustix::termios::{tcgetpgrp, tcsetpgrp};

use super::duties::OUT_OF_TIME;
use super::roles::Arrangement;
use crate::procfs;
use crate::record::signals::STOPPING;
use crate::sys::process;
use crate::tracee::{Signal, SignalInfo};

/// What a terminal sends to a whole process group.
const FROM_TERMINAL: u64 =
    Signal::mask(&[Signal::SIGINT, Signal::SIGQUIT, Signal::SIGWINCH, Signal::SIGHUP]);
const JOB_CONTROL: u64 = STOPPING | Signal::SIGCONT.bit();

pub struct Relay {
    arrangement: Arrangement,
    /// The program's first process, whose pid is also its group's.
    program: i32,
    tracer: i32,
    terminal: Terminal,
    /// The program's, once it has ended.
    status: Option<ExitStatus>,
}

impl Relay {
    pub(super) fn new(arrangement: Arrangement, program: i32, tracer: i32, tty: Terminal) -> Self {
        Self { arrangement, program, tracer, terminal: tty, status: None }
    }

    /// Returns how the run ended, once both the program and the tracer have.
    pub fn run(mut self) -> io::Result<ExitStatus> {
        let mut tracers = None;
        loop {
            // As PID 1, this process also reaps orphans.
            while let Some((pid, status)) = next_change()? {
                match status.stopped_signal() {
                    Some(signal) if pid == self.program => self.stop_too(Signal(signal as u8))?,
                    Some(_) => {}
                    None if pid == self.tracer => tracers = Some(status),
                    None if pid == self.program && self.status.is_none() => {
                        self.status = Some(status);
                        self.take_terminal_back();
                    }
                    None => {}
                }
            }
            match (self.status, tracers) {
                (Some(_), Some(tracers)) if tracers.code() == Some(OUT_OF_TIME.into()) => {
                    return Ok(ExitStatus::from_raw(Signal::SIGKILL.0.into()));
                }
                // The processes that were left have died with a tracer that was killed.
                (Some(status), Some(tracers)) if status.success() => return Ok(tracers),
                (Some(status), Some(_)) => return Ok(status),
                _ => {}
            }
            if let Some(info) = process::take_signal(u64::MAX, Duration::from_hours(1)) {
                self.forward(&SignalInfo(info));
            }
        }
    }

    fn forward(&self, info: &SignalInfo) {
        let (signal, sender) = (info.signal(), (info.code() <= 0).then(|| info.sender()));
        let is_own = signal == Signal::SIGCHLD && sender.is_none() || sender == Some(self.tracer);
        let is_terminals = info.code() == SI_KERNEL as i32 && signal.bit() & FROM_TERMINAL != 0;
        if is_own {
            return;
        }
        if self.status.is_some() && signal != Signal::SIGHUP {
            // Only those that are left can be meant. A hang-up is not for one that has left the job.
            let left = procfs::processes().filter(|it| it.tracer().ok() == Some(self.tracer));
            left.filter(|it| Some(it.0) != sender).for_each(|it| pass_on(info, it.0));
        } else if self.status.is_some() || is_terminals || signal.bit() & JOB_CONTROL != 0 {
            self.signal_job(signal);
        } else if sender != Some(self.program) {
            pass_on(info, self.program);
        } else if let (Arrangement::Wait, Some(parent)) = (self.arrangement, own::getppid()) {
            // The program means its parent, which would be this process's.
            pass_on(info, parent.as_raw_pid());
        }
    }

    fn signal_job(&self, signal: Signal) {
        if signal == Signal::SIGCONT && self.status.is_none() && self.terminal.is_ours() {
            Pid::from_raw(self.program).inspect(|group| self.terminal.give_to(*group));
        }
        let _ = process::signal_group(self.program, signal.0.into());
    }

    /// Returns once this process has been continued.
    fn stop_too(&self, signal: Signal) -> io::Result<()> {
        self.take_terminal_back();
        process::raise_unblocked(signal.0.into())?;
        match process::take_signal(Signal::SIGCONT.bit(), Duration::ZERO) {
            Some(info) => self.forward(&SignalInfo(info)),
            // A job that no shell could continue ignores the terminal's stops, and so does PID 1.
            None if signal != Signal::SIGSTOP => self.signal_job(Signal::SIGCONT),
            None => {}
        }
        Ok(())
    }

    fn take_terminal_back(&self) {
        if self.terminal.foreground() == Pid::from_raw(self.program)
            && let Some(group) = own_group()
        {
            self.terminal.give_to(group);
        }
    }
}

/// A group that is led from outside this pid namespace has no id here.
fn own_group() -> Option<Pid> {
    const PGRP: usize = 5;
    Pid::from_raw(procfs::ProcDir::own().stat_field(PGRP).ok()? as i32)
}

fn next_change() -> io::Result<Option<(i32, ExitStatus)>> {
    match own::wait(WaitOptions::NOHANG | WaitOptions::UNTRACED) {
        Ok(it) => Ok(it.map(|(pid, how)| (pid.as_raw_pid(), ExitStatus::from_raw(how.as_raw())))),
        Err(Errno::CHILD) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}

/// Sends `pid` a signal that this process has received. One that was queued keeps its value and its
/// sender. The kernel lets no other kind be sent in another's name.
pub fn pass_on(info: &SignalInfo, pid: i32) {
    let _ = match info.code() {
        SI_TKILL | 0.. => process::signal_process(pid, info.signal().0.into()),
        _ => process::queue_signal(pid, &info.0),
    };
}

/// The controlling terminal, if there is one.
pub(super) struct Terminal(Option<File>);

impl Terminal {
    pub fn find() -> Self {
        // A container may have a terminal and no `/dev`.
        let streams = (0..=2).filter_map(|it| crate::sys::descriptor::duplicate(it).ok());
        Self(File::open("/dev/tty").into_iter().chain(streams).find(|it| tcgetpgrp(it).is_ok()))
    }

    pub fn is_ours(&self) -> bool {
        self.foreground().is_some_and(|group| Some(group) == own_group())
    }

    /// `SIGTTOU` has to be blocked.
    pub fn give_to(&self, group: Pid) {
        if let Some(terminal) = &self.0 {
            let _ = tcsetpgrp(terminal, group);
        }
    }

    fn foreground(&self) -> Option<Pid> {
        tcgetpgrp(self.0.as_ref()?).ok()
    }
}
