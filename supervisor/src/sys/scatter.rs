//! Access to many pieces of another process's memory in one call.

use std::io;

use syscalls::{Sysno, syscall};

use super::checked;

/// The kernel's limit on the pieces of one call.
pub const MAX_PIECES: usize = 1024;

/// An address and a length, laid out as an `iovec`.
pub type Piece = [u64; 2];

/// Fills `into` from the pieces in turn, up to the first page that the process could not read.
pub fn read(tid: i32, pieces: &[Piece], into: &mut [u8]) -> io::Result<usize> {
    let local = [into.as_mut_ptr() as usize, into.len()];
    // SAFETY: in this process, the kernel reads `pieces` and writes only within `into`.
    checked(unsafe {
        syscall!(
            Sysno::process_vm_readv,
            tid,
            &raw const local,
            1,
            pieces.as_ptr(),
            pieces.len(),
            0
        )
    })
}

/// Spreads `from` over the pieces in turn, up to the first page that the process could not write.
pub fn write(tid: i32, pieces: &[Piece], from: &[u8]) -> io::Result<usize> {
    assert_ne!(tid, rustix::process::getpid().as_raw_pid());
    let local = [from.as_ptr() as usize, from.len()];
    let (remote, count) = (pieces.as_ptr(), pieces.len());
    // SAFETY: the target is another process; in this one, the kernel only reads.
    checked(unsafe {
        syscall!(Sysno::process_vm_writev, tid, &raw const local, 1, remote, count, 0)
    })
}
