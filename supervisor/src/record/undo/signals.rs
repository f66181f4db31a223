//! Signals that were taken from a thread, and how they get back to it.
//!
//! While any is owed, other signals are blocked, which keeps their order. To give one back, the
//! thread is sent a *carrier*, in whose delivery stop the real signal is put in its place.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;

use linux_raw_sys::general::{SI_TKILL, SI_USER};

use crate::tracee::{Signal, SignalInfo, Stopped};

/// The kernel never sends this one, and programs leave it alone.
const CARRIER: Signal = Signal::SIGSTKFLT;

#[derive(Default)]
pub struct HeldSignals {
    owed: RefCell<VecDeque<SignalInfo>>,
    /// The thread's own signal mask, while it has another.
    program_mask: Cell<Option<u64>>,
    /// What that other mask adds.
    also_blocked: Cell<u64>,
    carrier_sent: Cell<bool>,
    /// The signal that it is stopped for is one of the recorder's traps.
    is_at_trap: Cell<bool>,
}

impl HeldSignals {
    /// A child inherits its parent's mask, and none of its signals.
    pub(super) fn for_child(&self) -> Self {
        Self {
            program_mask: self.program_mask.clone(),
            also_blocked: self.also_blocked.clone(),
            ..Self::default()
        }
    }

    pub(super) fn note_resumed(&self) {
        self.is_at_trap.set(false);
    }

    pub fn note_trap(&self) {
        self.is_at_trap.set(true);
    }

    pub fn is_at_trap(&self) -> bool {
        self.is_at_trap.get()
    }

    /// The signals that are owed, as a mask.
    pub fn owed(&self) -> u64 {
        self.owed.borrow().iter().fold(0, |all, info| all | info.signal().bit())
    }

    pub fn owe(&self, info: SignalInfo) {
        self.owed.borrow_mut().push_back(info);
    }

    pub fn owe_first(&self, info: SignalInfo) {
        self.owed.borrow_mut().push_front(info);
    }

    /// Takes all that are owed but the first.
    pub fn take_later_ones(&self) -> VecDeque<SignalInfo> {
        let mut owed = self.owed.borrow_mut();
        let first = owed.len().min(1);
        owed.split_off(first)
    }

    pub fn program_mask(&self) -> Option<u64> {
        self.program_mask.get()
    }

    pub fn block_all(&self, stopped: &Stopped) -> io::Result<()> {
        self.block(stopped, !Signal::FAULTS)
    }

    /// Blocks these signals too, until [`Self::restore_mask`].
    pub fn block(&self, stopped: &Stopped, signals: u64) -> io::Result<()> {
        let blocked = self.also_blocked.get() | signals;
        if blocked != self.also_blocked.get() {
            let mask = self.program_mask.get().map_or_else(|| stopped.signal_mask(), Ok)?;
            stopped.set_signal_mask(mask | blocked)?;
            self.program_mask.set(Some(mask));
            self.also_blocked.set(blocked);
        }
        Ok(())
    }

    pub fn also_blocks(&self, signal: Signal) -> bool {
        self.also_blocked.get() & signal.bit() != 0
    }

    /// Returns the thread's own mask, if it had another.
    pub fn restore_mask(&self, stopped: &Stopped) -> io::Result<Option<u64>> {
        self.program_mask.get().map(|mask| stopped.set_signal_mask(mask)).transpose()?;
        self.also_blocked.take();
        Ok(self.program_mask.take())
    }

    pub fn is_carrier_sent(&self) -> bool {
        self.carrier_sent.get()
    }

    /// Makes the thread stop for the first owed signal as soon as it is resumed.
    pub fn send_carrier(&self, stopped: &Stopped) -> io::Result<()> {
        self.block_all(stopped)?;
        stopped.set_signal_mask(!CARRIER.bit())?;
        if !self.carrier_sent.get() {
            stopped.send(CARRIER)?;
            self.carrier_sent.set(true);
        }
        Ok(())
    }

    /// If the thread has stopped for the carrier, puts the signal that it stands for in its place.
    pub fn unload_carrier(
        &self,
        stopped: &Stopped,
        info: &SignalInfo,
    ) -> io::Result<Option<SignalInfo>> {
        // Past the program's `RLIMIT_SIGPENDING`, a signal arrives with no word of its sender.
        let is_anonymous = info.code() == SI_USER as i32 && info.sender() == 0;
        let may_be_ours = info.signal() == CARRIER && (info.code() == SI_TKILL || is_anonymous);
        if !(self.carrier_sent.get() && may_be_ours) {
            return Ok(None);
        }
        self.owed.borrow().front().map(|real| stopped.set_signal_info(real)).transpose()?;
        self.carrier_sent.set(false);
        Ok(self.owed.borrow_mut().pop_front())
    }
}
