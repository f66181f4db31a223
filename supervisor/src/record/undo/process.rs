//! Settings of a process that the recorder has to remember, because the kernel's cannot be relied on.

use std::cell::Cell;

use rrpage::record::TRAP_SIGNALS;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::tracee::Signal;

/// The kernel's `struct sigaction`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Action {
    pub handler: u64,
    pub flags: u64,
    pub restorer: u64,
    pub mask: u64,
}

impl Action {
    pub const SIG_DFL: u64 = 0;
    pub const SIG_IGN: u64 = 1;
}

#[derive(Clone, Default)]
pub struct ProcessSettings {
    /// Its actions for [`TRAP_SIGNALS`], which one of the recorder's traps can reset.
    trap_actions: [Cell<Action>; TRAP_SIGNALS.len()],
    /// The program believes so. The supervisor could not read a process that really was not dumpable.
    is_not_dumpable: Cell<bool>,
    predates_trace: Cell<bool>,
}

impl ProcessSettings {
    pub fn trap_action(&self, signal: Signal) -> Action {
        self.cell_for(signal).map(Cell::get).unwrap_or_default()
    }

    pub fn note_action(&self, signal: Signal, action: Action) {
        self.cell_for(signal).inspect(|cell| cell.set(action));
    }

    /// As `exec` and `CLONE_CLEAR_SIGHAND` do.
    pub(super) fn clear_handlers(&self) {
        for action in &self.trap_actions {
            let is_ignored = action.get().handler == Action::SIG_IGN;
            let handler = if is_ignored { Action::SIG_IGN } else { Action::SIG_DFL };
            action.set(Action { handler, ..Action::default() });
        }
    }

    pub fn is_dumpable(&self) -> bool {
        !self.is_not_dumpable.get()
    }

    pub fn set_dumpable(&self, dumpable: bool) {
        self.is_not_dumpable.set(!dumpable);
    }

    /// Whether its program ran before it was recorded, and so may rely on anything that the kernel has.
    pub fn predates_trace(&self) -> bool {
        self.predates_trace.get()
    }

    pub fn set_predates_trace(&self, predates: bool) {
        self.predates_trace.set(predates);
    }

    fn cell_for(&self, signal: Signal) -> Option<&Cell<Action>> {
        let position = TRAP_SIGNALS.iter().position(|known| *known == u32::from(signal.0))?;
        Some(&self.trap_actions[position])
    }
}
