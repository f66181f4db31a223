//! The random choices of one run.

use std::rc::Rc;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::company::Company;
use super::pace::Pace;
use crate::record::model::{Thread, Threads};

const SHORTEST_DELAY: Duration = Duration::from_micros(200);
/// Most races need only a short delay, and those make for quick runs.
const LONGEST_DELAYS: [Duration; 3] =
    [Duration::from_millis(5), Duration::from_millis(50), Duration::from_secs(1)];
/// Where change points are few, each has to outlast another thread's sleep.
const LONGEST_RARE_DELAYS: [Duration; 3] =
    [Duration::from_millis(40), Duration::from_millis(100), Duration::from_millis(250)];
/// A large program must not crawl: after so many change points the next ones are half as likely,
/// for the rest of the phase.
const CHANGES_PER_HALVING: u32 = 24;
/// Traps are armed again only until they have been hit this often, and then once in each interval.
const FREE_TRAP_HITS: u128 = 10_000;
const INTERVAL_PER_TRAP_HIT: Duration = Duration::from_micros(100);
/// This many threads are sure of a purse, and later ones ever less so.
const PURSES: u32 = 32;
pub const LOWEST_PRIORITY: u8 = u8::MAX;

/// One run's temperament. No setting suits every bug, so each run draws its own.
pub struct Chaos {
    rng: Rng,
    company: Company,
    pace: Pace,
    /// That a trap is a change point.
    trap_probability: f64,
    /// That something follows a call in which a thread may have waited.
    call_probability: f64,
    hits_per_trap: u8,
    traps_hit: u64,
    /// In this phase.
    change_points: u32,
    longest_delay: Duration,
    has_large_code: bool,
    tactic: Tactic,
    births: u32,
    slice_scale: f64,
    next_shuffle: Instant,
}

/// Where a run of a large program has its change points. A run with all of them at once is slow, and
/// has spent its delays before it comes to the race.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Tactic {
    /// At calls, with no traps.
    Calls,
    /// At traps and at calls.
    Everywhere,
    /// At traps that are armed when a thread wakes from a rare kind of wait. All else runs at full speed.
    Awakenings,
}

pub(super) enum AfterCall {
    Delay,
    Fuse(Duration),
    /// All traps are armed afresh, so that they fire in the code that the thread runs next.
    Traps,
}

impl Chaos {
    pub fn new(seed: u64, expected_length: Option<Duration>, threads: Rc<Threads>) -> Self {
        let (mut rng, now) = (Rng::with_seed(seed), Instant::now());
        Self {
            company: Company::new(threads),
            pace: Pace::new(expected_length, now),
            trap_probability: log_uniform(&mut rng, 1.0 / 1000.0, 1.0 / 3.0),
            hits_per_trap: log_uniform(&mut rng, 2.0, 64.0) as u8,
            longest_delay: LONGEST_DELAYS[rng.usize(..LONGEST_DELAYS.len())],
            call_probability: log_uniform(&mut rng, 0.4, 1.0),
            tactic: [Tactic::Calls, Tactic::Everywhere, Tactic::Awakenings][rng.usize(..3)],
            births: 0,
            traps_hit: 0,
            change_points: 0,
            has_large_code: false,
            slice_scale: 1.0,
            next_shuffle: now,
            rng,
        }
    }

    /// Returns whether a phase has begun.
    pub fn advance(&mut self, now: Instant) -> bool {
        let has_begun = self.pace.advance(now);
        if has_begun {
            self.change_points = 0;
        }
        has_begun
    }

    pub(super) fn phase(&self) -> u32 {
        self.pace.phase()
    }

    pub(super) fn company(&self) -> &Company {
        &self.company
    }

    /// Whether the program has mapped a file with more code than traps are set in.
    pub(super) fn has_large_code(&self) -> bool {
        self.has_large_code
    }

    pub(super) fn note_large_code(&mut self) {
        if !std::mem::replace(&mut self.has_large_code, true) && self.tactic != Tactic::Everywhere {
            self.longest_delay = LONGEST_RARE_DELAYS[self.rng.usize(..LONGEST_RARE_DELAYS.len())];
        }
    }

    pub(super) fn tactic(&self) -> Tactic {
        if self.has_large_code { self.tactic } else { Tactic::Everywhere }
    }

    pub(super) fn forget(&mut self, thread: &Thread) {
        self.pace.forget(thread.id);
    }

    pub(super) fn affords_more_traps(&self) -> bool {
        let earned = self.pace.age().as_micros() / INTERVAL_PER_TRAP_HIT.as_micros();
        u128::from(self.traps_hit) < FREE_TRAP_HITS + earned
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
    pub fn delay_at_trap(&mut self, thread: &Thread, hits: u8) -> Option<Duration> {
        self.traps_hit += 1;
        // What runs once is likelier to hold a rare race than what runs in a loop.
        let halvings = (self.change_points / CHANGES_PER_HALVING) as i32;
        let probability = self.trap_probability / f64::from(hits.div_ceil(2));
        let is_wanted = self.rng.f64() < probability * 0.5f64.powi(halvings);
        let may_delay = |it: &Self| {
            it.company.is_kept_by(thread) || !it.pace.allowance(thread.id, false).is_zero()
        };
        (is_wanted && may_delay(self)).then(|| self.draw_delay(thread))
    }

    /// What is to follow a thread's `count`th wait, if anything.
    pub(super) fn after_wait(
        &mut self,
        thread: &Thread,
        count: u8,
        is_rare: bool,
    ) -> Option<AfterCall> {
        if is_rare {
            self.pace.fill_purse(thread.id);
            if self.tactic != Tactic::Calls {
                self.change_points = 0;
                return Some(AfterCall::Traps);
            }
        }
        self.after_call(thread, 1.0 / f64::from(count.div_ceil(8)), 3.0 / 4.0)
    }

    /// The same for its `count`th call, which does not wait but may act on what others see.
    pub(super) fn after_other_call(&mut self, thread: &Thread, count: u8) -> Option<AfterCall> {
        self.after_call(thread, 0.5 / f64::from(count.div_ceil(24)), 1.0 / 4.0)
    }

    fn after_call(
        &mut self,
        thread: &Thread,
        weight: f64,
        share_of_fuses: f64,
    ) -> Option<AfterCall> {
        if self.tactic == Tactic::Awakenings || self.pace.allowance(thread.id, true).is_zero() {
            return None;
        }
        (self.rng.f64() < self.call_probability * weight).then(|| {
            let has_fuse = self.rng.f64() < share_of_fuses;
            if has_fuse { AfterCall::Fuse(self.draw_fuse()) } else { AfterCall::Delay }
        })
    }

    /// For a thread that a fuse has caught, perhaps just short of a race.
    pub(super) fn another_fuse(&mut self) -> Option<Duration> {
        self.rng.bool().then(|| self.draw_fuse())
    }

    fn draw_fuse(&mut self) -> Duration {
        Duration::from_secs_f64(log_uniform(&mut self.rng, 10e-6, 1e-3))
    }

    /// A new thread's priority, then the delays for it and for its parent. A birth is often a change
    /// point for one of the two.
    pub fn draw_birth(&mut self, child: &Thread) -> (u8, [Option<Duration>; 2]) {
        self.births = self.births.saturating_add(1);
        if self.has_large_code && self.rng.u32(..self.births) < PURSES {
            self.pace.fill_purse(child.id);
        }
        let (priority, delayed) = (self.rng.u8(..LOWEST_PRIORITY), self.rng.u8(..6));
        (priority, [0, 1].map(|which| (which == delayed).then(|| self.draw_delay(child))))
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

    pub(super) fn draw_delay(&mut self, thread: &Thread) -> Duration {
        let has_company = self.company.is_kept_by(thread);
        let allowance = self.pace.allowance(thread.id, has_company);
        let longest = self.longest_delay.min(allowance).max(SHORTEST_DELAY).as_secs_f64();
        // Outlasting another thread's sleep takes a delay from the top of the range.
        let seconds = if self.rng.bool() {
            self.rng.f64() * longest
        } else {
            log_uniform(&mut self.rng, SHORTEST_DELAY.as_secs_f64(), longest)
        };
        let delay = Duration::from_secs_f64(seconds);
        self.pace.spend(thread.id, delay, has_company, Instant::now());
        self.change_points += u32::from(has_company);
        delay
    }
}

fn log_uniform(rng: &mut Rng, low: f64, high: f64) -> f64 {
    low * (high / low).powf(rng.f64())
}
