//! Undoes what the recorder's own traps do to `SIGSEGV` and `SIGSYS`.
//!
//! A trap while its signal is blocked or ignored makes the kernel unblock the signal and reset its
//! action. The program caused no trap, so both are shadowed and put back.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::SA_RESETHAND;
use rrpage::record::TRAP_SIGNALS;
use syscalls::Sysno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::record::model::Thread;
use crate::tracee::{Signal, SignalInfo};

const DEFAULT: u64 = 0;
const IGNORE: u64 = 1;

/// The kernel's `struct sigaction`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Action {
    handler: u64,
    flags: u64,
    restorer: u64,
    mask: u64,
}

/// A process's actions for [`TRAP_SIGNALS`].
#[derive(Clone, Copy, Default)]
pub struct TrapActions([Action; TRAP_SIGNALS.len()]);

impl TrapActions {
    /// What is left after `exec` or `CLONE_CLEAR_SIGHAND`.
    pub fn without_handlers(self) -> Self {
        let kept = |handler| if handler == IGNORE { IGNORE } else { DEFAULT };
        Self(self.0.map(|action| Action { handler: kept(action.handler), ..Action::default() }))
    }

    fn position(signal: Signal) -> Option<usize> {
        TRAP_SIGNALS.iter().position(|known| *known == u32::from(signal.0))
    }
}

impl Thread {
    /// After anything but the fast path may have changed the mask.
    pub fn note_signal_mask(&self) -> io::Result<()> {
        self.slot.signal_mask.store(self.task.signal_mask()?, Relaxed);
        Ok(())
    }

    pub fn note_action(&self, signal: Signal, action: Action) {
        if let Some(position) = TrapActions::position(signal) {
            let mut actions = self.process.trap_actions.get();
            actions.0[position] = action;
            self.process.trap_actions.set(actions);
        }
    }

    pub fn note_handler_entry(&self, signal: Signal) -> io::Result<()> {
        let action = self.trap_action(signal);
        if action.flags & u64::from(SA_RESETHAND) != 0 {
            self.note_action(signal, Action { handler: DEFAULT, ..action });
        }
        self.note_signal_mask()
    }

    pub fn undo_forced_sigsegv(&self) -> io::Result<()> {
        self.undo_forced(Signal::SIGSEGV)
    }

    pub fn undo_forced(&self, signal: Signal) -> io::Result<()> {
        let action = self.trap_action(signal);
        let held_back =
            self.deferred.program_mask().is_some() && signal.bit() & Signal::FAULTS == 0;
        let blocked = self.blocks(signal) || held_back;
        if blocked {
            self.task.set_signal_mask(self.task.signal_mask()? | signal.bit())?;
        }
        if action.handler == IGNORE || (blocked && action.handler != DEFAULT) {
            self.install_action(signal, action)?;
        }
        Ok(())
    }

    /// Raises a signal as a real trap does: it kills a thread that blocks or ignores it.
    pub fn force(&mut self, info: SignalInfo, always_fatal: bool) -> io::Result<()> {
        let signal = info.signal();
        self.restore_signal_mask()?;
        if always_fatal || self.blocks(signal) || self.trap_action(signal).handler == IGNORE {
            self.install_action(signal, Action::default())?;
            self.task.set_signal_mask(self.task.signal_mask()? & !signal.bit())?;
        }
        self.raise(info)
    }

    pub(super) fn blocks(&self, signal: Signal) -> bool {
        self.slot.signal_mask.load(Relaxed) & signal.bit() != 0
    }

    fn trap_action(&self, signal: Signal) -> Action {
        let actions = self.process.trap_actions.get();
        TrapActions::position(signal).map(|position| actions.0[position]).unwrap_or_default()
    }

    fn install_action(&self, signal: Signal, action: Action) -> io::Result<()> {
        let address = self.slot.spare.address();
        self.task.write(address, action.as_bytes())?;
        self.task.inject(Sysno::rt_sigaction, &[signal.0.into(), address.0, 0, 8]).map(drop)
    }
}
