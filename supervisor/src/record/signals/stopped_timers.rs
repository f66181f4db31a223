//! The POSIX timers that one process has stopped lately.
//!
//! A tick can be on its way to one thread while another stops the timer and removes the handler, which
//! the fast path does unseen. Natively that tick would have been handled by then, so it must not kill.

use std::collections::VecDeque;

use linux_raw_sys::general::SI_TIMER;

use crate::tracee::SignalInfo;

/// A tick is late by one stop at the most, so older timers can be forgotten.
const KEPT: usize = 256;

/// Each timer's id, and the signals that had handlers when it was stopped.
#[derive(Default)]
pub struct StoppedTimers(VecDeque<(i32, u64)>);

impl StoppedTimers {
    /// `handled` is `None` for a timer that runs again.
    pub fn note(&mut self, id: i32, handled: Option<u64>) {
        let earlier = self.0.iter().position(|(known, _)| *known == id);
        let earlier = earlier.and_then(|at| self.0.remove(at)).map_or(0, |(_, handled)| handled);
        if let Some(handled) = handled {
            self.0.push_front((id, handled | earlier));
            self.0.truncate(KEPT);
        }
    }

    /// Whether this is a tick of such a timer, which had a handler then.
    pub fn sent(&self, info: &SignalInfo) -> bool {
        // A tick has its timer's id where other signals have their sender.
        let is_its =
            |(id, handled): &(i32, u64)| *id == info.sender() && handled & info.signal().bit() != 0;
        info.code() == SI_TIMER && self.0.iter().any(is_its)
    }
}
