//! Undoes what the recorder's own traps do to `SIGSEGV`.
//!
//! A fault while that signal is blocked or ignored makes the kernel unblock it and reset its
//! action. The program caused no fault, so both are shadowed and put back.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::SA_RESETHAND;
use syscalls::Sysno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::record::model::Thread;
use crate::tracee::Signal;

const DEFAULT: u64 = 0;
const IGNORE: u64 = 1;

/// The kernel's `struct sigaction`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct SegvAction {
    handler: u64,
    flags: u64,
    restorer: u64,
    mask: u64,
}

impl SegvAction {
    /// What is left after `exec` or `CLONE_CLEAR_SIGHAND`.
    pub fn without_handler(self) -> Self {
        Self { handler: if self.handler == IGNORE { IGNORE } else { DEFAULT }, ..Self::default() }
    }
}

impl Thread {
    /// After anything but the fast path may have changed the mask.
    pub fn note_signal_mask(&self) -> io::Result<()> {
        let blocked = self.task.signal_mask()? & Signal::SIGSEGV.bit() != 0;
        self.slot.blocks_sigsegv.store(blocked, Relaxed);
        Ok(())
    }

    pub fn note_handler_entry(&self, signal: Signal) -> io::Result<()> {
        let action = self.process.segv_action.get();
        if signal == Signal::SIGSEGV && action.flags & u64::from(SA_RESETHAND) != 0 {
            self.process.segv_action.set(SegvAction { handler: DEFAULT, ..action });
        }
        self.note_signal_mask()
    }

    pub fn undo_forced_sigsegv(&self) -> io::Result<()> {
        let (action, blocked) =
            (self.process.segv_action.get(), self.slot.blocks_sigsegv.load(Relaxed));
        if blocked {
            self.task.set_signal_mask(self.task.signal_mask()? | Signal::SIGSEGV.bit())?;
        }
        if action.handler == IGNORE || (blocked && action.handler != DEFAULT) {
            let address = self.slot.spare.address();
            self.task.write(address, action.as_bytes())?;
            self.task.inject(Sysno::rt_sigaction, &[Signal::SIGSEGV.0.into(), address.0, 0, 8])?;
        }
        Ok(())
    }
}
