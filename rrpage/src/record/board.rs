//! What the fast path knows of an address space's rings. The supervisor's `rings` module tells how a
//! ring is recorded. It changes the board only while the group's baton is with a stopped thread.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use trace_format::syscalls::uring::{Params, Sqe};
use trace_format::{Addr, Span};
use zerocopy::{FromBytes, IntoBytes};

use super::arena::SlotCell;

/// The top byte of the `user_data` that the kernel gets in place of the program's.
pub const TAG: u64 = 0xb5 << 56;
/// The tags of the fast path's requests are this and the index of their [`Flight`].
const FAST_TAG: u64 = TAG | 0x5a_c3e1 << 24;

#[repr(C, align(4096))]
pub struct Board {
    /// No call may return without the supervisor's having looked at the rings.
    pub needs_supervisor: AtomicBool,
    pub watch_count: AtomicU32,
    /// All rings from here on are unused.
    pub ring_count: AtomicU32,
    pub watches: [SlotCell<Watch>; Self::WATCHES],
    windows: [SlotCell<Window>; 256],
    pub rings: [BoardRing; Self::RINGS],
}

/// Two words that differ in these bits whenever the supervisor has something to carry across.
#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
pub struct Watch {
    pub words: [u64; 2],
    pub mask: u64,
}

/// A mapping of the mirror: the stand-in for the program's `length` bytes at `home` lies at `place`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes)]
#[repr(C)]
pub struct Window {
    pub home: u64,
    pub length: u64,
    pub place: u64,
}

impl Window {
    /// Each starts and ends at a multiple of this.
    pub const GRANULE: u64 = 8 << 20;

    pub fn place_of(self, span: Span) -> Option<Addr> {
        let offset = span.start.0.checked_sub(self.home)?;
        (offset.checked_add(span.length)? <= self.length).then(|| Addr(self.place) + offset)
    }
}

impl Board {
    pub const RINGS: usize = 64;
    pub const WATCHES: usize = 256;

    /// The place for the last window through which this address was seen.
    pub fn window(&self, home: Addr) -> &SlotCell<Window> {
        &self.windows[(home.0 / Window::GRANULE) as usize % self.windows.len()]
    }

    pub fn forget_windows(&self) {
        self.windows.iter().for_each(|it| it.set(Window::default()));
    }
}

/// Where an address space has the parts of an `io_uring`. Those that it lacks are null.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes)]
#[repr(C)]
pub struct RingPlaces {
    pub shadow: u64,
    pub real: u64,
    pub shadow_sqes: u64,
    pub real_sqes: u64,
}

#[repr(C)]
pub struct BoardRing {
    pub places: SlotCell<RingPlaces>,
    pub params: SlotCell<Params>,
    pub may_submit: AtomicBool,
    pub may_publish: AtomicBool,
    /// The shadow has been changed by events that may not be in the log. Its tail was `settled_tail`.
    pub is_unsettled: AtomicBool,
    pub settled_tail: AtomicU32,
    /// The start and the length of the first registered buffers.
    pub buffers: [[AtomicU64; 2]; Self::REGISTERED],
    /// The device and the inode of the first registered files.
    pub files: [[AtomicU64; 2]; Self::REGISTERED],
    flights: [Flight; 1024],
}

/// A request that the fast path has submitted. It stays here until its place is needed again.
#[repr(C)]
pub struct Flight {
    pub is_busy: AtomicBool,
    /// The kernel's ring is known to have it.
    pub is_submitted: AtomicBool,
    /// Its index in the submission ring.
    pub index: AtomicU32,
    /// As the program wrote it.
    pub sqe: SlotCell<Sqe>,
}

impl Flight {
    /// Whether it is from a try at the submission with this index, which may have been given up.
    pub fn is_staging(&self, index: u32) -> bool {
        !self.is_submitted.load(Relaxed) && self.index.load(Relaxed) == index
    }
}

impl BoardRing {
    pub const REGISTERED: usize = 256;
    /// The inode of a registered file that only the supervisor may write to.
    pub const SPECIAL: u64 = u64::MAX;

    /// The tag and the place for the submission with this index.
    pub fn flight_for(&self, index: u32) -> (u64, &Flight) {
        let position = index as usize % self.flights.len();
        (FAST_TAG + position as u64, &self.flights[position])
    }

    pub fn flight_with(&self, tag: u64) -> Option<&Flight> {
        self.flights.get(tag.wrapping_sub(FAST_TAG) as usize)
    }

    pub fn busy_flights(&self) -> impl Iterator<Item = (u64, &Flight)> {
        (FAST_TAG..).zip(&self.flights).filter(|(_, it)| it.is_busy.load(Relaxed))
    }
}
