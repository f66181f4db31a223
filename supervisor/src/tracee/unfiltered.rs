//! Injecting calls into tasks that have no seccomp filter of ours, as after an attach.
//!
//! Such a task never makes a [`Stop::Seccomp`] for us, so ptrace's own stops at both ends of a call do
//! the work. The stop at a call's entry is no place to stay: a filter of the program's would get to
//! judge even a call that is skipped there. So the task stays in whatever stop it has reached, and that
//! *stands in* for a seccomp stop. If the task's `orig_rax` names a call when it is resumed, it is
//! first taken into the kernel through `rrpage`, and given its own registers there.

use std::cell::{Cell, RefCell};
use std::io;

use linux_raw_sys::ptrace::PTRACE_EVENTMSG_SYSCALL_ENTRY;
use rustix::io::Errno;
use syscalls::Sysno;
use trace_format::{Addr, Registers};

use super::image;
use super::inject::{aim, outcome, wait_unless_killed};
use super::signal::Signal;
use super::stopped::{Resume, Standing, Stop, Stopped};
use crate::faults;

/// The `syscall` instruction through which calls are injected.
pub const SITE: Addr = Addr(image::INJECTED.0 - 2);

/// Says whether a call may be made from the instruction that ends at an address.
pub type Judge = Box<dyn Fn(Addr, Sysno, &[u64]) -> bool>;

thread_local! {
    static IS_CHOSEN: Cell<bool> = const { Cell::new(false) };
    static JUDGES: RefCell<Vec<Judge>> = const { RefCell::new(Vec::new()) };
}

/// Declares that no task of this tracer's has its filter.
pub fn choose() {
    IS_CHOSEN.set(true);
}

pub fn is_chosen() -> bool {
    IS_CHOSEN.get()
}

/// Makes each injection that `judge` objects to fail with `EPERM`, since a task's filter might kill for it.
pub fn obey(judge: Judge) {
    JUDGES.with_borrow_mut(|judges| judges.push(judge));
}

/// What came in the way of a task that was being moved, and has to be made up for.
#[derive(Default)]
struct Missed {
    signals: Vec<Signal>,
    has_paused: bool,
}

impl Stopped {
    /// [`Self::inject`], through the `syscall` instruction at `site`.
    pub fn inject_from(&mut self, site: Addr, call: Sysno, args: &[u64]) -> io::Result<u64> {
        if !JUDGES.with_borrow(|judges| judges.iter().all(|allows| allows(site + 2, call, args))) {
            return Err(Errno::PERM.into());
        }
        let result = faults::as_one(|| {
            self.on_excursion(site, call, args, |stopped, missed| {
                while stopped.advance(missed)? != Stop::SyscallExit {}
                Ok(stopped.registers()?.rax)
            })
        });
        self.1 = Standing::ForSeccomp;
        outcome(result?)
    }

    /// If its stop only stands in for a seccomp stop, takes it for what it really is, and says so.
    pub fn stop_standing_in(&mut self) -> bool {
        std::mem::replace(&mut self.1, Standing::Real) == Standing::ForSeccomp
    }

    /// Takes a task whose stop stands in for a seccomp stop to the entry of its call, if it has one.
    pub(super) fn enter_call(&mut self) -> io::Result<()> {
        self.1 = Standing::Real;
        let Registers { orig_rax, rip, .. } = self.registers()?;
        if (orig_rax as i32) < 0 || rip == image::DOORBELL_RUNG.0 {
            return Ok(());
        }
        self.on_excursion(SITE, Sysno::getpid, &[], |_, _| Ok(0)).map(drop)
    }

    /// Does `work` at the entry of a call from `site`, and then gives the task its own state back.
    fn on_excursion(
        &mut self,
        site: Addr,
        call: Sysno,
        args: &[u64],
        work: impl FnOnce(&mut Self, &mut Missed) -> io::Result<u64>,
    ) -> io::Result<u64> {
        let (saved, mask, mut missed) = (self.registers()?, self.signal_mask()?, Missed::default());
        let mut registers = Registers { cs: Registers::CODE_64, ..saved.normalized() };
        aim(&mut registers, site, call, args);
        self.set_signal_mask(u64::MAX)?;
        self.1 = Standing::Real;
        let enter = || loop {
            // A call that it was stopped inside, such as `exec`, stores its result first.
            self.set_registers(&registers)?;
            if self.advance(&mut missed)? == Stop::SyscallExit
                && self.event_message()? == u64::from(PTRACE_EVENTMSG_SYSCALL_ENTRY)
            {
                return Ok(());
            }
        };
        let result = { enter }().and_then(|()| work(self, &mut missed));
        self.set_registers(&saved)?;
        self.set_signal_mask(mask)?;
        missed.signals.into_iter().try_for_each(|signal| self.send(signal))?;
        if missed.has_paused {
            self.interrupt()?;
        }
        result
    }

    fn advance(&mut self, missed: &mut Missed) -> io::Result<Stop> {
        let stop = self.run_with_wait(Resume::ToSyscallExit, wait_unless_killed)?;
        match stop {
            Stop::Signal(signal) if self.signal_info()?.is_forced() => {
                let address = self.registers()?.ip();
                return Err(io::Error::other(format!("injected code got {signal} at {address}")));
            }
            Stop::Signal(signal) => missed.signals.push(signal),
            Stop::GroupStop(_) | Stop::Interrupted => missed.has_paused = true,
            Stop::Exiting => return Err(self.leave_exit_stop()),
            Stop::Seccomp | Stop::SyscallExit | Stop::Spawned | Stop::Exec => {}
        }
        Ok(stop)
    }

    /// Takes the task to the stop in which the kernel looks for signals, and gives it `registers` there.
    /// Only from that stop does the kernel restart an interrupted call, or end it for a handler.
    pub fn return_to_pause(&mut self, registers: &Registers) -> io::Result<()> {
        faults::as_one(|| {
            self.set_registers(&registers.normalized())?;
            loop {
                self.interrupt()?;
                match self.run_with_wait(Resume::Continue, wait_unless_killed)? {
                    Stop::Interrupted | Stop::GroupStop(_) => return self.set_registers(registers),
                    Stop::Exiting => return Err(self.leave_exit_stop()),
                    _ => {}
                }
            }
        })
    }
}
