//! Answers the calls that read the clock with the kernel's own code in the vDSO, and so with no syscall.
//!
//! That code runs `rdtsc`, so only a thread that has no trap for it can do this. A thread that is stopped
//! there counts as being in `rrpage`, whose stack it is on.
#![allow(unsafe_code)]

use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::{
    __NR_clock_gettime, __NR_gettimeofday, __NR_time, CLOCK_REALTIME, CLOCK_REALTIME_COARSE,
};
use trace_format::Addr;
use trace_format::syscalls::{Args, Memory};
use zerocopy::IntoBytes;

use super::entry::ProgramMemory;
use super::{Arena, ThreadSlot};

/// The address of the kernel's `clock_gettime`. It fails where the kernel's would make a syscall.
#[derive(Clone, Copy)]
pub(super) struct Clock(u64);

impl Clock {
    /// Only for a call from the vDSO. Any other is a syscall natively too, and the vDSO may be gone.
    #[inline(always)]
    pub fn for_call(arena: &Arena, thread: &ThreadSlot, number: u32) -> Option<Self> {
        let [start, end, function] = &arena.space().vdso;
        let site = thread.saved.lend(|saved| saved.rip);
        ([__NR_clock_gettime, __NR_gettimeofday, __NR_time].contains(&number)
            && thread.may_read_time_stamp.load(Relaxed)
            && (start.load(Relaxed)..end.load(Relaxed)).contains(&site))
        .then(|| Self(function.load(Relaxed)))
    }

    /// Does the kernel's part in a call whose outputs go to scratch space, and gives the result.
    #[inline(always)]
    #[allow(non_upper_case_globals, reason = "they are the kernel's names")]
    pub fn answer(self, thread: &ThreadSlot, number: u32, args: &Args) -> Option<i64> {
        let give = |to, bytes: &[u8]| ProgramMemory.write(Addr(to), bytes).ok();
        let result = match (number, args[0], args[1]) {
            (__NR_clock_gettime, clock, to) => {
                give(to, self.read(clock as u32)?.as_bytes()).map(|()| 0)?
            }
            (__NR_gettimeofday, to, 0) => {
                let [seconds, nanoseconds] = self.read(CLOCK_REALTIME)?;
                give(to, [seconds, nanoseconds / 1000].as_bytes()).map(|()| 0)?
            }
            (__NR_time, 0, _) => self.read(CLOCK_REALTIME_COARSE)?[0] as i64,
            (__NR_time, to, _) => {
                let [seconds, _] = self.read(CLOCK_REALTIME_COARSE)?;
                give(to, seconds.as_bytes()).map(|()| seconds as i64)?
            }
            _ => return None,
        };
        thread.note_returned(result);
        Some(result)
    }

    #[inline(always)]
    fn read(self, clock: u32) -> Option<[u64; 2]> {
        let mut time = [0; 2];
        // SAFETY: the supervisor has put the address of such a function in the slot. The kernel
        // builds it with general registers only.
        let function: extern "C" fn(u32, &mut [u64; 2]) -> i32 =
            unsafe { core::mem::transmute(self.0) };
        (function(clock, &mut time) == 0).then_some(time)
    }
}
