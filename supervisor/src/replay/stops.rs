//! Runs a thread to its next stop, and checks that it is the recorded one.

use anyhow::Result;
use rrpage::layout::ENTRY;
use rrpage::replay::enter_syscall;
use syscalls::Sysno;
use trace_format::{Addr, Call, Event, Instruction, Registers};
use zerocopy::IntoBytes;

use super::address_space::AddressSpace;
use super::error::mismatch;
use super::host::KERNEL_SPACE;
use super::observer::{self, Halt, Observer};
use super::thread::ReplayedThread;
use crate::tracee::{Resume, Signal, Stop, Stopped, image};

const REGISTER_NAMES: &str = "r15 r14 r13 r12 rbp rbx r11 r10 r9 r8 rax rcx rdx rsi rdi orig_rax \
                              rip cs eflags rsp ss fs_base gs_base ds es fs gs";

/// Where a thread's own code took it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Arrival {
    /// Its `rip` is just after the `syscall`, and its `rax` is as it was before.
    Syscall,
    Fault(Signal),
}

/// Runs a thread natively until it makes a syscall or faults. `None` means that the observer claimed
/// a stop on the way.
pub fn run_natively(
    thread: &mut ReplayedThread,
    space: &mut AddressSpace,
    observer: &mut dyn Observer,
) -> Result<Option<Arrival>> {
    thread.registers.rip = space.runnable(thread.registers.ip()).0;
    let host = space.host_to_change()?;
    host.load(thread)?;
    let (halt, found) = loop {
        match observer::run(host.parts().0, observer)? {
            (Halt::InRrpage, _) => {}
            halted => break halted,
        }
    };
    thread.extended = host.stopped().extended_state()?.into();
    thread.registers = found.normalized();
    Ok(Some(match halt {
        Halt::Syscall => {
            thread.registers.rax = found.orig_rax;
            leave_vsyscall(host.parts().0, &found)?;
            Arrival::Syscall
        }
        Halt::Fault(_) if found.ip() == image::REPLAY_HALT => {
            thread.registers.rip = found.rcx;
            Arrival::Syscall
        }
        Halt::Fault(info) => Arrival::Fault(info.signal()),
        Halt::Claimed | Halt::InRrpage => return Ok(None),
    }))
}

/// Checks a thread against `stop`, and leaves it as that event does.
pub fn complete(
    thread: &mut ReplayedThread,
    space: &AddressSpace,
    stop: &Event,
    arrival: Arrival,
) -> Result<()> {
    let (host, patches, registers) = (space.host_to_read(), space.patches(), &mut thread.registers);
    let at_origin = |registers: &Registers| Registers {
        rip: patches.origin(registers.ip()).0,
        ..registers.normalized()
    };
    let mut detail = String::new();
    match (stop, arrival) {
        (Event::Enter(call), Arrival::Syscall)
            if Call::new(registers.rax as u32, call.args.len(), registers) == *call =>
        {
            if registers.ip() < KERNEL_SPACE {
                enter_syscall(registers);
            } else {
                // The vsyscall page is a function, whose return the kernel emulates.
                registers.rip = host.task().read_value(Addr(registers.rsp))?;
                registers.rsp = registers.rsp.wrapping_add(8);
            }
            return Ok(());
        }
        (&Event::Instruction { kind, address, values }, Arrival::Fault(Signal::SIGSEGV)) => {
            let mut code = [0; 3];
            host.memory().peek(registers.ip(), &mut code);
            patches.hide_all(registers.ip(), &mut code);
            if patches.origin(address) == at_origin(registers).ip()
                && (matches!(kind, Instruction::Other | Instruction::Spin(_))
                    || Instruction::decode(&code) == Some(kind))
            {
                [registers.rax, registers.rbx, registers.rcx, registers.rdx] = values;
                registers.rip = at_origin(registers).rip.wrapping_add(kind.length());
                return Ok(());
            }
        }
        (Event::Fault { signal, registers: recorded }, Arrival::Fault(Signal(found)))
            if *signal == found =>
        {
            if at_origin(recorded) == at_origin(registers) {
                *registers = at_origin(recorded);
                return Ok(());
            }
            detail = differences(recorded, registers);
        }
        _ => {}
    }
    let found = match arrival {
        Arrival::Syscall => {
            let arity = if let Event::Enter(call) = stop { call.args.len() } else { 6 };
            let found = describe_call(&Call::new(registers.rax as u32, arity, registers));
            // Trying again arrives here again, rather than running on past the call.
            (registers.rcx, registers.rip) = (registers.rip, ENTRY.0);
            found
        }
        Arrival::Fault(signal) => format!("{signal} at {}{detail}", registers.ip()),
    };
    Err(mismatch(describe(stop), found))
}

/// The kernel kills a task whose `rip` changes during a call to the vsyscall page, so this skips
/// such a call, and stops the task again before it runs any code.
pub fn leave_vsyscall(task: &mut Stopped, registers: &Registers) -> Result<()> {
    if registers.ip() >= KERNEL_SPACE {
        task.set_registers(&registers.normalized())?;
        task.interrupt()?;
        anyhow::ensure!(
            task.run(Resume::Continue)? == Stop::Interrupted,
            "lost a task in the vsyscall page"
        );
    }
    Ok(())
}

pub fn describe(stop: &Event) -> String {
    match stop {
        Event::Enter(call) => describe_call(call),
        Event::Instruction { kind, address, .. } => format!("{kind:?} at {address}").to_lowercase(),
        Event::Fault { signal, registers } => format!("{} at {}", Signal(*signal), registers.ip()),
        other => format!("{other:?}"),
    }
}

pub fn call_name(number: u32) -> String {
    Sysno::new(number as usize).map_or_else(|| format!("syscall_{number}"), |it| it.name().into())
}

fn describe_call(call: &Call) -> String {
    let name = call_name(call.number);
    let args: Vec<_> = call.args.iter().map(|arg| format!("{arg:#x}")).collect();
    let Call { resume, digest, .. } = call;
    format!("{name}({}) returning to {resume}, register digest {digest:#010x}", args.join(", "))
}

pub fn differences(expected: &Registers, found: &Registers) -> String {
    let words = |registers: &Registers| {
        let words = registers.normalized().as_bytes().as_chunks().0.to_vec();
        words.into_iter().map(u64::from_ne_bytes)
    };
    REGISTER_NAMES
        .split(' ')
        .zip(words(expected).zip(words(found)))
        .filter(|(_, (expected, found))| expected != found)
        .map(|(name, (expected, found))| format!(", {name} {found:#x} instead of {expected:#x}"))
        .collect()
}
