//! Decides when to poll for the next stop instead of sleeping. Stops come in bursts, and waking the
//! recorder's core for each takes longer than dealing with it.

use std::time::{Duration, Instant};

/// Enough for a tracee's core to wake up, and for a short syscall.
const PATIENCE: Duration = Duration::from_micros(80);
/// Where polling never pays, as on the tracee's own core, it is tried once in this many waits.
const LONGEST_PAUSE: u32 = 64;

#[derive(Default)]
pub struct Polling {
    until: Option<Instant>,
    /// Whether a look has found nothing since. A stop that was there at once says nothing for polling,
    /// as its thread may have run on this very core.
    has_waited: bool,
    /// How many waits are to go without, and how many did after the last disappointment.
    skipping: u32,
    pause: u32,
}

impl Polling {
    /// After dealing with some stops.
    pub fn expect_more(&mut self, now: Instant) {
        if self.until.take().is_some() && self.has_waited {
            self.pause /= 4;
        }
        self.has_waited = false;
        match self.skipping {
            0 => self.until = Some(now + PATIENCE),
            _ => self.skipping -= 1,
        }
    }

    /// After a look that found no stop.
    pub fn goes_on(&mut self, now: Instant) -> bool {
        if self.until.take_if(|until| now >= *until).is_some() {
            self.skipping = self.pause;
            self.pause = (2 * self.pause).clamp(1, LONGEST_PAUSE);
        }
        self.has_waited = true;
        self.until.is_some()
    }
}
