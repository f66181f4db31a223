//! The classic-BPF programs that Backspin installs.
//!
//! This crate is internal to Backspin.
#![no_std]

mod assembler;
mod prefix;

use linux_raw_sys::errno::EPERM;
use linux_raw_sys::general as kernel;
use linux_raw_sys::prctl::PR_SET_SYSCALL_USER_DISPATCH;
use linux_raw_sys::ptrace::{
    AUDIT_ARCH_X86_64, SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO, SECCOMP_RET_TRACE,
};

use assembler::{Assembler, Field};
pub use linux_raw_sys::ptrace::sock_filter;
pub use prefix::{IMAGE_FLAGS, IMAGE_PROTECTION, Places, is_system_clock, prefix};

pub type Program = heapless::Vec<sock_filter, 80>;

// The messages of seccomp stops. They are unlike any that a program's own filter would give.
/// At an x86-64 syscall.
pub const NATIVE_ABI: u32 = 0xb5a0;
/// At an i386 or x32 syscall.
pub const FOREIGN_ABI: u32 = 0xb5a1;
/// At a call that only the supervisor may ask for.
pub const INJECTED: u32 = 0xb5a2;
/// At a call that strict mode forbids.
pub const NOT_STRICT: u32 = 0xb5a3;

/// All that a thread in strict mode may call.
pub const STRICT_CALLS: [u32; 4] =
    [kernel::__NR_read, kernel::__NR_write, kernel::__NR_exit, kernel::__NR_rt_sigreturn];

const PAGE_MASK: u32 = !0xfff;

/// What a replayed task needs to build its address space, receive objects, fork and end.
const REPLAY_CALLS: [u32; 12] = [
    kernel::__NR_mmap,
    kernel::__NR_munmap,
    kernel::__NR_mprotect,
    kernel::__NR_mremap,
    kernel::__NR_madvise,
    kernel::__NR_clone,
    kernel::__NR_recvmsg,
    kernel::__NR_close,
    kernel::__NR_arch_prctl,
    kernel::__NR_exit,
    kernel::__NR_exit_group,
    kernel::__NR_getpid,
];

/// How much of the RR page is `rrpage`'s. The rest serves the program once its trace has ended.
pub const OWN_BYTES: u32 = 256;
/// Even then the supervisor has to see the calls that trace a thread, install a filter, or could make a
/// child that nobody traces.
const WATCHED_CALLS: [u32; 7] = [
    kernel::__NR_ptrace,
    kernel::__NR_wait4,
    kernel::__NR_waitid,
    kernel::__NR_seccomp,
    kernel::__NR_prctl,
    kernel::__NR_clone,
    kernel::__NR_clone3,
];

/// Allows x86-64 syscalls made from the page at `rr_page`, and traces all others.
pub fn record(rr_page: u64) -> Program {
    let mut code = trace_unless_from(rr_page);
    let [allow, trace] = [code.label(), code.label()];
    code.load(Field::AddressLow);
    code.and(!PAGE_MASK & !(OWN_BYTES - 1));
    code.jump_if_equal(0, allow);
    code.load(Field::Number);
    for number in WATCHED_CALLS {
        code.jump_if_equal(number, trace);
    }
    code.bind(allow);
    code.give(SECCOMP_RET_ALLOW);
    code.bind(trace);
    code.give(SECCOMP_RET_TRACE | NATIVE_ABI);
    code.finish()
}

/// Like [`record`], but even from that page, calls that replay does not need fail with `EPERM`.
pub fn replay(rr_page: u64) -> Program {
    let mut code = trace_unless_from(rr_page);
    let [allow, refuse] = [code.label(), code.label()];
    code.load(Field::Number);
    for number in REPLAY_CALLS {
        code.jump_if_equal(number, allow);
    }
    code.jump_unless_equal(kernel::__NR_prctl, refuse);
    code.load(Field::ArgumentLow(0));
    code.jump_if_equal(PR_SET_SYSCALL_USER_DISPATCH, allow);
    code.bind(refuse);
    code.give(SECCOMP_RET_ERRNO | EPERM);
    code.bind(allow);
    code.give(SECCOMP_RET_ALLOW);
    code.finish()
}

/// Stands in for strict mode, which the kernel denies to a thread that has a filter. No verdict kills
/// with `SIGKILL` as that mode does, so that is left to the tracer. Without one, the call fails.
pub fn strict() -> Program {
    let mut code = Assembler::default();
    let [allow, forbid] = [code.label(), code.label()];
    code.load(Field::Architecture);
    code.jump_unless_equal(AUDIT_ARCH_X86_64, forbid);
    code.load(Field::Number);
    for number in STRICT_CALLS {
        code.jump_if_equal(number, allow);
    }
    code.bind(forbid);
    code.give(SECCOMP_RET_TRACE | NOT_STRICT);
    code.bind(allow);
    code.give(SECCOMP_RET_ALLOW);
    code.finish()
}

/// The start of a program, which only x86-64 syscalls from `page` get past.
fn trace_unless_from(page: u64) -> Assembler {
    let mut code = Assembler::default();
    let [foreign, elsewhere, inside] = [code.label(), code.label(), code.label()];

    code.load(Field::Architecture);
    code.jump_unless_equal(AUDIT_ARCH_X86_64, foreign);
    // A negative number has the x32 bit too, but is only an unknown native call.
    code.load(Field::Number);
    code.and(1 << 31 | kernel::__X32_SYSCALL_BIT);
    code.jump_if_equal(kernel::__X32_SYSCALL_BIT, foreign);

    code.load(Field::AddressHigh);
    code.jump_unless_equal((page >> 32) as u32, elsewhere);
    code.load(Field::AddressLow);
    code.and(PAGE_MASK);
    code.jump_if_equal(page as u32 & PAGE_MASK, inside);

    code.bind(elsewhere);
    code.give(SECCOMP_RET_TRACE | NATIVE_ABI);
    code.bind(foreign);
    code.give(SECCOMP_RET_TRACE | FOREIGN_ABI);
    code.bind(inside);
    code
}
