//! Spreads a run's delays over its length, so that some are left for a race at its end.
//!
//! The run is cut into *phases*, by a clock that stands still during delays. Each may use its share of
//! the delay that is left. Where earlier runs have shown how long a run is, the phases are equal.
//! Otherwise each is as long as all before it, and may use half.
//!
//! A runtime's start-up can use a whole phase's share just before the program's own threads begin. So
//! a new thread of a large program also has a *purse*, for when the share is gone.

use std::time::{Duration, Instant};

use trace_format::ThreadId;

use crate::record::table::Table;

/// Beyond this much in all, a run gets only the shortest delays.
const BUDGET: Duration = Duration::from_millis(2500);
/// The same for threads without company, which can race only with something outside the recording.
const LONELY_BUDGET: Duration = Duration::from_millis(20);
const PURSE: Duration = Duration::from_millis(200);
const SHORTEST_PHASE: Duration = Duration::from_millis(100);
const PHASES_PER_RUN: u32 = 16;

pub struct Pace {
    expected_length: Option<Duration>,
    /// How long the run has lasted, less its delays, and when that was last brought up to date.
    age: Duration,
    updated: Instant,
    delays_end: Instant,
    phase: u32,
    phase_end: Duration,
    /// What this phase may still use, and what is kept for later ones.
    allowance: Duration,
    reserve: Duration,
    lonely_allowance: Duration,
    purses: Table<ThreadId, Duration>,
}

impl Pace {
    pub fn new(expected_length: Option<Duration>, now: Instant) -> Self {
        let mut pace = Self {
            expected_length,
            age: Duration::ZERO,
            updated: now,
            delays_end: now,
            phase: 0,
            phase_end: Duration::ZERO,
            allowance: Duration::ZERO,
            reserve: BUDGET,
            lonely_allowance: LONELY_BUDGET,
            purses: Table::default(),
        };
        pace.advance(now);
        pace
    }

    pub fn age(&self) -> Duration {
        self.age
    }

    pub fn phase(&self) -> u32 {
        self.phase
    }

    /// Returns whether a phase has begun.
    pub fn advance(&mut self, now: Instant) -> bool {
        self.age += now.saturating_duration_since(self.updated.max(self.delays_end));
        self.updated = now;
        if self.age < self.phase_end {
            return false;
        }
        let expected = self.expected_length.filter(|length| *length > self.age);
        let length = expected.map_or(self.age, |it| it / PHASES_PER_RUN).max(SHORTEST_PHASE);
        let phases_left = expected.map_or(0, |it| (it - self.age).div_duration_f32(length) as u32);
        self.reserve += self.allowance;
        self.allowance = self.reserve / phases_left.max(2);
        self.reserve -= self.allowance;
        (self.phase, self.phase_end) = (self.phase + 1, self.age + length);
        true
    }

    pub fn fill_purse(&mut self, thread: ThreadId) {
        self.purses.set(thread, PURSE);
    }

    pub fn forget(&mut self, thread: ThreadId) {
        self.purses.remove(thread);
    }

    pub fn allowance(&self, thread: ThreadId, has_company: bool) -> Duration {
        let purse = self.purses.get(thread).map_or(Duration::ZERO, |it| *it);
        if has_company { self.allowance + purse } else { self.lonely_allowance }
    }

    /// For a delay that begins about now. The part that overlaps other delays costs the phase nothing.
    pub fn spend(&mut self, thread: ThreadId, delay: Duration, has_company: bool, now: Instant) {
        let left = if has_company { &mut self.allowance } else { &mut self.lonely_allowance };
        if let Some(mut purse) = self.purses.get(thread) {
            *purse = purse.saturating_sub(delay.saturating_sub(*left));
        }
        let end = now + delay;
        *left = left.saturating_sub(delay.min(end.saturating_duration_since(self.delays_end)));
        self.delays_end = self.delays_end.max(end);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What a run of 8 s spends in each quarter, if it takes all that it may.
    fn spending(expected: Option<Duration>) -> [Duration; 4] {
        let mut now = Instant::now();
        let mut pace = Pace::new(expected, now);
        [(); 4].map(|()| {
            let step = |_| {
                let delay = pace.allowance(ThreadId(1), true);
                pace.spend(ThreadId(1), delay, true, now);
                now += delay + Duration::from_millis(10);
                pace.advance(now);
                delay
            };
            (0..200).map(step).sum()
        })
    }

    #[test]
    fn a_run_of_known_length_has_delays_to_its_end() {
        let quarters = spending(Some(Duration::from_secs(8)));
        assert!(quarters.iter().all(|spent| *spent > BUDGET / 6), "{quarters:?}");
        assert!(quarters.iter().sum::<Duration>() <= BUDGET);
    }

    #[test]
    fn a_run_of_unknown_length_never_uses_all() {
        let quarters = spending(None);
        assert!(quarters[3] > Duration::ZERO && quarters.iter().sum::<Duration>() < BUDGET);
    }
}
