//! A call that an attach or a detach has interrupted.
//!
//! The kernel goes on with an interrupted `poll`, `nanosleep` or `futex` from notes of its own, which
//! have the exact deadline but also the addresses of the outputs. Those addresses change when a
//! recording begins or ends, so a call that has outputs is made afresh, for the rest of its time.

use std::time::Duration;

use linux_raw_sys::general::{
    __NR_clock_nanosleep, __NR_futex, __NR_nanosleep, __NR_poll, __NR_restart_syscall,
    FUTEX_CLOCK_REALTIME, FUTEX_PRIVATE_FLAG, FUTEX_WAIT, FUTEX_WAIT_BITSET, MAX_CLOCKS,
};
use trace_format::syscalls::Timeout;
use trace_format::{Addr, Registers};

use super::made::{Call, is_in_syscall};
use super::restart::{self, ERESTART_RESTARTBLOCK, ERESTARTNOHAND};
use crate::tracee::Task;

/// The call that a thread with these registers is on its way out of.
pub fn call_of(task: Task, registers: &Registers) -> Option<Call> {
    // Only the `syscall` instruction leaves the return address in `rcx`.
    if !is_in_syscall(registers) || registers.rcx != registers.rip {
        return None;
    }
    let number = original_number(task, registers.orig_rax as u32, registers.syscall_args());
    Some(Call::new(number, &Registers { rax: number.into(), ..*registers }))
}

/// The kernel does not say which call a `restart_syscall` goes on with, but the arguments are still there.
pub fn original_number(
    task: Task,
    number: u32,
    [first, second, third, fourth, ..]: [u64; 6],
) -> u32 {
    let is_time = |address| interval_at(task, address).is_some();
    let operation = second as u32 & !(FUTEX_PRIVATE_FLAG | FUTEX_CLOCK_REALTIME);
    if number != __NR_restart_syscall {
        number
    } else if (first as i32) < MAX_CLOCKS as i32
        && first >> 32 == 0
        && second as u32 == 0
        && is_time(third)
    {
        __NR_clock_nanosleep
    } else if [FUTEX_WAIT, FUTEX_WAIT_BITSET].contains(&operation) && first != 0 && is_time(fourth)
    {
        // It may be a `nanosleep` with no output. Either way the kernel's own notes will do.
        __NR_futex
    } else if is_time(first) && (second == 0 || is_time(second)) {
        __NR_nanosleep
    } else if second as u32 <= 1 << 20 && third as u32 != 0 {
        __NR_poll
    } else {
        number
    }
}

/// Has the kernel make a call again from its start, if it would otherwise write to the places that it
/// has noted. `began` is when the call did, at the latest, and `stopped_at` when it was interrupted.
/// Returns the time from which the call's timeout now counts.
pub fn start_afresh(
    task: Task,
    call: &Call,
    registers: &mut Registers,
    [began, stopped_at]: [u64; 2],
) -> u64 {
    if registers.rax as i64 != ERESTART_RESTARTBLOCK {
        return began;
    }
    let began = match restart::timeout_of(call) {
        _ if call.number == __NR_poll => began,
        Some(Timeout::Timespec(at)) => {
            // A sleep has written what is left of it, perhaps over its argument.
            let [whole, left] = [at, at + 1].map(|at| interval_at(task, call.argument(at)));
            let Some((whole, left)) = whole.zip(left) else { return began };
            let by_kernel = stopped_at.saturating_sub(whole.saturating_sub(left).as_nanos() as u64);
            if call.argument(at) == call.argument(at + 1) {
                by_kernel
            } else {
                by_kernel.min(began)
            }
        }
        _ => return began,
    };
    (registers.rax, registers.orig_rax) = (ERESTARTNOHAND as u64, call.number.into());
    began
}

fn interval_at(task: Task, address: u64) -> Option<Duration> {
    let [seconds, nanoseconds]: [u64; 2] = task.read_value(Addr(address)).ok()?;
    (nanoseconds < 1_000_000_000 && seconds as i64 >= 0)
        .then(|| Duration::new(seconds, nanoseconds as u32))
}
