//! The ways in and out of `rrpage` that recording and replay share.
//!
//! The supervisor sees every global symbol named `rr_*` as a constant in its `image` module.
#![allow(unsafe_code)]

use core::arch::{asm, global_asm};

use crate::layout::{ENTRY, PRIVATE};

global_asm!(
    ".pushsection .rr.entry, \"ax\"",
    ".globl rr_entry",
    "rr_entry:",
    "    jmp qword ptr [rip + rr_entry + {private}]",
    // Runs one syscall for the supervisor, and stops with its result in rdi.
    ".globl rr_inject",
    "rr_inject:",
    "    lea rbx, [rip + 2f]",
    "    jmp rr_untraced",
    "2:  mov rdi, rax",
    "    jmp rr_doorbell",
    // The same for the r13 calls at r12, each a number and six arguments. It stops at the first error.
    ".globl rr_inject_all",
    "rr_inject_all:",
    "    mov rax, [r12]",
    "    mov rdi, [r12 + 8]",
    "    mov rsi, [r12 + 16]",
    "    mov rdx, [r12 + 24]",
    "    mov r10, [r12 + 32]",
    "    mov r8, [r12 + 40]",
    "    mov r9, [r12 + 48]",
    "    lea rbx, [rip + 3f]",
    "    jmp rr_untraced",
    "3:  mov rdi, rax",
    "    cmp rax, -4095",
    "    jae rr_doorbell",
    "    add r12, 56",
    "    dec r13",
    "    jnz rr_inject_all",
    // A syscall outside the RR page: it stops the thread, and the supervisor skips it.
    ".globl rr_doorbell, rr_doorbell_rung",
    "rr_doorbell:",
    "    mov eax, {getpid}",
    "    syscall",
    "rr_doorbell_rung:",
    "    ret",
    ".popsection",
    ".pushsection .rr.page, \"ax\"",
    // Under a filter of the program's, a call from here runs only if the supervisor lets it.
    ".globl rr_injected",
    "rr_untraced:",
    "    syscall",
    "rr_injected:",
    "    jmp rbx",
    ".globl rr_syscall, rr_syscall_made",
    "rr_syscall:",
    "    syscall",
    "rr_syscall_made:",
    "    ret",
    ".popsection",
    private = const PRIVATE.start.0 - ENTRY.0,
    getpid = const linux_raw_sys::general::__NR_getpid,
);

/// Makes a syscall of `rrpage`'s own, which the supervisor does not see. The program's filters judge
/// it, unless `seccomp_filter::prefix` lists it.
///
/// # Safety
/// The call must be sound with these arguments: it may write only memory that the caller may write.
#[inline]
pub(crate) unsafe fn syscall(number: u32, args: [u64; 6]) -> i64 {
    let result;
    // SAFETY: `rr_syscall` is `syscall; ret`, whose clobbers are listed; the rest is the caller's.
    unsafe {
        asm!(
            "call rr_syscall",
            inlateout("rax") i64::from(number) => result,
            in("rdi") args[0], in("rsi") args[1], in("rdx") args[2],
            in("r10") args[3], in("r8") args[4], in("r9") args[5],
            lateout("rcx") _, lateout("r11") _,
        );
    }
    result
}

/// Stops the thread so that the supervisor looks at it.
#[inline]
pub(crate) fn ring_doorbell() {
    // SAFETY: `rr_doorbell` makes a syscall that has no effect; its clobbers are listed.
    unsafe { asm!("call rr_doorbell", lateout("rax") _, lateout("rcx") _, lateout("r11") _) }
}
