//! Signals.

use super::vocabulary::*;

const ACTION: Param = out(size_of::<kernel::kernel_sigaction>());
const INFO: Param = out(size_of::<kernel::siginfo>());

#[rustfmt::skip]
pub const ROWS: &[Syscall] = &[
    instant(rt_sigaction, &[Signal, Pointer, ACTION, Size]).signal(SignalCall::Sigaction),
    instant(rt_sigprocmask, &[Int, Pointer, LONG, Size]).signal(SignalCall::Sigprocmask),
    instant(rt_sigreturn, &[]).slow(SlowCall::Sigreturn),
    instant(rt_sigpending, &[edit_in(array(1, 1)), Size]),
    instant(sigaltstack, &[Pointer, out(size_of::<kernel::stack_t>())]),
    instant(signalfd, &[Fd, Pointer, Size]),
    instant(signalfd4, &[Fd, Pointer, Size, Flags]),

    blocking(pause, &[]),
    blocking(rt_sigsuspend, &[Pointer, Size]),
    blocking(rt_sigtimedwait, &[Pointer, INFO, Pointer, Size]).within(Timespec(2)),
    blocking(restart_syscall, &[]).slow(SlowCall::RestartSyscall),

    instant(kill, &[Int, Signal]),
    instant(tkill, &[Int, Signal]),
    instant(tgkill, &[Int, Int, Signal]),
    instant(rt_sigqueueinfo, &[Int, Signal, Pointer]),
    instant(rt_tgsigqueueinfo, &[Int, Int, Signal, Pointer]),
    instant(pidfd_send_signal, &[Fd, Signal, Pointer, Flags]),
];
