//! Facts about other threads, and about this one's signals and clock.

use std::arch::x86_64::__rdtscp;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use linux_raw_sys::general::rusage;
use linux_raw_sys::ioctl::TIOCGPTN;
use linux_raw_sys::net::{SO_RCVLOWAT, SOL_SOCKET};
use syscalls::{Sysno, syscall};
use trace_format::Addr;

use super::checked;

/// The head of a thread's list of robust futexes.
pub fn robust_list(tid: i32) -> io::Result<Addr> {
    let (mut head, mut size) = (0u64, 0u64);
    // SAFETY: the kernel writes one word to each.
    checked(unsafe { syscall!(Sysno::get_robust_list, tid, &raw mut head, &raw mut size) })?;
    Ok(Addr(head))
}

/// Whether two threads have one address space. It is false also where the kernel will not say.
pub fn share_memory(first: i32, second: i32) -> bool {
    const KCMP_VM: u32 = 1;
    // SAFETY: it takes no pointer.
    (unsafe { syscall!(Sysno::kcmp, first, second, KCMP_VM, 0, 0) }) == Ok(0)
}

/// Sets a signal to be ignored or to have its default action, and says whether it was ignored.
pub fn set_ignored(signal: u32, ignored: bool) -> io::Result<bool> {
    let (new, mut old) = ([u64::from(ignored), 0, 0, 0], [0u64; 4]);
    // SAFETY: neither action runs any code; the kernel reads and writes one `sigaction` each.
    checked(unsafe { syscall!(Sysno::rt_sigaction, signal, &raw const new, &raw mut old, 8) })?;
    Ok(old[0] == 1)
}

/// How often this thread has gone to sleep.
pub fn voluntary_switches() -> u64 {
    const RUSAGE_THREAD: usize = 1;
    const NVCSW: usize = std::mem::offset_of!(rusage, ru_nvcsw) / 8;
    let mut usage = [0u64; size_of::<rusage>() / 8];
    // SAFETY: the kernel writes one `rusage`.
    let _ = unsafe { syscall!(Sysno::getrusage, RUSAGE_THREAD, &raw mut usage) };
    usage[NVCSW]
}

/// The time-stamp counter, and the word that identifies this core.
pub fn time_stamp() -> (u64, u32) {
    let mut core = 0;
    // SAFETY: every x86-64 CPU that has `xsave`, which Backspin needs anyway, has `rdtscp`.
    (unsafe { __rdtscp(&mut core) }, core)
}

pub fn random() -> io::Result<u64> {
    let mut value = 0u64;
    // SAFETY: the kernel writes one word, and never less.
    checked(unsafe { syscall!(Sysno::getrandom, &raw mut value, 8, 0) })?;
    Ok(value)
}

/// What `lsl` gives for a selector, unless it refuses that.
pub fn segment_limit(selector: u16) -> Option<u32> {
    let (limit, is_valid): (u32, u8);
    // SAFETY: it accepts any selector, and changes only its outputs and the flags.
    unsafe {
        std::arch::asm!("lsl {:e}, {:e}", "setz {}", out(reg) limit, in(reg) u32::from(selector), out(reg_byte) is_valid);
    }
    (is_valid != 0).then_some(limit)
}

pub fn receive_low_water(socket: BorrowedFd) -> io::Result<u32> {
    let (mut bytes, mut length, fd) = (0u32, 4u32, socket.as_raw_fd());
    // SAFETY: the kernel writes `length` bytes to the one, and four to the other.
    checked(unsafe {
        syscall!(Sysno::getsockopt, fd, SOL_SOCKET, SO_RCVLOWAT, &raw mut bytes, &raw mut length)
    })?;
    Ok(bytes)
}

pub fn is_pty_master(terminal: BorrowedFd) -> bool {
    let mut number = 0u32;
    // SAFETY: the kernel writes at most the number.
    unsafe { syscall!(Sysno::ioctl, terminal.as_raw_fd(), TIOCGPTN, &raw mut number) }.is_ok()
}
