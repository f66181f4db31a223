//! The one way of undoing an `EINTR` that only tracing has caused.
//!
//! Natively an ignored signal is dropped as it is sent. A traced thread is woken for it, as it is
//! for the recorder's interrupts. The kernel restarts most calls by itself afterwards, but some,
//! such as `epoll_wait`, fail with `EINTR`. Their result is changed to the kernel's own code for
//! "restart unless a handler runs". The kernel then decides, so a signal that the program does
//! handle still interrupts the call. A wait that starts again gets only the rest of its time.

use std::io;
use std::time::Duration;

use linux_raw_sys::errno::EINTR;
use linux_raw_sys::general::{
    __NR_clock_nanosleep, __NR_close, __NR_nanosleep, __NR_restart_syscall,
};
use rustix::time::{ClockId, clock_gettime};
use trace_format::syscalls::Timeout;
use trace_format::{Addr, Registers};
use zerocopy::IntoBytes;

use super::made::{Call, is_in_syscall};
use crate::record::failure::refusable;
use crate::tracee::{Stop, Task};

pub const ERESTARTSYS: i64 = -512;
pub const ERESTARTNOINTR: i64 = -513;
pub const ERESTARTNOHAND: i64 = -514;
/// The call goes on as `restart_syscall`, from what the kernel has kept of it.
pub const ERESTART_RESTARTBLOCK: i64 = -516;
/// The results with which the kernel asks itself to restart a call once signals are dealt with.
pub const RESTART_CODES: [i64; 4] =
    [ERESTARTSYS, ERESTARTNOINTR, ERESTARTNOHAND, ERESTART_RESTARTBLOCK];

/// Whether the kernel is going to restart the call, unless a handler runs.
pub fn is_due(registers: &Registers) -> bool {
    is_in_syscall(registers) && RESTART_CODES.contains(&(registers.rax as i64))
}

/// For a thread whose restart is brought back after it has made other calls. What `restart_syscall` would
/// go on from may lie in scratch space that they have used, so the call is made anew, or else fails.
pub fn start_afresh(registers: &mut Registers) {
    if is_in_syscall(registers) && registers.rax as i64 == ERESTART_RESTARTBLOCK {
        let is_known = registers.orig_rax as u32 != __NR_restart_syscall;
        registers.rax = if is_known { ERESTARTNOHAND } else { -i64::from(EINTR) } as u64;
    }
}

/// Whether a call has failed with an `EINTR` that could be undone.
pub fn has_eintr(registers: &Registers) -> bool {
    // An interrupted `close` has closed the descriptor all the same, and `restart_syscall` fails
    // only once a handler has run.
    is_in_syscall(registers)
        && ![__NR_close, __NR_restart_syscall].contains(&(registers.orig_rax as u32))
        && registers.rax as i64 == -i64::from(EINTR)
}

/// Changes `registers`, which the caller then gives to the task, and says whether it has.
pub fn undo_eintr(task: Task, stop: Stop, registers: &mut Registers) -> io::Result<bool> {
    if !has_eintr(registers) {
        return Ok(false);
    }
    registers.rax = ERESTARTNOHAND as u64;
    // The kernel restarts a call only on its way through signal handling.
    if !matches!(stop, Stop::Signal(_) | Stop::Interrupted | Stop::GroupStop(_)) {
        task.interrupt()?;
    }
    Ok(true)
}

/// The time on the clock by which `rrpage` too notes when a wait begins, in nanoseconds.
pub fn now() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// The argument that has to be shortened if a call is made again from its start.
pub fn timeout_of(call: &Call) -> Option<Timeout> {
    /// The real-time, the monotonic and the boot-time clock, on which an interval takes as long.
    const STEADY_CLOCKS: [u32; 3] = [0, 1, 7];
    let [clock, flags, ..] = call.args.map(|argument| argument as u32);
    if call.number == __NR_clock_nanosleep && flags == 0 && STEADY_CLOCKS.contains(&clock) {
        return Some(Timeout::Timespec(2));
    }
    call.row.timeout(&call.args).or((call.number == __NR_nanosleep).then_some(Timeout::Timespec(0)))
}

/// Takes the time since `began` off the timeout that the kernel gets. `spare` has room for five words.
pub fn shorten_timeout(task: Task, call: &mut Call, began: u64, spare: Addr) -> io::Result<()> {
    let waited = Duration::from_nanos(now().saturating_sub(began));
    let (position, argument) = match timeout_of(call) {
        None => return Ok(()),
        Some(Timeout::Milliseconds(position)) => {
            let whole = u64::from(call.argument(position) as u32);
            (position, whole.saturating_sub(waited.as_millis() as u64))
        }
        Some(timeout @ (Timeout::Timespec(position) | Timeout::Indirect(position))) => {
            let mut words = [0, 0, call.argument(position)];
            let is_indirect = matches!(timeout, Timeout::Indirect(_));
            if is_indirect {
                words = refusable(task.read_value(Addr(words[2])))?.unwrap_or_default();
            }
            let whole = task.read_value::<[u64; 2]>(Addr(words[2]));
            let Ok([seconds, nanoseconds]) = refusable(whole)? else { return Ok(()) };
            let whole =
                Duration::from_secs(seconds).saturating_add(Duration::from_nanos(nanoseconds));
            let left = whole.saturating_sub(waited);
            let copy = [left.as_secs(), left.subsec_nanos().into(), words[0], words[1], spare.0];
            task.write(spare, copy.as_bytes())?;
            (position, if is_indirect { spare.0 + 16 } else { spare.0 })
        }
    };
    call.kernel_args[usize::from(position)] = argument;
    Ok(())
}
