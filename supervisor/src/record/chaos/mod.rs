//! `--chaos`: varies the schedule to bring races out.
//!
//! Threads get random priorities, and at a few *change points* the running one drops to the lowest
//! and sits out a delay (after Burckhardt et al., "A Randomized Scheduler with Probabilistic
//! Guarantees of Finding Bugs"). With no instruction count to draw those from, they are drawn from
//! [`traps`] at the program's accesses to shared memory. A kernel may hold up any thread at any
//! instruction for any time, so each schedule is one that it could have produced.

mod traps;

use std::time::{Duration, Instant};

use anyhow::Result;
use fastrand::Rng;
use trace_format::{Event, Registers};

use super::model::{State, Thread};
use super::recorder::Recorder;
pub use traps::Traps;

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
const LOWEST_PRIORITY: u8 = u8::MAX;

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

impl Recorder {
    /// What the scheduler's slices are multiplied by, for now.
    pub fn slice_scale(&self) -> f64 {
        self.chaos.as_ref().map_or(1.0, |chaos| chaos.slice_scale)
    }

    /// For a thread that has run into a trap, which has been taken away. `hits` counts that trap's.
    pub fn on_chaos_trap(
        &mut self,
        thread: &mut Thread,
        registers: Registers,
        hits: u8,
    ) -> Result<()> {
        self.stats.count_stop("chaos");
        thread.undo_forced_sigsegv()?;
        let Some(chaos) = &mut self.chaos else { return Ok(thread.carry_on()?) };
        chaos.traps_hit += 1;
        if chaos.traps_hit == MOST_REPEATED_TRAPS {
            chaos.hits_per_trap = 1;
        }
        // What runs once is likelier to hold a rare race than what runs in a loop.
        if chaos.rng.f64() >= chaos.probability / f64::from(hits.div_ceil(2)) {
            return Ok(thread.carry_on()?);
        }
        chaos.change_points += 1;
        if chaos.change_points.is_multiple_of(CHANGES_PER_HALVING) {
            chaos.probability /= 2.0;
        }
        thread.delay = Some(chaos.draw_delay());
        self.name_point(thread, registers)
    }

    /// Makes the birth of a thread a change point for it or for its parent, often.
    pub fn unsettle_birth(&mut self, parent: &mut Thread, child: &mut Thread) {
        let Some(chaos) = &mut self.chaos else { return };
        child.group.baton.set_rank(child.slot.index, chaos.rng.u8(..LOWEST_PRIORITY));
        match chaos.rng.u8(..6) {
            0 => child.delay = Some(chaos.draw_delay()),
            1 => parent.delay = Some(chaos.draw_delay()),
            _ => {}
        }
    }

    /// Takes the baton from a thread at rest, and holds it in its stop for a while.
    pub fn sit_out(&mut self, thread: &mut Thread, delay: Duration) {
        if self.chaos.is_some() {
            self.journal.log(thread, &Event::Delay(delay.as_nanos() as u64));
            thread.group.baton.set_rank(thread.slot.index, LOWEST_PRIORITY);
        }
        self.release_baton(thread);
        thread.state = State::Delayed { until: Instant::now() + delay };
        self.held.push(thread.task);
        self.clock.hurry();
    }

    /// Priorities never last, so no thread starves.
    pub fn shuffle_priorities(&mut self, now: Instant) {
        let Some(chaos) = self.chaos.as_mut().filter(|chaos| now >= chaos.next_shuffle) else {
            return;
        };
        chaos.next_shuffle = now + Duration::from_secs_f64(log_uniform(&mut chaos.rng, 0.002, 0.1));
        chaos.slice_scale = log_uniform(&mut chaos.rng, 0.05, 2.0);
        for thread in self.threads.values() {
            thread.group.baton.set_rank(thread.slot.index, chaos.rng.u8(..));
        }
    }
}
