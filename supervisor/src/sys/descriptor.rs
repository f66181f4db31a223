//! Descriptors that Backspin inherited, and knows only by number.

use std::fs::File;
use std::io;
use std::os::fd::FromRawFd;

use linux_raw_sys::general::F_DUPFD_CLOEXEC;
use syscalls::{Sysno, syscall};

use super::checked;

pub fn duplicate(number: u32) -> io::Result<File> {
    // SAFETY: it takes no pointer, and leaves the original as it is.
    let copy = checked(unsafe { syscall!(Sysno::fcntl, number, F_DUPFD_CLOEXEC, 0) })?;
    // SAFETY: the kernel has just made this descriptor, so nothing else owns it.
    Ok(unsafe { File::from_raw_fd(copy as i32) })
}
