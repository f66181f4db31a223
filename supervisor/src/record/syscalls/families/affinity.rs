//! `sched_getaffinity` and `sched_setaffinity`. The program sees the affinity that it would have had,
//! though its group may be pinned to one core.

use std::io;
use std::rc::Rc;

use rustix::thread::CpuSet;
use syscalls::Sysno;
use trace_format::{Addr, Span};

use crate::record::call::Call;
use crate::record::failure::{Result, refusable};
use crate::record::journal::Journal;
use crate::record::model::{Thread, Threads, Turn};
use crate::record::schedule::Scheduler;
use crate::record::syscalls::family::{Family, Verdict};

pub struct GetAffinity(pub Rc<Threads>, pub Rc<Journal>);

impl Family for GetAffinity {
    /// The answer is put right before the call ends, so that a failure of ours cannot leave it wrong.
    fn before(&mut self, turn: &mut Turn, call: &mut Call) -> Result<Verdict> {
        let Some(own) = target(&self.0, turn, call)?.and_then(|it| it.undo.own_affinity()) else {
            return Ok(Verdict::Run);
        };
        let length = match refusable(turn.inject(Sysno::sched_getaffinity, &call.args[..3]))? {
            Ok(length) => length,
            Err(_) => return Ok(Verdict::Run),
        };
        let is_set = |core| core < CpuSet::MAX_CPU && own.is_set(core);
        let byte = |index: usize| (0..8).map(|bit| u8::from(is_set(index * 8 + bit)) << bit).sum();
        let start = Addr(call.args[2]);
        turn.write(start, &(0..length as usize).map(byte).collect::<Vec<u8>>())?;
        self.1.log_memory(&turn.thread(), Span { start, length })?;
        Ok(Verdict::Return(length as i64))
    }
}

pub struct SetAffinity(pub Rc<Threads>, pub Rc<Scheduler>);

impl Family for SetAffinity {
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
