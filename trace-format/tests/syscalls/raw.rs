//! Raw syscalls, and this process's memory as the kernel sees it.
#![allow(unsafe_code)]

use std::os::fd::{FromRawFd, OwnedFd};

use backspin_trace_format::syscalls::{Args, Fault, Memory};
use backspin_trace_format::{Addr, PAGE_SIZE, Span};
use syscalls::Sysno;

pub fn padded(args: &[u64]) -> Args {
    std::array::from_fn(|index| args.get(index).copied().unwrap_or(0))
}

pub fn syscall(number: Sysno, args: &[u64]) -> i64 {
    let [a, b, c, d, e, f] = padded(args).map(|arg| arg as usize);
    // SAFETY: the tests point the kernel only at regions and at buffers that they hold.
    match unsafe { syscalls::syscall6(number, a, b, c, d, e, f) } {
        Ok(result) => result as i64,
        Err(errno) => -i64::from(errno.into_raw()),
    }
}

pub fn own(fd: i64) -> OwnedFd {
    assert!(fd >= 0, "no descriptor: {fd}");
    // SAFETY: callers pass a descriptor that a syscall has just made.
    unsafe { OwnedFd::from_raw_fd(fd as i32) }
}

/// Writable pages, followed by one that is read-only and one that cannot be touched.
pub struct Region(pub Span);

impl Region {
    pub fn new(length: u64) -> Self {
        let flags = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as u64;
        let start = syscall(Sysno::mmap, &[0, length + 2 * PAGE_SIZE, 0, flags, u64::MAX]) as u64;
        assert_eq!(syscall(Sysno::mprotect, &[start, length, 3]), 0);
        assert_eq!(syscall(Sysno::mprotect, &[start + length, PAGE_SIZE, 1]), 0);
        Self(Span { start: Addr(start), length })
    }

    pub fn fill(&self, byte: u8) {
        self.restore(&vec![byte; self.0.length as usize]);
    }

    pub fn restore(&self, bytes: &[u8]) {
        Own.write(self.0.start, bytes).unwrap();
    }

    pub fn snapshot(&self) -> Vec<u8> {
        read(self.0)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        syscall(Sysno::munmap, &[self.0.start.0, self.0.length + 2 * PAGE_SIZE]);
    }
}

pub fn read(span: Span) -> Vec<u8> {
    let mut bytes = vec![0; span.length as usize];
    Own.read(span.start, &mut bytes).unwrap();
    bytes
}

pub struct Own;

fn transfer(call: Sysno, local: u64, remote: Addr, length: usize) -> Result<(), Fault> {
    let [local, remote] = [[local, length as u64], [remote.0, length as u64]];
    let args = [std::process::id().into(), local.as_ptr() as u64, 1, remote.as_ptr() as u64, 1];
    if syscall(call, &args) == length as i64 { Ok(()) } else { Err(Fault) }
}

impl Memory for Own {
    fn read(&mut self, at: Addr, into: &mut [u8]) -> Result<(), Fault> {
        transfer(Sysno::process_vm_readv, into.as_mut_ptr() as u64, at, into.len())
    }

    fn write(&mut self, at: Addr, bytes: &[u8]) -> Result<(), Fault> {
        transfer(Sysno::process_vm_writev, bytes.as_ptr() as u64, at, bytes.len())
    }

    fn copy(&mut self, to: Addr, from: Addr, length: u64) -> Result<(), Fault> {
        transfer(Sysno::process_vm_writev, from.0, to, length as usize)
    }
}
