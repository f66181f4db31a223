//! Calls of the program's functions, as in `print f(x)`, which run in a throwaway copy.
//!
//! No packet announces a call. But gdb saves `$_siginfo` before one, so that read permits writes,
//! and the first write makes the copy. The copy outlasts the call, since the same expression may
//! read what the call left, or pass it to another. It goes when the replay next moves, or when the
//! script says that the command is over.

use anyhow::Result;
use trace_format::Addr;

use super::link::{number, split, unhex};
use super::running::Report;
use super::target::Inferior;
use crate::debugger::{Direction, Motion};
use crate::tracee::ExtendedState;

impl Inferior {
    pub fn accepts_writes(&self) -> bool {
        self.expects_call || self.debugger.is_in_copy()
    }

    /// `NUMBER=VALUE`
    pub fn write_register(&mut self, request: &[u8]) -> Option<()> {
        let ((register, value), thread) = (split(request, b'='), self.selected);
        let mut general = self.debugger.registers(thread).ok()?;
        let mut area = self.debugger.extended_state(thread).ok()?.area().to_vec();
        let register = number(register)? as usize;
        self.register_table.set(register, &unhex(value)?, &mut general, &mut area)?;
        self.debugger.set_registers(thread, general, ExtendedState::from_area(area)).ok()
    }

    /// `ADDRESS,LENGTH:BYTES`
    pub fn write_memory(&mut self, request: &[u8]) -> Option<()> {
        let (range, bytes) = split(request, b':');
        self.debugger.write_memory(Addr(number(split(range, b',').0)?), &unhex(bytes)?).ok()
    }

    /// Carries out the latest request, if that is part of a call.
    pub fn run_call(&mut self, interrupted: &mut dyn FnMut() -> bool) -> Option<Result<Report>> {
        let request = &self.plan.request;
        self.debugger.calling_thread().filter(|_| request.direction == Direction::Forward)?;
        let motion = request.step.map_or(Motion::Continue, Motion::Step);
        Some(self.debugger.resume_copy(motion, interrupted).map(Report::Stop))
    }

    /// Returns to the replay, even from the middle of a call.
    pub fn abandon_calls(&mut self) -> Result<()> {
        self.expects_call = false;
        self.debugger.discard_copy()
    }

    /// Returns to the replay, unless the user is stopped inside a call.
    pub fn end_calls(&mut self) -> Result<()> {
        if self.debugger.calling_thread().is_some() { Ok(()) } else { self.abandon_calls() }
    }
}
