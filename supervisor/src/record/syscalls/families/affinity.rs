//! `sched_getaffinity` and `sched_setaffinity`. The program sees the affinity that it would have had,
//! though its group may be pinned to one core, or else the [cores](super::cores) that the user chose.

use std::io;
use std::rc::Rc;

use linux_raw_sys::errno::EINVAL;
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity};
use syscalls::Sysno;
use trace_format::{Addr, Span};

use super::cores::{ShownCores, cores_in, set_of};
use crate::record::call::Call;
use crate::record::failure::{Result, refusable};
use crate::record::journal::Journal;
use crate::record::model::{Thread, Threads, Turn};
use crate::record::schedule::Scheduler;
use crate::record::syscalls::family::{Family, Verdict};

pub struct GetAffinity(pub Rc<Threads>, pub Rc<Journal>, pub Option<Rc<ShownCores>>);

impl Family for GetAffinity {
    /// The answer is put right before the call ends, so that a failure of ours cannot leave it wrong.
    fn before(&mut self, turn: &mut Turn, call: &mut Call) -> Result<Verdict> {
        let Some(target) = target(&self.0, turn, call)? else { return Ok(Verdict::Run) };
        let own = target.undo.own_affinity();
        let shown = self.2.as_ref().and_then(|cores| {
            let own = own.or_else(|| sched_getaffinity(Pid::from_raw(target.task().0)).ok())?;
            Some(cores.affinity(&own))
        });
        let Some(own) = shown.or(own) else { return Ok(Verdict::Run) };
        let length = match refusable(turn.inject(Sysno::sched_getaffinity, &call.args[..3]))? {
            Ok(length) => length.max(cores_in(&own).last().map_or(0, |it| it as u64 / 64 * 8 + 8)),
            Err(_) => return Ok(Verdict::Run),
        };
        if length > u64::from(call.args[1] as u32) {
            return Ok(Verdict::fail(EINVAL));
        }
        let is_set = |core| core < CpuSet::MAX_CPU && own.is_set(core);
        let byte = |index: usize| (0..8).map(|bit| u8::from(is_set(index * 8 + bit)) << bit).sum();
        let start = Addr(call.args[2]);
        turn.write(start, &(0..length as usize).map(byte).collect::<Vec<u8>>())?;
        self.1.log_memory(&turn.thread(), Span { start, length })?;
        Ok(Verdict::Return(length as i64))
    }
}

pub struct SetAffinity(pub Rc<Threads>, pub Rc<Scheduler>, pub Option<Rc<ShownCores>>);

impl Family for SetAffinity {
    fn before(&mut self, turn: &mut Turn, call: &mut Call) -> Result<Verdict> {
        let Some(cores) = &self.2 else { return Ok(Verdict::Run) };
        let mut mask = vec![0; (call.args[1] as u32 as usize).min(CpuSet::MAX_CPU / 8)];
        let is_read = refusable(turn.read(Addr(call.args[2]), &mut mask))?.is_ok();
        let asked =
            set_of((0..8 * mask.len()).filter(|core| mask[core / 8] & 1 << (core % 8) != 0));
        Ok(if is_read && cores.is_pretence(&asked) { Verdict::Return(0) } else { Verdict::Run })
    }

    fn after(&mut self, turn: &mut Turn, call: &Call, result: i64) -> Result<()> {
        if let Some(target) = target(&self.0, turn, call)?.filter(|_| result == 0) {
            target.undo.note_new_affinity();
            self.1.groups().apply_affinity(&target);
        }
        Ok(())
    }
}

fn target(threads: &Threads, turn: &Turn, call: &Call) -> io::Result<Option<Rc<Thread>>> {
    match call.args[0] as i32 {
        0 => Ok(Some(turn.thread())),
        tid => threads.known_as(&turn.thread(), tid),
    }
}
