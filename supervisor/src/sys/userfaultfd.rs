//! A `userfaultfd` that only notes which pages are written, and never makes anybody wait.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use linux_raw_sys::general::{
    O_CLOEXEC, UFFD_FEATURE_WP_ASYNC, UFFD_FEATURE_WP_UNPOPULATED, UFFD_USER_MODE_ONLY,
};
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_REGISTER};
use syscalls::{Sysno, syscall};
use trace_format::Span;

use super::checked;

const UFFD_API: u64 = 0xaa;
const UFFDIO_REGISTER_MODE_WP: u64 = 2;

/// It watches the address space in which it was made, whichever process holds it.
pub struct WriteWatch(OwnedFd);

impl WriteWatch {
    /// Fails before Linux 6.7.
    pub fn new(userfaultfd: OwnedFd) -> io::Result<Self> {
        let features = UFFD_FEATURE_WP_ASYNC | UFFD_FEATURE_WP_UNPOPULATED;
        let watch = Self(userfaultfd);
        watch.request(UFFDIO_API, [UFFD_API, features.into(), 0, 0])?;
        Ok(watch)
    }

    pub fn of_this_process() -> io::Result<Self> {
        // SAFETY: it takes no pointer.
        let fd = checked(unsafe { syscall!(Sysno::userfaultfd, O_CLOEXEC | UFFD_USER_MODE_ONLY) })?;
        // SAFETY: the kernel has just made this descriptor, so nothing else owns it.
        Self::new(unsafe { OwnedFd::from_raw_fd(fd as i32) })
    }

    pub fn register(&self, range: Span) -> io::Result<()> {
        self.request(UFFDIO_REGISTER, [range.start.0, range.length, UFFDIO_REGISTER_MODE_WP, 0])
    }

    fn request(&self, request: u32, mut argument: [u64; 4]) -> io::Result<()> {
        // SAFETY: the arguments of both requests have at most four words and point to nothing here.
        checked(unsafe { syscall!(Sysno::ioctl, self.0.as_raw_fd(), request, &raw mut argument) })
            .map(drop)
    }
}
