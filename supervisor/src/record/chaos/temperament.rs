//! The random choices of one run.

use std::time::{Duration, Instant};

use fastrand::Rng;

const SHORTEST_DELAY: Duration = Duration::from_micros(200);
/// Most races need only a short delay, and those make for quick runs.
const LONGEST_DELAYS: [Duration; 3] =
    [Duration::from_millis(5), Duration::from_millis(50), Duration::from_secs(1)];
/// Beyond this much in all, a run gets only the shortest delays.
const DELAY_BUDGET: Duration = Duration::from_millis(2500);
/// A large program must not crawl: after so many change points the next ones are half as likely,
/// and after so many traps each is taken away at its next hit.
const CHANGES_PER_HALVING: u32 = 24;
const MOST_REPEATED_TRAPS: u32 = 5000;
pub const LOWEST_PRIORITY: u8 = u8::MAX;

/// One run's temperament. No setting suits every bug, so each run draws its own.
pub struct Chaos {
    rng: Rng,
    /// That a trap is a change point.
    probability: f64,
    hits_per_trap: u8,
    traps_hit: u32,
    change_points: u32,
    longest_delay: Duration,
    delay_budget: Duration,
    slice_scale: f64,
    next_shuffle: Instant,
}

impl Chaos {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self {
            probability: log_uniform(&mut rng, 1.0 / 1000.0, 1.0 / 3.0),
            hits_per_trap: log_uniform(&mut rng, 2.0, 64.0) as u8,
            longest_delay: LONGEST_DELAYS[rng.usize(..LONGEST_DELAYS.len())],
            traps_hit: 0,
            change_points: 0,
            delay_budget: DELAY_BUDGET,
            slice_scale: 1.0,
            next_shuffle: Instant::now(),
            rng,
        }
    }

    /// What the scheduler's slices are multiplied by, for now.
    pub fn slice_scale(&self) -> f64 {
        self.slice_scale
    }

    pub(super) fn hits_per_trap(&self) -> u8 {
        self.hits_per_trap
    }

    pub(super) fn rng(&mut self) -> &mut Rng {
        &mut self.rng
    }

    /// The delay for a thread that has hit a trap for the `hits`th time, if that is a change point.
    pub fn delay_at_trap(&mut self, hits: u8) -> Option<Duration> {
        self.traps_hit += 1;
        if self.traps_hit == MOST_REPEATED_TRAPS {
            self.hits_per_trap = 1;
        }
        // What runs once is likelier to hold a rare race than what runs in a loop.
        if self.rng.f64() >= self.probability / f64::from(hits.div_ceil(2)) {
            return None;
        }
        self.change_points += 1;
        if self.change_points.is_multiple_of(CHANGES_PER_HALVING) {
            self.probability /= 2.0;
        }
        Some(self.draw_delay())
    }

    /// A new thread's priority, then the delays for it and for its parent. A birth is often a change
    /// point for one of the two.
    pub fn draw_birth(&mut self) -> (u8, [Option<Duration>; 2]) {
        let (priority, delayed) = (self.rng.u8(..LOWEST_PRIORITY), self.rng.u8(..6));
        (priority, [0, 1].map(|which| (which == delayed).then(|| self.draw_delay())))
    }

    /// Whether all threads are to get new priorities now. None lasts, so no thread starves.
    pub fn reshuffles(&mut self, now: Instant) -> bool {
        let is_due = now >= self.next_shuffle;
        if is_due {
            self.next_shuffle =
                now + Duration::from_secs_f64(log_uniform(&mut self.rng, 0.002, 0.1));
            self.slice_scale = log_uniform(&mut self.rng, 0.05, 2.0);
        }
        is_due
    }

    pub fn draw_priority(&mut self) -> u8 {
        self.rng.u8(..)
    }

    fn draw_delay(&mut self) -> Duration {
        let longest = self.longest_delay.min(self.delay_budget).max(SHORTEST_DELAY).as_secs_f64();
        // Outlasting another thread's sleep takes a delay from the top of the range.
        let seconds = if self.rng.bool() {
            self.rng.f64() * longest
        } else {
            log_uniform(&mut self.rng, SHORTEST_DELAY.as_secs_f64(), longest)
        };
        let delay = Duration::from_secs_f64(seconds);
        self.delay_budget = self.delay_budget.saturating_sub(delay);
        delay
    }
}

fn log_uniform(rng: &mut Rng, low: f64, high: f64) -> f64 {
    low * (high / low).powf(rng.f64())
}
