//! A traced thread in a ptrace stop. Only a wait produces one, and resuming consumes it.
//!
//! `SIGKILL` can end a thread at any moment, even during a stop, so any request may fail with an
//! error for which [`is_gone`] holds. A killed thread may also move unseen from the stop that was
//! reported to a [`Stop::Exiting`]. The requests that would mistake the one for the other fail in
//! the same way.

use std::io;
use std::ops::Deref;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use linux_raw_sys::elf_uapi::{NT_PRSTATUS, NT_X86_XSTATE};
use linux_raw_sys::ptrace as kernel;
use rustix::io::Errno;
use trace_format::Registers;
use zerocopy::IntoBytes;

use super::extended::ExtendedState;
use super::reaping;
use super::signal::{Signal, SignalInfo};
use super::task::Task;
use crate::faults;
use crate::sys::ptrace::{self, Command, Item};

/// `offsetof(struct user, u_debugreg)`.
const DEBUG_REGISTERS: usize = 848;

const OPTIONS: u32 = kernel::PTRACE_O_TRACESYSGOOD
    | kernel::PTRACE_O_TRACEFORK
    | kernel::PTRACE_O_TRACEVFORK
    | kernel::PTRACE_O_TRACECLONE
    | kernel::PTRACE_O_TRACEEXEC
    | kernel::PTRACE_O_TRACESECCOMP
    | kernel::PTRACE_O_EXITKILL;

static EXITS_STOP: AtomicBool = AtomicBool::new(false);
static STOPS_SEEN: AtomicU64 = AtomicU64::new(0);

/// A task that a wait found stopped, and that has not been resumed since. Dropping it leaves the
/// task stopped.
#[derive(Debug)]
pub struct Stopped(Task, pub(super) Standing);

/// Whether a stop is what the kernel has reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Standing {
    Real,
    /// It [stands in](super::unfiltered) for a [`Stop::Seccomp`].
    ForSeccomp,
}

/// What a wait found.
#[derive(Debug)]
pub enum Waited {
    Stopped(Stopped, Stop),
    /// The task has been reaped, with this `wait` status.
    Dead(i32),
}

/// Why a task stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// At the start of a syscall that the filter traps.
    Seccomp,
    /// At the end of a syscall, after [`Resume::ToSyscallExit`].
    SyscallExit,
    /// About to receive a signal.
    Signal(Signal),
    /// Inside `fork`, `vfork` or `clone`; the event message is the new tid.
    Spawned,
    /// Inside a successful `exec`; the event message is the former tid.
    Exec,
    /// About to die.
    Exiting,
    /// Interrupted by the tracer, newly attached, or continued after job control.
    Interrupted,
    /// Stopped by job control.
    #[allow(clippy::enum_variant_names, reason = "this is ptrace's own term")]
    GroupStop(Signal),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resume {
    Continue,
    ToSyscallExit,
    Step,
    /// Leave it in its job-control stop, but report when that ends.
    Listen,
}

/// A task died where its next stop was expected, and has been reaped.
#[derive(Debug, thiserror::Error)]
#[error("the traced process has ended, with wait status {0:#x}")]
struct Died(i32);

/// Whether a request failed because the task was killed.
pub fn is_gone(error: &io::Error) -> bool {
    Errno::from_io_error(error) == Some(Errno::SRCH) || death_status(error).is_some()
}

/// The task's `wait` status, if the request that failed has reaped it. No wait will report it again.
pub fn death_status(error: &io::Error) -> Option<i32> {
    error.get_ref()?.downcast_ref().map(|Died(status)| *status)
}

impl Stop {
    fn from_status(status: i32) -> Self {
        let signal = Signal((status >> 8) as u8);
        match (status >> 16) as u32 {
            0 if signal.0 & 0x80 != 0 => Self::SyscallExit,
            0 => Self::Signal(signal),
            kernel::PTRACE_EVENT_SECCOMP => Self::Seccomp,
            kernel::PTRACE_EVENT_EXEC => Self::Exec,
            kernel::PTRACE_EVENT_EXIT => Self::Exiting,
            kernel::PTRACE_EVENT_STOP if signal == Signal::SIGTRAP => Self::Interrupted,
            kernel::PTRACE_EVENT_STOP => Self::GroupStop(signal),
            _ => Self::Spawned,
        }
    }
}

impl Waited {
    fn from_status(task: Task, status: i32) -> Self {
        if status & 0xff != 0x7f {
            return Self::Dead(status);
        }
        STOPS_SEEN.fetch_add(1, Relaxed);
        Self::Stopped(Stopped(task, Standing::Real), Stop::from_status(status))
    }

    /// Makes death an error, for which [`is_gone`] holds and [`death_status`] has the status.
    pub fn stopped(self) -> io::Result<(Stopped, Stop)> {
        match self {
            Self::Stopped(stopped, stop) => Ok((stopped, stop)),
            Self::Dead(status) => Err(io::Error::other(Died(status))),
        }
    }
}

impl Task {
    /// Traces a process and all that it spawns; they die with this one. `more_options` are
    /// `PTRACE_O_*` flags.
    pub fn seize(pid: i32, more_options: u32) -> io::Result<Self> {
        Self(pid).ask_with_options(Command::Seize, OPTIONS | more_options).map(|()| Self(pid))
    }

    /// Traces one thread, which comes to no harm if this process dies.
    pub fn seize_lightly(self) -> io::Result<()> {
        ptrace::command(Command::Seize, self.0, 0, kernel::PTRACE_O_TRACESYSGOOD as usize)
    }

    fn ask_with_options(self, command: Command, options: u32) -> io::Result<()> {
        ptrace::command(command, self.0, 0, options as usize)?;
        EXITS_STOP.fetch_or(options & kernel::PTRACE_O_TRACEEXIT != 0, Relaxed);
        Ok(())
    }

    pub fn wait(self) -> io::Result<Waited> {
        let (_, status) = reaping::wait(self.0, true)?.ok_or(io::ErrorKind::WouldBlock)?;
        Ok(Waited::from_status(self, status))
    }

    /// This task's next stop or its death, if that has happened.
    pub fn poll(self) -> io::Result<Option<Waited>> {
        Ok(reaping::wait(self.0, false)?.map(|(_, status)| Waited::from_status(self, status)))
    }

    /// Any task's next stop or its death, if there is one.
    pub fn poll_any() -> io::Result<Option<(Self, Waited)>> {
        let found = reaping::wait(-1, false)?;
        Ok(found.map(|(tid, status)| (Self(tid), Waited::from_status(Self(tid), status))))
    }

    /// How many stops all tasks have made.
    pub fn stops_seen() -> u64 {
        STOPS_SEEN.load(Relaxed)
    }
}

impl Deref for Stopped {
    type Target = Task;

    fn deref(&self) -> &Task {
        &self.0
    }
}

impl Stopped {
    pub fn task(&self) -> Task {
        self.0
    }

    pub fn resume(self, how: Resume) -> io::Result<()> {
        self.resume_with(how, Signal(0))
    }

    /// Resumes from a [`Stop::Signal`], delivering `signal`.
    pub fn resume_with(mut self, how: Resume, signal: Signal) -> io::Result<()> {
        if self.1 == Standing::ForSeccomp {
            faults::as_one(|| self.enter_call())?;
        }
        let command = match how {
            Resume::Continue => Command::Continue,
            Resume::ToSyscallExit => Command::Syscall,
            Resume::Step => Command::Step,
            Resume::Listen => Command::Listen,
        };
        self.fail_if_exiting()?;
        ptrace::command(command, self.tid(), 0, signal.0.into())
    }

    /// Lets it run on untraced. Nothing more is heard of it.
    pub fn detach(self) -> io::Result<()> {
        ptrace::command(Command::Detach, self.tid(), 0, 0)
    }

    /// Lets it, and the tasks that it makes, die without a [`Stop::Exiting`].
    pub fn skip_exit_stop(&self) -> io::Result<()> {
        ptrace::command(Command::SetOptions, self.tid(), 0, OPTIONS as usize)
    }

    /// [`Self::detach`] from a [`Stop::Signal`], delivering `signal`.
    pub fn detach_with(self, signal: Signal) -> io::Result<()> {
        ptrace::command(Command::Detach, self.tid(), 0, signal.0.into())
    }

    /// Traces a thread that was seized lightly as [`Task::seize`] does, with exit stops.
    pub fn tighten_hold(&self, dies_with_tracer: bool) -> io::Result<()> {
        let spared = if dies_with_tracer { 0 } else { kernel::PTRACE_O_EXITKILL };
        self.ask_with_options(Command::SetOptions, OPTIONS & !spared | kernel::PTRACE_O_TRACEEXIT)
    }

    /// Resumes from a [`Stop::Exiting`].
    pub fn let_die(self) -> io::Result<()> {
        ptrace::command(Command::Continue, self.tid(), 0, 0)
    }

    /// [`Self::let_die`] for a borrower, who hands the error on to tell the owner of the death.
    pub fn leave_exit_stop(&mut self) -> io::Error {
        Self(self.0, self.1).let_die().err().unwrap_or(Errno::SRCH.into())
    }

    /// Resumes the task, and waits for its next stop. Death is an error, as in [`Waited::stopped`].
    pub fn run(&mut self, how: Resume) -> io::Result<Stop> {
        self.run_with_wait(how, Task::wait)
    }

    /// Like [`Self::run`], for a caller that has its own way of waiting for this task.
    pub fn run_with_wait(
        &mut self,
        how: Resume,
        wait: impl FnOnce(Task) -> io::Result<Waited>,
    ) -> io::Result<Stop> {
        Self(self.0, self.1).resume(how)?;
        let (stopped, stop) = wait(self.0)?.stopped()?;
        *self = stopped;
        Ok(stop)
    }

    /// The kind of stop that it is in now. An injected call changes that.
    pub fn reason(&self) -> io::Result<Stop> {
        let mut info = SignalInfo([0; 128]);
        ptrace::get(Item::SignalInfo, self.tid(), &mut info.0)?;
        if self.1 == Standing::ForSeccomp && !self.is_exiting() {
            return Ok(Stop::Seccomp);
        }
        // The kernel gives ptrace's own stops the code that `wait` reports for them.
        let (signal, code) = (i32::from(info.signal().0), info.code());
        let is_ptraces = code > 0x80 && code & 0x7f == signal;
        Ok(Stop::from_status(if is_ptraces { code << 8 } else { signal << 8 }))
    }

    pub fn registers(&self) -> io::Result<Registers> {
        let mut registers = Registers::default();
        ptrace::get(Item::Registers, self.tid(), registers.as_mut_bytes())?;
        Ok(registers)
    }

    /// Whether it runs 32-bit code, for which the kernel offers a smaller register set.
    pub fn is_32_bit(&self) -> io::Result<bool> {
        let mut room = [0; size_of::<Registers>()];
        Ok(ptrace::get_register_set(NT_PRSTATUS, self.tid(), &mut room)? < room.len())
    }

    pub fn set_registers(&self, registers: &Registers) -> io::Result<()> {
        ptrace::set(Item::Registers, self.tid(), registers.as_bytes())
    }

    pub fn extended_state(&self) -> io::Result<ExtendedState> {
        let mut area = vec![0; ExtendedState::MAX_SIZE];
        let size = ptrace::get_register_set(NT_X86_XSTATE, self.tid(), &mut area)?;
        area.truncate(size);
        Ok(ExtendedState::from_area(area))
    }

    pub fn set_extended_state(&self, state: &ExtendedState) -> io::Result<()> {
        ptrace::set_register_set(NT_X86_XSTATE, self.tid(), state.area())
    }

    pub fn signal_info(&self) -> io::Result<SignalInfo> {
        let mut info = [0; 128];
        ptrace::get(Item::SignalInfo, self.tid(), &mut info)?;
        let info = SignalInfo(info);
        let at_exit = info.signal() == Signal::SIGTRAP
            && info.code() as u32 >> 8 == kernel::PTRACE_EVENT_EXIT;
        if at_exit { Err(Errno::SRCH.into()) } else { Ok(info) }
    }

    /// Whether it has been killed since it stopped, and is now in a [`Stop::Exiting`], or on its
    /// way there.
    pub fn is_exiting(&self) -> bool {
        faults::uncounted(|| self.signal_info()).is_err_and(|error| is_gone(&error))
    }

    fn fail_if_exiting(&self) -> io::Result<()> {
        if EXITS_STOP.load(Relaxed) && self.is_exiting() { Err(Errno::SRCH.into()) } else { Ok(()) }
    }

    pub fn set_signal_info(&self, info: &SignalInfo) -> io::Result<()> {
        ptrace::set(Item::SignalInfo, self.tid(), &info.0)
    }

    pub fn signal_mask(&self) -> io::Result<u64> {
        self.word(Item::SignalMask)
    }

    /// This also forgets a mask that `ppoll` or `sigsuspend` was about to restore.
    pub fn set_signal_mask(&self, mask: u64) -> io::Result<()> {
        ptrace::set(Item::SignalMask, self.tid(), mask.as_bytes())
    }

    pub fn event_message(&self) -> io::Result<u64> {
        let message = self.word(Item::EventMessage)?;
        self.fail_if_exiting().map(|()| message)
    }

    /// In a [`Stop::Exiting`], its `wait` status.
    pub fn exit_status(&self) -> io::Result<i32> {
        Ok(self.word(Item::EventMessage)? as i32)
    }

    pub fn debug_register(&self, index: usize) -> io::Result<u64> {
        self.user_word(DEBUG_REGISTERS + 8 * index)
    }

    pub fn set_debug_register(&self, index: usize, value: u64) -> io::Result<()> {
        self.set_user_word(DEBUG_REGISTERS + 8 * index, value)
    }

    /// The word at this offset in `struct user`, which starts with the [`Registers`].
    pub fn user_word(&self, offset: usize) -> io::Result<u64> {
        self.word(Item::UserWord(offset))
    }

    pub fn set_user_word(&self, offset: usize, value: u64) -> io::Result<()> {
        ptrace::command(Command::PokeUser, self.tid(), offset, value as usize)
    }

    fn word(&self, item: Item) -> io::Result<u64> {
        let mut word = 0u64;
        ptrace::get(item, self.tid(), word.as_mut_bytes())?;
        Ok(word)
    }

    fn tid(&self) -> i32 {
        self.0.0
    }
}
