//! When one thread's deferred signals are due.

use std::time::Instant;

use linux_raw_sys::general::{SI_KERNEL, SI_TIMER};
use rrpage::record::TICK_SIGNALS;

use super::disposition::Disposition;
use crate::tracee::{Signal, SignalInfo};

pub const TIMERS: u64 = {
    let [real, user, profiling] = TICK_SIGNALS;
    Signal::mask(&[Signal(real as u8), Signal(user as u8), Signal(profiling as u8)])
};

#[derive(Default)]
pub struct Deferral {
    /// When a point is named for the deferred signals, if there are any.
    deadline: Option<Instant>,
    /// They are ticks that wait for progress, even if the thread is at rest.
    awaits_progress: bool,
    /// Those ticks wait for the deadline too. Only every other late tick does: the wait makes the next
    /// one late as well, so a thread that always waited would never catch up with its timer.
    is_patient: bool,
    /// The last thing that the thread did was to return from a handler.
    left_handler: bool,
    /// It has stopped a timer, whose last tick may still be pending in the kernel.
    timer_stopped: bool,
    /// The signals that had a handler when they last reached it.
    handled_on_arrival: u64,
}

impl Deferral {
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    pub fn wait_until(&mut self, deadline: Instant, awaits_progress: bool) {
        self.deadline.get_or_insert(deadline);
        self.awaits_progress = awaits_progress;
    }

    pub fn make_due(&mut self) {
        (self.deadline, self.awaits_progress) = (Some(Instant::now()), false);
    }

    pub fn end(&mut self) {
        self.deadline = None;
    }

    /// Whether a thread at rest is to get them now.
    pub fn is_due(&self) -> bool {
        self.deadline.is_some_and(|deadline| {
            !self.awaits_progress
                || (!self.left_handler && (!self.is_patient || deadline <= Instant::now()))
        })
    }

    /// Whether they are ticks that let the thread run on for a while.
    pub fn lets_thread_run(&self) -> bool {
        self.awaits_progress && self.is_patient
    }

    /// Whether only their deadline keeps them waiting.
    pub fn could_be_hurried(&self) -> bool {
        self.awaits_progress && !self.left_handler
    }

    pub fn hurry(&mut self) {
        self.awaits_progress = false;
    }

    pub fn note_progress(&mut self) {
        self.left_handler = false;
    }

    pub fn note_handler_return(&mut self) {
        self.left_handler = true;
    }

    /// No tick may come later than the end of a call that stops its timer: the handler may go next.
    pub fn note_timer_setting(&mut self, stops: bool) {
        self.timer_stopped = stops;
        self.awaits_progress &= !stops;
    }

    pub fn note_arrival(&mut self, signal: Signal, found: Disposition) {
        self.handled_on_arrival &= !signal.bit();
        if found == Disposition::Handle {
            self.handled_on_arrival |= signal.bit();
        }
    }

    /// Whether this is a tick that would keep the program from getting any further.
    pub fn would_starve(&mut self, info: &SignalInfo) -> bool {
        let starves =
            is_tick(info) && !std::mem::take(&mut self.timer_stopped) && self.left_handler;
        if starves && self.deadline.is_none() {
            self.is_patient = !self.is_patient;
        }
        starves
    }

    /// While a tick waits for its thread's turn, another thread may stop the timer and remove the
    /// handler. Natively the tick would have been handled by then, so it must not kill.
    pub fn is_stale_tick(&self, info: &SignalInfo, now: Disposition) -> bool {
        let had_handler = self.handled_on_arrival & info.signal().bit() != 0;
        is_tick(info) && had_handler && now == Disposition::Kill
    }
}

pub fn is_tick(info: &SignalInfo) -> bool {
    info.code() == SI_TIMER
        || (info.code() == SI_KERNEL as i32 && info.signal().bit() & TIMERS != 0)
}
