//! The memory that `rrpage` shares with the supervisor, at [`ARENA`](crate::layout::ARENA).
//!
//! Whatever holds a program's data is in a [`SpaceSlot`] or a [`ThreadSlot`], which only that address
//! space maps. The [`Commons`] are mapped by all, and hold nothing but what it takes to take turns.
//!
//! All zeros is a valid state of every part. A program can scribble over what it maps, so indices are
//! reduced before use, and no part is ever relied on for more than the trace.
#![allow(unsafe_code)]

use core::cell::UnsafeCell;
use core::mem::offset_of;
use core::ops::{Deref, Range};
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use trace_format::{Addr, Stream};
use zerocopy::FromBytes;

use super::{
    Baton, Board, Descriptors, Laps, Log, Notices, OutputLock, SpanList, ThreadSlot, WatchedFiles,
};
use crate::layout::{BOARD, COMMONS, SPACE_SLOT, WINDOWS};

/// A part that can be mapped by itself.
///
/// # Safety
/// Any bytes must be a valid value, and all of it must be mutable through a shared reference.
pub unsafe trait Part {}

// SAFETY: each of these is made of atomics, and of cells whose contents may be any bytes. An
// `AtomicBool` reads any byte but zero as true.
unsafe impl Part for Commons {}
// SAFETY: as above.
unsafe impl Part for SpaceSlot {}
// SAFETY: as above.
unsafe impl Part for ThreadSlot {}
// SAFETY: as above.
unsafe impl Part for Descriptors {}
// SAFETY: as above.
unsafe impl Part for Board {}

#[repr(C, align(4096))]
pub struct Commons {
    output: [OutputLock; 2],
    /// Whether stdout and stderr are one file, in which the order of all writes shows.
    pub streams_are_one: AtomicBool,
    /// Whether the supervisor answers for the list of CPUs that are online.
    pub shows_cores: AtomicBool,
    /// Nanoseconds since the recording began, as of the supervisor's last tick.
    pub clock: AtomicU64,
    pub watched: WatchedFiles,
    pub notices: Notices,
    sleepers: [Sleeper; Self::THREADS],
    groups: [GroupSlot; Self::GROUPS],
}

const _: () = assert!(COMMONS.0 + size_of::<Commons>() as u64 <= SPACE_SLOT.0);
const _: () = assert!(BOARD.0 + size_of::<Board>() as u64 <= WINDOWS.start.0);

impl Commons {
    /// The most threads that a recording can have at once.
    pub const THREADS: usize = 8192;
    /// The most groups that can run in parallel.
    pub const GROUPS: usize = 2048;

    pub fn sleeper(&self, thread: u32) -> &Sleeper {
        &self.sleepers[thread as usize % Self::THREADS]
    }

    pub fn group(&self, index: u32) -> &GroupSlot {
        &self.groups[index as usize % Self::GROUPS]
    }

    pub fn output_lock(&self, stream: Stream) -> &OutputLock {
        &self.output[usize::from(stream == Stream::Stderr && !self.streams_are_one.load(Relaxed))]
    }
}

/// How a thread that waits for the baton is woken.
#[repr(C)]
pub struct Sleeper {
    /// The futex word on which it sleeps.
    pub wakeups: AtomicU32,
    /// It waits in a ptrace stop, so it is the supervisor that must be woken.
    pub waits_stopped: AtomicBool,
}

/// Tasks that share memory.
#[repr(C, align(64))]
pub struct GroupSlot {
    pub members: AtomicU32,
    /// The number of the latest segment in any of its [`Log`]s.
    pub segment: AtomicU64,
    pub baton: Baton,
}

/// An address space.
#[repr(C, align(4096))]
pub struct SpaceSlot {
    /// The address of the [`ThreadSlot`] that runs the program's code, which is how `rrpage` knows it.
    running: AtomicU64,
    pub laps: Laps,
    pub program_break: AtomicU64,
    /// The start and the end of the vDSO, and the kernel's `clock_gettime` in it, if that has been kept.
    pub vdso: [AtomicU64; 3],
    /// No stack can grow below this, so only the supervisor unmaps what is above.
    pub stack_floor: AtomicU64,
    /// The supervisor knows that it may hold generated code.
    pub generates_code: AtomicBool,
    /// The supervisor knows that `MADV_DONTFORK` or `MADV_WIPEONFORK` has been asked for somewhere.
    pub has_fork_advice: AtomicBool,
    /// It has had a writable shared mapping, which another group may come to share at any moment.
    pub maps_shared: AtomicBool,
    /// Its writes or its parent's have been tracked. That marks a mapping, which the kernel then no longer
    /// merges with new neighbours.
    pub may_be_split: AtomicBool,
    /// How many signals its threads have stopped for, faults aside.
    pub signals_taken: AtomicU64,
    /// It has rings of asynchronous I/O, and so a [`Board`].
    pub has_rings: AtomicBool,
    /// Where the supervisor has changed or added code.
    pub patched: SpanList,
    /// Where objects are mapped.
    pub views: SpanList,
    pub log: Log,
    /// Most address spaces use only the first. The child of a `vfork` has a table of its own.
    pub descriptors: [Descriptors; Self::TABLES],
}

impl SpaceSlot {
    pub const TABLES: usize = 8;
    /// The offsets of the log's bytes.
    pub const DATA: Range<usize> = {
        let start = offset_of!(Self, log) + Log::BYTES.start;
        start..start + Log::BYTES.end - Log::BYTES.start
    };

    /// `slot` is the address at which the address space itself has that thread's slot.
    pub fn set_running(&self, slot: Addr) {
        self.running.store(slot.0, Relaxed);
    }
}

/// The arena as a tracee sees it.
pub(super) struct Arena(());

impl Arena {
    /// # Safety
    /// The commons and the address space's slot must be mapped at their addresses, for good.
    pub unsafe fn mapped() -> &'static Self {
        &Self(())
    }

    #[inline(always)]
    pub fn space(&self) -> &SpaceSlot {
        // SAFETY: whoever made `self` has vouched for the mapping, and this is a `Part`.
        unsafe { &*(SPACE_SLOT.0 as *const SpaceSlot) }
    }

    #[inline(always)]
    pub fn board(&self) -> Option<&Board> {
        // SAFETY: this is a `Part`, and were it not mapped, the fault would never return here.
        self.space().has_rings.load(Relaxed).then(|| unsafe { &*(BOARD.0 as *const Board) })
    }

    #[inline(always)]
    pub fn group_of(&self, thread: &ThreadSlot) -> &GroupSlot {
        self.group(thread.group())
    }

    #[inline(always)]
    pub fn descriptors_of(&self, thread: &ThreadSlot) -> &Descriptors {
        &self.space().descriptors[thread.descriptors.load(Relaxed) as usize % SpaceSlot::TABLES]
    }
}

impl Deref for Arena {
    type Target = Commons;

    #[inline(always)]
    fn deref(&self) -> &Commons {
        // SAFETY: whoever made `self` has vouched for the mapping, and this is a `Part`.
        unsafe { &*(COMMONS.0 as *const Commons) }
    }
}

/// Plain data that one thread uses while it runs, and the supervisor while that thread is stopped.
#[repr(transparent)]
pub struct SlotCell<T>(UnsafeCell<T>);

impl<T: FromBytes> SlotCell<T> {
    #[inline]
    pub fn get(&self) -> T {
        // SAFETY: the two sides take turns, and any bytes are a valid `T`.
        unsafe { self.0.get().read() }
    }

    #[inline]
    pub fn set(&self, value: T) {
        // SAFETY: the two sides take turns, and neither holds a reference beyond its own.
        unsafe { self.0.get().write(value) }
    }

    /// Spares the fast path a copy. `work` must not reach these contents in any other way.
    #[inline(always)]
    pub(super) fn lend<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        // SAFETY: the supervisor changes them only in a transaction that it then abandons.
        work(unsafe { &mut *self.0.get() })
    }
}
