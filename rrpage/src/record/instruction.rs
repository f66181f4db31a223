//! `rdtsc`, `rdtscp` and the trap in a loop that spins, recorded without the supervisor.
//!
//! A stub jumps here with nothing in `rax`, and in `rdx` the address of a *copy*: code that traps as the
//! program's own instruction would, whose address lies just before it. To decline, this jumps to the
//! copy. Otherwise it goes on [`INSTRUCTION_DONE`] bytes further, with all 64 bits of a time in `rax`.
//! The copy for a loop is a short jump and then the two bytes that the trap has replaced. Its first
//! word, before the trap's address, is where those lead while the thread waits.
//!
//! This is no transaction, as the thread's trap may be off for a moment. It keeps the baton until it has
//! logged its event, so until then the supervisor lets a thread that it finds here run on, as in a stub.
#![allow(unsafe_code)]

use core::arch::{asm, global_asm};
use core::mem::offset_of;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::__NR_prctl;
use linux_raw_sys::prctl::{PR_SET_TSC, PR_TSC_ENABLE, PR_TSC_SIGSEGV};
use trace_format::{Addr, Event, Instruction, Registers};

use super::fast_path::begin_draft;
use super::{Arena, Phase, ThreadSlot, spin};
use crate::gate::syscall;
use crate::layout::SPACE_SLOT;

/// How far a stub's way on lies from its copy of the instruction.
pub const INSTRUCTION_DONE: u64 = 5;

global_asm!(
    ".pushsection .rr.text, \"ax\"",
    ".globl rr_instruction_bypass, rr_instruction_entry, rr_instruction_saved, rr_instruction_end",
    // The entry once recording has ended. As for syscalls, one store of a byte changes over.
    ".balign 16",
    "rr_instruction_bypass:",
    "    jmp rdx",
    // Up to `rr_instruction_saved` only rax and rsp change; from there on, the slot has every register.
    "rr_instruction_entry:",
    "    movabs rax, {space}",
    "    mov rax, [rax]",
    ".set .Lfield, 0",
    ".irp register, r15, r14, r13, r12, rbp, rbx, r11, r10, r9, r8, rax, rcx, rdx, rsi, rdi",
    "    mov [rax + .Lfield], \\register",
    ".set .Lfield, .Lfield + 8",
    ".endr",
    "    mov [rax + {rsp}], rsp",
    "    lea rsp, [rax + {stack_top}]",
    "    pushfq",
    "    pop qword ptr [rax + {eflags}]",
    "rr_instruction_saved:",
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
    "rr_instruction_end:",
    ".popsection",
    record = sym record,
    space = const SPACE_SLOT.0,
    is_inside = const offset_of!(ThreadSlot, runs_instruction),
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
    try_record(unsafe { Arena::mapped() }, thread).map_or(0, |()| INSTRUCTION_DONE)
}

#[inline(always)]
fn try_record(arena: &Arena, thread: &ThreadSlot) -> Option<()> {
    const SHORT_JUMP: u8 = 0xeb;
    if thread.declines.load(Relaxed) {
        return None;
    }
    let copy = thread.saved.lend(|saved| saved.rdx);
    // SAFETY: the stub is readable, and has these bytes.
    let word = |at: u64| unsafe { (at as *const u64).read_unaligned() };
    let site = Addr(word(copy - 8));
    match word(copy).to_le_bytes() {
        [SHORT_JUMP, _, first, second, ..] => {
            spin::record_lap(arena, thread, (site, [first, second]), word(copy - 16))?
        }
        code => record_time_stamp(arena, thread, site, Instruction::decode_time_stamp(&code)?)?,
    }
    arena.space().laps.begin_stretch();
    Some(())
}

#[inline(always)]
fn record_time_stamp(
    arena: &Arena,
    thread: &ThreadSlot,
    site: Addr,
    kind: Instruction,
) -> Option<()> {
    let (rbx, mut rcx) = thread.saved.lend(|saved| (saved.rbx, saved.rcx));
    let has_trap = !thread.may_read_time_stamp.load(Relaxed);
    if has_trap {
        (!thread.allowed.needs_verdict(__NR_prctl)).then_some(())?;
        set_trap(PR_TSC_ENABLE)?;
    }
    let (low, high): (u64, u64);
    // SAFETY: these write only the registers that are listed.
    unsafe {
        if kind == Instruction::Rdtscp {
            asm!("rdtscp", out("rax") low, out("rdx") high, out("rcx") rcx);
        } else {
            asm!("rdtsc", out("rax") low, out("rdx") high);
        }
    }
    if has_trap {
        set_trap(PR_TSC_SIGSEGV);
    }

    let log = &arena.space().log;
    let mut draft = begin_draft(arena, thread, log);
    draft.push(&Event::Instruction { kind, address: site, values: [low, rbx, rcx, high] });
    thread.commit(log, draft.head()?, Phase::Done);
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
