//! `execve` and `execveat`. One that succeeds ends at a stop of its own, and never gets an `after`.

use std::io;
use std::rc::Rc;

use linux_raw_sys::general::__NR_execve;
use linux_raw_sys::prctl::{PR_SET_TSC, PR_TSC_ENABLE, PR_TSC_SIGSEGV};
use rustix::fs::{Access, access};
use rustix::io::Errno;
use syscalls::Sysno;

use crate::record::call::Call;
use crate::record::failure::Result;
use crate::record::lifecycle::{Exits, LastCall};
use crate::record::model::Turn;
use crate::record::syscalls::family::{Family, Verdict};

pub struct Exec {
    exits: Rc<Exits>,
    /// The user may run the program and not read it, which closes it to the recorder. That could then
    /// not even tell its trapped `rdtsc` from a crash, so `rdtsc` is let run.
    is_unreadable: bool,
}

impl Exec {
    pub fn new(exits: Rc<Exits>) -> Self {
        Self { exits, is_unreadable: false }
    }
}

impl Family for Exec {
    fn before(&mut self, turn: &mut Turn, call: &mut Call) -> Result<Verdict> {
        let thread = turn.thread();
        // The new program inherits the mask.
        thread.undo.signals().restore_mask(turn)?;
        call.wait = self.exits.foresee_exec(&thread)?;
        self.exits.note_last_call(&thread, Some(LastCall::Exec));
        let (directory, path) = if call.number == __NR_execve { (None, 0) } else { (Some(0), 1) };
        let link = call.link_to(thread.task(), directory, path)?;
        self.is_unreadable = access(&link, Access::READ_OK) == Err(Errno::ACCESS);
        if self.is_unreadable {
            set_rdtsc_mode(turn, PR_TSC_ENABLE)?;
        }
        Ok(Verdict::Run)
    }

    fn after(&mut self, turn: &mut Turn, _: &Call, _: i64) -> Result<()> {
        self.exits.note_last_call(&turn.thread(), None);
        if self.is_unreadable {
            set_rdtsc_mode(turn, PR_TSC_SIGSEGV)?;
        }
        Ok(())
    }
}

fn set_rdtsc_mode(turn: &mut Turn, mode: u32) -> io::Result<()> {
    turn.inject(Sysno::prctl, &[PR_SET_TSC.into(), mode.into()]).map(drop)
}
