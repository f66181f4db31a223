//! The settings of `prctl` and `arch_prctl` that the recorder follows.

use std::rc::Rc;

use linux_raw_sys::errno::{EFAULT, EINVAL};
use linux_raw_sys::general::__NR_prctl;
use linux_raw_sys::prctl::{PR_GET_DUMPABLE, PR_GET_TSC, PR_TSC_ENABLE};
use rustix::io::Errno;
use rustix::process::geteuid;
use rustix::thread::{CapabilitySet, capabilities};
use syscalls::Sysno;
use trace_format::{Addr, Bytes, Event, Span};
use zerocopy::IntoBytes;

use super::plain::give;
use crate::procfs::ProcDir;
use crate::record::call::Call;
use crate::record::failure::{Result, refusable};
use crate::record::journal::Journal;
use crate::record::model::{SlowPath, Turn};
use crate::record::syscalls::family::{Ending, Family, Verdict};
use crate::record::twins::Twins;
use crate::record::undo::UserDispatch;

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

/// Keeps the setting in the undo log, and the thread's calls where the supervisor sees them.
pub struct SetUserDispatch;

impl Family for SetUserDispatch {
    fn before(&mut self, turn: &mut Turn, call: &mut Call) -> Result<Verdict> {
        let (thread, [_, mode, start, length, selector, _]) = (turn.thread(), call.args);
        let range = Span { start: Addr(start), length };
        let setting = UserDispatch { mode, range, selector: Addr(selector) };
        // The kernel gets as far as a bad selector only if it accepts the rest, and then changes nothing.
        let probe = UserDispatch { selector: Addr(u64::MAX), ..setting }.arguments();
        match refusable(turn.inject(Sysno::prctl, &probe))? {
            Err(Errno::FAULT) if selector >= 1 << 47 => return Ok(Verdict::fail(EFAULT)),
            Err(Errno::FAULT) => thread.undo.note_user_dispatch(Some(setting)),
            _ if mode | start | length | selector == 0 => thread.undo.note_user_dispatch(None),
            _ => return Ok(Verdict::fail(EINVAL)),
        }
        thread.set_slow_path(SlowPath::UserDispatch, mode != 0);
        Ok(Verdict::Return(0))
    }
}

/// For the program, `rdtsc` and `cpuid` always work.
pub struct Faulting(pub Rc<Journal>);

impl Family for Faulting {
    fn before(&mut self, turn: &mut Turn, call: &mut Call) -> Result<Verdict> {
        Ok(match (call.number == __NR_prctl, call.args[0] as u32) {
            (true, PR_GET_TSC) => {
                let given =
                    give(&self.0, &turn.thread(), Addr(call.args[1]), PR_TSC_ENABLE.as_bytes());
                refusable(given)?.map_or(Verdict::fail(EFAULT), |()| Verdict::Return(0))
            }
            (true, _) => Verdict::Return(0),
            (false, _) => Verdict::Return(1),
        })
    }
}

pub struct SetSubreaper(pub Rc<Twins>);

impl Family for SetSubreaper {
    fn before(&mut self, _: &mut Turn, call: &mut Call) -> Result<Verdict> {
        if call.args[1] != 0 {
            self.0.note_subreaper();
        }
        Ok(Verdict::Run)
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
