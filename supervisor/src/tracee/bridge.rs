//! Ptrace requests on a bare [`Task`], for the parts of `record/` that hold no [`Stopped`] yet.
#![allow(dead_code, reason = "it forwards every request, whether or not the recorder makes it")]

use std::io;

use syscalls::Sysno;
use trace_format::{Addr, Registers};

use super::{ExtendedState, Resume, Signal, SignalInfo, Stop, Stopped, Task, Waited};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OldStop {
    Seccomp,
    SyscallExit,
    Signal(Signal),
    Spawned,
    Exec,
    Exiting,
    Interrupted,
    GroupStop(Signal),
    Dead(i32),
}

impl From<Waited> for OldStop {
    fn from(waited: Waited) -> Self {
        match waited {
            Waited::Stopped(_, Stop::Seccomp) => Self::Seccomp,
            Waited::Stopped(_, Stop::SyscallExit) => Self::SyscallExit,
            Waited::Stopped(_, Stop::Signal(signal)) => Self::Signal(signal),
            Waited::Stopped(_, Stop::Spawned) => Self::Spawned,
            Waited::Stopped(_, Stop::Exec) => Self::Exec,
            Waited::Stopped(_, Stop::Exiting) => Self::Exiting,
            Waited::Stopped(_, Stop::Interrupted) => Self::Interrupted,
            Waited::Stopped(_, Stop::GroupStop(signal)) => Self::GroupStop(signal),
            Waited::Dead(status) => Self::Dead(status),
        }
    }
}

impl Task {
    pub fn assume_stopped(self) -> Stopped {
        Stopped::assumed(self)
    }

    pub fn old_wait(self) -> io::Result<OldStop> {
        self.wait().map(OldStop::from)
    }

    pub fn old_poll(self) -> io::Result<Option<OldStop>> {
        Ok(self.poll()?.map(OldStop::from))
    }

    pub fn old_poll_any() -> io::Result<Option<(Self, OldStop)>> {
        Ok(Self::poll_any()?.map(|(task, waited)| (task, waited.into())))
    }

    pub fn resume(self, how: Resume) -> io::Result<()> {
        self.assume_stopped().resume(how)
    }

    pub fn resume_with(self, how: Resume, signal: Signal) -> io::Result<()> {
        self.assume_stopped().resume_with(how, signal)
    }

    pub fn let_die(self) -> io::Result<()> {
        self.assume_stopped().let_die()
    }

    pub fn registers(self) -> io::Result<Registers> {
        self.assume_stopped().registers()
    }

    pub fn is_32_bit(self) -> io::Result<bool> {
        self.assume_stopped().is_32_bit()
    }

    pub fn set_registers(self, registers: &Registers) -> io::Result<()> {
        self.assume_stopped().set_registers(registers)
    }

    pub fn extended_state(self) -> io::Result<ExtendedState> {
        self.assume_stopped().extended_state()
    }

    pub fn set_extended_state(self, state: &ExtendedState) -> io::Result<()> {
        self.assume_stopped().set_extended_state(state)
    }

    pub fn signal_info(self) -> io::Result<SignalInfo> {
        self.assume_stopped().signal_info()
    }

    pub fn is_exiting(self) -> bool {
        self.assume_stopped().is_exiting()
    }

    pub fn set_signal_info(self, info: &SignalInfo) -> io::Result<()> {
        self.assume_stopped().set_signal_info(info)
    }

    pub fn signal_mask(self) -> io::Result<u64> {
        self.assume_stopped().signal_mask()
    }

    pub fn set_signal_mask(self, mask: u64) -> io::Result<()> {
        self.assume_stopped().set_signal_mask(mask)
    }

    pub fn event_message(self) -> io::Result<u64> {
        self.assume_stopped().event_message()
    }

    pub fn exit_status(self) -> io::Result<i32> {
        self.assume_stopped().exit_status()
    }

    pub fn debug_register(self, index: usize) -> io::Result<u64> {
        self.assume_stopped().debug_register(index)
    }

    pub fn set_debug_register(self, index: usize, value: u64) -> io::Result<()> {
        self.assume_stopped().set_debug_register(index, value)
    }

    pub fn user_word(self, offset: usize) -> io::Result<u64> {
        self.assume_stopped().user_word(offset)
    }

    pub fn set_user_word(self, offset: usize, value: u64) -> io::Result<()> {
        self.assume_stopped().set_user_word(offset, value)
    }

    pub fn inject(self, call: Sysno, args: &[u64]) -> io::Result<u64> {
        self.assume_stopped().inject(call, args)
    }

    pub fn run_to_doorbell(self, prepare: impl FnOnce(&mut Registers)) -> io::Result<u64> {
        self.assume_stopped().run_to_doorbell(prepare)
    }

    pub fn ring_doorbell(self) -> io::Result<()> {
        self.assume_stopped().ring_doorbell()
    }

    pub fn run_to_syscall(
        self,
        end: Addr,
        prepare: impl FnOnce(&mut Registers),
    ) -> io::Result<u64> {
        self.assume_stopped().run_to_syscall(end, prepare)
    }
}
