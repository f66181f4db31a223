//! Mappings that the supervisor makes for itself.

use std::fs::File;
use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};
use std::{io, ptr, slice};

use rrpage::record::Part;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};
use rustix::mm::{
    Advice, MapFlags, MremapFlags, ProtFlags, madvise, mmap, mremap, mremap_fixed, munmap,
};
use trace_format::PAGE_SIZE;

/// Sparse memory for tracees to map. None of them can shrink it, which would crash the supervisor.
pub fn create(size: usize) -> io::Result<OwnedFd> {
    let file = memfd_create("backspin", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    ftruncate(&file, size as u64)?;
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// A part of the arena, as the supervisor maps it.
pub struct Shared<T: Part>(*mut T);

impl<T: Part> Shared<T> {
    /// `file` comes from [`create`], and has room for a `T` at `offset`.
    pub fn map(file: impl AsFd, offset: usize) -> io::Result<Self> {
        let (protection, size) = (ProtFlags::READ | ProtFlags::WRITE, size_of::<T>());
        // SAFETY: the kernel chooses an address that is not in use.
        let start = unsafe {
            mmap(ptr::null_mut(), size, protection, MapFlags::SHARED, file, offset as u64)?
        };
        Ok(Self(start.cast()))
    }

    /// Puts `other` in this one's place, so that references to it stay valid, and returns what was there.
    pub fn exchange(&self, other: Self) -> io::Result<Self> {
        let size = size_of::<T>();
        // SAFETY: an old size of zero maps the same memory a second time. The second call moves one
        // mapping of a `Part` over another in one step, and `other` is then forgotten.
        unsafe {
            let old = Self(mremap(self.0.cast(), 0, size, MremapFlags::MAYMOVE)?.cast());
            mremap_fixed(other.0.cast(), size, size, MremapFlags::MAYMOVE, self.0.cast())?;
            std::mem::forget(other);
            Ok(old)
        }
    }

    /// Takes its pages out of this process's resident set, until they are next touched.
    pub fn forget_pages(&self) {
        // SAFETY: shared memory keeps its contents through this.
        let _ = unsafe { madvise(self.0.cast(), size_of::<T>(), Advice::LinuxDontNeed) };
    }

    /// Turns the bytes at these offsets into zeros, for all who map them.
    pub fn wipe(&self, range: std::ops::Range<usize>) -> io::Result<()> {
        assert!(range.end <= size_of::<T>());
        let page = PAGE_SIZE as usize;
        let first = range.start.next_multiple_of(page).min(range.end);
        let last = (range.end / page * page).max(first);
        let base = self.0.cast::<u8>();
        // SAFETY: all three pieces lie within the mapping, and a `Part` may hold any bytes.
        unsafe {
            base.add(range.start).write_bytes(0, first - range.start);
            base.add(last).write_bytes(0, range.end - last);
            if first < last {
                madvise(base.add(first).cast(), last - first, Advice::LinuxRemove)?;
            }
        }
        Ok(())
    }
}

impl<T: Part> Deref for Shared<T> {
    type Target = T;
    fn deref(&self) -> &T {
        // SAFETY: the mapping is aligned to a page and lives as long as `self`, and this is a `Part`.
        unsafe { &*self.0 }
    }
}

impl<T: Part> Drop for Shared<T> {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `self` owns, and no borrow of it is left.
        let _ = unsafe { munmap(self.0.cast(), size_of::<T>()) };
    }
}

/// A file's contents, read only as they are touched.
pub struct MappedFile(*mut u8, usize);

impl MappedFile {
    pub fn new(file: &File, size: usize) -> io::Result<Self> {
        // SAFETY: the kernel chooses an address that is not in use.
        let start =
            unsafe { mmap(ptr::null_mut(), size, ProtFlags::READ, MapFlags::PRIVATE, file, 0)? };
        Ok(Self(start.cast(), size))
    }

    /// Takes the pages touched so far out of this process's resident set.
    pub fn forget_pages(&self) {
        // SAFETY: the mapping was never written, so the same bytes come back from the file.
        let _ = unsafe { madvise(self.0.cast(), self.1, Advice::LinuxDontNeed) };
    }
}

impl Deref for MappedFile {
    type Target = [u8];
    fn deref(&self) -> &[u8] {
        // SAFETY: the mapping lives as long as `self`. Only a writer outside the recording could
        // change the file meanwhile, and the bytes are only parsed, with bounds checks.
        unsafe { slice::from_raw_parts(self.0, self.1) }
    }
}

impl Drop for MappedFile {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made, and no borrow of it is left.
        let _ = unsafe { munmap(self.0.cast(), self.1) };
    }
}
