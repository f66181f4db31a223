//! Which calls the fast path takes. Deciding has no effect that needs undoing, but for the output
//! lock, which the supervisor releases whenever it takes a call over.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::fence;

use linux_raw_sys::general::{
    __NR_open, __NR_openat, AT_FDCWD, MADV_DONTFORK, MADV_DONTNEED, MADV_FREE, MAP_FIXED,
    MAP_GROWSDOWN, MREMAP_FIXED, MREMAP_MAYMOVE, PROT_EXEC, PROT_GROWSDOWN, SIGALRM, SIGPROF,
    SIGSEGV, SIGSYS, SIGVTALRM,
};
use trace_format::syscalls::{
    Args, DescriptorCall, FileCall, FileChange, Handler, MemoryCall, SignalCall,
};
use trace_format::{Addr, Span, Stream};

use super::entry::{ProgramMemory, kernel};
use super::memory_change::{kernel_advice, maps_private_zeros};
use super::{Arena, Class, ThreadSlot};
use crate::layout::RESERVED;

/// The signals that the recorder's own traps raise. The supervisor follows their actions.
pub const TRAP_SIGNALS: [u32; 2] = [SIGSEGV, SIGSYS];
/// The signals of the interval timers. The supervisor must see one arrive before its handler goes.
pub const TICK_SIGNALS: [u32; 3] = [SIGALRM, SIGVTALRM, SIGPROF];

/// Where the kernel lists the CPUs that are online.
pub const ONLINE_CPUS: &[u8; 31] = b"/sys/devices/system/cpu/online\0";

/// The position of the path among the arguments, if the call opens one.
#[inline(always)]
#[allow(non_upper_case_globals, reason = "they are the kernel's names")]
pub fn opened_path(number: u32) -> Option<usize> {
    match number {
        __NR_open => Some(0),
        __NR_openat => Some(1),
        _ => None,
    }
}

/// Whether a call opens the list of CPUs, and the supervisor is to answer for that.
#[inline(always)]
pub(super) fn opens_shown_cores(arena: &Arena, number: u32, args: &Args) -> bool {
    opened_path(number).filter(|_| arena.shows_cores.load(Relaxed)).is_some_and(|position| {
        // A byte at a time, since a shorter path may end at the edge of its mapping.
        let byte_at =
            |offset| Span { start: Addr(args[position % args.len()]) + offset, length: 1 };
        (0..)
            .zip(ONLINE_CPUS)
            .all(|(at, byte)| ProgramMemory::bytes(byte_at(at)).first() == Some(byte))
    })
}

/// Whether the fast path takes such a call, given ordinary descriptors.
#[inline(always)]
pub fn has_fast_path(handler: Handler, args: &Args) -> bool {
    match handler {
        Handler::Plain | Handler::Wake | Handler::Wait4 | Handler::File(_) => true,
        Handler::EnterRing | Handler::SubmitAio | Handler::ReapAio => true,
        Handler::Descriptor(call) => {
            !matches!(call, DescriptorCall::CloseRange | DescriptorCall::Unshare)
        }
        Handler::Memory(call) => !reaches_reserved(call, args) && is_simple(call, args),
        Handler::Signal(SignalCall::Sigaction) => {
            let signal = args[0] as u32;
            !(TICK_SIGNALS.contains(&signal) || TRAP_SIGNALS.contains(&signal)) || args[1] == 0
        }
        Handler::Signal(SignalCall::Sigprocmask) => true,
        // Such a timer may send any signal, so it is the timer that the supervisor follows.
        Handler::Signal(SignalCall::SetTimer(setting)) => !setting.is_of_posix_timer(),
        Handler::Slow(_) => false,
    }
}

/// Whether the arguments and the result say all that an address-space call does.
#[inline(always)]
fn is_simple(call: MemoryCall, args: &Args) -> bool {
    match call {
        MemoryCall::Munmap | MemoryCall::Brk => true,
        MemoryCall::Mmap => maps_private_zeros(args) && args[3] as u32 & MAP_GROWSDOWN == 0,
        MemoryCall::Mprotect => args[2] as u32 & PROT_GROWSDOWN == 0,
        MemoryCall::Madvise => {
            matches!(kernel_advice(args[2]) as u32, MADV_DONTNEED | MADV_DONTFORK)
        }
        MemoryCall::Mremap => args[1] != 0 && args[3] & !u64::from(MREMAP_MAYMOVE) == 0,
    }
}

/// Whether an address-space call names memory that is Backspin's own.
#[inline(always)]
pub fn reaches_reserved(call: MemoryCall, args: &Args) -> bool {
    let reaches = |start, length| RESERVED.overlaps(Span { start: Addr(start), length });
    match call {
        MemoryCall::Munmap | MemoryCall::Mprotect | MemoryCall::Madvise => {
            reaches(args[0], args[1])
        }
        MemoryCall::Mmap => args[3] as u32 & MAP_FIXED != 0 && reaches(args[0], args[1]),
        MemoryCall::Mremap => {
            let is_fixed = args[3] as u32 & MREMAP_FIXED != 0;
            reaches(args[0], args[1].max(1)) || (is_fixed && reaches(args[4], args[2]))
        }
        MemoryCall::Brk => false,
    }
}

pub(super) enum Admitted {
    Ordinary,
    /// The thread now holds this stream's lock.
    Output(Stream),
}

#[inline(always)]
pub(super) fn admit(
    arena: &Arena,
    thread: &ThreadSlot,
    handler: Handler,
    args: &Args,
) -> Option<Admitted> {
    if !has_fast_path(handler, args) {
        return None;
    }
    let descriptors = arena.descriptors_of(thread);
    let argument = |position: u8| args[usize::from(position) % args.len()];
    let is_output =
        |position| matches!(descriptors.class(argument(position) as u32), Class::Output(_));
    let is_watched = |file: Option<kernel::File>| {
        file.is_some_and(|file| {
            file.may_be_memory || arena.watched.may_contain(file.device, file.inode)
        })
    };
    let unmaps_view = |length| arena.space().views.overlaps(Span { start: Addr(args[0]), length });
    if matches!(handler, Handler::File(_)) {
        // The supervisor watches a file and then looks for calls under way. This is the other half.
        fence(SeqCst);
    }
    let ordinary = match handler {
        Handler::Memory(call)
            if call != MemoryCall::Brk
                && args[0] != 0
                && arena.space().patched.overlaps(Span::pages(Addr(args[0]), args[1])) =>
        {
            false
        }
        Handler::Memory(MemoryCall::Munmap | MemoryCall::Mremap) if unmaps_view(args[1]) => false,
        Handler::Memory(MemoryCall::Mmap)
            if args[3] as u32 & MAP_FIXED != 0 && unmaps_view(args[1]) =>
        {
            false
        }
        Handler::Memory(MemoryCall::Brk) => {
            let program_break = arena.space().program_break.load(Relaxed);
            args[0] == 0 || args[0] >= program_break || !unmaps_view(program_break - args[0])
        }
        Handler::File(FileCall::Change { fd, change }) => {
            let fd = argument(fd) as u32;
            match descriptors.class(fd) {
                Class::Plain => true,
                Class::Output(stream) => {
                    let from_memory = matches!(change, FileChange::Write | FileChange::WriteAt(_));
                    let locked =
                        from_memory && arena.output_lock(stream).try_lock(thread.group(), thread);
                    return locked.then_some(Admitted::Output(stream));
                }
                Class::Unknown => {
                    let file = kernel::identify(fd);
                    if file.is_some() && !is_watched(file) {
                        descriptors.set(fd, Class::Plain);
                    }
                    // The file may have been mapped while it was being marked.
                    if is_watched(file) {
                        descriptors.invalidate(fd);
                        return None;
                    }
                    true
                }
            }
        }
        Handler::File(FileCall::Resize { directory, path }) => {
            let directory = directory.map_or(AT_FDCWD as u64, argument);
            !thread.allowed.needs_verdict(linux_raw_sys::general::__NR_newfstatat)
                && !is_watched(kernel::identify_path(directory, Addr(argument(path))))
        }
        Handler::Memory(MemoryCall::Mmap | MemoryCall::Mprotect) => {
            args[2] as u32 & PROT_EXEC == 0 || arena.space().generates_code.load(Relaxed)
        }
        Handler::Memory(MemoryCall::Madvise) => match args[2] as u32 {
            MADV_DONTFORK => arena.space().has_fork_advice.load(Relaxed),
            advice => advice != MADV_FREE || kernel::free_lazily(args),
        },
        Handler::Memory(MemoryCall::Mremap) if arena.space().may_be_split.load(Relaxed) => false,
        Handler::Memory(MemoryCall::Munmap | MemoryCall::Mremap) => {
            args[0].saturating_add(args[1]) <= arena.space().stack_floor.load(Relaxed)
        }
        Handler::Descriptor(call) => {
            !(is_output(0) || matches!(call, DescriptorCall::DuplicateOnto) && is_output(1))
        }
        Handler::Plain
        | Handler::Wake
        | Handler::Wait4
        | Handler::EnterRing
        | Handler::SubmitAio
        | Handler::ReapAio
        | Handler::Signal(_) => true,
        Handler::Slow(_) => false,
    };
    ordinary.then_some(Admitted::Ordinary)
}
