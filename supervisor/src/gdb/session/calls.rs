//! Calls of the program's functions, as in `print f(x)`, which run in a throwaway copy.
//!
//! No packet announces a call. But gdb saves `$_siginfo` before one, so that read permits writes,
//! and the first write makes the copy. The copy outlasts the call, since the same expression may
//! read what the call left, or pass it to another. It goes when the replay next moves, or when the
//! script says that the command is over.

use anyhow::{Context, Result};

use super::Session;
use crate::debugger::{Direction, ExtendedState};
use crate::gdb::plan::Report;
use crate::gdb::registers::RegisterNumber;

impl Session {
    pub fn accepts_writes(&self) -> bool {
        self.expects_call || self.debugger.is_in_copy()
    }

    pub fn set_register(&mut self, number: RegisterNumber, value: &[u8]) -> Result<()> {
        let thread = self.inspected.context("the thread is not alive")?;
        let mut general = self.debugger.registers(thread)?;
        let mut area = self.debugger.extended_state(thread)?.area().to_vec();
        self.register_table
            .set(number.0, value, &mut general, &mut area)
            .context("bad register")?;
        self.debugger.set_registers(thread, general, ExtendedState::from_area(area))
    }

    /// Carries out the latest request, if that is part of a call.
    pub(super) fn run_call(
        &mut self,
        interrupted: &mut dyn FnMut() -> bool,
    ) -> Option<Result<Report>> {
        let request = &self.plan.request;
        self.debugger.calling_thread().filter(|_| request.direction == Direction::Forward)?;
        Some(self.debugger.resume_copy(request.motion(), interrupted).map(Report::Stop))
    }

    /// Returns to the replay, even from the middle of a call.
    pub(super) fn abandon_calls(&mut self) -> Result<()> {
        self.expects_call = false;
        self.debugger.discard_copy()
    }

    /// Returns to the replay, unless the user is stopped inside a call.
    pub(super) fn end_calls(&mut self) -> Result<()> {
        if self.debugger.calling_thread().is_some() { Ok(()) } else { self.abandon_calls() }
    }
}
