//! Keeps writes to stdout and stderr in the trace in the order in which they happened.
//!
//! A thread holds the lock from before its write until that is in its group's log. The lock then
//! stays with the group: only the supervisor moves it to another, after draining this one's log.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::SeqCst;

use super::ThreadSlot;

/// The group's index in the high half; in the low half, one more than the writer's, or zero.
#[repr(C)]
pub struct OutputLock(AtomicU64);

impl OutputLock {
    /// Succeeds if nobody is writing and `last_group` was the last to write.
    pub fn try_lock(&self, last_group: u32, thread: &ThreadSlot) -> bool {
        let locked = u64::from(thread.group()) << 32 | (u64::from(thread.index()) + 1);
        self.0.compare_exchange(u64::from(last_group) << 32, locked, SeqCst, SeqCst).is_ok()
    }

    pub fn last_group(&self) -> u32 {
        (self.0.load(SeqCst) >> 32) as u32
    }

    /// The index of the thread that is writing.
    pub fn holder(&self) -> Option<u32> {
        (self.0.load(SeqCst) as u32).checked_sub(1)
    }

    #[inline]
    pub fn is_held_by(&self, thread: &ThreadSlot) -> bool {
        self.0.load(SeqCst) as u32 == thread.index().wrapping_add(1)
    }

    /// Does nothing unless `thread` holds the lock.
    pub fn unlock(&self, thread: &ThreadSlot) {
        if self.is_held_by(thread) {
            self.0.store(u64::from(thread.group()) << 32, SeqCst);
        }
    }
}
