//! `perf_event_open`: counting what one thread does in user space.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::{io, ptr};

use linux_raw_sys::general::{F_OWNER_TID, F_SETFL, F_SETOWN_EX, F_SETSIG, FASYNC};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use syscalls::{Sysno, syscall};
use trace_format::{Addr, PAGE_SIZE};
use zerocopy::IntoBytes;

use super::checked;

const PINNED: u64 = 1 << 2;
const EXCLUDE_KERNEL_AND_HYPERVISOR: u64 = 1 << 5 | 1 << 6;
const SAMPLE_READ: u64 = 1 << 4;
const FORMAT_TIMES: u64 = 1 | 1 << 1;
const FORMAT_GROUP: u64 = 1 << 3;
const FLAG_FD_CLOEXEC: u32 = 1 << 3;

const WORDS_PER_PAGE: usize = PAGE_SIZE as usize / 8;
/// A page of control data, then one of records.
const RING_BYTES: usize = 2 * PAGE_SIZE as usize;
/// The index of `perf_event_mmap_page.data_head`.
const DATA_HEAD: usize = 128;

/// What to count.
#[derive(Clone, Copy)]
pub enum Event {
    /// The kernel's own choice of an event for all branches, which any PMU has.
    AnyBranch,
    /// By its unit mask and its number, which depend on the CPU.
    Raw(u64),
    /// Runs of the instruction at an address. Like the next, it takes a debug register and no PMU.
    Execution(Addr),
    #[cfg(any(test, debug_assertions))]
    Store(Addr),
}

/// The first fields of `perf_event_attr`.
#[derive(Default)]
#[repr(C)]
struct Attributes {
    kind: u32,
    size: u32,
    config: u64,
    sample_period: u64,
    sample_type: u64,
    read_format: u64,
    flags: u64,
    wakeup_events: u32,
    bp_type: u32,
    bp_addr: u64,
    bp_len: u64,
}

impl Attributes {
    fn of(event: Event) -> Self {
        let (size, flags) = (size_of::<Self>() as u32, EXCLUDE_KERNEL_AND_HYPERVISOR);
        let common = Self { size, flags, ..Self::default() };
        let breakpoint =
            |bp_type, Addr(bp_addr), bp_len| Self { kind: 5, bp_type, bp_addr, bp_len, ..common };
        match event {
            Event::AnyBranch => Self { kind: 0, config: 4, ..common },
            Event::Raw(config) => Self { kind: 4, config, ..common },
            Event::Execution(address) => breakpoint(4, address, 8),
            #[cfg(any(test, debug_assertions))]
            Event::Store(address) => breakpoint(2, address, 1),
        }
    }

    fn open(&self, tid: i32, leader: Option<&OwnedFd>) -> io::Result<OwnedFd> {
        let (attributes, leader) = (ptr::from_ref(self), leader.map_or(-1, AsRawFd::as_raw_fd));
        // SAFETY: the kernel reads `size` bytes. It writes only where it finds that size wrong,
        // and every version takes this one.
        let fd = checked(unsafe {
            syscall!(Sysno::perf_event_open, attributes, tid, -1i32, leader, FLAG_FD_CLOEXEC)
        })?;
        // SAFETY: the kernel has just made this descriptor, so nothing else owns it.
        Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) })
    }
}

/// A count from zero, which runs for as long as this exists.
pub struct Count(OwnedFd);

/// A signal for the counted thread, each time that `period` more events have happened.
#[derive(Clone, Copy)]
pub struct Overflow {
    pub period: u64,
    pub signal: u8,
}

impl Count {
    /// Thread 0 is the caller.
    pub fn open(event: Event, tid: i32, overflow: Option<Overflow>) -> io::Result<Self> {
        let mut attributes = Attributes { read_format: FORMAT_TIMES, ..Attributes::of(event) };
        attributes.flags |= PINNED;
        attributes.sample_period = overflow.map_or(0, |overflow| overflow.period);
        let count = Self(attributes.open(tid, None)?);
        if let Some(Overflow { signal, .. }) = overflow {
            let (fd, owner) = (count.0.as_raw_fd(), [F_OWNER_TID as i32, tid]);
            // SAFETY: the first call reads an `f_owner_ex`, which is two `int`s; the others take
            // no pointer.
            unsafe {
                checked(syscall!(Sysno::fcntl, fd, F_SETOWN_EX, &raw const owner))?;
                checked(syscall!(Sysno::fcntl, fd, F_SETSIG, signal))?;
                checked(syscall!(Sysno::fcntl, fd, F_SETFL, FASYNC))?;
            }
        }
        Ok(count)
    }

    /// Fails if the thread has ever run without being counted.
    pub fn read(&self) -> io::Result<u64> {
        let mut words = [0u64; 3];
        let length = rustix::io::read(&self.0, words.as_mut_bytes())?;
        let [count, enabled, running] = words;
        if length == 0 || running != enabled {
            return Err(io::Error::other("the kernel could not keep the counter on the CPU"));
        }
        Ok(count)
    }

    /// Has the kernel note this count at each `event` of the same thread, which does not stop.
    pub fn note_at(&self, event: Event, tid: i32) -> io::Result<Notes> {
        let attributes = Attributes {
            sample_period: 1,
            sample_type: SAMPLE_READ,
            read_format: FORMAT_GROUP,
            ..Attributes::of(event)
        };
        let fd = attributes.open(tid, Some(&self.0))?;
        // SAFETY: the kernel chooses a free place. As it is read-only, new records overwrite old.
        let ring =
            unsafe { mmap(ptr::null_mut(), RING_BYTES, ProtFlags::READ, MapFlags::SHARED, &fd, 0) };
        Ok(Notes { ring: ring?.cast(), fd })
    }
}

pub struct Notes {
    fd: OwnedFd,
    ring: *mut AtomicU64,
}

impl Notes {
    /// For a stopped thread: how many notes there have been, and the count in the last.
    pub fn last(&self) -> io::Result<(u64, u64)> {
        // The size of the group and its two counts. Each record ends in the same.
        let mut now = [0u64; 3];
        rustix::io::read(&self.fd, now.as_mut_bytes())?;
        let end = self.word(DATA_HEAD) as usize / 8;
        let [count, notes] =
            [2, 1].map(|back| self.word(WORDS_PER_PAGE + end.wrapping_sub(back) % WORDS_PER_PAGE));
        if notes != now[2] {
            return Err(io::Error::other("the kernel lost a sample of the counter"));
        }
        Ok((notes, count))
    }

    fn word(&self, index: usize) -> u64 {
        assert!(index < RING_BYTES / 8);
        // SAFETY: the word is within the mapping, and a relaxed load may be of read-only memory.
        unsafe { &*self.ring.add(index) }.load(Ordering::Relaxed)
    }
}

impl Drop for Notes {
    fn drop(&mut self) {
        // SAFETY: nothing else refers to the mapping.
        let _ = unsafe { munmap(self.ring.cast(), RING_BYTES) };
    }
}
