//! How a thread tells the supervisor, without a stop, that its group is worth a look.
//!
//! A thread posts a notice when it begins a segment of its log, and when it has to wait for the baton.
//! So the supervisor's work at an event or a tick does not grow with the number of idle processes.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::SeqCst;

use super::Commons;

/// A bit for each thread's index.
#[repr(C)]
pub struct Notices([AtomicU64; Commons::THREADS / 64]);

impl Notices {
    #[inline]
    pub fn post(&self, thread: u32) {
        self.0[thread as usize / 64 % self.0.len()].fetch_or(1 << (thread % 64), SeqCst);
    }

    /// Passes `take` each thread that has posted since the last call. No index is as high as `limit`.
    pub fn take(&self, limit: usize, mut take: impl FnMut(u32)) {
        for (first, word) in (0..).step_by(64).zip(self.0.iter().take(limit.div_ceil(64))) {
            if word.load(SeqCst) != 0 {
                set_bits(word.swap(0, SeqCst)).for_each(|bit| take(first + bit));
            }
        }
    }
}

fn set_bits(mut word: u64) -> impl Iterator<Item = u32> {
    core::iter::from_fn(move || {
        let bit = word.trailing_zeros();
        word &= word.checked_sub(1)?;
        Some(bit)
    })
}
