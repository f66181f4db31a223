//! The calls that set a thread's own options: `prctl`, `arch_prctl` and `seccomp`.

use linux_raw_sys::prctl::*;
use linux_raw_sys::ptrace::{
    SECCOMP_GET_ACTION_AVAIL, SECCOMP_GET_NOTIF_SIZES, SECCOMP_SET_MODE_FILTER,
    SECCOMP_SET_MODE_STRICT,
};

use super::vocabulary::*;

const OPTION: Syscall = instant(prctl, &[Command, Pointer, Pointer, Pointer, Pointer]);
const ARCH_OPTION: Syscall = instant(arch_prctl, &[Command, Pointer]);
const SECCOMP: Syscall = instant(seccomp, &[Command, Flags, Pointer]);

const SHADOW_STACK: &str = "replay cannot restore a shadow stack";

#[rustfmt::skip]
pub const ROWS: &[Syscall] = &[
    OPTION.only(EINVAL, &[PRCTL]),
    ARCH_OPTION.only(EINVAL, &[ARCH_PRCTL]),
    SECCOMP.only(EINVAL, &[choice!(0 {
        SECCOMP_SET_MODE_STRICT | SECCOMP_SET_MODE_FILTER => SECCOMP.slow(SlowCall::Seccomp),
        SECCOMP_GET_ACTION_AVAIL => SECCOMP,
        SECCOMP_GET_NOTIF_SIZES => instant(seccomp, &[Command, Flags, out(6)]),
    })]),
    call(map_shadow_stack, &[Pointer, Size, Flags]).hidden(ENOSYS, SHADOW_STACK),
    call(modify_ldt, &[Int, Pointer, Size]).unrecordable("replay does not restore segment descriptors"),
    call(rseq, &[Pointer, Unsigned, Flags, Flags]).hidden(ENOSYS, "the kernel would write memory at every migration"),
    absent(set_thread_area),
    absent(get_thread_area),
];

#[rustfmt::skip]
const PRCTL: Choice = choice!(0 {
    PR_SET_NAME => instant(prctl, &[Command, Text]).slow(SlowCall::SetName),
    PR_GET_NAME => instant(prctl, &[Command, out(16)]),
    PR_SET_DUMPABLE | PR_GET_DUMPABLE => instant(prctl, &[Command, Long]).slow(SlowCall::Dumpable),
    PR_SET_SECCOMP | PR_GET_SECCOMP => instant(prctl, &[Command, Long, Pointer]).slow(SlowCall::Seccomp),
    PR_GET_PDEATHSIG | PR_GET_CHILD_SUBREAPER => instant(prctl, &[Command, INT]),
    PR_GET_TID_ADDRESS => instant(prctl, &[Command, LONG]),
    PR_GET_AUXV => instant(prctl, &[Command, bytes(2), Size]),
    PR_SET_VMA | PR_SET_PDEATHSIG | PR_SET_PTRACER => OPTION,
    PR_SET_CHILD_SUBREAPER => OPTION.slow(SlowCall::SetSubreaper),
    PR_SET_NO_NEW_PRIVS | PR_GET_NO_NEW_PRIVS => OPTION.slow(SlowCall::Seccomp),
    PR_CAPBSET_READ | PR_CAPBSET_DROP | PR_CAP_AMBIENT | PR_SET_KEEPCAPS | PR_GET_KEEPCAPS | PR_SET_SECUREBITS | PR_GET_SECUREBITS => OPTION,
    PR_SET_TIMERSLACK | PR_GET_TIMERSLACK | PR_SET_TIMING | PR_GET_TIMING | PR_MCE_KILL | PR_MCE_KILL_GET | PR_FUTEX_HASH => OPTION,
    PR_SET_THP_DISABLE | PR_GET_THP_DISABLE | PR_SET_MEMORY_MERGE | PR_GET_MEMORY_MERGE | PR_SET_IO_FLUSHER | PR_GET_IO_FLUSHER => OPTION,
    PR_SET_SPECULATION_CTRL | PR_GET_SPECULATION_CTRL | PR_TASK_PERF_EVENTS_DISABLE | PR_TASK_PERF_EVENTS_ENABLE => OPTION,
    PR_SET_MDWE | PR_GET_MDWE | PR_TIMER_CREATE_RESTORE_IDS => OPTION,
    PR_SCHED_CORE => instant(prctl, &[Command, Int, Int, Int, edit(8)]),
    PR_GET_TSC => instant(prctl, &[Command, INT]).slow(SlowCall::Faulting),
    PR_SET_TSC => OPTION.refused(EINVAL, "the recorder uses it to trap `rdtsc`").except(&[choice!(1 {
        PR_TSC_ENABLE => OPTION.slow(SlowCall::Faulting),
    })]),
    PR_SET_SYSCALL_USER_DISPATCH => OPTION.slow(SlowCall::UserDispatch),
    PR_SET_MM => OPTION.unrecordable("it moves the heap behind the recorder's back").except(&[choice!(1 {
        PR_SET_MM_ARG_START | PR_SET_MM_ARG_END | PR_SET_MM_ENV_START | PR_SET_MM_ENV_END | PR_SET_MM_AUXV | PR_SET_MM_EXE_FILE => OPTION,
        PR_SET_MM_MAP_SIZE => instant(prctl, &[Command, Int, INT]),
    })]),
    PR_GET_SHADOW_STACK_STATUS | PR_SET_SHADOW_STACK_STATUS | PR_LOCK_SHADOW_STACK_STATUS => OPTION.hidden(EINVAL, SHADOW_STACK),
    PR_GET_UNALIGN | PR_SET_UNALIGN | PR_GET_FPEMU | PR_SET_FPEMU | PR_GET_FPEXC | PR_SET_FPEXC | PR_GET_ENDIAN | PR_SET_ENDIAN
        | PR_GET_FP_MODE | PR_SET_FP_MODE | PR_SVE_GET_VL | PR_SVE_SET_VL | PR_SME_GET_VL | PR_SME_SET_VL | PR_PAC_RESET_KEYS
        | PR_GET_TAGGED_ADDR_CTRL | PR_SET_TAGGED_ADDR_CTRL => OPTION.hidden(EINVAL, "Linux does not implement it on x86-64"),
});

const ARCH_SET_GS: u32 = 0x1001;
const ARCH_SET_FS: u32 = 0x1002;
const ARCH_GET_FS: u32 = 0x1003;
const ARCH_GET_GS: u32 = 0x1004;
const ARCH_GET_CPUID: u32 = 0x1011;
const ARCH_SET_CPUID: u32 = 0x1012;
const ARCH_GET_XCOMP_SUPP: u32 = 0x1021;
const ARCH_GET_XCOMP_PERM: u32 = 0x1022;
const ARCH_REQ_XCOMP_PERM: u32 = 0x1023;
const ARCH_MAP_VDSO_64: u32 = 0x2003;
/// Never part of Linux, but some builds of glibc ask for it at every start.
const ARCH_CET_STATUS: u32 = 0x3001;
const ARCH_GET_UNTAG_MASK: u32 = 0x4001;
const ARCH_ENABLE_TAGGED_ADDR: u32 = 0x4002;
const ARCH_GET_MAX_TAG_BITS: u32 = 0x4003;
const ARCH_SHSTK_ENABLE: u32 = 0x5001;
const ARCH_SHSTK_DISABLE: u32 = 0x5002;
const ARCH_SHSTK_LOCK: u32 = 0x5003;
const ARCH_SHSTK_STATUS: u32 = 0x5005;

#[rustfmt::skip]
const ARCH_PRCTL: Choice = choice!(0 {
    ARCH_SET_FS | ARCH_SET_GS => ARCH_OPTION.slow(SlowCall::SetSegmentBase),
    ARCH_GET_FS | ARCH_GET_GS | ARCH_GET_XCOMP_SUPP | ARCH_GET_XCOMP_PERM => instant(arch_prctl, &[Command, LONG]),
    ARCH_GET_CPUID => ARCH_OPTION.slow(SlowCall::Faulting),
    ARCH_SET_CPUID => ARCH_OPTION.refused(ENODEV, "the recorder uses it to trap `cpuid`"),
    ARCH_REQ_XCOMP_PERM => ARCH_OPTION.hidden(EOPNOTSUPP, "a trace does not hold AMX registers"),
    ARCH_MAP_VDSO_64 => ARCH_OPTION.refused(EINVAL, "a new vDSO would read the clock unrecorded"),
    ARCH_GET_UNTAG_MASK | ARCH_ENABLE_TAGGED_ADDR | ARCH_GET_MAX_TAG_BITS => ARCH_OPTION.hidden(EINVAL, "replay does not mask addresses"),
    ARCH_CET_STATUS | ARCH_SHSTK_ENABLE | ARCH_SHSTK_DISABLE | ARCH_SHSTK_LOCK | ARCH_SHSTK_STATUS => ARCH_OPTION.hidden(EINVAL, SHADOW_STACK),
});
