//! The process that the user has started for an attach.
//!
//! Its child does the tracing, in a session of its own and with every signal blocked. So whatever becomes
//! of this process, the tracer only hears that it is to detach.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use rustix::process as own;
use rustix::termios::isatty;

use crate::procfs::ProcDir;
use crate::sys::{process, query};
use crate::tracee::{Signal, SignalInfo};

/// The signals at which a recording that was attached ends.
pub(super) const ENDING: u64 =
    Signal::mask(&[Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT]);
/// How soon it is noticed that the terminal has gone without a `SIGHUP`.
const LONGEST_SLEEP: Duration = Duration::from_millis(200);

pub struct Front {
    tracer: i32,
}

impl Front {
    /// Forks the tracer, and returns `None` in that. The caller has no other thread.
    pub fn split() -> io::Result<Option<Self>> {
        // `nohup` asks for that. A shell also has a background job ignore `SIGINT`, which asks for nothing.
        let [ignored] = ProcDir::own().status_masks(["SigIgn"])?;
        let heeded = ENDING & !(ignored & Signal::SIGHUP.bit());
        query::set_ignored(Signal::SIGCHLD.0.into(), false)?;
        // The standby of a tracer that dies then becomes a child of this one.
        own::set_child_subreaper(Some(own::getpid()))?;
        let (front, mask) = (own::getpid(), process::block_signals(u64::MAX)?);
        if let Some(tracer) = process::fork_and_return()? {
            process::set_signal_mask(mask | heeded | Signal::SIGCHLD.bit())?;
            return Ok(Some(Self { tracer }));
        }
        own::setsid()?;
        own::set_parent_process_death_signal(Some(own::Signal::TERM))?;
        if own::getppid() != Some(front) {
            process::signal_process(std::process::id() as i32, Signal::SIGTERM.0.into())?;
        }
        // `pkill -9 backspin` then ends only the front.
        rustix::thread::set_name(c"bs-tracer")?;
        // The standby shares its memory, and would be killed with it. Only a privileged one can ask to be spared.
        let _ = std::fs::write("/proc/self/oom_score_adj", "-1000");
        Ok(None)
    }

    /// For a tracer that has been killed. Gives the exit status of its standby, if it had one.
    pub fn wait_for_standby(&self) -> Option<i32> {
        ExitStatus::from_raw(process::wait(-1, true).ok()??.1).code()
    }

    /// Returns how the tracer has ended.
    pub fn wait(&self) -> io::Result<ExitStatus> {
        let terminals = || [isatty(io::stdin()), isatty(io::stdout()), isatty(io::stderr())];
        let at_first = terminals();
        loop {
            if let Some((_, status)) = process::wait(self.tracer, false)? {
                return Ok(ExitStatus::from_raw(status));
            }
            let taken = process::take_signal(ENDING | Signal::SIGCHLD.bit(), LONGEST_SLEEP);
            if taken.is_some_and(|it| SignalInfo(it).signal() != Signal::SIGCHLD)
                || terminals() != at_first
            {
                process::signal_process(self.tracer, Signal::SIGTERM.0.into())?;
            }
        }
    }
}
