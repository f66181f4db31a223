//! The calls that go differently after an attach, since the program has a life before and after the trace.

use std::rc::Rc;

use linux_raw_sys::general::{__NR_io_setup, __NR_io_uring_setup, __NR_rseq};
use trace_format::syscalls::{Handler, SlowCall};

use super::plain::{EndTrace, Refuse};
use super::rseq::RegisterRseq;
use crate::record::call::Call;
use crate::record::failure::Result;
use crate::record::journal::Journal;
use crate::record::model::Turn;
use crate::record::syscalls::family::{Family, Verdict};

/// `None` for a call that goes as it always does.
#[allow(non_upper_case_globals, reason = "these are the kernel's names")]
pub fn family_of(call: &Call, journal: &Rc<Journal>) -> Option<Box<dyn Family>> {
    const RING: &str = "a ring that the recorder stood in for could not outlast the detach";
    const STAND_IN: &str =
        "the recorder would have to stand in for the kernel, also after the detach";
    Some(match (call.number, call.row.handler()) {
        (__NR_rseq, _) => Box::new(RegisterRseq(journal.clone())),
        (__NR_io_uring_setup | __NR_io_setup, _) => Box::new(EndTrace(RING)),
        (_, Handler::Slow(SlowCall::Ptrace | SlowCall::UserDispatch)) => {
            Box::new(EndTrace(STAND_IN))
        }
        (_, Handler::Slow(SlowCall::Refuse { errno, reason, quiet })) => {
            Box::new(RefuseIfNew(Refuse { errno, reason, quiet, journal: journal.clone() }))
        }
        _ => return None,
    })
}

/// A program that ran before the trace may have found that the call works, and have no other way left.
struct RefuseIfNew(Refuse);

impl Family for RefuseIfNew {
    fn before(&mut self, turn: &mut Turn, call: &mut Call) -> Result<Verdict> {
        if turn.thread().undo.process().predates_trace() {
            return EndTrace(self.0.reason).before(turn, call);
        }
        self.0.before(turn, call)
    }
}
