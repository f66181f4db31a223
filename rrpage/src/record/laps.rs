//! What an address space counts between two stops.

use core::mem::offset_of;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use trace_format::Addr;

use super::SpaceSlot;
use crate::layout::SPACE_SLOT;

#[repr(C)]
pub struct Laps {
    /// It changes whenever a thread goes back to the program's code after a stop.
    stretch: AtomicU64,
    /// How often the present stretch has passed each counted site.
    counts: [AtomicU64; Self::SITES],
    /// The `rax` and the `rdx` of a thread that is in a stub which needs them.
    saved: [AtomicU64; 2],
    /// How many more laps of loops that spin may be logged before the supervisor looks at one.
    pub spins_allowed: AtomicU64,
}

impl Laps {
    /// The most sites at which an address space can count.
    pub const SITES: usize = 6;
    /// Where a stub keeps `rax` while it counts.
    pub const SAVED_RAX: Addr = Self::address(offset_of!(Self, saved));
    pub const SAVED_RDX: Addr = Self::SAVED_RAX.offset(8);

    const fn address(offset: usize) -> Addr {
        SPACE_SLOT.offset((offset_of!(SpaceSlot, laps) + offset) as u64)
    }

    /// The word in which the stub of a site counts.
    pub const fn counter(site: usize) -> Addr {
        Self::address(offset_of!(Self, counts) + site * size_of::<u64>())
    }

    /// Only the holder of the baton calls this, after every stop event.
    #[inline(always)]
    pub fn begin_stretch(&self) {
        self.stretch.store(self.stretch.load(Relaxed).wrapping_add(1), Relaxed);
        self.counts.iter().for_each(|count| count.store(0, Relaxed));
    }

    pub(super) fn saved(&self) -> [u64; 2] {
        [self.saved[0].load(Relaxed), self.saved[1].load(Relaxed)]
    }

    pub(super) fn save(&self, [rax, rdx]: [u64; 2]) {
        self.saved[0].store(rax, Relaxed);
        self.saved[1].store(rdx, Relaxed);
    }

    pub fn stretch(&self) -> u64 {
        self.stretch.load(SeqCst)
    }

    pub fn count(&self, site: usize) -> u64 {
        self.counts[site].load(SeqCst)
    }
}
