//! `exit`, `exit_group` and `set_tid_address`, which decide what the kernel writes as a thread ends.

use std::rc::Rc;

use trace_format::Addr;

use crate::record::call::Call;
use crate::record::failure::Result;
use crate::record::lifecycle::{Exits, LastCall};
use crate::record::model::Turn;
use crate::record::syscalls::family::{Family, Verdict};

pub struct Exit(pub LastCall, pub Rc<Exits>);

impl Family for Exit {
    fn before(&mut self, turn: &mut Turn, _: &mut Call) -> Result<Verdict> {
        self.1.note_last_call(&turn.thread(), Some(self.0));
        Ok(Verdict::Run)
    }

    /// Only a filter that Backspin has inherited makes such a call return.
    fn after(&mut self, turn: &mut Turn, _: &Call, _: i64) -> Result<()> {
        self.1.note_last_call(&turn.thread(), None);
        Ok(())
    }
}

pub struct SetTidAddress(pub Rc<Exits>);

impl Family for SetTidAddress {
    fn after(&mut self, turn: &mut Turn, call: &Call, result: i64) -> Result<()> {
        if result >= 0 {
            self.0.set_clear_child_tid(&turn.thread(), Addr(call.args[0]));
        }
        Ok(())
    }
}
