//! The baton is the right to run the program's code in a group. This is its whole protocol.
//!
//! One word says who holds it: nobody, a thread *firmly*, or a thread *revocably*. Threads are named
//! by their indices. Beside that word are a bit for each waiter and, for each thread, a counter of
//! wake-ups on which the thread sleeps as on a futex.
//!
//! - **Taking.** A thread takes a free baton by compare-and-swap. Otherwise it reads its counter, sets
//!   its bit, tries once more, and sleeps unless the counter has moved ([`Baton::acquire`]).
//! - **Releasing.** The firm holder writes the next waiter's name into the word, in circular order, so
//!   nobody waits for more than one turn of each other thread. It then bumps that thread's counter and
//!   wakes it. With no waiter it frees the baton, and then looks again: a thread that set its bit in
//!   between has seen the baton held. Each side writes before it reads the other's word, so at least
//!   one sees the other, and no wake-up is lost.
//! - **Revoking.** A holder that enters a call which should be short makes the baton revocable, and
//!   takes it back afterwards by compare-and-swap. If the call blocks, the supervisor wins that swap
//!   and releases the baton for the thread, which then has to queue like any other.
//!
//! The supervisor makes the same moves for threads that are in a ptrace stop. Such a waiter cannot
//! sleep on its counter, so whoever names it rings the doorbell instead. When groups merge, a sleeper
//! is given its new group and woken, and so queues for the new baton. `tests/baton.rs` tries the
//! interleavings of these moves.

use core::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

use super::Commons;
use super::atomics::{AtomicBool, AtomicU8, AtomicU32, AtomicU64};

const WORDS: usize = Commons::THREADS / 64;
/// Threads beyond so many share ranks, which keeps the commons small.
const RANKS: usize = 256;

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
        // A word that was scribbled over must not look free, as no swap would ever take it.
        match word {
            0 => Self::Nobody,
            _ if word & 3 == 2 => Self::Revocable(word >> 2),
            _ => Self::Firm(word >> 2),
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
    ranks: [AtomicU8; RANKS],
}

impl Baton {
    /// In the arena, all zeros are a free baton.
    #[cfg(test)]
    pub fn free() -> Self {
        let (holder, turn, overdue, words_used, ranked) = Default::default();
        let (waiters, ranks) =
            (core::array::from_fn(|_| 0.into()), core::array::from_fn(|_| 0.into()));
        Self { holder, turn, overdue, words_used, waiters, ranked, ranks }
    }

    /// Waits for the baton of the thread's group, which `current` gives, as that may change meanwhile.
    /// `sleep` returns at once unless `wakeups` still has the value that it is given.
    #[inline(always)]
    pub fn acquire<'a>(
        current: impl Fn() -> &'a Self,
        thread: u32,
        wakeups: &AtomicU32,
        sleep: impl Fn(u32),
    ) {
        while !current().try_take(thread) {
            let seen = wakeups.load(SeqCst);
            let baton = current();
            baton.start_waiting(thread);
            if baton.try_take(thread) {
                break;
            }
            sleep(seen);
        }
    }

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
        self.ranks[thread as usize % RANKS].store(rank, Relaxed);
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
        let nobody_real = Commons::THREADS as u32 + thread;
        self.replace(Holder::Revocable(thread), Holder::Firm(nobody_real))
            .then(|| self.release(nobody_real))?
    }

    #[inline]
    fn waiter_words(&self) -> &[AtomicU64] {
        &self.waiters[..(self.words_used.load(SeqCst) as usize).min(WORDS)]
    }

    pub fn is_waiting(&self, thread: u32) -> bool {
        let (word, bit) = position(thread);
        self.waiter_words().get(word).is_some_and(|word| word.load(SeqCst) & bit != 0)
    }

    pub fn waiters(&self) -> impl Iterator<Item = u32> {
        let words = (0..).step_by(64).zip(self.waiter_words());
        let used = words.filter(|(_, word)| word.load(SeqCst) != 0);
        used.flat_map(|(first, _)| first..first + 64).filter(|thread| self.is_waiting(*thread))
    }

    fn best_ranked_waiter(&self) -> Option<u32> {
        self.waiters().min_by_key(|thread| self.ranks[*thread as usize % RANKS].load(Relaxed))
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
