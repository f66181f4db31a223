//! Calls of the program's functions, as in `print f(x)`, which run in a throwaway copy.
//!
//! No packet announces a call, but each client has a habit that does. gdb and Delve read `$_siginfo`
//! before one, and lldb has the server save the registers. From then on writes are permitted, and the
//! first one makes the copy. Delve writes `$_siginfo` when it has finished, and lldb has the registers
//! restored. gdb's call lasts while the thread's stack is deeper than it is in the replay.
//!
//! The copy outlasts the call, since the same expression may read what the call left, or pass it to
//! another. It goes when the replay next moves, or when the script says that the command is over.

use anyhow::{Context, Result, ensure};
use trace_format::{Addr, Registers, ThreadId};

use super::Session;
use crate::debugger::{Direction, ExtendedState, Stop};
use crate::gdb::allocations::Allocations;
use crate::gdb::plan::Report;
use crate::gdb::registers::RegisterNumber;

#[derive(Default)]
pub struct Calls {
    /// Whether the client has announced a call, and has not said that it is over.
    is_announced: bool,
    /// The thread whose registers the client has changed since then.
    thread: Option<ThreadId>,
    /// What lldb has had saved. Calls may nest.
    saved: Vec<(ThreadId, Registers, ExtendedState)>,
    allocations: Allocations,
}

impl Session {
    pub fn announce_call(&mut self) {
        self.calls.is_announced = true;
    }

    /// Returns the number under which the registers can be restored.
    pub fn save_registers(&mut self) -> Result<usize> {
        let thread = self.inspected.context("the thread is not alive")?;
        let (general, extended) =
            (self.debugger.registers(thread)?, self.debugger.extended_state(thread)?);
        self.calls.saved.push((thread, general, extended));
        self.announce_call();
        Ok(self.calls.saved.len())
    }

    pub fn restore_registers(&mut self, number: usize) -> Result<()> {
        ensure!((1..=self.calls.saved.len()).contains(&number), "nothing was saved as {number}");
        let (thread, general, extended) = self.calls.saved.split_off(number - 1).swap_remove(0);
        self.calls.is_announced = !self.calls.saved.is_empty();
        self.debugger.set_registers(thread, general, extended)
    }

    pub fn allocate(&mut self, length: u64) -> Option<Addr> {
        self.calls.allocations.allocate(length)
    }

    /// The bytes from `start` on, if the client has allocated that memory.
    pub fn allocated(&mut self, start: Addr) -> Option<&mut [u8]> {
        self.calls.allocations.at(start)
    }

    /// lldb would take a write to the copy that its last call has left for a change to the replay.
    pub fn accepts_writes(&self) -> bool {
        self.calls.is_announced || self.client.is_gdb && self.debugger.is_in_copy()
    }

    pub fn write_memory(&mut self, start: Addr, bytes: &[u8]) -> Result<()> {
        let Some(room) = self.allocated(start) else {
            return self.debugger.write_memory(start, bytes);
        };
        room.get_mut(..bytes.len()).context("it is too long")?.copy_from_slice(bytes);
        Ok(())
    }

    /// Changes some of the inspected thread's registers.
    pub fn set_registers<'a>(
        &mut self,
        values: impl IntoIterator<Item = (RegisterNumber, &'a [u8])>,
    ) -> Result<()> {
        let thread = self.inspected.context("the thread is not alive")?;
        let mut general = self.debugger.registers(thread)?;
        let mut area = self.debugger.extended_state(thread)?.area().to_vec();
        for (RegisterNumber(number), value) in values {
            self.register_table
                .set(number, value, &mut general, &mut area)
                .context("bad register")?;
        }
        self.calls.thread = Some(thread);
        self.debugger.set_registers(thread, general, ExtendedState::from_area(area))
    }

    /// Carries out the latest request, if that is part of a call.
    pub(super) fn run_call(
        &mut self,
        interrupted: &mut dyn FnMut() -> bool,
    ) -> Option<Result<Report>> {
        let request = &self.plan.request;
        let thread = self.calling_thread().filter(|_| request.direction == Direction::Forward)?;
        let (thread, is_step) = (request.step.unwrap_or(thread), request.step.is_some());
        Some(self.run_copy(thread, is_step, interrupted).map(Report::Stop))
    }

    fn run_copy(
        &mut self,
        thread: ThreadId,
        is_step: bool,
        interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<Stop> {
        self.calls.allocations.put_into_copy(&mut self.debugger)?;
        let stop = self.debugger.resume_copy(thread, is_step, interrupted);
        self.calls.allocations.take_from_copy(&self.debugger);
        stop
    }

    /// Go runs a call on other stacks, so only gdb's calls can be told by their depth.
    fn calling_thread(&self) -> Option<ThreadId> {
        match self.client.is_gdb {
            true => self.debugger.calling_thread(),
            false => self.calls.thread.filter(|_| self.calls.is_announced),
        }
    }

    /// Returns to the replay, even from the middle of a call.
    pub fn abandon_calls(&mut self) -> Result<()> {
        let mut allocations = std::mem::take(&mut self.calls.allocations);
        allocations.note_copy_gone();
        self.calls = Calls { allocations, ..Calls::default() };
        self.debugger.discard_copy()
    }

    /// Returns to the replay, unless the user is stopped inside a call.
    pub(super) fn end_calls(&mut self) -> Result<()> {
        if self.calling_thread().is_some() { Ok(()) } else { self.abandon_calls() }
    }
}
