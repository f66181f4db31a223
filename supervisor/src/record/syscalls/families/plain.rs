//! Calls that need nothing but their row, calls that no row can describe, and calls that are refused.

use std::io;
use std::rc::Rc;

use trace_format::{Addr, Span};

use crate::points::Baseline;
use crate::record::call::{Call, writable_start};
use crate::record::failure::{Failure, Result, refusable};
use crate::record::journal::Journal;
use crate::record::model::{Thread, Turn};
use crate::record::points::Points;
use crate::record::syscalls::family::{Family, Verdict};

pub struct Plain;

impl Family for Plain {}

/// A call that may write anywhere. The pages that change while it runs are logged whole.
pub struct Undescribed {
    points: Rc<Points>,
    baseline: Option<Baseline>,
}

impl Undescribed {
    pub fn new(points: Rc<Points>) -> Self {
        Self { points, baseline: None }
    }
}

impl Family for Undescribed {
    fn before(&mut self, turn: &mut Turn, _: &mut Call) -> Result<Verdict> {
        self.baseline = Some(self.points.baseline(turn)?);
        Ok(Verdict::Run)
    }

    fn after(&mut self, turn: &mut Turn, _: &Call, _: i64) -> Result<()> {
        let Some(baseline) = &self.baseline else { return Ok(()) };
        Ok(self.points.log_changes_since(baseline, &turn.thread())?)
    }
}

pub struct Refuse {
    pub errno: u32,
    pub reason: &'static str,
    pub quiet: bool,
    pub journal: Rc<Journal>,
}

impl Family for Refuse {
    fn before(&mut self, _: &mut Turn, call: &mut Call) -> Result<Verdict> {
        Ok(if self.quiet {
            Verdict::fail(self.errno)
        } else {
            refuse(&self.journal, call, self.errno, self.reason)
        })
    }
}

/// Fails a call that would work natively, and tells the user why.
pub fn refuse(journal: &Journal, call: &Call, errno: u32, reason: &str) -> Verdict {
    let (name, number) = (call.row.name(), call.number);
    journal.warn(format!("refused the program's {name} (syscall {number}): {reason}"));
    Verdict::fail(errno)
}

pub struct EndTrace(pub &'static str);

impl Family for EndTrace {
    fn before(&mut self, _: &mut Turn, call: &mut Call) -> Result<Verdict> {
        Err(Failure::MustEnd(format!("its {} cannot be recorded: {}", call.row.name(), self.0)))
    }
}

/// An event's counts come by `read`, which needs nothing more.
pub struct PerfEventOpen;

impl Family for PerfEventOpen {
    fn before(&mut self, turn: &mut Turn, call: &mut Call) -> Result<Verdict> {
        const FLAGS: u64 = 40;
        const SIGTRAP: u64 = 1 << 37;
        let flags = refusable(turn.read_value::<u64>(Addr(call.args[0]) + FLAGS))?;
        if flags.is_ok_and(|flags| flags & SIGTRAP != 0) {
            return EndTrace("replay cannot repeat a counter's SIGTRAP").before(turn, call);
        }
        Ok(Verdict::Run)
    }
}

/// Writes an output of a call that the supervisor answers itself, and fails as the kernel would.
pub fn give(journal: &Journal, thread: &Thread, start: Addr, bytes: &[u8]) -> io::Result<()> {
    let written = thread.task().write(start, bytes);
    let span = Span { start, length: bytes.len() as u64 };
    let span = if written.is_ok() { span } else { writable_start(thread.task(), span)? };
    journal.log_memory(thread, span).and(written)
}
