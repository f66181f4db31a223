//! What an address space counts between two stops.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

#[repr(C)]
pub struct Laps {
    /// It changes whenever a thread goes back to the program's code after a stop.
    stretch: AtomicU64,
}

impl Laps {
    /// Only the holder of the baton calls this.
    #[inline(always)]
    pub fn begin_stretch(&self) {
        self.stretch.store(self.stretch.load(Relaxed).wrapping_add(1), Relaxed);
    }

    pub fn stretch(&self) -> u64 {
        self.stretch.load(SeqCst)
    }
}
