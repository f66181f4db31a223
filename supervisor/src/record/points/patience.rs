//! What points have cost in each address space, and so how long the next is put off.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use trace_format::PAGE_SIZE;

use crate::faults;
use crate::record::model::Thread;

const WAIT_PER_COST: u32 = 9;
/// Other threads wait as long, perhaps for several holders in a row. So a dear point is *hurried*.
const LONG_WAIT: Duration = Duration::from_millis(10);
/// In the long run only one point in this time is hurried, but a burst may have more, as a collection needs.
const TIME_PER_HURRY: Duration = Duration::from_secs(1);
const MOST_HURRIES_IN_BURST: u32 = 12;
/// The longest allowance for a point that may make the next ones free.
const HOPEFUL_WAIT: Duration = Duration::from_millis(15);
/// The same for the first point, with its own pause. It makes the program's later writes fault, so it is worth avoiding.
const FIRST_WAIT: Duration = Duration::from_millis(65);
/// What it takes to read and hash a page of another process, on a fast machine.
const LEAST_NANOSECONDS_PER_PAGE: u64 = 500;

/// What the last point of an address space cost.
#[derive(Clone, Copy)]
pub struct Cost {
    began: Instant,
    pause: Duration,
    /// It has made the points that follow in the same place free.
    has_paid: bool,
    /// When the points that needed hashes so far will have been made up for.
    settled: Instant,
}

impl Cost {
    /// For a point that has been named just now.
    pub fn after(previous: Option<Self>, began: Instant, has_paid: bool) -> Self {
        let mut settled = previous.map_or(began, |cost| cost.settled.max(began));
        if !has_paid {
            settled = (settled + TIME_PER_HURRY)
                .min(began + (MOST_HURRIES_IN_BURST + 1) * TIME_PER_HURRY);
        }
        Self { began, pause: began.elapsed(), has_paid, settled }
    }

    /// For the time that another thread has spent on the point.
    pub fn add(&mut self, time: Duration) {
        self.pause += time;
    }

    pub fn note_paid(&mut self) {
        self.has_paid = true;
    }

    pub fn patience_with_spin(self) -> Duration {
        self.allowance(1)
    }

    pub fn patience(self) -> Duration {
        self.allowance(WAIT_PER_COST)
    }

    /// Twins must not come faster than they can be hashed. Tracked pages take longer to write.
    pub fn patience_beside_twin(self, tracks_writes: bool) -> Duration {
        if self.has_paid || self.may_hurry() && tracks_writes {
            return self.patience();
        }
        self.patience().max(self.began.elapsed())
    }

    /// `times` as long as the point took, unless the next may be worth more.
    fn allowance(self, times: u32) -> Duration {
        let longest = match self.has_paid {
            true => HOPEFUL_WAIT,
            false if self.may_hurry() => LONG_WAIT.max(self.pause / 2),
            false => Duration::MAX,
        };
        (times * self.pause).min(longest)
    }

    fn may_hurry(self) -> bool {
        self.settled < Instant::now() + MOST_HURRIES_IN_BURST * TIME_PER_HURRY
    }
}

/// The first point hashes all memory. No twin freezes shared memory, so the group would wait while that
/// is hashed. It may as well wait as long for a syscall first.
pub fn patience_with_first_point(thread: &Thread) -> Duration {
    let (task, cost) =
        (thread.task(), |pages| Duration::from_nanos(pages * LEAST_NANOSECONDS_PER_PAGE));
    let maps_shared = thread.space().slot.maps_shared.load(Relaxed);
    let patience = || -> io::Result<_> {
        let shared = if maps_shared { task.proc().shared_resident_bytes()? / PAGE_SIZE } else { 0 };
        let private = cost(task.private_resident_pages()?);
        let longest = FIRST_WAIT.saturating_sub(private / 2).max(HOPEFUL_WAIT);
        Ok(longest.min(WAIT_PER_COST * private) + cost(shared))
    };
    faults::uncounted(patience).unwrap_or_default()
}
