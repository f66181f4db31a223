//! What the fast path knows of an address space's rings. The supervisor's `rings` module tells how a
//! ring is recorded. It changes the board only while the group's baton is with a stopped thread.

use core::mem::offset_of;
use core::sync::atomic::Ordering::{Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use trace_format::syscalls::aio::Iocb;
use trace_format::syscalls::uring::{Params, Sqe};
use trace_format::{Addr, Span};
use zerocopy::{FromBytes, IntoBytes};

use super::ThreadSlot;
use super::arena::SlotCell;
use crate::layout::BOARD;

/// The top byte of the `user_data` that the kernel gets in place of the program's.
pub const TAG: u64 = 0xb5 << 56;
/// The tags of the fast path's requests are this and the index of their [`Flight`].
const FAST_TAG: u64 = TAG | 0x5a_c3e1 << 24;
const AIO_TAG: u64 = TAG | 0x3d_a9 << 32;
/// The most requests that one call of the fast path submits to native AIO.
pub(super) const MOST_STAGED: u64 = 128;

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
    /// The contexts of native AIO, of which the first so many are in use.
    pub context_count: AtomicU32,
    pub contexts: [BoardContext; Self::CONTEXTS],
    /// How many requests of native AIO the fast path has made places for.
    pub(super) aio_count: AtomicU64,
    aio_flights: [AioFlight; 1024],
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
    pub const CONTEXTS: usize = 32;
    pub const WATCHES: usize = 256;

    /// The place for the last window through which this address was seen.
    pub fn window(&self, home: Addr) -> &SlotCell<Window> {
        &self.windows[(home.0 / Window::GRANULE) as usize % self.windows.len()]
    }

    /// The tag, the address and the place for the request of native AIO with this number.
    pub(super) fn aio_flight_for(&self, number: u64) -> (u64, Addr, &AioFlight) {
        let position = number as usize % self.aio_flights.len();
        let offset = offset_of!(Self, aio_flights) + position * size_of::<AioFlight>();
        (AIO_TAG | number & u64::from(u32::MAX), BOARD + offset as u64, &self.aio_flights[position])
    }

    /// The request whose `iocb` the kernel was given at this address, if it is the fast path's.
    pub fn aio_flight_at(&self, object: u64) -> Option<&AioFlight> {
        let offset = object.wrapping_sub(BOARD.0 + offset_of!(Self, aio_flights) as u64);
        self.aio_flights.get(offset as usize / size_of::<AioFlight>())
    }

    /// Those of the context with this id.
    pub fn busy_aio_flights(&self, id: u64) -> impl Iterator<Item = &AioFlight> {
        self.aio_flights.iter().filter(move |it| it.context.load(Relaxed) == id)
    }

    /// Ends a thread's `io_submit`, of whose requests the kernel has taken so many.
    pub fn withdraw(&self, thread: &ThreadSlot, submitted: i64) {
        let [first, count] = [0, 1].map(|at| thread.staged[at].load(Relaxed));
        for later in submitted.max(0) as u64..count.min(MOST_STAGED) {
            self.aio_flight_for(first.wrapping_add(later)).2.free();
        }
        thread.staged[1].store(0, Release);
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

#[repr(C)]
pub struct BoardContext {
    /// The addresses of its two rings. The first is its id.
    pub shadow: AtomicU64,
    pub real: AtomicU64,
    /// How many events each has room for, and one more.
    pub size: AtomicU32,
    pub may_publish: AtomicBool,
    /// Events have crossed over that may not be in the log. They were from the real ring's
    /// `settled_head` on, and went to the shadow's `settled_tail`.
    pub is_unsettled: AtomicBool,
    pub settled_head: AtomicU32,
    pub settled_tail: AtomicU32,
    /// The real ring's head once they are in the log.
    pub(super) next_head: AtomicU32,
}

/// A request of native AIO that the fast path has submitted. It stays here until its place is needed again.
#[repr(C)]
pub struct AioFlight {
    /// As the kernel got it. This comes first, so that an event has the flight's address.
    pub given: SlotCell<Iocb>,
    /// As the program wrote it, and where.
    pub iocb: SlotCell<Iocb>,
    pub object: AtomicU64,
    /// The id of its context while it is busy, and else zero.
    pub(super) context: AtomicU64,
}

impl AioFlight {
    pub fn free(&self) {
        self.context.store(0, Relaxed);
    }
}
