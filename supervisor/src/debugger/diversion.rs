//! A *diversion* is a throwaway copy of the present moment, in which a client may change registers
//! and memory, and call the program's functions.
//!
//! The copy takes the replay's place until it is discarded. No event is played in it, and only the
//! thread that is asked for runs. Its syscalls can print and allocate, and all others fail.

use std::io::{self, Write};

use anyhow::Result;
use linux_raw_sys::errno::{EFAULT, ENOSYS};
use linux_raw_sys::general::{MAP_ANONYMOUS, MAP_PRIVATE};
use rrpage::layout::ENTRY;
use syscalls::Sysno;
use trace_format::{Addr, ProcessId, Registers, Span, ThreadId};

use super::stop::{Stop, StopReason};
use crate::executor::{Breakpoints, Reason, Request};
use crate::replay::{AddressSpace, Checkpoint, Replayer};
use crate::tracee::{ExtendedState, Signal, SignalInfo};

const SYSCALL: [u8; 2] = [0x0f, 0x05];

/// The most that one `write` shows. The caller sends the rest again.
const LONGEST_WRITE: u64 = 1 << 16;

pub struct Diversion {
    /// The replay that the copy has replaced.
    original: Checkpoint,
    stack_pointers: Vec<(ThreadId, u64)>,
}

impl Diversion {
    pub fn begin(replayer: &Replayer, process: ProcessId) -> Result<Self> {
        let threads = replayer.processes().threads_of(process);
        let stack_pointers = threads.map(|(id, thread)| (id, thread.registers.rsp)).collect();
        Ok(Self { original: replayer.checkpoint()?, stack_pointers })
    }

    pub fn discard(self, replayer: &mut Replayer) -> Result<()> {
        replayer.restore(&self.original)
    }

    /// The thread that is inside a call, whose frames lie below the replay's own.
    pub fn calling_thread(&self, replayer: &Replayer) -> Option<ThreadId> {
        let is_deeper = |id, rsp| replayer.processes().registers(id).is_some_and(|it| it.rsp < rsp);
        self.stack_pointers.iter().find(|(id, rsp)| is_deeper(*id, *rsp)).map(|(id, _)| *id)
    }

    pub fn set_registers(
        &self,
        replayer: &mut Replayer,
        thread: ThreadId,
        general: Registers,
        extended: ExtendedState,
    ) -> Result<()> {
        let (thread, _) = replayer.divert(thread)?;
        (thread.registers, thread.extended) = (general, extended.into());
        Ok(())
    }

    /// Writes to the memory of `thread`, whatever its protection.
    pub fn write_memory(
        &self,
        replayer: &mut Replayer,
        thread: ThreadId,
        start: Addr,
        bytes: &[u8],
    ) -> Result<()> {
        let (_, space) = replayer.divert(thread)?;
        space.invalidate(Span { start, length: bytes.len() as u64 });
        Ok(space.host_to_change()?.memory().poke(start, bytes)?)
    }

    /// Runs a thread for `budget` instructions, or to a breakpoint at one of `addresses`.
    pub fn run(
        &self,
        replayer: &mut Replayer,
        thread: ThreadId,
        budget: Option<u64>,
        addresses: &[Addr],
        interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<Stop> {
        let breakpoints =
            Breakpoints { addresses, skip_start: budget.is_some(), ..Breakpoints::default() };
        let interrupted = std::cell::RefCell::new(interrupted);
        let interrupt = || interrupted.borrow_mut()();
        replayer.divert(thread)?;
        let reason = loop {
            let request =
                Request { budget, breakpoints, interrupt: Some(&interrupt), ..Request::default() };
            let reason = replayer.run_diverted(request)?.reason;
            let (state, space) = replayer.divert(thread)?;
            match reason {
                // A client may have the call return to a breakpoint on the stack, where nothing can
                // run.
                Reason::Breakpoint | Reason::Fault(_)
                    if addresses.contains(&state.registers.ip()) =>
                {
                    break StopReason::Breakpoint;
                }
                Reason::Fault(signal) => break raised(signal),
                Reason::Interrupted => break StopReason::Interrupted,
                Reason::Syscall if !pass_syscall(&mut state.registers, space)? => {
                    break raised(Signal::SIGSYS);
                }
                Reason::Syscall if interrupt() => break StopReason::Interrupted,
                Reason::Syscall if budget.is_none() => {}
                _ => break StopReason::Step,
            }
        };
        Ok(Stop { thread, reason })
    }
}

fn raised(signal: Signal) -> StopReason {
    let mut info = [0; 128];
    info[0] = signal.0;
    StopReason::Signal(SignalInfo(info))
}

/// Takes a thread past the call that it is about to make, unless that is an `int 0x80`, a `sysenter`
/// or a call to the vsyscall page. Returns whether it did.
fn pass_syscall(registers: &mut Registers, space: &mut AddressSpace) -> Result<bool> {
    let mut code = [0; SYSCALL.len()];
    space.host_to_read().memory().peek(registers.ip(), &mut code);
    space.patches().hide_all(registers.ip(), &mut code);
    registers.rip = match registers.ip() {
        ENTRY => registers.rcx,
        ip if code == SYSCALL => ip.0 + SYSCALL.len() as u64,
        _ => return Ok(false),
    };
    registers.rax = answer(registers, space)? as u64;
    Ok(true)
}

/// A call can print and allocate. Nothing else reaches the world outside.
fn answer(registers: &Registers, space: &mut AddressSpace) -> Result<i64> {
    let (task, _) = space.host_to_change()?.parts();
    let fresh_memory = u64::from(MAP_PRIVATE | MAP_ANONYMOUS);
    Ok(match (Sysno::new(registers.rax as u32 as usize), registers.syscall_args()) {
        (Some(Sysno::write), [descriptor @ (1 | 2), start, length, ..]) => {
            let mut bytes = vec![0; length.min(LONGEST_WRITE) as usize];
            if task.read(Addr(start), &mut bytes).is_err() {
                return Ok(-i64::from(EFAULT));
            }
            let _ = match descriptor {
                1 => io::stdout().write_all(&bytes).and_then(|()| io::stdout().flush()),
                _ => io::stderr().write_all(&bytes),
            };
            bytes.len() as i64
        }
        (Some(Sysno::mmap), [_, length, protection, flags, ..]) if flags == fresh_memory => {
            match task.inject(Sysno::mmap, &[0, length, protection, flags, u64::MAX]) {
                Ok(start) => start as i64,
                Err(error) => -i64::from(error.raw_os_error().ok_or(error)?),
            }
        }
        // `brk` fails by returning a break below the one asked for.
        (Some(Sysno::brk), _) => 0,
        _ => -i64::from(ENOSYS),
    })
}
