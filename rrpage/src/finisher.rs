//! Code that finishes a call which tracing has cut short, with no tracer's help.
//!
//! The rest of a wait or of a transfer needs other arguments than the program gave, and the program
//! expects its own back. So the supervisor puts a [`Frame`] below the thread's red zone, and sends the
//! thread to a copy of this code. That keeps all its state in the frame, so it can stay in the process
//! for good, and be used by any number of threads and signal handlers.
#![allow(unsafe_code)]

use core::arch::global_asm;
use core::mem::offset_of;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Frame {
    /// How much of a transfer has been moved. It is zero for a wait.
    pub done: u64,
    /// The result of the present piece if nothing cuts it short.
    pub whole: u64,
    /// The address and the count of the `iovec`s that follow that piece.
    pub vectors: [u64; 2],
    /// The call that moves a piece, or that follows the `poll`.
    pub number: u64,
    /// The program's result if the `poll` finds nothing.
    pub timed_out: u64,
    /// Room for a `timespec` or a `pollfd`.
    pub spare: [u64; 2],
    /// The program's own registers.
    pub args: [u64; 6],
    pub rip: u64,
    pub eflags: u64,
    pub rsp: u64,
}

impl Frame {
    pub fn words(&self) -> [u64; 17] {
        let Self { done, whole, vectors, number, timed_out, spare, args, rip, eflags, rsp } = *self;
        let ([next, count], [x, y], [a, b, c, d, e, f]) = (vectors, spare, args);
        [done, whole, next, count, number, timed_out, x, y, a, b, c, d, e, f, rip, eflags, rsp]
    }
}

global_asm!(
    ".pushsection .rr.text, \"ax\"",
    ".globl rr_finish_call, rr_finish_poll, rr_finish_end",
    "rr_finish_call:",
    "4:  syscall",
    "    mov rcx, [rsp + {done}]",
    "    jrcxz 5f",
    "    test rax, rax",
    "    jle 3f",
    "    add [rsp + {done}], rax",
    "    cmp rax, [rsp + {whole}]",
    "    jne 3f",
    "2:  sub qword ptr [rsp + {vectors} + 8], 1",
    "    jb 3f",
    "    mov rcx, [rsp + {vectors}]",
    "    add qword ptr [rsp + {vectors}], 16",
    "    mov rsi, [rcx]",
    "    mov rdx, [rcx + 8]",
    "    test rdx, rdx",
    "    jz 2b",
    "    mov [rsp + {whole}], rdx",
    "    mov rax, [rsp + {number}]",
    "    jmp 4b",
    "3:  mov rax, [rsp + {done}]",
    "    jmp 5f",
    // A socket's timeout is no argument, so a `poll` waits out the rest of it. If the socket becomes
    // ready, the program's own `syscall` instruction makes the call.
    "rr_finish_poll:",
    "    syscall",
    "    test rax, rax",
    "    js 5f",
    "    mov rax, [rsp + {timed_out}]",
    "    jz 5f",
    "    mov rax, [rsp + {number}]",
    "    sub qword ptr [rsp + {rip}], 2",
    "5:  add rsp, {args}",
    "    pop rdi",
    "    pop rsi",
    "    pop rdx",
    "    pop r10",
    "    pop r8",
    "    pop r9",
    "    pop rcx",
    "    mov r11, [rsp]",
    "    popfq",
    "    pop rsp",
    "    jmp rcx",
    "rr_finish_end:",
    ".popsection",
    done = const offset_of!(Frame, done),
    whole = const offset_of!(Frame, whole),
    vectors = const offset_of!(Frame, vectors),
    number = const offset_of!(Frame, number),
    timed_out = const offset_of!(Frame, timed_out),
    args = const offset_of!(Frame, args),
    rip = const offset_of!(Frame, rip),
);
