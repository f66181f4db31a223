//! What the simple address-space calls do, as events. Both paths use this.

use linux_raw_sys::errno::ENOMEM;
use linux_raw_sys::general::{
    MADV_DONTNEED, MADV_DONTNEED_LOCKED, MADV_FREE, MADV_GUARD_INSTALL, MADV_GUARD_REMOVE,
    MADV_REMOVE, MAP_ANONYMOUS, MAP_HUGETLB, MAP_PRIVATE, MAP_TYPE, PROT_EXEC, PROT_READ,
    PROT_WRITE,
};
use trace_format::syscalls::{Args, MemoryCall};
use trace_format::{Addr, Backing, Event, Span};

/// The advice to give the kernel in place of the program's. `MADV_FREE` lets the kernel drop pages
/// at a time of its choosing, and at once is such a time.
pub fn kernel_advice(advice: u64) -> u64 {
    if advice as u32 == MADV_FREE { MADV_DONTNEED.into() } else { advice }
}

/// Whether an `mmap` asks for ordinary pages of private zeros.
pub fn maps_private_zeros(args: &Args) -> bool {
    args[3] as u32 & (MAP_TYPE | MAP_ANONYMOUS | MAP_HUGETLB) == MAP_PRIVATE | MAP_ANONYMOUS
}

/// The change that a finished call made, unless it mapped or moved an object.
#[inline(always)]
pub fn memory_change(
    call: MemoryCall,
    args: &Args,
    result: i64,
    break_before: Addr,
) -> Option<Event<'static>> {
    let range = Span::pages(Addr(args[0]), args[1]);
    let protection = args[2] as u32 & (PROT_READ | PROT_WRITE | PROT_EXEC);
    let zeros = |range, protection| Event::Map { range, protection, backing: Backing::Zeros };
    match call {
        MemoryCall::Mmap if result >= 0 && maps_private_zeros(args) => {
            Some(zeros(Span::pages(Addr(result as u64), args[1]), protection))
        }
        MemoryCall::Munmap if result == 0 => Some(Event::Unmap(range)),
        MemoryCall::Mprotect if result == 0 && range.length != 0 => {
            Some(Event::Protect { range, protection })
        }
        // With ENOMEM, the kernel has still advised the parts that are mapped.
        MemoryCall::Madvise
            if (result == 0 || result == -i64::from(ENOMEM)) && range.length != 0 =>
        {
            let advice = match args[2] as u32 {
                MADV_DONTNEED | MADV_DONTNEED_LOCKED | MADV_FREE => MADV_DONTNEED,
                advice @ (MADV_REMOVE | MADV_GUARD_INSTALL | MADV_GUARD_REMOVE) => advice,
                _ => return None,
            };
            Some(Event::Advise { range, advice })
        }
        MemoryCall::Brk => {
            let (old, new) = (break_before.page_up(), Addr(result as u64).page_up());
            match new.cmp(&old) {
                core::cmp::Ordering::Greater => {
                    Some(zeros(Span::between(old, new), PROT_READ | PROT_WRITE))
                }
                core::cmp::Ordering::Less => Some(Event::Unmap(Span::between(new, old))),
                core::cmp::Ordering::Equal => None,
            }
        }
        MemoryCall::Mmap
        | MemoryCall::Munmap
        | MemoryCall::Mprotect
        | MemoryCall::Mremap
        | MemoryCall::Madvise => None,
    }
}

/// The events for an `mremap`, apart from what it does to objects.
#[inline(always)]
pub fn move_events(
    from: Span,
    to: Span,
    keep_source: bool,
) -> impl Iterator<Item = Event<'static>> {
    // In replay, a stack's room to grow may lie there.
    let grown = Some(Span::between(from.end(), to.end()))
        .filter(|it| from.start == to.start && it.length != 0);
    grown.map(Event::Unmap).into_iter().chain([Event::Remap { from, to, keep_source }])
}
