//! Making a stopped task run a syscall, or a routine of `rrpage`, for the supervisor.

use std::io;
use std::mem::offset_of;
use std::time::Duration;

use linux_raw_sys::errno::ESRCH;
use linux_raw_sys::general::__NR_restart_syscall;
use syscalls::Sysno;
use trace_format::{Addr, Registers};
use zerocopy::IntoBytes;

use super::memory::Memory;
use super::signal::Signal;
use super::stopped::{Resume, Standing, Stop, Stopped, Waited};
use super::task::Task;
use super::{image, unfiltered};
use crate::faults;
use crate::sys::process;

/// A call's number, and then its arguments.
type Encoded = [u64; 7];

impl Stopped {
    /// Runs a syscall in the task, whose registers, memory and signal mask end up as they were.
    /// Whatever stop it was in, it is in a [`Stop::Seccomp`] afterwards: when resumed, it runs the
    /// syscall that `orig_rax` names, if any.
    pub fn inject(&mut self, call: Sysno, args: &[u64]) -> io::Result<u64> {
        if unfiltered::is_chosen() {
            return self.inject_from(unfiltered::SITE, call, args);
        }
        self.run_to_doorbell(|registers| aim(registers, image::INJECT, call, args))
            .and_then(outcome)
    }

    /// Like [`Self::inject`] for each of `calls`, up to the first that fails, and with one stop for all.
    /// The list is put at `room`, where the task cannot change it.
    pub fn inject_all(
        &mut self,
        memory: &Memory,
        room: Addr,
        calls: &[(Sysno, &[u64])],
    ) -> io::Result<()> {
        if unfiltered::is_chosen() {
            return calls.iter().try_for_each(|(call, args)| self.inject(*call, args).map(drop));
        }
        let calls: Vec<_> = calls.iter().map(|(call, args)| encode(*call, args)).collect();
        memory.poke(room, calls.as_bytes())?;
        let prepare = |registers: &mut Registers| {
            (registers.rip, registers.r12, registers.r13) =
                (image::INJECT_ALL.0, room.0, calls.len() as u64);
            registers.rax = Registers::NO_SYSCALL;
        };
        let ended = faults::as_one(|| self.run_and_restore(image::DOORBELL_RUNG, &calls, prepare))?;
        outcome(ended.rdi).map(drop)
    }

    /// Runs the task from the registers that `prepare` sets until it rings the doorbell, and
    /// returns its `rdi` there. It leaves the task as [`Self::inject`] does.
    pub fn run_to_doorbell(&mut self, prepare: impl FnOnce(&mut Registers)) -> io::Result<u64> {
        self.run_to_syscall(image::DOORBELL_RUNG, prepare).map(|registers| registers.rdi)
    }

    /// Takes the task to a [`Stop::Seccomp`], as [`Self::inject`] does, and does nothing else.
    pub fn ring_doorbell(&mut self) -> io::Result<()> {
        if unfiltered::is_chosen() {
            self.1 = Standing::ForSeccomp;
            return Ok(());
        }
        self.run_to_doorbell(|registers| registers.rip = image::DOORBELL.0).map(drop)
    }

    /// Like [`Self::run_to_doorbell`], up to the `syscall` instruction that ends at `end`. It
    /// returns the registers there.
    pub fn run_to_syscall(
        &mut self,
        end: Addr,
        prepare: impl FnOnce(&mut Registers),
    ) -> io::Result<Registers> {
        faults::as_one(|| self.run_and_restore(end, &[], prepare))
    }

    /// For a task in a [`Stop::Seccomp`], which needs no `rrpage` for this: runs a call in place of
    /// the one that it has entered, and gives the result. The task ends up past the call, with the
    /// registers that it had.
    pub fn run_instead(&mut self, call: Sysno, args: [u64; 6]) -> io::Result<i64> {
        let saved = self.registers()?;
        let mut registers = Registers { orig_rax: call.id() as u64, ..saved };
        registers.set_syscall_args(args);
        self.set_registers(&registers)?;
        if self.run_with_wait(Resume::ToSyscallExit, wait_unless_killed)? == Stop::Exiting {
            return Err(self.leave_exit_stop());
        }
        let result = self.registers()?.rax as i64;
        self.set_registers(&saved).map(|()| result)
    }

    /// Makes the call of a [`Stop::Seccomp`] fail with `ENOSYS`, in a task of either width.
    pub fn skip_syscall(&self) -> io::Result<()> {
        self.set_user_word(offset_of!(Registers, orig_rax), Registers::NO_SYSCALL)
    }

    /// The task may make the call that `prepare` sets up, and those that are `listed`.
    fn run_and_restore(
        &mut self,
        end: Addr,
        listed: &[Encoded],
        prepare: impl FnOnce(&mut Registers),
    ) -> io::Result<Registers> {
        let saved = self.registers()?;
        let mask = self.signal_mask()?;
        let mut registers = Registers { cs: Registers::CODE_64, ..saved.normalized() };
        prepare(&mut registers);
        self.set_registers(&registers)?;
        self.set_signal_mask(mask | !Signal::FAULTS)?;

        let mut postponed = Vec::new();
        let mut job_stopped = false;
        let result = loop {
            match self.run_with_wait(Resume::Continue, wait_unless_killed)? {
                Stop::Seccomp => {
                    let made = self.registers()?;
                    if made.ip() == end {
                        break Ok(made);
                    }
                    // The program may have changed the code, to get a call past its filters.
                    let is_made = |number, args: &[u64]| {
                        made.orig_rax == number && made.syscall_args() == args
                    };
                    let is_asked_for = is_made(registers.rax, &registers.syscall_args())
                        || listed.iter().any(|[number, args @ ..]| is_made(*number, args));
                    if !is_asked_for && made.orig_rax != u64::from(__NR_restart_syscall) {
                        self.skip_syscall()?;
                    }
                }
                Stop::Signal(signal) if self.signal_info()?.is_fault() => {
                    let address = self.registers()?.ip();
                    break Err(io::Error::other(format!(
                        "injected code got {signal} at {address}"
                    )));
                }
                Stop::Signal(signal) => postponed.push(signal),
                Stop::GroupStop(_) => job_stopped = true,
                Stop::Exiting => return Err(self.leave_exit_stop()),
                Stop::SyscallExit | Stop::Spawned | Stop::Exec | Stop::Interrupted => {}
            }
        };

        self.set_registers(&saved)?;
        self.set_signal_mask(mask)?;
        postponed.into_iter().try_for_each(|signal| self.send(signal))?;
        if job_stopped {
            // Makes the kernel report the job-control stop again.
            self.interrupt()?;
        }
        result
    }
}

fn encode(call: Sysno, args: &[u64]) -> Encoded {
    let mut encoded = [call.id() as u64, 0, 0, 0, 0, 0, 0];
    encoded[1..][..args.len()].copy_from_slice(args);
    encoded
}

/// Has the code at `start` make this call.
pub(super) fn aim(registers: &mut Registers, start: Addr, call: Sysno, args: &[u64]) {
    let [number, args @ ..] = encode(call, args);
    (registers.rip, registers.rax) = (start.0, number);
    registers.set_syscall_args(args);
}

/// An injected call's `ESRCH`. It must not pass for ptrace's, which says that the task itself has died.
#[derive(Debug, thiserror::Error)]
#[error("an injected call found no such process")]
pub struct NoSuchProcess;

pub(super) fn outcome(result: u64) -> io::Result<u64> {
    match result as i64 {
        errno if errno == -i64::from(ESRCH) => Err(io::Error::other(NoSuchProcess)),
        errno @ -4095..0 => Err(io::Error::from_raw_os_error(-errno as i32)),
        _ => Ok(result),
    }
}

/// A leader's death is not reported until its threads have been reaped, so a plain wait for one
/// that is killed meanwhile would never end. Only the recorder has threads, and it blocks
/// `SIGCHLD`, which gives it a wait with a time limit.
pub(super) fn wait_unless_killed(task: Task) -> io::Result<Waited> {
    if process::block_signals(0)? & Signal::SIGCHLD.bit() == 0 {
        return task.wait();
    }
    loop {
        let quiet =
            process::take_signal(Signal::SIGCHLD.bit(), Duration::from_millis(20)).is_none();
        match task.poll()? {
            Some(waited) => return Ok(waited),
            None if quiet && task.is_zombie() => {
                return Err(io::Error::from_raw_os_error(ESRCH as i32));
            }
            None => {}
        }
    }
}
