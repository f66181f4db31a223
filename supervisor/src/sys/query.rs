//! Facts about other threads, and about this one's signals and clock.

use std::arch::x86_64::__rdtscp;
use std::io;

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

/// Sets a signal to be ignored or to have its default action, and says whether it was ignored.
pub fn set_ignored(signal: u32, ignored: bool) -> io::Result<bool> {
    let (new, mut old) = ([u64::from(ignored), 0, 0, 0], [0u64; 4]);
    // SAFETY: neither action runs any code; the kernel reads and writes one `sigaction` each.
    checked(unsafe { syscall!(Sysno::rt_sigaction, signal, &raw const new, &raw mut old, 8) })?;
    Ok(old[0] == 1)
}

/// The time-stamp counter, and the word that identifies this core.
pub fn time_stamp() -> (u64, u32) {
    let mut core = 0;
    // SAFETY: every x86-64 CPU that has `xsave`, which Backspin needs anyway, has `rdtscp`.
    (unsafe { __rdtscp(&mut core) }, core)
}
