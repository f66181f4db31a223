//! When a snapshot is due, and how long it may hold the program.

use std::time::{Duration, Instant};

use trace_format::PAGE_SIZE;

use crate::trace::snapshots::Keep;

/// Replay takes about as long as recording did, so this bounds the way to any moment.
const USUAL_INTERVAL: Duration = Duration::from_secs(3);
/// Unless the user has chosen an interval, snapshots are this many times their own cost apart.
const INTERVAL_PER_COST: u32 = 20;
/// And this many times further while the program hardly runs, since replay skips all waiting.
const IDLE_FACTOR: u32 = 10;
const USUAL_PAUSE: Duration = Duration::from_millis(50);
/// For a snapshot without which the window of `--keep-last` would grow.
const OVERDUE_PAUSE: Duration = Duration::from_millis(100);
/// For a snapshot that the trace cannot do without, to wait for a thread that the kernel holds.
const LONGEST_GATHERING: Duration = Duration::from_millis(500);
/// It leaves time to end the trace within two seconds.
pub const LONGEST_DYING: Duration = Duration::from_millis(1700);
/// A run that is shorter than this replays to its end about as fast as gdb starts.
const SHORT_RUN: Duration = Duration::from_secs(1);
const LONGEST_DELAY: Duration = Duration::from_secs(5);
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);

/// What each thread, each process and each page is taken to cost. They are those of a modest machine.
const PER_THREAD: Duration = Duration::from_micros(25);
const PER_SPACE: Duration = Duration::from_micros(300);
const PER_PAGE_SCANNED: Duration = Duration::from_nanos(15);
const PER_PAGE_FORKED: Duration = Duration::from_nanos(60);
const PER_PAGE_HELD: Duration = Duration::from_nanos(2000);
const PER_PAGE_WRITTEN: Duration = Duration::from_nanos(6000);

/// What the user has asked for.
#[derive(Clone, Copy)]
pub struct Policy {
    pub interval: Option<Duration>,
    pub keep: Keep,
    pub max_pause: Option<Duration>,
}

/// What a snapshot would involve.
#[derive(Clone, Copy, Default)]
pub struct Extent {
    pub threads: u32,
    pub spaces: u32,
    /// The bytes that twins would freeze, and those to be searched for written pages.
    pub forked: u64,
    pub scanned: u64,
    /// The bytes to be read while the program waits, and those to be read afterwards.
    pub held: u64,
    pub later: u64,
}

impl Extent {
    pub fn pause(self) -> Duration {
        PER_THREAD * self.threads
            + PER_SPACE * self.spaces
            + per_page(PER_PAGE_FORKED, self.forked)
            + per_page(PER_PAGE_SCANNED, self.scanned)
            + per_page(PER_PAGE_HELD, self.held)
    }

    pub fn work(self) -> Duration {
        self.pause() + per_page(PER_PAGE_WRITTEN, self.held + self.later)
    }
}

fn per_page(cost: Duration, bytes: u64) -> Duration {
    cost * (bytes / PAGE_SIZE).min(u32::MAX.into()) as u32
}

/// How long a snapshot may hold the program.
#[derive(Clone, Copy)]
pub struct Limits {
    /// It is not tried if it is expected to take longer.
    pub expected: Duration,
    /// It is given up if it takes longer to bring the threads to a stop, or to let them go again.
    pub gathering: Duration,
    pub pause: Duration,
}

impl Limits {
    pub const NONE: Self =
        Self { expected: Duration::MAX, gathering: LONGEST_GATHERING, pause: Duration::MAX };

    fn around(pause: Duration) -> Self {
        Self { expected: pause, gathering: pause.min(LONGEST_GATHERING), pause: pause * 3 / 2 }
    }
}

pub struct Timing {
    policy: Policy,
    began: Instant,
    /// When the last snapshot was taken, or else when the recording began.
    last: Instant,
    /// What that cost, or else what the first is expected to.
    cost: Duration,
    has_taken_one: bool,
    /// Whether the program has been seen to run since.
    was_busy: bool,
    /// No attempt is made before this, and the wait after the next that fails.
    retry: (Instant, Duration),
    /// None is due before this, so that the one at the program's crash is the last.
    aftermath: Instant,
}

impl Timing {
    pub fn new(policy: Policy, now: Instant) -> Self {
        let (cost, retry) = (Duration::ZERO, (now, Duration::ZERO));
        Self {
            policy,
            aftermath: now,
            began: now,
            last: now,
            cost,
            has_taken_one: false,
            was_busy: true,
            retry,
        }
    }

    /// Whether the trace keeps only its end.
    pub fn is_bounded(&self) -> bool {
        self.policy.keep.is_bounded()
    }

    pub fn is_due(&self, now: Instant, is_needed: bool) -> bool {
        now >= self.retry.0.max(self.aftermath) && (is_needed || now >= self.last + self.interval())
    }

    /// Whether `--keep-last` would soon keep too much without another.
    pub fn is_overdue(&self, now: Instant) -> bool {
        self.policy.keep.last.is_some_and(|window| now >= self.last + window)
    }

    /// Whether the death of a process is worth a snapshot. That of the first always is, in a long run.
    pub fn wants_last(&self, now: Instant, is_first_process: bool) -> bool {
        let short = self.policy.interval.unwrap_or(SHORT_RUN).min(SHORT_RUN);
        now >= self.began + short
            && (is_first_process || now >= self.last + 2 * self.cost.max(short / 4))
    }

    /// For a snapshot that can be put off.
    pub fn usual_limits(&self) -> Limits {
        Limits::around(self.policy.max_pause.map_or(USUAL_PAUSE, |it| USUAL_PAUSE.min(it / 2)))
    }

    /// For one that is needed. Only `--max-pause` limits that.
    pub fn utmost_limits(&self) -> Limits {
        self.policy.max_pause.map_or(Limits::NONE, |limit| Limits::around(limit / 2))
    }

    /// For one that is due now. The later it is for what the user has asked for, the more it may take.
    pub fn limits(&self, now: Instant) -> Limits {
        let Policy { interval, keep, max_pause } = self.policy;
        let (limits, patience) = match keep.last.filter(|_| self.is_overdue(now)) {
            Some(_) if max_pause.is_some() => return self.utmost_limits(),
            Some(window) => (Limits::around(OVERDUE_PAUSE), Some(2 * window)),
            None => (self.usual_limits(), interval.map(|it| it + LONGEST_DELAY)),
        };
        // On a machine that is slower than expected, no attempt would ever keep within them.
        let is_slow = max_pause.is_none() && patience.is_some_and(|it| now >= self.last + it);
        if is_slow { Limits { expected: limits.expected, ..Limits::NONE } } else { limits }
    }

    /// How long to wait for a syscall before a point is named instead.
    pub fn patience(&self) -> Duration {
        self.interval().min(USUAL_INTERVAL) / 10
    }

    pub fn was_busy(&self) -> bool {
        self.was_busy
    }

    pub fn note_busy(&mut self) {
        self.was_busy = true;
    }

    /// A program that has grown large before its first snapshot gets that later.
    pub fn note_estimate(&mut self, extent: Extent) {
        if !self.has_taken_one {
            self.cost = extent.work();
        }
    }

    pub fn note_taken(&mut self, moment: Instant, cost: Duration) {
        (self.last, self.cost, self.has_taken_one) = (moment, cost, true);
        (self.was_busy, self.retry.1) = (false, Duration::ZERO);
        // The program gets to run between two snapshots, however short the interval.
        self.retry.0 = Instant::now() + self.interval().min(USUAL_INTERVAL) / 4;
    }

    /// For when the first process is about to die of a signal, and others may soon follow it.
    pub fn note_crash(&mut self, now: Instant) {
        self.aftermath = now + LONGEST_DYING + SHORT_RUN;
    }

    pub fn note_put_off(&mut self, now: Instant) {
        let longest = self.policy.interval.map_or(LONGEST_BACKOFF, |it| it.max(SHORT_RUN));
        let longest = self.policy.keep.last.map_or(longest, |window| window / 4);
        let longest =
            if self.policy.keep.size.is_some() { longest.min(SHORT_RUN) } else { longest };
        let wait = (2 * self.retry.1).max(self.interval().min(USUAL_INTERVAL) / 16).min(longest);
        self.retry = (now + wait, wait);
    }

    fn interval(&self) -> Duration {
        let usual = USUAL_INTERVAL.max(self.cost * INTERVAL_PER_COST);
        let usual = if self.was_busy { usual } else { usual * IDLE_FACTOR };
        let wanted = self.policy.interval.unwrap_or(usual);
        self.policy.keep.last.map_or(wanted, |window| wanted.min(window / 2))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// What a snapshot may be expected to take and may really take, this long after the last.
    fn limits_after(policy: Policy, seconds: u32) -> (Duration, Duration) {
        let began = Instant::now();
        let limits = Timing::new(policy, began).limits(began + seconds * SECOND);
        (limits.expected, limits.pause)
    }

    #[test]
    fn only_a_late_snapshot_that_was_asked_for_may_overrun_and_never_under_max_pause() {
        let plain = Policy { interval: None, keep: Keep::default(), max_pause: None };
        let usual = (USUAL_PAUSE, USUAL_PAUSE * 3 / 2);
        assert_eq!(limits_after(plain, 1000), usual);

        let periodic = Policy { interval: Some(SECOND), ..plain };
        assert_eq!(limits_after(periodic, 5), usual);
        assert_eq!(limits_after(periodic, 6), (USUAL_PAUSE, Duration::MAX));

        let windowed = Policy { keep: Keep { last: Some(10 * SECOND), ..plain.keep }, ..plain };
        assert_eq!(limits_after(windowed, 9), usual);
        assert_eq!(limits_after(windowed, 10), (OVERDUE_PAUSE, OVERDUE_PAUSE * 3 / 2));
        assert_eq!(limits_after(windowed, 20), (OVERDUE_PAUSE, Duration::MAX));

        for policy in [periodic, windowed] {
            assert!(limits_after(Policy { max_pause: Some(SECOND), ..policy }, 1000).1 < SECOND);
        }
    }
}
