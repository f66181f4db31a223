//! A *diversion* is a throwaway copy of the present moment, in which a client may change registers
//! and memory, and call the program's functions.
//!
//! The copy takes the replay's place until it is discarded. No event is played in it, and only the
//! thread that is asked for runs. `answers.rs` stands in for the kernel.

use anyhow::Result;
use linux_raw_sys::general::{
    MAP_ANONYMOUS, MAP_FIXED_NOREPLACE, MAP_PRIVATE, PROT_EXEC, PROT_READ, PROT_WRITE,
};
use rrpage::layout::ENTRY;
use syscalls::Sysno;
use trace_format::{Addr, Instruction, ProcessId, Registers, Span, ThreadId};

use super::answers::answer;
use super::history::History;
use super::inspect::read_memory;
use super::stop::{Stop, StopReason};
use crate::executor::{Breakpoints, Reason, Request};
use crate::replay::{AddressSpace, Checkpoint, ReplayedThread, Replayer};
use crate::tracee::{ExtendedState, Signal, SignalInfo};

const SYSCALL: [u8; 2] = [0x0f, 0x05];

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

    /// Maps zeros that can be written and run, where the memory of `thread` has nothing.
    pub fn map(&self, replayer: &mut Replayer, thread: ThreadId, span: Span) -> Result<()> {
        let (_, space) = replayer.divert(thread)?;
        space.invalidate(span);
        let protection = (PROT_READ | PROT_WRITE | PROT_EXEC).into();
        let flags = (MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE).into();
        let arguments = [span.start.0, span.length, protection, flags, u64::MAX];
        space.host_to_change()?.parts().0.inject(Sysno::mmap, &arguments)?;
        Ok(())
    }

    /// Runs a thread for `budget` instructions, or to a breakpoint at one of `addresses`.
    pub fn run(
        &self,
        replayer: &mut Replayer,
        thread: ThreadId,
        budget: Option<u64>,
        addresses: &[Addr],
        history: &mut History,
        interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<Stop> {
        let breakpoints =
            Breakpoints { addresses, skip_start: budget.is_some(), ..Breakpoints::default() };
        let interrupted = std::cell::RefCell::new(interrupted);
        let interrupt = || interrupted.borrow_mut()();
        let index = replayer.position().index();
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
                Reason::Fault(Signal::SIGSEGV)
                    if pass_rdtsc(&mut state.registers, space, || {
                        history.at(index).timestamp_counter
                    }) =>
                {
                    if budget.is_some() {
                        break StopReason::Step;
                    }
                }
                Reason::Fault(signal) => break raised(signal),
                Reason::Interrupted => break StopReason::Interrupted,
                Reason::Syscall if !pass_syscall(state, space, history, index)? => {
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
fn pass_syscall(
    thread: &mut ReplayedThread,
    space: &mut AddressSpace,
    history: &mut History,
    index: u64,
) -> Result<bool> {
    let registers = &mut thread.registers;
    let mut code = [0; SYSCALL.len()];
    read_memory(space, registers.ip(), &mut code);
    registers.rip = match registers.ip() {
        ENTRY => registers.rcx,
        ip if code == SYSCALL => ip.0 + SYSCALL.len() as u64,
        _ => return Ok(false),
    };
    thread.registers.rax = answer(thread, space, history, index)? as u64;
    Ok(true)
}

/// Takes a thread past an `rdtsc` that has faulted, as they all do in a replay. Returns whether it
/// stood at one.
fn pass_rdtsc(
    registers: &mut Registers,
    space: &AddressSpace,
    value: impl FnOnce() -> u64,
) -> bool {
    let mut code = [0; 3];
    read_memory(space, registers.ip(), &mut code);
    let Some(kind @ (Instruction::Rdtsc | Instruction::Rdtscp)) = Instruction::decode(&code) else {
        return false;
    };
    let value = value();
    (registers.rax, registers.rdx) = (value & 0xffff_ffff, value >> 32);
    registers.rcx = if kind == Instruction::Rdtscp { 0 } else { registers.rcx };
    registers.rip += kind.length();
    true
}
