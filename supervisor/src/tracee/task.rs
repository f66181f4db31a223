//! The id of a traced kernel thread, and what can be done to it whether or not it is stopped.

use std::io;
use std::os::fd::OwnedFd;

use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::faults;
use crate::sys::process;
use crate::sys::ptrace::{self, Command};

use super::extended::ExtendedState;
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

    /// One of the sets of `PTRACE_GETREGSET`, for a task that is stopped and that another owner holds.
    pub fn register_set(self, set: u32) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; ExtendedState::MAX_SIZE];
        let length = ptrace::get_register_set(set, self.0, &mut bytes)?;
        bytes.truncate(length);
        Ok(bytes)
    }

    /// A pidfd through which its descriptors can be reached.
    pub fn open_pidfd(self) -> io::Result<OwnedFd> {
        /// From Linux 6.9. Before that, only a process's first thread has a pidfd.
        const PIDFD_THREAD: PidfdFlags =
            PidfdFlags::from_bits_retain(linux_raw_sys::general::O_EXCL);
        let open = |id, flags| -> io::Result<_> {
            Ok(pidfd_open(Pid::from_raw(id).ok_or(io::ErrorKind::InvalidInput)?, flags)?)
        };
        open(self.0, PIDFD_THREAD)
            .or_else(|_| open(self.proc().thread_group()?, PidfdFlags::empty()))
    }

    pub fn send(self, signal: Signal) -> io::Result<()> {
        faults::check()?;
        process::signal_thread(self.0, signal.0.into())
    }
}
