//! Switching between the player and the program's threads.
#![allow(unsafe_code)]

use core::arch::{asm, global_asm};
use core::mem::offset_of;

use linux_raw_sys::general::__NR_arch_prctl;
use trace_format::{Addr, Registers};

use super::shared::{CONTROL, Control};
use crate::gate::syscall;
use crate::layout::ENTRY;

const ARCH_SET_GS: u64 = 0x1001;
const ARCH_SET_FS: u64 = 0x1002;

/// The direction and alignment-check flags, which compiled code needs clear.
const UNUSUAL_FLAGS: u64 = 1 << 10 | 1 << 18;

const fn control_word(offset: usize) -> u64 {
    CONTROL.start.0 - ENTRY.0 + offset as u64
}

// The `.irp` lists follow the fields of `Registers`, from its start.
global_asm!(
    ".pushsection .rr.text, \"ax\"",
    ".globl rr_replay_resume, rr_replay_arrive, rr_replay_halt",
    // Where `ENTRY` leads outside a batch: it faults, and leaves every register as it was.
    "rr_replay_halt:",
    "    hlt",
    "rr_replay_resume:",
    ".irp register, rbx, rbp, r12, r13, r14, r15",
    "    push \\register",
    ".endr",
    "    mov [rip + rr_entry + {player_stack}], rsp",
    "    mov [rip + rr_entry + {running}], rdi",
    "    mov rax, [rdi + {rip}]",
    "    mov [rip + rr_entry + {target}], rax",
    "    push qword ptr [rdi + {eflags}]",
    "    popfq",
    "    mov rsp, [rdi + {rsp}]",
    ".set .Lreplay_field, 0",
    ".irp register, r15, r14, r13, r12, rbp, rbx, r11, r10, r9, r8, rax, rcx, rdx, rsi, rdi",
    "    mov \\register, [rdi + .Lreplay_field]",
    ".set .Lreplay_field, .Lreplay_field + 8",
    ".endr",
    "    jmp qword ptr [rip + rr_entry + {target}]",
    // Where `ENTRY` leads in a batch.
    "rr_replay_arrive:",
    "    mov r11, [rip + rr_entry + {running}]",
    ".set .Lreplay_field, 0",
    ".irp register, r15, r14, r13, r12, rbp, rbx, r11, r10, r9, r8, rax, rcx, rdx, rsi, rdi",
    "    mov [r11 + .Lreplay_field], \\register",
    ".set .Lreplay_field, .Lreplay_field + 8",
    ".endr",
    "    mov [r11 + {rsp}], rsp",
    "    mov rsp, [rip + rr_entry + {player_stack}]",
    "    pushfq",
    "    pop rax",
    "    mov [r11 + {eflags}], rax",
    "    test eax, {unusual_flags}",
    "    jz 2f",
    "    push 0",
    "    popfq",
    "2:",
    ".irp register, r15, r14, r13, r12, rbp, rbx",
    "    pop \\register",
    ".endr",
    "    ret",
    ".popsection",
    player_stack = const control_word(offset_of!(Control, player_stack)),
    running = const control_word(offset_of!(Control, running)),
    target = const control_word(offset_of!(Control, target)),
    rip = const offset_of!(Registers, rip),
    rsp = const offset_of!(Registers, rsp),
    eflags = const offset_of!(Registers, eflags),
    unusual_flags = const UNUSUAL_FLAGS,
);

const _: () = assert!(offset_of!(Registers, r15) == 0 && offset_of!(Registers, rdi) == 14 * 8);

/// Runs a thread until it jumps to `ENTRY`, and leaves its registers as they are there.
///
/// # Safety
/// The caller is the player, and the thread is the loaded one.
#[inline]
pub unsafe fn run(registers: &mut Registers) {
    // SAFETY: it returns with the stack and the callee-saved registers as they were. The program
    // does not know of the player's memory.
    unsafe { asm!("call rr_replay_resume", in("rdi") &raw mut *registers, clobber_abi("C")) }
    registers.rip = ENTRY.0;
}

/// Saves the CPU's vector and floating-point state at `save`, and takes the one at `load`.
/// The SSE state is always marked as in use, or else the kernel would take MXCSR for its default.
///
/// # Safety
/// Both are aligned `xsave` areas that nothing else refers to.
#[inline]
pub unsafe fn swap_extended(save: Addr, load: Addr) {
    // SAFETY: the areas are the caller's, and compiled code keeps nothing in these registers.
    unsafe {
        asm!(
            "xsave64 [{save}]",
            "or byte ptr [{load} + 512], 2",
            "xrstor64 [{load}]",
            save = in(reg) save.0,
            load = in(reg) load.0,
            in("eax") -1,
            in("edx") -1,
        );
    }
}

/// Gives the CPU the data segments and their bases of `to`, in place of those of `from`.
///
/// # Safety
/// The caller is the player, which has no thread-local storage.
#[inline]
pub unsafe fn swap_bases(from: &mut Registers, to: &Registers, has_instructions: bool) {
    macro_rules! swap_selectors {
        ($($name:ident),*) => {$(
            // SAFETY: 64-bit code ignores a selector, and the thread has had this one loaded before.
            unsafe {
                asm!(concat!("mov {:e}, ", stringify!($name)), out(reg) from.$name);
                if from.$name != to.$name {
                    asm!(concat!("mov ", stringify!($name), ", {:e}"), in(reg) to.$name);
                }
            }
        )*};
    }
    swap_selectors!(ds, es);
    if has_instructions {
        // SAFETY: the kernel allows these instructions, and only the program uses the bases.
        unsafe { asm!("rdfsbase {}", "rdgsbase {}", out(reg) from.fs_base, out(reg) from.gs_base) };
        swap_selectors!(fs, gs);
        // SAFETY: as above.
        unsafe { asm!("wrfsbase {}", "wrgsbase {}", in(reg) to.fs_base, in(reg) to.gs_base) };
        return;
    }
    for (request, old, new) in
        [(ARCH_SET_FS, from.fs_base, to.fs_base), (ARCH_SET_GS, from.gs_base, to.gs_base)]
    {
        if old != new {
            // SAFETY: it writes no memory, and only the program uses the bases.
            unsafe { syscall(__NR_arch_prctl, [request, new, 0, 0, 0, 0]) };
        }
    }
}
