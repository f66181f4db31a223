//! Memory that the kernel or a tracee may change at any moment, such as a ring.

use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::{io, ptr, slice};

use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

/// Offsets are in bytes, and are multiples of four.
pub struct Words(*mut AtomicU32, usize);

impl Words {
    /// Nobody may be able to shrink `file`.
    pub fn map(file: BorrowedFd, offset: u64, length: u32) -> io::Result<Self> {
        let (protection, length) = (ProtFlags::READ | ProtFlags::WRITE, length as usize);
        // SAFETY: the kernel chooses an address that is not in use.
        let start =
            unsafe { mmap(ptr::null_mut(), length, protection, MapFlags::SHARED, file, offset)? };
        Ok(Self(start.cast(), length))
    }

    pub fn get(&self, offset: u32) -> u32 {
        self.from(offset)[0].load(Acquire)
    }

    pub fn set(&self, offset: u32, value: u32) {
        self.from(offset)[0].store(value, Release);
    }

    pub fn read(&self, offset: u32, into: &mut [u8]) {
        for (bytes, word) in into.as_chunks_mut().0.iter_mut().zip(self.from(offset)) {
            *bytes = word.load(Acquire).to_ne_bytes();
        }
    }

    pub fn write(&self, offset: u32, bytes: &[u8]) {
        for (bytes, word) in bytes.as_chunks().0.iter().zip(self.from(offset)) {
            word.store(u32::from_ne_bytes(*bytes), Release);
        }
    }

    fn from(&self, offset: u32) -> &[AtomicU32] {
        // SAFETY: the mapping is aligned to a page and lives as long as `self`, and holds only atomics.
        unsafe { &slice::from_raw_parts(self.0, self.1 / 4)[offset as usize / 4..] }
    }
}

impl Drop for Words {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `self` owns, and no borrow of it is left.
        let _ = unsafe { munmap(self.0.cast(), self.1) };
    }
}
