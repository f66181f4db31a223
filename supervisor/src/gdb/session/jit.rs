//! Keeps gdb's view of generated code right while the replay runs backward.
//!
//! A JIT tells gdb of code that it adds or removes: it describes the change in a descriptor, and
//! calls a function in which gdb has a breakpoint. Going backward undoes each change, so gdb is then
//! shown the opposite one.

use trace_format::{Addr, ThreadId};

use super::Session;
use crate::gdb::symbols::Symbol;

// Offsets in `struct jit_descriptor`.
const ACTION: u64 = 4;
const FIRST_ENTRY: u64 = 16;

const REGISTER: u8 = 1;
const UNREGISTER: u8 = 2;

impl Session {
    /// To be called at each stop of a backward run.
    pub(super) fn note_jit_change_undone(&mut self, thread: ThreadId) {
        let position = self.debugger.registers(thread).ok().map(|registers| registers.ip());
        let is_at_change =
            position.is_some() && position == self.inferior.symbols.address(Symbol::JitNotify);
        let descriptor =
            self.inferior.symbols.address(Symbol::JitDescriptor).filter(|_| is_at_change);
        self.undone_jit_action = descriptor.map(|descriptor| descriptor + ACTION);
    }

    /// Corrects memory that was read at `start`. Only the first read, which is gdb's own, is changed.
    pub(super) fn show_opposite_jit_action(&mut self, start: Addr, bytes: &mut [u8]) {
        let action = self.undone_jit_action.and_then(|at| bytes.get_mut((at - start) as usize));
        if let Some(action @ &mut (REGISTER | UNREGISTER)) = action {
            *action = REGISTER + UNREGISTER - *action;
            self.undone_jit_action = None;
        }
    }

    pub(super) fn has_jit(&self) -> bool {
        self.inferior.symbols.address(Symbol::JitDescriptor).is_some()
    }

    pub(super) fn has_jit_code(&self) -> bool {
        let Some(descriptor) = self.inferior.symbols.address(Symbol::JitDescriptor) else {
            return false;
        };
        let mut first = [0; 8];
        self.debugger.read_memory(descriptor + FIRST_ENTRY, &mut first);
        first != [0; 8]
    }
}
