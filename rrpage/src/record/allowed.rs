//! Which calls a thread's own seccomp filters are known to allow. The supervisor judges the rest.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU32, AtomicU64};

/// The table has no higher numbers, so those take the slow path anyway.
const NUMBERS: usize = 512;
const CACHED_CALLS: usize = 32;

/// The kernel's `seccomp_data` after the call's number: its site, then its arguments.
pub type SeccompData = [u64; 7];

#[repr(C)]
pub struct AllowedCalls {
    /// A bit for each number that is not allowed outright.
    needing_verdict: [AtomicU64; NUMBERS / 64],
    /// How many calls have been cached so far. Only the latest are kept.
    count: AtomicU32,
    cached: [CachedCall; CACHED_CALLS],
}

/// A call that was allowed. So is any that agrees with it in all that the filters looked at.
#[repr(C)]
struct CachedCall {
    number: AtomicU32,
    /// A bit for each word of `data` that the filters looked at.
    relevant: AtomicU32,
    data: [AtomicU64; 7],
}

impl AllowedCalls {
    /// Whether any call needs a verdict.
    pub fn has_filters(&self) -> bool {
        self.needing_verdict.iter().any(|word| word.load(Relaxed) != 0)
    }

    #[inline]
    pub fn needs_verdict(&self, number: u32) -> bool {
        let word = self.needing_verdict.get(number as usize / 64);
        word.is_some_and(|word| word.load(Relaxed) & 1 << (number % 64) != 0)
    }

    #[cold]
    pub fn is_cached(&self, number: u32, data: SeccompData) -> bool {
        self.cached.iter().take(self.count.load(Relaxed) as usize).any(|call| {
            let agrees = |at: usize| {
                call.relevant.load(Relaxed) & 1 << at == 0
                    || call.data[at].load(Relaxed) == data[at]
            };
            call.number.load(Relaxed) == number && (0..data.len()).all(agrees)
        })
    }

    /// Only while the thread is stopped.
    pub fn cache(&self, number: u32, data: SeccompData, relevant: u32) {
        if self.needs_verdict(number) && !self.is_cached(number, data) {
            let call = &self.cached[self.count.fetch_add(1, Relaxed) as usize % CACHED_CALLS];
            call.number.store(number, Relaxed);
            call.relevant.store(relevant, Relaxed);
            for (kept, value) in call.data.iter().zip(data) {
                kept.store(value, Relaxed);
            }
        }
    }

    /// Empties the cache. The thread must not be running the program's code.
    pub fn reset(&self, needs_verdict: impl Fn(u32) -> bool) {
        self.count.store(0, Relaxed);
        for (first, word) in (0..).step_by(64).zip(&self.needing_verdict) {
            word.store(
                (0..64).map(|bit| u64::from(needs_verdict(first + bit)) << bit).sum(),
                Relaxed,
            );
        }
    }
}
