//! Clocks, sleeps and timers.

use super::vocabulary::*;

const TIMER: Param = out(size_of::<kernel::itimerspec>());
const TIMEX: Param = edit(208);

#[rustfmt::skip]
pub const ROWS: &[Syscall] = &[
    instant(clock_gettime, &[Int, TIME]),
    instant(clock_getres, &[Int, TIME]),
    instant(gettimeofday, &[TIME, out(size_of::<kernel::timezone>())]),
    instant(time, &[LONG]),
    instant(clock_settime, &[Int, Pointer]),
    instant(settimeofday, &[Pointer, Pointer]),
    instant(adjtimex, &[TIMEX]),
    instant(clock_adjtime, &[Int, TIMEX]),

    blocking(nanosleep, &[Pointer, edit(16)]),
    blocking(clock_nanosleep, &[Int, Flags, Pointer, edit(16)]),

    instant(alarm, &[Unsigned]).signal(SignalCall::SetTimer(TimerSetting::Seconds(0))),
    instant(getitimer, &[Int, TIMER]),
    instant(setitimer, &[Int, Pointer, TIMER]).signal(SignalCall::SetTimer(TimerSetting::Pointer(1))),
    instant(timer_create, &[Int, Pointer, edit(4)]),
    instant(timer_settime, &[Int, Flags, Pointer, TIMER]).signal(SignalCall::SetTimer(TimerSetting::Pointer(2))),
    instant(timer_gettime, &[Int, TIMER]),
    instant(timer_getoverrun, &[Int]),
    instant(timer_delete, &[Int]).signal(SignalCall::SetTimer(TimerSetting::Never)),
    instant(timerfd_create, &[Int, Flags]),
    instant(timerfd_settime, &[Fd, Flags, Pointer, TIMER]),
    instant(timerfd_gettime, &[Fd, TIMER]),
];
