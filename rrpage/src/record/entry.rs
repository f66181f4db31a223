//! The fast path's contact with the machine: registers, the program's memory, and the kernel.
#![allow(unsafe_code)]

use core::arch::global_asm;
use core::mem::offset_of;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;
use core::{ptr, slice};

use trace_format::syscalls::{Fault, Memory};
use trace_format::{Addr, Registers, Span};

use super::{Arena, Phase, ThreadSlot, dispatch};
use crate::layout::SPACE_SLOT;

const _: () = assert!(offset_of!(ThreadSlot, saved) == 0);

global_asm!(
    ".pushsection .rr.text, \"ax\"",
    // Up to `rr_record_saved` only r11 and rsp change; from there on, the slot has every register.
    ".globl rr_record_bypass, rr_record_entry, rr_record_saved",
    // The entry once recording has ended: it sends every call back to the program's own site.
    // Its address differs from the next one's only in the lowest byte, so one store changes over.
    ".balign 16",
    "rr_record_bypass:",
    "    lea r11, [rcx - 2]",
    "    jmp r11",
    "rr_record_entry:",
    "    movabs r11, {space}",
    "    mov r11, [r11]",
    "    mov dword ptr [r11 + {phase}], {fresh}",
    "    mov [r11 + {rip}], rcx",
    "    mov [r11 + {rsp}], rsp",
    "    mov [r11 + {rax}], rax",
    "    mov [r11 + {rbx}], rbx",
    "    mov [r11 + {rdx}], rdx",
    "    mov [r11 + {rsi}], rsi",
    "    mov [r11 + {rdi}], rdi",
    "    mov [r11 + {rbp}], rbp",
    "    mov [r11 + {r8}], r8",
    "    mov [r11 + {r9}], r9",
    "    mov [r11 + {r10}], r10",
    "    mov [r11 + {r12}], r12",
    "    mov [r11 + {r13}], r13",
    "    mov [r11 + {r14}], r14",
    "    mov [r11 + {r15}], r15",
    "    lea rsp, [r11 + {stack_top}]",
    "    pushfq",
    "    pop qword ptr [r11 + {eflags}]",
    "rr_record_saved:",
    "    cld",
    "    mov rbx, r11",
    "    mov rdi, r11",
    "    call {record}",
    "    mov r11, rbx",
    "    mov rcx, [r11 + {rip}]",
    "    test al, al",
    "    mov rbx, [r11 + {result}]",
    "    jnz 2f",
    // Declined: the program's own `syscall` instruction is still there, and traps.
    "    mov rbx, [r11 + {rax}]",
    "    sub rcx, 2",
    // `popfq` is slow. The flags that have changed are direction, overflow and those of `sahf`.
    "2:  mov eax, [r11 + {eflags}]",
    "    test ah, 4",
    "    jz rr_record_leaving",
    "    std",
    // No conditional branch may follow: `--points=rcb` counts the program's from here.
    ".globl rr_record_leaving",
    "rr_record_leaving:",
    "    and ah, 8",
    "    add ah, 0x78",
    "    mov ah, al",
    "    sahf",
    "    mov rax, rbx",
    "    mov rbx, [r11 + {rbx}]",
    "    mov rdx, [r11 + {rdx}]",
    "    mov rsi, [r11 + {rsi}]",
    "    mov rdi, [r11 + {rdi}]",
    "    mov r8, [r11 + {r8}]",
    "    mov r9, [r11 + {r9}]",
    "    mov r10, [r11 + {r10}]",
    "    mov rsp, [r11 + {rsp}]",
    "    mov r11, [r11 + {eflags}]",
    "    jmp rcx",
    ".popsection",
    ".pushsection .rr.page, \"ax\"",
    // The program's call, with its slot in r12. From `returned` up to `stored`, rax is the result.
    ".globl rr_record_call, rr_record_returned, rr_record_stored",
    "rr_record_call:",
    "    syscall",
    "rr_record_returned:",
    "    mov [r12 + {result}], rax",
    "    mov dword ptr [r12 + {phase}], {returned}",
    "rr_record_stored:",
    "    ret",
    ".popsection",
    record = sym record,
    space = const SPACE_SLOT.0,
    phase = const ThreadSlot::PHASE_OFFSET,
    result = const offset_of!(ThreadSlot, result),
    stack_top = const ThreadSlot::STACK_TOP_OFFSET,
    fresh = const Phase::Fresh as u32,
    returned = const Phase::Returned as u32,
    rip = const offset_of!(Registers, rip),
    rsp = const offset_of!(Registers, rsp),
    rax = const offset_of!(Registers, rax),
    rbx = const offset_of!(Registers, rbx),
    rdx = const offset_of!(Registers, rdx),
    rsi = const offset_of!(Registers, rsi),
    rdi = const offset_of!(Registers, rdi),
    rbp = const offset_of!(Registers, rbp),
    r8 = const offset_of!(Registers, r8),
    r9 = const offset_of!(Registers, r9),
    r10 = const offset_of!(Registers, r10),
    r12 = const offset_of!(Registers, r12),
    r13 = const offset_of!(Registers, r13),
    r14 = const offset_of!(Registers, r14),
    r15 = const offset_of!(Registers, r15),
    eflags = const offset_of!(Registers, eflags),
);

extern "C" fn record(thread: &ThreadSlot) -> bool {
    // SAFETY: the supervisor maps the arena before it lets a process run.
    let arena = unsafe { Arena::mapped() };
    let is_recorded = dispatch::record(arena, thread);
    if is_recorded {
        arena.space().laps.begin_stretch();
    } else {
        thread.has_declined.store(true, Relaxed);
    }
    is_recorded
}

/// The memory of the process that `rrpage` runs in. An access never fails: it faults, and the
/// supervisor takes the call over.
pub(super) struct ProgramMemory;

impl ProgramMemory {
    #[inline]
    pub fn bytes(span: Span) -> &'static [u8] {
        if span.start.is_null() {
            return &[];
        }
        // SAFETY: the baton keeps other threads off these bytes, and a fault never returns here.
        unsafe { slice::from_raw_parts(span.start.0 as *const u8, span.length as usize) }
    }

    /// A word that the kernel may change at any moment.
    #[inline]
    pub fn word(at: Addr) -> &'static AtomicU32 {
        // SAFETY: the address is aligned and not null, and a fault never returns here.
        unsafe { &*((at.0 & !3).max(4) as *const AtomicU32) }
    }

    #[inline]
    fn transfer(to: u64, from: u64, length: usize) -> Result<(), Fault> {
        if length != 0 && (to == 0 || from == 0) {
            return Err(Fault);
        }
        // SAFETY: each side is a buffer of `rrpage`'s own or one that the program gave its syscall;
        // a fault never returns here.
        unsafe { ptr::copy(from as *const u8, to as *mut u8, length) };
        Ok(())
    }
}

impl Memory for ProgramMemory {
    #[inline]
    fn read(&mut self, at: Addr, into: &mut [u8]) -> Result<(), Fault> {
        Self::transfer(into.as_mut_ptr() as u64, at.0, into.len())
    }

    #[inline]
    fn write(&mut self, at: Addr, bytes: &[u8]) -> Result<(), Fault> {
        Self::transfer(at.0, bytes.as_ptr() as u64, bytes.len())
    }

    #[inline]
    fn copy(&mut self, to: Addr, from: Addr, length: u64) -> Result<(), Fault> {
        Self::transfer(to.0, from.0, length as usize)
    }
}

pub(super) mod kernel {
    use core::arch::asm;
    use core::mem::MaybeUninit;
    use core::sync::atomic::AtomicU32;

    use linux_raw_sys::general as linux;
    use trace_format::Addr;
    use trace_format::syscalls::Args;

    use crate::gate::syscall;
    use crate::record::ThreadSlot;

    /// Makes the program's own call, and moves its thread to [`super::Phase::Returned`].
    #[inline]
    pub fn program_call(thread: &ThreadSlot, number: u32, args: Args) -> i64 {
        let result;
        // SAFETY: the kernel writes only what the program asked for, or the thread's scratch space;
        // `rr_record_call` writes two atomic fields of the slot and clobbers what is listed.
        unsafe {
            asm!(
                "call rr_record_call",
                inlateout("rax") i64::from(number) => result,
                in("rdi") args[0], in("rsi") args[1],
                // The supervisor shortens a timeout in these when it restarts the call.
                inout("rdx") args[2] => _, inout("r10") args[3] => _, inout("r8") args[4] => _,
                in("r9") args[5],
                in("r12") thread,
                lateout("rcx") _, lateout("r11") _,
            );
        }
        result
    }

    #[derive(Clone, Copy)]
    pub struct File {
        pub device: u64,
        pub inode: u64,
        /// It looks like a `/proc/PID/mem`.
        pub may_be_memory: bool,
    }

    pub fn identify(fd: u32) -> Option<File> {
        stat(linux::__NR_fstat, |buffer| [fd.into(), buffer, 0, 0, 0, 0])
    }

    pub fn identify_path(directory: u64, path: Addr) -> Option<File> {
        stat(linux::__NR_newfstatat, |buffer| [directory, path.0, buffer, 0, 0, 0])
    }

    fn stat(number: u32, args: impl FnOnce(u64) -> Args) -> Option<File> {
        let mut status = MaybeUninit::<linux::stat>::uninit();
        // SAFETY: both callers' syscalls write one `stat` to the buffer, all of it if they succeed.
        let status = unsafe {
            (syscall(number, args(status.as_mut_ptr() as u64)) == 0)
                .then(|| status.assume_init_ref())?
        };
        let may_be_memory = (status.st_mode, status.st_size, status.st_blksize)
            == (linux::S_IFREG | 0o600, 0, 1024);
        Some(File { device: status.st_dev, inode: status.st_ino, may_be_memory })
    }

    /// Whether the kernel accepts the program's `MADV_FREE`.
    pub fn free_lazily(args: &Args) -> bool {
        // SAFETY: the program has given this memory up.
        unsafe { syscall(linux::__NR_madvise, *args) == 0 }
    }

    pub fn would_block(fd: u32, events: u32) -> bool {
        let mut poll = linux::pollfd { fd: fd as i32, events: events as i16, revents: 0 };
        // SAFETY: `poll` writes within the one entry that it is given.
        let ready = unsafe { syscall(linux::__NR_poll, [&raw mut poll as u64, 1, 0, 0, 0, 0]) };
        ready == 0 && blocks(fd)
    }

    pub fn blocks(fd: u32) -> bool {
        let args = [fd.into(), linux::F_GETFL.into(), 0, 0, 0, 0];
        // SAFETY: `F_GETFL` writes nothing.
        let flags = unsafe { syscall(linux::__NR_fcntl, args) };
        flags & i64::from(linux::O_NONBLOCK) == 0
    }

    pub fn sleep(word: &AtomicU32, while_value: u32) {
        futex(word, linux::FUTEX_WAIT, while_value);
    }

    pub fn wake(word: &AtomicU32) {
        futex(word, linux::FUTEX_WAKE, 1);
    }

    fn futex(word: &AtomicU32, operation: u32, value: u32) {
        let args = [word.as_ptr() as u64, operation.into(), value.into(), 0, 0, 0];
        // SAFETY: waiting and waking write no memory.
        unsafe { syscall(linux::__NR_futex, args) };
    }

    /// The monotonic clock, in nanoseconds.
    pub fn now() -> u64 {
        let mut time = [0u64; 2];
        let args = [linux::CLOCK_MONOTONIC.into(), &raw mut time as u64, 0, 0, 0, 0];
        // SAFETY: the kernel writes one `timespec`, which is two words.
        unsafe { syscall(linux::__NR_clock_gettime, args) };
        time[0] * 1_000_000_000 + time[1]
    }

    pub fn yield_processor() {
        // SAFETY: it takes no arguments.
        unsafe { syscall(linux::__NR_sched_yield, [0; 6]) };
    }
}
