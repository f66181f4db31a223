//! Signals that arrive between syscalls, and wait for the thread to come to rest.
//!
//! Meanwhile all other signals are blocked, which keeps their order, and the thread's calls take
//! the slow path, so that the program never sees that mask. To bring the signal back, the thread is
//! sent a *carrier*, in whose delivery stop the real one is put in its place.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use linux_raw_sys::general::{SI_KERNEL, SI_TIMER, SI_TKILL};
use rrpage::record::TICK_SIGNALS;
use trace_format::Addr;
use trace_format::syscalls::{Handler, TimerSetting, Wait};

use super::disposition::Disposition;
use crate::record::model::Thread;
use crate::record::syscall::Call;
use crate::tracee::{Signal, SignalInfo};

/// The kernel never sends this one, and programs leave it alone.
const CARRIER: Signal = Signal::SIGSTKFLT;
const TIMERS: u64 = {
    let [real, user, profiling] = TICK_SIGNALS;
    Signal::mask(&[Signal(real as u8), Signal(user as u8), Signal(profiling as u8)])
};
/// How long a signal waits for a syscall, besides the allowance for the cost of a point.
const LEAST_WAIT: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct Deferred {
    signals: VecDeque<SignalInfo>,
    /// When a point is named for them.
    deadline: Option<Instant>,
    /// They wait for the deadline, and for the thread to get somewhere, even if it is at rest.
    in_no_hurry: bool,
    /// The thread has stopped a timer, whose last tick may still be pending in the kernel.
    timer_stopped: bool,
    /// The signals that had a handler when they last reached the thread.
    handled_on_arrival: u64,
    program_mask: Option<u64>,
    carrier_sent: bool,
}

impl Deferred {
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline.filter(|_| !self.carrier_sent)
    }

    /// The thread's own signal mask, while it has another.
    pub fn program_mask(&self) -> Option<u64> {
        self.program_mask
    }
}

fn is_tick(info: &SignalInfo) -> bool {
    info.code() == SI_TIMER
        || (info.code() == SI_KERNEL as i32 && info.signal().bit() & TIMERS != 0)
}

impl Thread {
    /// Recording a signal takes longer than a fast timer's period. If each tick were delivered as
    /// the last one's handler returns, the program would never get any further.
    pub fn would_starve(&mut self, info: &SignalInfo) -> bool {
        is_tick(info) && !std::mem::take(&mut self.deferred.timer_stopped) && self.left_handler
    }

    pub(super) fn note_disposition_on_arrival(&mut self, info: &SignalInfo, found: Disposition) {
        self.deferred.handled_on_arrival &= !info.signal().bit();
        if found == Disposition::Handle {
            self.deferred.handled_on_arrival |= info.signal().bit();
        }
    }

    /// While a tick waits for its thread's turn, another thread may stop the timer and remove the
    /// handler. Natively the tick would have been handled by then, so it must not kill.
    pub(super) fn is_stale_tick(&self, info: &SignalInfo, now: Disposition) -> bool {
        let had_handler = self.deferred.handled_on_arrival & info.signal().bit() != 0;
        is_tick(info) && had_handler && now == Disposition::Kill
    }

    fn stops_timer(&self, call: &Call, setting: TimerSetting) -> bool {
        // `itimerval` and `itimerspec` both end with the time left, in two words.
        let is_zero = |at| matches!(self.task.read_value::<[u64; 4]>(Addr(at)), Ok([_, _, 0, 0]));
        let argument = |position: u8| call.args[usize::from(position)];
        match setting {
            TimerSetting::Seconds(at) => argument(at) as u32 == 0,
            TimerSetting::Pointer(at) => argument(at) == 0 || is_zero(argument(at)),
            TimerSetting::Never => true,
        }
    }

    fn signals_are_due(&self) -> bool {
        let Some(deadline) = self.deferred.deadline else { return false };
        !self.deferred.in_no_hurry || (!self.left_handler && deadline <= Instant::now())
    }

    /// Whether deferred signals are to be delivered before this call. If not, it may be made.
    pub fn signals_go_before(&mut self, call: &Call) -> io::Result<bool> {
        if self.signals_are_due() {
            return Ok(true);
        }
        // No tick may come later than the end of such a call: the handler may be removed next.
        if let Handler::SetTimer(setting) = call.row.handler() {
            let stops = self.stops_timer(call, setting);
            self.deferred.timer_stopped = stops;
            self.deferred.in_no_hurry &= !stops;
        }
        let uses_mask =
            matches!(call.row.handler(), Handler::Sigprocmask | Handler::Sigreturn | Handler::Exec)
                || matches!(call.wait, Wait::Always | Wait::UntilReadable);
        if uses_mask {
            self.restore_signal_mask()?;
        }
        Ok(false)
    }

    pub fn defer(&mut self, info: SignalInfo, in_no_hurry: bool, now: Instant) -> io::Result<()> {
        let deadline = now + self.patience(LEAST_WAIT);
        // Ticks of one timer merge, as they do while they are pending in the kernel.
        if !(in_no_hurry
            && self.deferred.signals.iter().any(|other| other.signal() == info.signal()))
        {
            self.deferred.signals.push_back(info);
        }
        self.deferred.deadline.get_or_insert(deadline);
        self.deferred.in_no_hurry = in_no_hurry;
        self.hold_signals_if_deferred()
    }

    /// Gives a signal to a thread that is about to be at rest, ahead of all others.
    pub(super) fn raise(&mut self, info: SignalInfo) -> io::Result<()> {
        self.deferred.signals.push_front(info);
        self.deferred.deadline = Some(Instant::now());
        self.deferred.in_no_hurry = false;
        self.hold_signals_if_deferred()
    }

    pub fn hold_signals_if_deferred(&mut self) -> io::Result<()> {
        if !self.deferred.signals.is_empty() && self.deferred.program_mask.is_none() {
            let mask = self.task.signal_mask()?;
            self.deferred.program_mask = Some(mask);
            self.task.set_signal_mask(mask | !Signal::FAULTS)?;
        }
        Ok(())
    }

    /// Returns the thread's own mask, if it had another.
    pub fn restore_signal_mask(&mut self) -> io::Result<Option<u64>> {
        let mask = self.deferred.program_mask.take();
        mask.map(|mask| self.task.set_signal_mask(mask)).transpose()?;
        Ok(mask)
    }

    /// Makes a thread at rest stop for its next deferred signal as soon as it is resumed.
    pub fn fetch_deferred_signal(&mut self) -> io::Result<()> {
        self.hold_signals_if_deferred()?;
        if self.deferred.in_no_hurry && !self.left_handler && self.holds_others_back()? {
            self.deferred.in_no_hurry = false;
        }
        if self.signals_are_due() && !self.deferred.carrier_sent {
            self.deferred.carrier_sent = true;
            self.task.set_signal_mask(!CARRIER.bit())?;
            self.task.send(CARRIER)?;
        }
        Ok(())
    }

    /// Whether only the deferred signals keep another from being delivered. One that a call raises
    /// or unblocks has to arrive before that call returns.
    fn holds_others_back(&self) -> io::Result<bool> {
        let Some(mask) = self.deferred.program_mask else { return Ok(false) };
        let waiting = self.deferred.signals.iter().fold(0, |all, info| all | info.signal().bit());
        let [own, shared] = self.task.status_masks(["SigPnd", "ShdPnd"])?;
        Ok((own | shared) & !(mask | waiting | TIMERS) != 0)
    }

    /// If this is the carrier, replaces it with the signal that it stands for.
    pub fn unload_carrier(&mut self, info: &SignalInfo) -> io::Result<Option<SignalInfo>> {
        let deferred = &mut self.deferred;
        if !(deferred.carrier_sent && info.signal() == CARRIER && info.code() == SI_TKILL) {
            return Ok(None);
        }
        deferred.carrier_sent = false;
        let real = deferred.signals.pop_front();
        if deferred.signals.is_empty() {
            deferred.deadline = None;
        }
        real.map(|real| self.task.set_signal_info(&real)).transpose()?;
        Ok(real)
    }
}
