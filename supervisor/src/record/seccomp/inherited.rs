//! A filter that the recorder itself runs under, such as a container's.
//!
//! Its refusals outrank the recorder's filter, so a call that it refuses would make no stop and
//! leave no event. Under such a filter, syscall user dispatch catches the program's calls ahead of
//! seccomp, as `SIGSYS`. The thread is then taken to the doorbell's seccomp stop and given its own
//! registers back. The kernel consults every filter again when it is resumed, so a refusal becomes
//! an ordinary result.
//!
//! Kernels before 5.11 lack dispatch. There, ptrace's own stop at every syscall does the catching.

use std::io;
use std::sync::LazyLock;

use anyhow::Result;
use linux_raw_sys::errno::{EINVAL, ENOSYS, EPERM};
use linux_raw_sys::general::SYS_USER_DISPATCH;
use linux_raw_sys::prctl::{PR_SET_SYSCALL_USER_DISPATCH, PR_SYS_DISPATCH_ON};
use linux_raw_sys::ptrace::PTRACE_EVENTMSG_SYSCALL_ENTRY;
use rrpage::layout::IMAGE;
use rustix::thread::{SecureComputingMode, secure_computing_mode};
use syscalls::Sysno;
use trace_format::{Addr, Registers};

use crate::record::model::{State, Thread};
use crate::record::recorder::Recorder;
use crate::tracee::{Signal, Task};

pub fn has_inherited_filter() -> bool {
    static FILTERED: LazyLock<bool> =
        LazyLock::new(|| !matches!(secure_computing_mode(), Ok(SecureComputingMode::Disabled)));
    *FILTERED
}

fn uses_dispatch() -> bool {
    has_inherited_filter() && !Task::stop_at_every_syscall()
}

impl Recorder {
    /// For each new thread, and after `exec`: the kernel passes this setting on to neither.
    pub fn catch_refused_calls(&mut self, thread: &Thread) -> Result<()> {
        if !uses_dispatch() {
            return Ok(());
        }
        let (option, on) = (PR_SET_SYSCALL_USER_DISPATCH.into(), PR_SYS_DISPATCH_ON.into());
        match thread.task.inject(Sysno::prctl, &[option, on, IMAGE.start.0, IMAGE.length]) {
            Err(error)
                if matches!(
                    error.raw_os_error().map(|errno| errno as u32),
                    Some(EINVAL | ENOSYS | EPERM)
                ) =>
            {
                Task::make_every_syscall_stop();
                self.options.no_syscall_buffer = true;
            }
            result => drop(result?),
        }
        Ok(())
    }

    /// For a stop at either end of a syscall, where every syscall makes both.
    pub fn on_any_syscall_stop(&mut self, thread: &mut Thread) -> Result<()> {
        let entering = thread.task.event_message()? == u64::from(PTRACE_EVENTMSG_SYSCALL_ENTRY);
        if entering && !IMAGE.contains(thread.task.registers()?.ip()) {
            self.stats.count_stop("outer seccomp filter");
            thread.task.ring_doorbell()?;
            self.on_syscall(thread)
        } else if !entering && matches!(thread.state, State::InCall(_) | State::Remainder(_)) {
            self.on_syscall_exit(thread)
        } else {
            Ok(thread.carry_on()?)
        }
    }

    pub fn on_dispatched_syscall(&mut self, thread: &mut Thread) -> Result<()> {
        self.stats.count_stop("outer seccomp filter");
        let merged = thread.task.signal_info()?.code() != SYS_USER_DISPATCH as i32;
        thread.undo_forced(Signal::SIGSYS)?;
        thread.task.ring_doorbell()?;
        if merged {
            thread.task.send(Signal::SIGSYS)?;
        }
        self.on_syscall(thread)
    }
}

impl Thread {
    /// For a thread that has stopped with `SIGSYS`. A call's signal merges with one that was pending,
    /// and then only the registers tell: no finished call leaves them so in the program's code.
    pub fn was_dispatched(&self) -> io::Result<bool> {
        if !uses_dispatch() {
            return Ok(false);
        }
        let Registers { rax, orig_rax, rcx, rip, .. } = self.task.registers()?;
        let entering =
            rax == orig_rax && rax as i32 >= 0 && rcx == rip && !IMAGE.contains(Addr(rip));
        Ok(entering || self.task.signal_info()?.code() == SYS_USER_DISPATCH as i32)
    }

    /// Whether another stop has come between a call and its `SIGSYS`. The thread then looks as if
    /// it had finished a call, though the trace has yet to see it begin.
    pub fn is_being_dispatched(&self, registers: &Registers) -> io::Result<bool> {
        if !uses_dispatch() || registers.rax != registers.orig_rax {
            return Ok(false);
        }
        let [pending, blocked] = self.task.status_masks(["SigPnd", "SigBlk"])?;
        Ok(pending & !blocked & Signal::SIGSYS.bit() != 0)
    }
}
