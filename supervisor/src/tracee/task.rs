//! The id of a traced kernel thread, and what can be done to it whether or not it is stopped.

use std::io;

use crate::faults;
use crate::sys::process;
use crate::sys::ptrace::{self, Command};

use super::signal::Signal;

/// A thread that this thread traces. It is only an id: a ptrace request takes a `Stopped`, which
/// comes from a wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Task(pub i32);

impl Task {
    /// Asks for a `Stop::Interrupted`. Another stop may come first, or in its place.
    pub fn interrupt(self) -> io::Result<()> {
        ptrace::command(Command::Interrupt, self.0, 0, 0)
    }

    pub fn send(self, signal: Signal) -> io::Result<()> {
        faults::check()?;
        process::signal_thread(self.0, signal.0.into())
    }
}
