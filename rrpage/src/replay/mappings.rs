//! The syscalls that rebuild an address space.
#![allow(unsafe_code)]

use linux_raw_sys::errno::{EBADF, EFAULT, ENOMEM};
use linux_raw_sys::general::{
    __NR_close, __NR_madvise, __NR_mmap, __NR_mprotect, __NR_mremap, __NR_munmap, __NR_recvmsg,
    MADV_POPULATE_WRITE, MAP_ANONYMOUS, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED,
    MREMAP_DONTUNMAP, MREMAP_FIXED, MREMAP_MAYMOVE, PROT_EXEC, PROT_READ, PROT_WRITE, iovec,
};
use linux_raw_sys::net::{MSG_DONTWAIT, cmsghdr, msghdr};
use trace_format::{Addr, Backing, Event, PAGE_SIZE, Span};

use super::shared::SOCKET;
use crate::gate::syscall;

const ACCESS: u32 = PROT_READ | PROT_WRITE | PROT_EXEC;

/// Applies an event that changes mappings, and gives the kernel's result. Other events give `None`.
///
/// # Safety
/// The event's ranges hold nothing that `rrpage` uses.
pub unsafe fn change(event: &Event) -> Option<i64> {
    let on = |number, range: Span, [a, b, c, d]: [u64; 4]| {
        // SAFETY: each call below changes only the event's ranges.
        unsafe { syscall(number, [range.start.0, range.length, a, b, c, d]) }
    };
    Some(match *event {
        Event::Map { range, protection, backing } => {
            let map = |flags: u32, descriptor: i32, offset| {
                let flags = flags | MAP_FIXED | MAP_NORESERVE;
                let rest = [(protection & ACCESS).into(), flags.into(), descriptor as u64, offset];
                on(__NR_mmap, range, rest)
            };
            match backing {
                Backing::Zeros => map(MAP_PRIVATE | MAP_ANONYMOUS, -1, 0),
                Backing::Private { offset, .. } => with_object(|fd| map(MAP_PRIVATE, fd, offset)),
                Backing::Shared { offset, .. } => with_object(|fd| map(MAP_SHARED, fd, offset)),
            }
        }
        Event::Unmap(range) => on(__NR_munmap, range, [0; 4]),
        Event::Protect { range, protection } => {
            on(__NR_mprotect, range, [(protection & ACCESS).into(), 0, 0, 0])
        }
        Event::Advise { range, advice: MADV_POPULATE_WRITE } => {
            // Stores do the same, and kernels before 5.14 lack the advice.
            for page in (range.start.0..range.end().0).step_by(PAGE_SIZE as usize) {
                let byte = page as *mut u8;
                // SAFETY: it is the program's memory, and keeps its value.
                unsafe { byte.write_volatile(byte.read_volatile()) };
            }
            0
        }
        Event::Advise { range, advice } => {
            match on(__NR_madvise, range, [advice.into(), 0, 0, 0]) {
                // The range has holes, and the advice was taken for the rest.
                result if result == -i64::from(ENOMEM) => 0,
                result => result,
            }
        }
        Event::Remap { from, to, keep_source } => {
            let moving = if from.start == to.start { 0 } else { MREMAP_MAYMOVE | MREMAP_FIXED };
            let flags = moving | if keep_source { MREMAP_DONTUNMAP } else { 0 };
            remap(from, to, &|from, to| {
                on(__NR_mremap, from, [to.length, flags.into(), to.start.0, 0])
            })
        }
        _ => return None,
    })
}

/// `mremap` takes one mapping at a time, and the kernel may keep apart here what it merged in the
/// recording. A range that it refuses is therefore done in halves.
fn remap(from: Span, to: Span, mremap: &impl Fn(Span, Span) -> i64) -> i64 {
    let (result, half) = (mremap(from, to), Addr(from.length.min(to.length) / 2).page_down().0);
    if result != -i64::from(EFAULT) || half == 0 {
        return result;
    }
    let upper = |range: Span| Span::between(range.start + half, range.end());
    match remap(upper(from), upper(to), mremap) {
        failure @ ..0 => failure,
        _ => remap(Span { length: half, ..from }, Span { length: half, ..to }, mremap),
    }
}

/// Lends `map` the next descriptor that the supervisor sent.
fn with_object(map: impl FnOnce(i32) -> i64) -> i64 {
    #[repr(C)]
    struct Rights {
        header: cmsghdr,
        descriptor: i32,
    }
    let header = cmsghdr { cmsg_len: 0, cmsg_level: 0, cmsg_type: 0 };
    let mut rights = Rights { header, descriptor: -1 };
    let mut byte = 0u8;
    let mut data = iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 };
    let mut message = msghdr {
        msg_name: core::ptr::null_mut(),
        msg_namelen: 0,
        msg_iov: (&raw mut data).cast(),
        msg_iovlen: 1,
        msg_control: (&raw mut rights).cast(),
        msg_controllen: size_of::<Rights>(),
        msg_flags: 0,
    };
    let args = [SOCKET as u64, &raw mut message as u64, MSG_DONTWAIT.into(), 0, 0, 0];
    // SAFETY: the kernel writes only to `message`, `byte` and `rights`, within their sizes.
    let received = unsafe { syscall(__NR_recvmsg, args) };
    if received < 0 || rights.descriptor < 0 {
        return -i64::from(EBADF);
    }
    let result = map(rights.descriptor);
    // SAFETY: it touches no memory, and the descriptor is this function's own.
    unsafe { syscall(__NR_close, [rights.descriptor as u64, 0, 0, 0, 0, 0]) };
    result
}
