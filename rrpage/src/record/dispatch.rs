//! Gives each of the commonest calls a copy of the fast path, in which its row is a constant.

use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::{
    __NR_clock_gettime, __NR_gettimeofday, __NR_io_getevents, __NR_read, __NR_sendto, __NR_write,
};

use super::fast_path::record_call;
use super::{Arena, ThreadSlot, aio};

/// Records the call in `thread.saved`, or returns false if it is to take the slow path.
#[inline]
#[allow(non_upper_case_globals, reason = "they are the kernel's names")]
pub(super) fn record(arena: &Arena, thread: &ThreadSlot) -> bool {
    match thread.saved.lend(|saved| saved.rax as u32) {
        _ if thread.declines.load(Relaxed) => false,
        __NR_read => record_known::<__NR_read>(arena, thread),
        __NR_write => record_known::<__NR_write>(arena, thread),
        __NR_sendto => record_known::<__NR_sendto>(arena, thread),
        __NR_clock_gettime => record_known::<__NR_clock_gettime>(arena, thread),
        __NR_gettimeofday => record_known::<__NR_gettimeofday>(arena, thread),
        __NR_io_getevents => aio::get_events(arena, thread),
        number => record_any(arena, thread, number),
    }
}

#[inline(never)]
fn record_known<const NUMBER: u32>(arena: &Arena, thread: &ThreadSlot) -> bool {
    record_call(arena, thread, NUMBER)
}

#[inline(never)]
fn record_any(arena: &Arena, thread: &ThreadSlot, number: u32) -> bool {
    record_call(arena, thread, number)
}
