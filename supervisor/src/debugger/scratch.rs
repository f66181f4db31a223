//! A throwaway copy of the present moment, in which a debugger calls the program's functions.
//!
//! The copy takes the replay's place until it is discarded. No event is played in it, and only the
//! thread that is asked for runs.

use std::io::{self, Write};

use anyhow::{Context, Result, ensure};
use linux_raw_sys::errno::{EFAULT, ENOSYS};
use linux_raw_sys::general::{MAP_ANONYMOUS, MAP_PRIVATE};
use rrpage::layout::{ENTRY, RESERVED};
use syscalls::Sysno;
use trace_format::{Addr, Registers, Span, ThreadId};

use super::{Debugger, Motion, Stop, StopReason};
use crate::executor::{Breakpoints, Reason, Request};
use crate::replay::{Snapshot, Space, Thread};
use crate::tracee::{ExtendedState, Signal, SignalInfo};

const SYSCALL: [u8; 2] = [0x0f, 0x05];

/// The most that one `write` shows. The caller sends the rest again.
const LONGEST_WRITE: u64 = 1 << 16;

/// What a copy has replaced.
pub struct Original {
    snapshot: Snapshot,
    stack_pointers: Vec<(ThreadId, u64)>,
}

impl Debugger {
    pub fn is_in_copy(&self) -> bool {
        self.original.is_some()
    }

    /// The thread that is inside a call, whose frames lie below the replay's own.
    pub fn calling_thread(&self) -> Option<ThreadId> {
        let mut threads = self.original.as_ref()?.stack_pointers.iter();
        let registers = |thread| self.replayer.state.registers(thread);
        threads.find(|(id, rsp)| registers(*id).is_some_and(|it| it.rsp < *rsp)).map(|it| it.0)
    }

    pub fn discard_copy(&mut self) -> Result<()> {
        self.original.take().map_or(Ok(()), |original| self.replayer.restore(&original.snapshot))
    }

    /// Changes a thread of the copy, which is made if there is none.
    pub fn set_registers(
        &mut self,
        thread: ThreadId,
        general: Registers,
        extended: ExtendedState,
    ) -> Result<()> {
        let (thread, _) = self.copy_of(thread)?;
        (thread.registers, thread.extended) = (general, extended.into());
        Ok(())
    }

    /// Changes the memory of the copy, which is made if there is none.
    pub fn write_memory(&mut self, start: Addr, bytes: &[u8]) -> Result<()> {
        let span = Span { start, length: bytes.len() as u64 };
        ensure!(!span.overlaps(RESERVED), "that memory is not the program's");
        let (_, space) = self.copy_of(self.current_thread())?;
        space.invalidate(span);
        Ok(space.host()?.memory.poke(start, bytes)?)
    }

    /// Runs the calling thread, or steps any. Watchpoints do not apply.
    pub fn resume_copy(
        &mut self,
        motion: Motion,
        interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<Stop> {
        let _pinned = self.replayer.pin();
        let (thread, budget) = match motion {
            Motion::Step(thread) => (thread, Some(1)),
            Motion::Continue => (self.calling_thread().context("no call is under way")?, None),
        };
        let addresses = &self.traps.breakpoints.clone();
        let breakpoints =
            Breakpoints { addresses, skip_start: budget.is_some(), ..Breakpoints::default() };
        let interrupted = std::cell::RefCell::new(interrupted);
        let interrupt = || interrupted.borrow_mut()();
        self.copy_of(thread)?;
        let reason = loop {
            let request =
                Request { budget, breakpoints, interrupt: Some(&interrupt), ..Request::default() };
            let reason = self.replayer.execute(request, None)?.reason;
            let (state, space) = self.replayer.current()?;
            match reason {
                // gdb has the call return to a breakpoint on the stack, where nothing can run.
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

    fn copy_of(&mut self, thread: ThreadId) -> Result<(&mut Thread, &mut Space)> {
        if self.original.is_none() {
            let stack_pointers =
                self.all_threads().map(|(id, it)| (id, it.registers.rsp)).collect();
            self.original = Some(Original { snapshot: self.replayer.snapshot()?, stack_pointers });
        }
        self.replayer.state.current = thread;
        self.replayer.current()
    }
}

fn raised(signal: Signal) -> StopReason {
    let mut info = [0; 128];
    info[0] = signal.0;
    StopReason::Signal(SignalInfo(info))
}

/// Takes a thread past the call that it is about to make, unless that is of a legacy kind.
fn pass_syscall(registers: &mut Registers, space: &mut Space) -> Result<bool> {
    let mut code = [0; SYSCALL.len()];
    space.view().memory.peek(registers.ip(), &mut code);
    space.patches.hide_all(registers.ip(), &mut code);
    registers.rip = match registers.ip() {
        ENTRY => registers.rcx,
        ip if code == SYSCALL => ip.0 + SYSCALL.len() as u64,
        _ => return Ok(false),
    };
    registers.rax = answer(registers, space)? as u64;
    Ok(true)
}

/// A call can print and allocate. Nothing else reaches the world outside.
fn answer(registers: &Registers, space: &mut Space) -> Result<i64> {
    let (task, _) = space.host()?.parts();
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
        // It fails by returning a break below the one asked for.
        (Some(Sysno::brk), _) => 0,
        _ => -i64::from(ENOSYS),
    })
}
