//! The ways in which dealing with a thread can fail, and a recording can end before its program.

use std::cell::Cell;
use std::fmt::Display;
use std::io;
use std::panic::{self, AssertUnwindSafe};

use rustix::io::Errno;

use crate::tracee::{NoSuchProcess, Task, is_gone};

pub type Result<T, E = Failure> = std::result::Result<T, E>;

#[derive(Debug)]
pub enum Failure {
    /// A tracee was killed, which can happen at any moment. Recording goes on.
    Died,
    /// The trace ends here, for this reason. The undo log is right, so the program runs on.
    MustEnd(String),
    /// The same, at the user's wish.
    Over(&'static str),
    /// An attach was given up before it had changed anything.
    Refused(anyhow::Error),
    /// The trace ends, and the undo log is wrong about this thread. It could do anything if it ran
    /// on, so its process is killed.
    UnknownState(Task, String),
}

impl Failure {
    pub fn must_end(why: impl Display) -> Self {
        Self::MustEnd(why.to_string())
    }

    pub fn reason(&self) -> &str {
        match self {
            Self::Died => "a thread vanished",
            Self::Over(why) => why,
            Self::Refused(_) => "the attach was refused",
            Self::MustEnd(why) | Self::UnknownState(_, why) => why,
        }
    }

    /// Says what was being tried.
    pub fn context(self, what: impl Display) -> Self {
        match self {
            Self::Died | Self::Over(_) | Self::Refused(_) => self,
            Self::MustEnd(why) => Self::MustEnd(format!("{what}: {why}")),
            Self::UnknownState(task, why) => Self::UnknownState(task, format!("{what}: {why}")),
        }
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        if is_gone(&error) { Self::Died } else { Self::must_end(error) }
    }
}

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        io::Error::from(errno).into()
    }
}

/// Tells the kernel's refusal of a request, which the program's own call would meet too, from a
/// failure to make the request at all. A bad pointer and an injected call's error are refusals.
pub fn refusable<T>(outcome: io::Result<T>) -> io::Result<Result<T, Errno>> {
    match outcome {
        Ok(value) => Ok(Ok(value)),
        Err(error) if is_gone(&error) => Err(error),
        Err(error) if error.get_ref().is_some_and(|it| it.is::<NoSuchProcess>()) => {
            Ok(Err(Errno::SRCH))
        }
        Err(error) => Errno::from_io_error(&error).map(Err).ok_or(error),
    }
}

/// Turns a panic in `work` into a failure. The user gets one warning for it, and no other report.
pub fn catching_panics(work: impl FnOnce() -> Result<()>) -> Result<()> {
    thread_local!(static REPORT: Cell<String> = const { Cell::new(String::new()) });
    let usual = panic::take_hook();
    panic::set_hook(Box::new(|report| REPORT.set(report.to_string().replace('\n', " "))));
    // Afterwards only the undo log is relied on, and nothing can panic halfway through changing it.
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    panic::set_hook(usual);
    outcome.unwrap_or_else(|_| Err(Failure::MustEnd(format!("the recorder {}", REPORT.take()))))
}
