//! Runs a thread under the counting executor, which is also how points are reached.
//!
//! The executor runs the program's original instructions in place of detours.

use anyhow::{Result, bail};
use rrpage::layout::ENTRY;
use trace_format::{Addr, Event, Instruction, Registers, Span};

use super::address_space::AddressSpace;
use super::error::mismatch;
use super::host::KERNEL_SPACE;
use super::stops::Arrival;
use super::thread::ReplayedThread;
use crate::executor::{Executor, Outcome, Reason, Request};
use crate::points::{Search, SearchError};
use crate::rewrite::count_prefixes;

const SYSCALL_LENGTH: u64 = 2;

/// The address of the `cpuid` that `event` stands for, if the code there has no trap on it.
///
/// The recording's CPU then trapped the instruction by itself. This CPU may be unable to, and the
/// thread may not even have written the instruction yet, so the executor has to be shown a trap.
pub fn untrapped_cpuid(space: &AddressSpace, event: &Event) -> Option<Addr> {
    let Event::Instruction { kind: Instruction::Cpuid | Instruction::Other, address, .. } = *event
    else {
        return None;
    };
    let mut code = [0; 8];
    space.host_to_read().memory().peek(address, &mut code);
    (code.get(count_prefixes(&code)) != Some(&Instruction::CPUID_TRAP)).then_some(address)
}

/// Runs a thread as far as `request` and `search` allow. `next` is the trace's next event.
pub fn run(
    thread: &mut ReplayedThread,
    space: &mut AddressSpace,
    next: Option<&Event>,
    request: Request,
    search: Option<&mut Search>,
) -> Result<Outcome> {
    let cpuid = next.and_then(|event| untrapped_cpuid(space, event));
    thread.registers.rip = space.patches().origin(thread.registers.ip()).0;
    let (host, executor, patches) = space.parts()?;
    host.load(thread)?;
    let overlay = |address, bytes: &mut [u8]| {
        patches.hide_detours(address, bytes);
        cpuid.inspect(|cpuid| show_trap(*cpuid, address, bytes));
    };
    let forget_cpuid = |executor: &mut Executor| {
        cpuid.inspect(|&start| executor.invalidate(Span { start, length: 1 }));
    };
    forget_cpuid(executor);
    let request = Request { overlay: Some(&overlay), ..request };
    let (task, memory) = host.parts();
    let outcome = match search {
        Some(search) => search.run(executor, task, memory, request),
        None => executor.run(task, memory, request).map_err(SearchError::Io),
    };
    forget_cpuid(executor);
    host.save(thread)?;
    outcome.map_err(|error| match error {
        SearchError::NotFound(found) => {
            mismatch("the state in which the thread was interrupted", found)
        }
        SearchError::Io(error) => error.into(),
    })
}

/// Gives a thread whose run ended for `reason` the registers that it would have after a native run
/// to `stop`. The executor stops before a `syscall` instruction, and the kernel after it.
pub fn arrive(thread: &mut ReplayedThread, reason: Reason, stop: &Event) -> Result<Arrival> {
    match reason {
        Reason::Fault(signal) => Ok(Arrival::Fault(signal)),
        Reason::Syscall => {
            let Registers { rip, rcx, rax, .. } = &mut thread.registers;
            if *rip == ENTRY.0 {
                *rip = *rcx;
            } else if *rip < KERNEL_SPACE.0 {
                *rip += SYSCALL_LENGTH;
            } else if let Event::Enter(call) = stop {
                // In the vsyscall page the address, which is checked, says which call it is.
                *rax = call.number.into();
            }
            Ok(Arrival::Syscall)
        }
        _ => bail!("the executor stopped short of an event: {reason:?}"),
    }
}

/// Puts a trap over the `cpuid` at `place`, if it is among the bytes that were read at `start`.
fn show_trap(place: Addr, start: Addr, bytes: &mut [u8]) {
    let offset = place.0.wrapping_sub(start.0) as usize;
    let offset = offset.saturating_add(bytes.get(offset..).map_or(0, count_prefixes));
    if let Some([first @ 0x0f] | [first @ 0x0f, 0xa2, ..]) = bytes.get_mut(offset..) {
        *first = Instruction::CPUID_TRAP;
    }
}
