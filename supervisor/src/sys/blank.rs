//! What a freshly forked child does to become a process with no program in it.

use std::arch::asm;
use std::{io, ptr};

use linux_raw_sys::prctl::{PR_SET_TSC, PR_TSC_SIGSEGV};
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect};
use syscalls::{Sysno, syscall};
use trace_format::Span;

use super::checked;

/// Maps zeroed memory at `span`, which must be free.
pub fn map_data(span: Span) -> io::Result<()> {
    let flags = MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE | MapFlags::NORESERVE;
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: `FIXED_NOREPLACE` leaves every existing mapping alone.
    unsafe { mmap_anonymous(span.start.0 as _, span.length as usize, access, flags) }?;
    Ok(())
}

/// Maps a copy of `code` at `span`, which must be free.
pub fn map_code(span: Span, code: &[u8]) -> io::Result<()> {
    assert!(code.len() as u64 <= span.length);
    map_data(span)?;
    // SAFETY: the mapping is new, large enough, and known to nothing else.
    unsafe {
        ptr::copy_nonoverlapping(code.as_ptr(), span.start.0 as _, code.len());
        let access = MprotectFlags::READ | MprotectFlags::EXEC;
        Ok(mprotect(span.start.0 as _, span.length as usize, access)?)
    }
}

/// Closes every descriptor but 0. Only for a child of `process::fork`, which uses none again.
pub fn close_all_but_stdin(limit: u32) {
    if close_from(1).is_err() {
        for descriptor in 1..limit {
            // SAFETY: the child never returns to the owners of these descriptors.
            let _ = unsafe { syscall!(Sysno::close, descriptor) };
        }
    }
}

/// The same from `first` on. It fails before Linux 5.9.
pub fn close_from(first: u32) -> io::Result<()> {
    // SAFETY: the child never returns to the owners of these descriptors.
    checked(unsafe { syscall!(Sysno::close_range, first, u32::MAX, 0) }).map(drop)
}

pub fn make_rdtsc_fault() -> io::Result<()> {
    // SAFETY: it takes no pointer.
    checked(unsafe { syscall!(Sysno::prctl, PR_SET_TSC, PR_TSC_SIGSEGV) }).map(drop)
}

/// Stops the kernel from writing to the area that glibc registered, which is about to be unmapped.
pub fn unregister_rseq() {
    const UNREGISTER: u32 = 1;
    const SIGNATURE: u32 = 0x5305_3053;
    let (offset, thread): (*const isize, *const u8);
    // SAFETY: it reads an address from the GOT, and the thread pointer, which points to itself.
    // The reference is weak since glibc before 2.35 has neither the symbol nor the area.
    unsafe {
        asm!(
            ".weak __rseq_offset",
            "mov {}, [rip + __rseq_offset@GOTPCREL]",
            "mov {}, fs:[0]",
            out(reg) offset,
            out(reg) thread,
        );
    }
    // SAFETY: where it exists, the symbol is a constant of this type.
    let Some(offset) = (unsafe { offset.as_ref() }) else { return };
    let area = thread.wrapping_offset(*offset);
    // The kernel wants the registered length, which glibc does not publish.
    let _ = (32..=256).find(|length| {
        // SAFETY: the kernel writes only to the registered area, which is there for that.
        unsafe { syscall!(Sysno::rseq, area, *length, UNREGISTER, SIGNATURE) }.is_ok()
    });
}
