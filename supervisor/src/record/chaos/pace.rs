//! Spreads a run's delays over its length, so that some are left for a race at its end.
//!
//! The run is cut into *phases*, by a clock that stands still during delays. Each may use its share of
//! the delay that is left. Where earlier runs have shown how long a run is, the phases are equal.
//! Otherwise each is as long as all before it, and may use half.

use std::time::{Duration, Instant};

/// Beyond this much in all, a run gets only the shortest delays.
const BUDGET: Duration = Duration::from_millis(2500);
/// The same for threads without company, which can race only with something outside the recording.
const LONELY_BUDGET: Duration = Duration::from_millis(20);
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

    pub fn allowance(&self, has_company: bool) -> Duration {
        if has_company { self.allowance } else { self.lonely_allowance }
    }

    /// For a delay that begins about now. The part that overlaps other delays costs nothing.
    pub fn spend(&mut self, delay: Duration, has_company: bool, now: Instant) {
        let left = if has_company { &mut self.allowance } else { &mut self.lonely_allowance };
        *left = left
            .saturating_sub(delay.min((now + delay).saturating_duration_since(self.delays_end)));
        self.delays_end = self.delays_end.max(now + delay);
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
                let delay = pace.allowance(true);
                pace.spend(delay, true, now);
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
