//! The life of threads and processes, their identities, limits and scheduling.

use linux_raw_sys::general::{RLIMIT_AS, WNOHANG};

use super::vocabulary::*;

const USAGE: usize = size_of::<kernel::rusage>();
const LIMIT: Param = out(size_of::<kernel::rlimit64>());
const GETRLIMIT: Syscall = instant(getrlimit, &[Int, LIMIT]);
const SETRLIMIT: Syscall = instant(setrlimit, &[Int, Pointer]).slow(SlowCall::SetLimit);
const PRLIMIT: Syscall = instant(prlimit64, &[Int, Int, Pointer, LIMIT]);
const NULL: u32 = 0;

const PERSONALITY: Syscall = instant(personality, &[Flags]);
const READ_IMPLIES_EXEC: u32 = 0x40_0000;

#[rustfmt::skip]
pub const ROWS: &[Syscall] = &[
    instant(fork, &[]).slow(SlowCall::Clone),
    instant(vfork, &[]).slow(SlowCall::Clone),
    instant(clone, &[Flags, Pointer, Pointer, Pointer, Pointer]).slow(SlowCall::Clone),
    instant(clone3, &[Pointer, Size]).slow(SlowCall::Clone),
    instant(execve, &[Text, Texts, Texts]).slow(SlowCall::Exec),
    instant(execveat, &[Fd, Text, Texts, Texts, Flags]).slow(SlowCall::Exec),
    instant(exit, &[Int]).slow(SlowCall::Exit),
    instant(exit_group, &[Int]).slow(SlowCall::ExitGroup),
    instant(set_tid_address, &[Pointer]).slow(SlowCall::SetTidAddress),
    instant(unshare, &[Flags]).descriptor(DescriptorCall::Unshare),
    call(setns, &[Fd, Flags]),
    blocking(wait4, &[Int, out_if_positive(4), Flags, out_if_positive(USAGE)]).unless_flag(2, WNOHANG).by(Handler::Wait4),
    blocking(waitid, &[Int, Int, edit(size_of::<kernel::siginfo>()), Flags, edit(USAGE)]).unless_flag(3, WNOHANG).by(Handler::Wait4),
    instant(ptrace, &[Long, Int, Pointer, Pointer]).slow(SlowCall::Ptrace),
    PERSONALITY.except(&[choice!(0 & READ_IMPLIES_EXEC { READ_IMPLIES_EXEC => PERSONALITY.slow(SlowCall::ReadImpliesExec) })]),
    instant(pidfd_open, &[Int, Flags]),
    call(pidfd_getfd, &[Fd, Int, Flags]),
    call(kcmp, &[Int, Int, Int, Pointer, Pointer]),

    instant(getpid, &[]),
    instant(getppid, &[]),
    instant(gettid, &[]),
    instant(getpgrp, &[]),
    instant(getpgid, &[Int]),
    instant(setpgid, &[Int, Int]),
    instant(getsid, &[Int]),
    instant(setsid, &[]),

    instant(getuid, &[]),
    instant(geteuid, &[]),
    instant(getgid, &[]),
    instant(getegid, &[]),
    instant(getresuid, &[INT, INT, INT]),
    instant(getresgid, &[INT, INT, INT]),
    instant(getgroups, &[Int, returned(array(0, 4))]),
    instant(setuid, &[Int]).slow(SlowCall::SetCredentials),
    instant(setgid, &[Int]).slow(SlowCall::SetCredentials),
    instant(setreuid, &[Int, Int]).slow(SlowCall::SetCredentials),
    instant(setregid, &[Int, Int]).slow(SlowCall::SetCredentials),
    instant(setresuid, &[Int, Int, Int]).slow(SlowCall::SetCredentials),
    instant(setresgid, &[Int, Int, Int]).slow(SlowCall::SetCredentials),
    instant(setfsuid, &[Int]).slow(SlowCall::SetCredentials),
    instant(setfsgid, &[Int]).slow(SlowCall::SetCredentials),
    instant(setgroups, &[Int, Pointer]).slow(SlowCall::SetCredentials),
    instant(capget, &[edit(8), edit(24)]),
    instant(capset, &[edit(8), Pointer]).slow(SlowCall::SetCredentials),

    GETRLIMIT.except(&[choice!(0 { RLIMIT_AS => GETRLIMIT.slow(SlowCall::AddressSpaceLimit) })]),
    SETRLIMIT.except(&[choice!(0 { RLIMIT_AS => SETRLIMIT.slow(SlowCall::AddressSpaceLimit) })]),
    PRLIMIT.slow(SlowCall::SetLimit).except(&[
        choice!(1 { RLIMIT_AS => PRLIMIT.slow(SlowCall::AddressSpaceLimit) }),
        choice!(2 & (u64::MAX) { NULL => PRLIMIT }),
    ]),
    instant(getrusage, &[Int, out(USAGE)]),
    instant(times, &[out(32)]),

    blocking(sched_yield, &[]),
    instant(sched_getaffinity, &[Int, Unsigned, bytes(1)]).slow(SlowCall::GetAffinity),
    instant(sched_setaffinity, &[Int, Unsigned, Pointer]).slow(SlowCall::SetAffinity),
    instant(getcpu, &[INT, INT]),
    instant(sched_getparam, &[Int, INT]),
    instant(sched_setparam, &[Int, Pointer]),
    instant(sched_getscheduler, &[Int]),
    instant(sched_setscheduler, &[Int, Int, Pointer]),
    instant(sched_getattr, &[Int, edit_in(array(2, 1)), Unsigned, Flags]),
    // On `E2BIG` the kernel writes the size that it wants.
    instant(sched_setattr, &[Int, edit_in(Room::SelfCounted { offset: 0, unit: 1, header: 4 }), Flags]),
    instant(sched_get_priority_max, &[Int]),
    instant(sched_get_priority_min, &[Int]),
    instant(sched_rr_get_interval, &[Int, TIME]),
    instant(getpriority, &[Int, Int]),
    instant(setpriority, &[Int, Int, Int]),
    instant(ioprio_get, &[Int, Int]),
    instant(ioprio_set, &[Int, Int, Int]),
];
