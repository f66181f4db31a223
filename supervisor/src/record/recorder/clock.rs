//! When the owners next get to look at what takes time.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// While a thread waits for something that a tick may have to bring about.
const TICK: Duration = Duration::from_millis(1);
/// While one may start to, unseen. It is also how exact the times are that the fast path logs.
const IDLE_TICK: Duration = Duration::from_millis(4);
/// What is older than this survives the recorder's death.
const FLUSH_INTERVAL: Duration = Duration::from_millis(400);

pub struct Clock {
    next_tick: Cell<Instant>,
    next_flush: Cell<Instant>,
}

impl Clock {
    pub fn new() -> Self {
        let now = Instant::now();
        Self { next_tick: Cell::new(now + IDLE_TICK), next_flush: Cell::new(now + FLUSH_INTERVAL) }
    }

    /// There is something new to keep an eye on.
    pub fn hurry(&self) {
        self.next_tick.update(|next| next.min(Instant::now() + TICK));
    }

    pub fn until_next_tick_or(&self, sooner: Option<Instant>) -> Duration {
        let tick = self.next_tick.get();
        sooner.map_or(tick, |it| it.min(tick)).saturating_duration_since(Instant::now())
    }

    pub fn is_tick_due(&self, now: Instant) -> bool {
        now >= self.next_tick.get()
    }

    pub fn schedule_tick(&self, now: Instant, is_urgent: bool) {
        self.next_tick.set(now + if is_urgent { TICK } else { IDLE_TICK });
    }

    pub fn take_flush(&self, now: Instant) -> bool {
        let is_due = now >= self.next_flush.get();
        if is_due {
            self.next_flush.set(now + FLUSH_INTERVAL);
        }
        is_due
    }
}
