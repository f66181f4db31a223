//! The protocol's signal numbers, which are gdb's own and not Linux's.

use gdbstub::common::Signal as Gdb;

use crate::debugger::Signal;

pub fn to_gdb(signal: Signal) -> Gdb {
    match signal {
        Signal::SIGBUS => Gdb::SIGBUS,
        Signal::SIGUSR1 => Gdb::SIGUSR1,
        Signal::SIGUSR2 => Gdb::SIGUSR2,
        Signal::SIGCHLD => Gdb::SIGCHLD,
        Signal::SIGCONT => Gdb::SIGCONT,
        Signal::SIGSTOP => Gdb::SIGSTOP,
        Signal::SIGTSTP => Gdb::SIGTSTP,
        Signal::SIGURG => Gdb::SIGURG,
        Signal::SIGIO => Gdb::SIGIO,
        Signal::SIGPWR => Gdb::SIGPWR,
        Signal::SIGSYS => Gdb::SIGSYS,
        Signal(same @ (1..=15 | 21 | 22 | 24..=28)) => Gdb(same),
        Signal(32) => Gdb::SIG32,
        Signal(real_time @ 33..=63) => Gdb(Gdb::SIG33.0 + real_time - 33),
        Signal(64) => Gdb::SIG64,
        Signal(_) => Gdb::UNKNOWN,
    }
}

/// A mask of the Linux signals that are among these of gdb's.
pub fn mask_of(numbers: &[Gdb]) -> u64 {
    (1..=64).map(Signal).filter(|signal| numbers.contains(&to_gdb(*signal))).map(Signal::bit).sum()
}
