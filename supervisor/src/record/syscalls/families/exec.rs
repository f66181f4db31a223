//! `execve` and `execveat`. One that succeeds ends at a stop of its own, and never gets an `after`.

use std::rc::Rc;

use linux_raw_sys::general::__NR_execve;
use rustix::fs::{Access, access};
use rustix::io::Errno;

use crate::record::call::Call;
use crate::record::failure::Result;
use crate::record::lifecycle::{Exits, LastCall};
use crate::record::model::Turn;
use crate::record::syscalls::family::{Family, Verdict};
use crate::record::undo::Faulting;

pub struct Exec(pub Rc<Exits>);

impl Family for Exec {
    fn before(&mut self, turn: &mut Turn, call: &mut Call) -> Result<Verdict> {
        let thread = turn.thread();
        // The new program inherits the mask.
        thread.undo.signals().restore_mask(turn)?;
        call.wait = self.0.foresee_exec(&thread)?;
        self.0.note_last_call(&thread, Some(LastCall::Exec));
        let (directory, path) = if call.number == __NR_execve { (None, 0) } else { (Some(0), 1) };
        let link = call.link_to(thread.task(), directory, path)?;
        // A program that the user may run and not read is closed to the recorder. That could then not even
        // tell a trapped `rdtsc` from a crash.
        if thread.undo.faulting().rdtsc && access(&link, Access::READ_OK) == Err(Errno::ACCESS) {
            thread.undo.set_faulting(turn, Faulting { rdtsc: false, ..thread.undo.faulting() })?;
        }
        Ok(Verdict::Run)
    }

    fn after(&mut self, turn: &mut Turn, _: &Call, _: i64) -> Result<()> {
        self.0.note_last_call(&turn.thread(), None);
        Ok(())
    }
}
