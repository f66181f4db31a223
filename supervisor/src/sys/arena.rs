//! Mappings that the supervisor makes for itself.

use std::fs::File;
use std::ops::Deref;
use std::os::fd::OwnedFd;
use std::{io, ptr, slice};

use rrpage::layout::ARENA;
use rrpage::record::Arena;
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};

/// Makes the arena and maps it where tracees will. It stays for the life of the process.
pub fn create() -> io::Result<(OwnedFd, &'static Arena)> {
    let file = memfd_create("backspin", MemfdFlags::CLOEXEC)?;
    let (address, size) = (ARENA.start.0 as *mut _, size_of::<Arena>());
    ftruncate(&file, size as u64)?;
    let flags = MapFlags::SHARED | MapFlags::FIXED_NOREPLACE;
    // SAFETY: the mapping replaces nothing and is never unmapped, and it is what `mapped` asks for.
    unsafe {
        if mmap(address, size, ProtFlags::READ | ProtFlags::WRITE, flags, &file, 0)? != address {
            return Err(io::ErrorKind::AddrInUse.into());
        }
        madvise(address, size, Advice::LinuxDontDump)?;
        Ok((file, Arena::mapped()))
    }
}

/// Takes the arena's pages out of this process's resident set, until they are next touched.
pub fn forget_pages() {
    // SAFETY: only `create` maps this range, and shared memory keeps its contents through this.
    let _ = unsafe { madvise(ARENA.start.0 as _, size_of::<Arena>(), Advice::LinuxDontNeed) };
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
