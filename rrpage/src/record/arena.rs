//! The memory that the supervisor and all tracees share, at [`ARENA`] in each of them.
//!
//! It is sparse: only slots that have been used take up memory. All zeros is a valid state of every
//! part. The program can scribble over it, so indices are reduced before use.
#![allow(unsafe_code)]

use core::cell::UnsafeCell;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use trace_format::Stream;
use zerocopy::FromBytes;

use super::{Baton, Descriptors, Log, OutputLock, ThreadSlot, WatchedFiles};
use crate::layout::ARENA;

#[repr(C)]
pub struct Arena {
    output: [OutputLock; 2],
    /// Whether stdout and stderr are one file, in which the order of all writes shows.
    pub streams_are_one: AtomicBool,
    /// Nanoseconds since the recording began, as of the supervisor's last tick.
    pub clock: AtomicU64,
    pub watched: WatchedFiles,
    pub spaces: [SpaceSlot; Self::THREADS],
    pub descriptors: [Descriptors; Self::THREADS],
    pub groups: [GroupSlot; Self::GROUPS],
    pub threads: [ThreadSlot; Self::THREADS],
}

const _: () = assert!(size_of::<Arena>() as u64 <= ARENA.length);

impl Arena {
    /// The most threads that a recording can have at once.
    pub const THREADS: usize = 8192;
    /// The most groups that can run in parallel.
    const GROUPS: usize = 2048;

    /// # Safety
    /// `size_of::<Arena>()` bytes at [`ARENA`] must be mapped, readable and writable, for good.
    pub unsafe fn mapped() -> &'static Self {
        // SAFETY: the caller vouches for the mapping; every field is valid with any contents that
        // its own methods give it, starts as zeros, and is mutable through a shared reference.
        unsafe { &*(ARENA.start.0 as *const Self) }
    }

    pub fn thread(&self, index: u32) -> &ThreadSlot {
        &self.threads[index as usize % Self::THREADS]
    }

    pub fn group_of(&self, thread: &ThreadSlot) -> &GroupSlot {
        &self.groups[thread.group() as usize % Self::GROUPS]
    }

    pub(super) fn space_of(&self, thread: &ThreadSlot) -> &SpaceSlot {
        &self.spaces[thread.space.load(Relaxed) as usize % Self::THREADS]
    }

    pub(super) fn descriptors_of(&self, thread: &ThreadSlot) -> &Descriptors {
        &self.descriptors[thread.descriptors.load(Relaxed) as usize % Self::THREADS]
    }

    pub fn output_lock(&self, stream: Stream) -> &OutputLock {
        &self.output[usize::from(stream == Stream::Stderr && !self.streams_are_one.load(Relaxed))]
    }
}

/// Tasks that share memory.
#[repr(C, align(4096))]
pub struct GroupSlot {
    pub members: AtomicU32,
    pub baton: Baton,
    pub log: Log,
}

/// An address space. The second word of its [`crate::layout::PRIVATE`] page points here.
#[repr(C, align(64))]
pub struct SpaceSlot {
    /// The address of the [`ThreadSlot`] that runs the program's code, which is how `rrpage` knows it.
    running: AtomicU64,
    pub program_break: AtomicU64,
    /// The supervisor knows that it may hold generated code.
    pub generates_code: AtomicBool,
    /// The supervisor knows that `MADV_DONTFORK` or `MADV_WIPEONFORK` has been asked for somewhere.
    pub has_fork_advice: AtomicBool,
    /// It has had a writable shared mapping, which another group may come to share at any moment.
    pub maps_shared: AtomicBool,
}

impl SpaceSlot {
    pub fn set_running(&self, thread: &ThreadSlot) {
        self.running.store(core::ptr::from_ref(thread) as u64, Relaxed);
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

    pub fn address(&self) -> trace_format::Addr {
        trace_format::Addr(self.0.get() as u64)
    }
}
