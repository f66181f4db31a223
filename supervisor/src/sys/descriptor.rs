//! Descriptors that Backspin inherited, and knows only by number.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};

use linux_raw_sys::general::{F_DUPFD_CLOEXEC, F_GETFD};
use rustix::fs::{FileType, Mode, OFlags};
use syscalls::{Sysno, syscall};

use super::checked;
use crate::procfs::ProcDir;

pub fn duplicate(number: u32) -> io::Result<File> {
    // SAFETY: it takes no pointer, and leaves the original as it is.
    let copy = checked(unsafe { syscall!(Sysno::fcntl, number, F_DUPFD_CLOEXEC, 0) })?;
    // SAFETY: the kernel has just made this descriptor, so nothing else owns it.
    Ok(unsafe { File::from_raw_fd(copy as i32) })
}

/// Closes all that this process inherited, stderr aside. Its own descriptors all close on `exec`,
/// which no inherited one does.
pub fn close_inherited() -> io::Result<()> {
    for number in ProcDir::own().descriptors()? {
        // SAFETY: it takes no pointer.
        if number != 2 && unsafe { syscall!(Sysno::fcntl, number, F_GETFD) } == Ok(0) {
            close(number)?;
        }
    }
    Ok(())
}

/// Closes stderr if someone may be waiting for its end.
pub fn close_stderr_if_piped() {
    let kind = rustix::fs::fstat(io::stderr()).map(|it| FileType::from_raw_mode(it.st_mode));
    if matches!(kind, Ok(FileType::Fifo | FileType::Socket)) {
        let _ = close(2);
    }
}

/// A standard stream's number stays taken, so that no message can land in a file opened later.
fn close(number: u32) -> io::Result<()> {
    if number > 2 {
        // SAFETY: it was inherited, so nothing in this process owns it.
        let _ = unsafe { syscall!(Sysno::close, number) };
        return Ok(());
    }
    let filler = rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    // SAFETY: the stream stays open, as the standard library expects.
    checked(unsafe { syscall!(Sysno::dup2, filler.as_raw_fd(), number) }).map(drop)
}
