//! A filter that the recorder itself runs under, such as a container's.
//!
//! Its refusals outrank the recorder's filter, so a call that it refuses would make no stop and
//! leave no event. Under such a filter, syscall user dispatch catches the program's calls ahead of
//! seccomp, as `SIGSYS`. The thread is then taken to the doorbell's seccomp stop and given its own
//! registers back. The kernel consults every filter again when it is resumed, so a refusal becomes
//! an ordinary result.

use std::io;
use std::sync::LazyLock;

use anyhow::Result;
use linux_raw_sys::errno::EINVAL;
use linux_raw_sys::general::SYS_USER_DISPATCH;
use linux_raw_sys::prctl::{PR_SET_SYSCALL_USER_DISPATCH, PR_SYS_DISPATCH_ON};
use rrpage::layout::IMAGE;
use rustix::thread::{SecureComputingMode, secure_computing_mode};
use syscalls::Sysno;
use trace_format::{Addr, Registers};

use crate::record::model::Thread;
use crate::record::recorder::Recorder;
use crate::tracee::Signal;

pub fn has_inherited_filter() -> bool {
    static FILTERED: LazyLock<bool> =
        LazyLock::new(|| !matches!(secure_computing_mode(), Ok(SecureComputingMode::Disabled)));
    *FILTERED
}

impl Recorder {
    /// For each new thread, and after `exec`: the kernel passes this setting on to neither.
    pub fn catch_refused_calls(&mut self, thread: &Thread) -> Result<()> {
        if !has_inherited_filter() {
            return Ok(());
        }
        let (option, on) = (PR_SET_SYSCALL_USER_DISPATCH.into(), PR_SYS_DISPATCH_ON.into());
        match thread.task.inject(Sysno::prctl, &[option, on, IMAGE.start.0, IMAGE.length]) {
            Err(error) if error.raw_os_error() == Some(EINVAL as i32) => self.journal.warn(
                "this kernel does not show the calls that the sandbox around Backspin refuses, so \
                 replay will diverge at the first; use Linux 5.11 or later, or no seccomp profile \
                 (docker run --security-opt seccomp=unconfined)"
                    .into(),
            ),
            result => drop(result?),
        }
        Ok(())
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
        if !has_inherited_filter() {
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
        if !has_inherited_filter() || registers.rax != registers.orig_rax {
            return Ok(false);
        }
        let [pending, blocked] = self.task.status_masks(["SigPnd", "SigBlk"])?;
        Ok(pending & !blocked & Signal::SIGSYS.bit() != 0)
    }
}
