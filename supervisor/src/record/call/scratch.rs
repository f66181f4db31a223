//! Room for the outputs of calls that are too large for a thread's own scratch space.

use std::cell::RefCell;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::rc::Rc;
use std::{fs, io};

use linux_raw_sys::general::{
    __NR_pread64, __NR_preadv, __NR_preadv2, __NR_read, __NR_readv, FUSE_SUPER_MAGIC,
    MADV_DONTFORK, MADV_REMOVE, MAP_ANONYMOUS, MAP_FIXED, MAP_NORESERVE, MAP_SHARED, PROT_READ,
    PROT_WRITE,
};
use rrpage::layout::LARGE_SCRATCH;
use rustix::fs::makedev;
use syscalls::Sysno;
use trace_format::{PAGE_SIZE, Span};

use crate::record::failure::refusable;
use crate::record::files;
use crate::tracee::{Stopped, Task};

/// Scratch space that has held more than this gives its memory back after the call.
const MOST_KEPT: u64 = 16 << 20;
/// A read of more than this is not worth doubling, unless it may have to wait for the program.
const MOST_DOUBLED: u64 = 64 << 20;

/// The parts of [`LARGE_SCRATCH`] that one address space has mapped.
#[derive(Default)]
pub struct LargeScratch(Rc<RefCell<Parts>>);

#[derive(Default)]
struct Parts {
    used: u64,
    free: Vec<Span>,
}

/// A part that a call is using, after which nothing is mapped. It is free again once this is dropped.
pub struct Lease(Span, Rc<RefCell<Parts>>);

impl LargeScratch {
    /// Erases what earlier calls have left.
    pub fn wipe(&self, stopped: &mut Stopped) -> io::Result<()> {
        self.0.borrow().free.iter().try_for_each(|span| remove(stopped, span))
    }

    pub(super) fn lease(&self, stopped: &mut Stopped, length: u64) -> io::Result<Option<Lease>> {
        let parts = &mut *self.0.borrow_mut();
        if let Some(index) = parts.free.iter().position(|span| span.length >= length) {
            return Ok(Some(Lease(parts.free.swap_remove(index), self.0.clone())));
        }
        let length = length.max(PAGE_SIZE).checked_next_power_of_two().unwrap_or(u64::MAX);
        let span = Span { start: LARGE_SCRATCH.start + parts.used, length };
        if span.end() > LARGE_SCRATCH.end() {
            return Ok(None);
        }
        // Private memory would count against `RLIMIT_DATA`.
        let flags = MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE;
        let args = [span.start.0, length, (PROT_READ | PROT_WRITE).into(), flags.into()];
        if refusable(stopped.inject(Sysno::mmap, &args))?.is_err() {
            return Ok(None);
        }
        stopped.inject(Sysno::madvise, &[span.start.0, length, MADV_DONTFORK.into()])?;
        parts.used += length + PAGE_SIZE;
        Ok(Some(Lease(span, self.0.clone())))
    }
}

/// Whether a call that has room for `length` bytes is likely to fill so much of it that it had better
/// keep the baton and write in place, and cannot be waiting for another thread meanwhile.
pub(super) fn is_bulk_read(task: Task, number: u32, fd: u32, length: u64) -> bool {
    let reads = [__NR_read, __NR_readv, __NR_pread64, __NR_preadv, __NR_preadv2];
    let link = files::link(task, fd);
    let is_ready = |status: fs::Metadata| {
        // `/dev/zero`, `/dev/full` and `/dev/urandom`.
        let is_endless = [5, 7, 9].map(|minor| makedev(1, minor)).contains(&status.rdev());
        (status.file_type().is_char_device() && is_endless)
            || (status.is_file()
                && status.len() > MOST_DOUBLED
                && files::system_of(&link).is_ok_and(|system| system != FUSE_SUPER_MAGIC))
    };
    length > MOST_DOUBLED && reads.contains(&number) && fs::metadata(&link).is_ok_and(is_ready)
}

impl Lease {
    /// For a call that has delivered `bytes` through it.
    pub fn finish(&self, stopped: &mut Stopped, bytes: u64) -> io::Result<()> {
        if bytes > MOST_KEPT { remove(stopped, &self.0) } else { Ok(()) }
    }

    pub fn span(&self) -> Span {
        self.0
    }
}

fn remove(stopped: &mut Stopped, span: &Span) -> io::Result<()> {
    stopped.inject(Sysno::madvise, &[span.start.0, span.length, MADV_REMOVE.into()]).map(drop)
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.1.borrow_mut().free.push(self.0);
    }
}
