//! The settings of `prctl` and `arch_prctl` that the recorder follows.

use std::rc::Rc;

use linux_raw_sys::errno::EINVAL;
use linux_raw_sys::prctl::PR_GET_DUMPABLE;
use rustix::process::geteuid;
use rustix::thread::{CapabilitySet, capabilities};
use trace_format::{Bytes, Event};

use crate::procfs::ProcDir;
use crate::record::call::Call;
use crate::record::failure::Result;
use crate::record::journal::Journal;
use crate::record::model::Turn;
use crate::record::syscalls::family::{Ending, Family, Verdict};

pub struct SetSegmentBase;

impl Family for SetSegmentBase {
    fn ending(&self) -> Ending {
        Ending::ResultAndRegisters
    }
}

pub struct SetName(pub Rc<Journal>);

impl Family for SetName {
    fn after(&mut self, turn: &mut Turn, _: &Call, result: i64) -> Result<()> {
        if result == 0 {
            let name = ProcDir::from(turn.task()).comm()?;
            self.0.log(&turn.thread(), &Event::ThreadName(Bytes(&name)));
        }
        Ok(())
    }
}

/// Only root can read a process that is not dumpable, so any other recorder only pretends to make it so.
pub struct Dumpable;

impl Family for Dumpable {
    fn before(&mut self, turn: &mut Turn, call: &mut Call) -> Result<Verdict> {
        let (thread, [command, value, ..]) = (turn.thread(), call.args);
        if command as u32 == PR_GET_DUMPABLE {
            // A change of credentials clears the real flag.
            let is_real = thread.undo.process().is_dumpable();
            return Ok(if is_real { Verdict::Run } else { Verdict::Return(0) });
        }
        if can_read_any_process() {
            return Ok(Verdict::Run);
        }
        if value > 1 {
            return Ok(Verdict::fail(EINVAL));
        }
        thread.undo.process().set_dumpable(value == 1);
        Ok(if value == 0 { Verdict::Return(0) } else { Verdict::Run })
    }
}

fn can_read_any_process() -> bool {
    let needed = CapabilitySet::SYS_PTRACE | CapabilitySet::DAC_OVERRIDE;
    geteuid().is_root() && capabilities(None).is_ok_and(|sets| sets.effective.contains(needed))
}
