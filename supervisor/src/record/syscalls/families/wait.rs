//! `wait4` and `waitid`, by which a tracer also learns of its tracees.
//!
//! The kernel waits for the caller's real children, and the supervisor interrupts it when a tracee has
//! news. A caller that turns out to have no such children makes the call again, and then only sleeps.

use std::io;
use std::rc::Rc;

use linux_raw_sys::errno::{ECHILD, EFAULT};
use linux_raw_sys::general::{WEXITED, WNOHANG, WNOWAIT};

use super::plain::give;
use crate::record::call::{Call, restart};
use crate::record::failure::{Result, refusable};
use crate::record::journal::Journal;
use crate::record::model::{Thread, Turn};
use crate::record::ptrace::{Report, Tracee, Tracers, WaitRequest};
use crate::record::syscalls::family::{Family, Verdict};

pub struct Wait {
    pub journal: Rc<Journal>,
    pub tracers: Rc<Tracers>,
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
            Report::NothingYet if has_no_child && request(call).options & WNOHANG != 0 => 0,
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
        let request = request(call);
        let wanted = |tracee: &Tracee| {
            request.wants(thread.task(), tracee.tid, tracee.thread.upgrade().map(|it| it.task()))
        };
        let how = (request.options & WEXITED != 0, request.options & WNOWAIT == 0);
        self.tracers.report(thread.process, &wanted, how)
    }

    fn answer(&self, thread: &Thread, call: &Call, tid: i32, status: i32) -> io::Result<i64> {
        let given =
            request(call).answer(tid, status, |at, bytes| give(&self.journal, thread, at, bytes));
        Ok(refusable(given)?.unwrap_or(-i64::from(EFAULT)))
    }
}

fn request(call: &Call) -> WaitRequest {
    WaitRequest::of(call.number, call.args)
}
