//! Which calls a thread's own seccomp filters are known to allow. The supervisor judges the rest.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU32, AtomicU64};

/// The table has no higher numbers, so those take the slow path anyway.
const NUMBERS: usize = 512;
const PRECEDENTS: usize = 32;

/// What a filter can see of a call besides its number: the site, then the arguments.
pub type Particulars = [u64; 7];

#[repr(C)]
pub struct Clearance {
    /// A bit for each number that is not allowed outright.
    doubtful: [AtomicU64; NUMBERS / 64],
    /// How many precedents there have been. The latest are kept.
    count: AtomicU32,
    precedents: [Precedent; PRECEDENTS],
}

/// A call that was allowed. So is any that agrees with it in all that the filters looked at.
#[repr(C)]
struct Precedent {
    number: AtomicU32,
    /// A bit for each of the particulars.
    relevant: AtomicU32,
    particulars: [AtomicU64; 7],
}

impl Clearance {
    #[inline]
    pub fn is_doubtful(&self, number: u32) -> bool {
        let word = self.doubtful.get(number as usize / 64);
        word.is_some_and(|word| word.load(Relaxed) & 1 << (number % 64) != 0)
    }

    #[cold]
    pub fn has_precedent(&self, number: u32, particulars: Particulars) -> bool {
        self.precedents.iter().take(self.count.load(Relaxed) as usize).any(|precedent| {
            let agrees = |at: usize| {
                precedent.relevant.load(Relaxed) & 1 << at == 0
                    || precedent.particulars[at].load(Relaxed) == particulars[at]
            };
            precedent.number.load(Relaxed) == number && (0..particulars.len()).all(agrees)
        })
    }

    /// Only while the thread is stopped.
    pub fn add_precedent(&self, number: u32, particulars: Particulars, relevant: u32) {
        if self.is_doubtful(number) && !self.has_precedent(number, particulars) {
            let precedent =
                &self.precedents[self.count.fetch_add(1, Relaxed) as usize % PRECEDENTS];
            precedent.number.store(number, Relaxed);
            precedent.relevant.store(relevant, Relaxed);
            for (kept, value) in precedent.particulars.iter().zip(particulars) {
                kept.store(value, Relaxed);
            }
        }
    }

    /// Forgets all precedents. The thread must not be running the program's code.
    pub fn reset(&self, is_doubtful: impl Fn(u32) -> bool) {
        self.count.store(0, Relaxed);
        for (first, word) in (0..).step_by(64).zip(&self.doubtful) {
            word.store(
                (0..64).map(|bit| u64::from(is_doubtful(first + bit)) << bit).sum(),
                Relaxed,
            );
        }
    }
}
