//! `rdtsc` and `rdtscp`, recorded without the supervisor.
//!
//! A stub jumps here with a copy of the instruction at `rdx`, and nothing in `rax`. To decline, this
//! jumps to that copy, which traps. Otherwise it goes on [`TIME_STAMP_READ`] bytes further, with all 64
//! bits in `rax`. The address of the program's own instruction lies just before the copy.
//!
//! This is no transaction, as the thread's trap is off for a moment. It never blocks and keeps the
//! baton, so the supervisor lets a thread that it finds here run on, as it does one in a stub.
#![allow(unsafe_code)]

use core::arch::{asm, global_asm};
use core::mem::offset_of;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::__NR_prctl;
use linux_raw_sys::prctl::{PR_SET_TSC, PR_TSC_ENABLE, PR_TSC_SIGSEGV};
use trace_format::{Addr, Event, Instruction, Registers};

use super::fast_path::begin_draft;
use super::{Arena, Phase, ThreadSlot};
use crate::gate::syscall;
use crate::layout::SPACE_SLOT;

/// How far a stub's way on lies from its copy of the instruction.
pub const TIME_STAMP_READ: u64 = 5;

global_asm!(
    ".pushsection .rr.text, \"ax\"",
    ".globl rr_tsc_bypass, rr_tsc_entry, rr_tsc_saved, rr_tsc_end",
    // The entry once recording has ended. As for syscalls, one store of a byte changes over.
    ".balign 16",
    "rr_tsc_bypass:",
    "    jmp rdx",
    // Up to `rr_tsc_saved` only rax and rsp change; from there on, the slot has every register.
    "rr_tsc_entry:",
    "    movabs rax, {space}",
    "    mov rax, [rax]",
    ".set .Ltsc_field, 0",
    ".irp register, r15, r14, r13, r12, rbp, rbx, r11, r10, r9, r8, rax, rcx, rdx, rsi, rdi",
    "    mov [rax + .Ltsc_field], \\register",
    ".set .Ltsc_field, .Ltsc_field + 8",
    ".endr",
    "    mov [rax + {rsp}], rsp",
    "    lea rsp, [rax + {stack_top}]",
    "    pushfq",
    "    pop qword ptr [rax + {eflags}]",
    "rr_tsc_saved:",
    "    mov byte ptr [rax + {is_inside}], 1",
    "    cld",
    "    mov rbx, rax",
    "    mov rdi, rax",
    "    call {record}",
    "    mov byte ptr [rbx + {is_inside}], 0",
    "    add rax, [rbx + {rdx}]",
    "    mov rdx, rax",
    "    push qword ptr [rbx + {eflags}]",
    "    popfq",
    "    mov rax, [rbx + {result}]",
    "    mov rcx, [rbx + {rcx}]",
    "    mov rsi, [rbx + {rsi}]",
    "    mov rdi, [rbx + {rdi}]",
    "    mov r8, [rbx + {r8}]",
    "    mov r9, [rbx + {r9}]",
    "    mov r10, [rbx + {r10}]",
    "    mov r11, [rbx + {r11}]",
    "    mov rsp, [rbx + {rsp}]",
    "    mov rbx, [rbx + {rbx}]",
    "    jmp rdx",
    "rr_tsc_end:",
    ".popsection",
    record = sym record,
    space = const SPACE_SLOT.0,
    is_inside = const offset_of!(ThreadSlot, reads_time_stamp),
    result = const offset_of!(ThreadSlot, result),
    stack_top = const ThreadSlot::STACK_TOP_OFFSET,
    rsp = const offset_of!(Registers, rsp),
    rbx = const offset_of!(Registers, rbx),
    rcx = const offset_of!(Registers, rcx),
    rdx = const offset_of!(Registers, rdx),
    rsi = const offset_of!(Registers, rsi),
    rdi = const offset_of!(Registers, rdi),
    r8 = const offset_of!(Registers, r8),
    r9 = const offset_of!(Registers, r9),
    r10 = const offset_of!(Registers, r10),
    r11 = const offset_of!(Registers, r11),
    eflags = const offset_of!(Registers, eflags),
);

/// Returns how far past the stub's copy the thread is to go on.
extern "C" fn record(thread: &ThreadSlot) -> u64 {
    // SAFETY: the supervisor maps the arena before it lets a process run.
    try_record(unsafe { Arena::mapped() }, thread).map_or(0, |()| TIME_STAMP_READ)
}

#[inline(always)]
fn try_record(arena: &Arena, thread: &ThreadSlot) -> Option<()> {
    if thread.declines.load(Relaxed) || thread.allowed.needs_verdict(__NR_prctl) {
        return None;
    }
    let (rbx, mut rcx, copy) = thread.saved.lend(|saved| (saved.rbx, saved.rcx, saved.rdx));
    // SAFETY: the stub is readable, and has these bytes.
    let (site, code) =
        unsafe { (((copy - 8) as *const u64).read_unaligned(), &*(copy as *const [u8; 3])) };
    let kind = Instruction::decode(code)?;

    set_trap(PR_TSC_ENABLE)?;
    let (low, high): (u64, u64);
    // SAFETY: these write only the registers that are listed.
    unsafe {
        if kind == Instruction::Rdtscp {
            asm!("rdtscp", out("rax") low, out("rdx") high, out("rcx") rcx);
        } else {
            asm!("rdtsc", out("rax") low, out("rdx") high);
        }
    }
    set_trap(PR_TSC_SIGSEGV);

    let log = &arena.space().log;
    let mut draft = begin_draft(arena, thread, log);
    draft.push(&Event::Instruction { kind, address: Addr(site), values: [low, rbx, rcx, high] });
    thread.commit(log, draft.head()?, Phase::Done);
    arena.space().laps.begin_stretch();
    thread.saved.lend(|saved| saved.rcx = rcx);
    thread.result.store((high << 32 | low) as i64, Relaxed);
    Some(())
}

#[inline(always)]
fn set_trap(mode: u32) -> Option<()> {
    // SAFETY: it writes no memory.
    let result = unsafe { syscall(__NR_prctl, [PR_SET_TSC.into(), mode.into(), 0, 0, 0, 0]) };
    (result == 0).then_some(())
}
