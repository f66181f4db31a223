//! The right to run program code in a group. Threads are named by their place in the arena.
//!
//! A holder that lets go hands the baton straight to the next waiter in circular order, so nobody
//! waits for more than one turn of each other thread. Whoever does that must then wake the new
//! holder. The supervisor makes the same moves on behalf of stopped threads.

use core::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64};

use super::Arena;

const WORDS: usize = Arena::THREADS / 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    Nobody,
    Firm(u32),
    /// In a syscall that should be short. The supervisor takes the baton if it is not.
    Revocable(u32),
}

impl Holder {
    fn encode(self) -> u32 {
        match self {
            Self::Nobody => 0,
            Self::Firm(thread) => thread << 2 | 1,
            Self::Revocable(thread) => thread << 2 | 2,
        }
    }

    fn decode(word: u32) -> Self {
        match word & 3 {
            1 => Self::Firm(word >> 2),
            2 => Self::Revocable(word >> 2),
            _ => Self::Nobody,
        }
    }
}

#[repr(C)]
pub struct Baton {
    holder: AtomicU32,
    /// Counts handoffs, so that the supervisor can tell how long a turn has lasted.
    turn: AtomicU32,
    /// The holder's turn is over: it is to let go at its next syscall.
    pub overdue: AtomicBool,
    /// How many words of `waiters` have ever had a bit set.
    words_used: AtomicU32,
    waiters: [AtomicU64; WORDS],
    /// Under `--chaos`, the waiter of the lowest rank goes first.
    ranked: AtomicBool,
    ranks: [AtomicU8; Arena::THREADS],
}

impl Baton {
    /// For a group that has no other member yet.
    pub fn reset(&self, holder: Holder) {
        self.waiter_words().iter().for_each(|word| word.store(0, Relaxed));
        self.words_used.store(0, Relaxed);
        self.overdue.store(false, Relaxed);
        self.holder.store(holder.encode(), SeqCst);
    }

    pub fn holder(&self) -> Holder {
        Holder::decode(self.holder.load(SeqCst))
    }

    pub fn set_rank(&self, thread: u32, rank: u8) {
        self.ranks[thread as usize % Arena::THREADS].store(rank, Relaxed);
        self.ranked.store(true, Relaxed);
    }

    pub fn turn(&self) -> u32 {
        self.turn.load(Relaxed)
    }

    #[inline]
    fn replace(&self, old: Holder, new: Holder) -> bool {
        self.holder.compare_exchange(old.encode(), new.encode(), SeqCst, SeqCst).is_ok()
    }

    /// Takes the baton if it is free or already the thread's own.
    #[inline(always)]
    pub fn try_take(&self, thread: u32) -> bool {
        let firm = Holder::Firm(thread);
        let taken = match self.holder() {
            Holder::Nobody => self.replace(Holder::Nobody, firm),
            holder @ Holder::Revocable(owner) if owner == thread => self.replace(holder, firm),
            holder => holder == firm,
        };
        if taken {
            self.stop_waiting(thread);
        }
        taken
    }

    /// For a thread that made it revocable: takes it back unless it has been revoked.
    #[inline(always)]
    pub fn try_keep(&self, thread: u32) -> bool {
        self.replace(Holder::Revocable(thread), Holder::Firm(thread))
    }

    /// Joins the waiters. The baton may have just come free, so [`Self::try_take`] must follow.
    pub fn start_waiting(&self, thread: u32) {
        let (word, bit) = position(thread);
        self.words_used.fetch_max(word as u32 + 1, SeqCst);
        self.waiters[word].fetch_or(bit, SeqCst);
    }

    #[inline]
    pub fn stop_waiting(&self, thread: u32) {
        let (word, bit) = position(thread);
        if self.waiters[word].load(SeqCst) & bit != 0 {
            self.waiters[word].fetch_and(!bit, SeqCst);
        }
    }

    #[inline]
    pub fn has_waiters(&self) -> bool {
        self.waiter_words().iter().any(|word| word.load(SeqCst) != 0)
    }

    /// For the firm holder.
    #[inline]
    pub fn make_revocable(&self, thread: u32) {
        self.holder.store(Holder::Revocable(thread).encode(), Release);
    }

    /// For the firm holder. Returns the new holder, if there was a waiter.
    #[inline]
    #[must_use]
    pub fn release(&self, thread: u32) -> Option<u32> {
        loop {
            if let Some(next) = self.waiter_after(thread) {
                self.overdue.store(false, Relaxed);
                self.turn.store(self.turn().wrapping_add(1), Relaxed);
                self.holder.store(Holder::Firm(next).encode(), SeqCst);
                return Some(next);
            }
            self.holder.store(Holder::Nobody.encode(), SeqCst);
            // A waiter that came in between has seen the baton held, and would sleep for ever.
            if !self.has_waiters() || !self.replace(Holder::Nobody, Holder::Firm(thread)) {
                return None;
            }
        }
    }

    /// Moves the baton on if `thread` holds it revocably, and returns the new holder.
    #[must_use]
    pub fn revoke(&self, thread: u32) -> Option<u32> {
        // A third name keeps the owner from taking it back halfway.
        let nobody_real = Arena::THREADS as u32 + thread;
        self.replace(Holder::Revocable(thread), Holder::Firm(nobody_real))
            .then(|| self.release(nobody_real))?
    }

    #[inline]
    fn waiter_words(&self) -> &[AtomicU64] {
        &self.waiters[..(self.words_used.load(SeqCst) as usize).min(WORDS)]
    }

    fn best_ranked_waiter(&self) -> Option<u32> {
        let threads = 0..self.waiter_words().len() as u32 * 64;
        let waits = |thread: &u32| {
            let (word, bit) = position(*thread);
            self.waiters[word].load(SeqCst) & bit != 0
        };
        threads.filter(waits).min_by_key(|thread| self.ranks[*thread as usize].load(Relaxed))
    }

    fn waiter_after(&self, thread: u32) -> Option<u32> {
        if self.ranked.load(Relaxed) {
            return self.best_ranked_waiter();
        }
        let (own_word, own_bit) = position(thread);
        let mut lowest = None;
        for (index, word) in self.waiter_words().iter().enumerate() {
            let first = |bits: u64| (bits != 0).then(|| index as u32 * 64 + bits.trailing_zeros());
            let bits = word.load(SeqCst);
            let later = match index.cmp(&own_word) {
                core::cmp::Ordering::Less => 0,
                core::cmp::Ordering::Equal => bits & !(own_bit | (own_bit - 1)),
                core::cmp::Ordering::Greater => bits,
            };
            if later != 0 {
                return first(later);
            }
            lowest = lowest.or(first(bits));
        }
        lowest
    }
}

#[inline]
fn position(thread: u32) -> (usize, u64) {
    (thread as usize / 64 % WORDS, 1 << (thread % 64))
}
