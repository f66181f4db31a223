//! `wait4` and `waitid`, by which a tracer also learns of its tracees.
//!
//! The kernel waits for the caller's real children, and the supervisor interrupts it when a tracee has
//! news. A caller that turns out to have no such children makes the call again, and then only sleeps.

use std::io;
use std::rc::Rc;

use linux_raw_sys::errno::{ECHILD, EFAULT};
use linux_raw_sys::general::{
    __NR_wait4, CLD_DUMPED, CLD_EXITED, CLD_KILLED, CLD_TRAPPED, P_ALL, P_PGID, P_PID, WEXITED,
    WNOHANG, WNOWAIT, rusage,
};
use trace_format::Addr;
use zerocopy::IntoBytes;

use super::plain::give;
use crate::record::call::{Call, restart};
use crate::record::failure::{Result, refusable};
use crate::record::journal::Journal;
use crate::record::model::{Thread, Turn};
use crate::record::ptrace::{Report, Tracee, Tracers};
use crate::record::syscalls::family::{Family, Verdict};
use crate::tracee::Signal;

const GROUP_FIELD: usize = 5;

pub struct Wait {
    pub journal: Rc<Journal>,
    pub tracers: Rc<Tracers>,
}

/// Either call's arguments, in `waitid`'s terms.
struct Request {
    kind: u32,
    id: i32,
    options: u32,
    usage: Addr,
}

impl Family for Wait {
    fn before(&mut self, turn: &mut Turn, call: &mut Call) -> Result<Verdict> {
        let thread = &turn.thread();
        let has_no_child = self.tracers.take_childless(thread) && call.restarted;
        Ok(match self.report(thread, call) {
            Report::Status(tid, status) => Verdict::Return(self.answer(thread, call, tid, status)?),
            Report::NothingYet if has_no_child => Verdict::Sleep(None),
            Report::NothingYet | Report::NoTracee => Verdict::Run,
        })
    }

    fn amend(&mut self, turn: &mut Turn, call: &Call, result: i64) -> Result<i64> {
        let (thread, has_no_child) = (&turn.thread(), result == -i64::from(ECHILD));
        if !has_no_child && !restart::RESTART_CODES.contains(&result) {
            return Ok(result);
        }
        Ok(match self.report(thread, call) {
            Report::Status(tid, status) => self.answer(thread, call, tid, status)?,
            _ if call.is_emulated => restart::ERESTARTSYS,
            Report::NothingYet if has_no_child && Request::of(call).options & WNOHANG != 0 => 0,
            Report::NothingYet if has_no_child => {
                self.tracers.note_childless(thread);
                // The kernel restarts a call only on its way through signal handling.
                turn.interrupt()?;
                restart::ERESTARTSYS
            }
            Report::NothingYet | Report::NoTracee => result,
        })
    }
}

impl Wait {
    fn report(&self, thread: &Thread, call: &Call) -> Report {
        let Request { kind, id, options, .. } = Request::of(call);
        let group_of = |thread: &Thread| thread.task().stat_field(GROUP_FIELD).ok();
        let wanted = |tracee: &Tracee| match kind {
            P_ALL => true,
            P_PID => tracee.tid == id,
            // A dead tracee's group can no longer be asked for.
            P_PGID => tracee.thread.upgrade().and_then(|it| group_of(&it)).is_none_or(|group| {
                Some(group) == if id == 0 { group_of(thread) } else { Some(id as u64) }
            }),
            _ => false,
        };
        let how = (options & WEXITED != 0, options & WNOWAIT == 0);
        self.tracers.report(thread.process, &wanted, how)
    }

    fn answer(&self, thread: &Thread, call: &Call, tid: i32, status: i32) -> io::Result<i64> {
        let give = |address: Addr, bytes: &[u8]| match address {
            Addr::NULL => Ok(()),
            _ => give(&self.journal, thread, address, bytes),
        };
        let is_wait4 = call.number == __NR_wait4;
        let given = if is_wait4 {
            give(Addr(call.args[1]), status.as_bytes())
        } else {
            let (code, detail) = match (status & 0x7f, status & 0x80) {
                (0x7f, _) => (CLD_TRAPPED, status >> 8),
                (0, _) => (CLD_EXITED, status >> 8),
                (signal, 0) => (CLD_KILLED, signal),
                (signal, _) => (CLD_DUMPED, signal),
            };
            let info = [Signal::SIGCHLD.0.into(), 0, code as i32, 0, tid, 0, detail];
            give(Addr(call.args[2]), info.as_bytes())
        };
        let usage = || give(Request::of(call).usage, &[0; size_of::<rusage>()]);
        Ok(match refusable(given.and_then(|()| usage()))? {
            Ok(()) if is_wait4 => tid.into(),
            Ok(()) => 0,
            Err(_) => -i64::from(EFAULT),
        })
    }
}

impl Request {
    fn of(call: &Call) -> Self {
        let [first, second, third, fourth, fifth, _] = call.args;
        if call.number != __NR_wait4 {
            let (kind, id, options) = (first as u32, second as i32, fourth as u32);
            return Self { kind, id, options, usage: Addr(fifth) };
        }
        let (kind, id) = match first as i32 {
            -1 => (P_ALL, 0),
            group @ ..=0 => (P_PGID, group.wrapping_neg()),
            pid => (P_PID, pid),
        };
        Self { kind, id, options: third as u32 | WEXITED, usage: Addr(fourth) }
    }
}
