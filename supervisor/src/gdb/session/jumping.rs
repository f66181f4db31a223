//! `run`, which goes straight to the start, an event or a checkpoint.
//!
//! A client resumes a program as soon as it has started it (Delve in the direction that it last
//! went), and that request gets a stop at once. But gdb passes Ctrl-C on only after it has resumed
//! the program, so a long jump is finished during that request.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use linux_raw_sys::general::PROT_EXEC;
use trace_format::ThreadId;

use super::Session;
use crate::debugger::Divergence;
use crate::debugger::{Interrupted, Mapping, Stop, StopReason};
use crate::gdb::plan::{Jump, Plan, Report};
use crate::trace::Damaged;

/// How long gdb is kept waiting for the program to start.
const START_TIME: Duration = Duration::from_millis(250);

impl Session {
    pub fn start_at(&mut self, place: &str) -> Result<()> {
        self.abandon_calls()?;
        let (program, is_gdb) = (self.debugger.executable(), self.client.is_gdb);
        let began = Instant::now();
        let outcome = self.jump(place, &mut || is_gdb && began.elapsed() > START_TIME);
        let is_same_program = self.debugger.executable() == program;
        let (mut thread, mut plan) = (self.debugger.current_thread(), Plan::default());
        match outcome {
            Ok(shown) => thread = shown,
            Err(error) if error.is::<Interrupted>() => {
                let shown = is_same_program.then(|| self.stored_code());
                plan.jump = Some(Jump { place: place.into(), shown });
            }
            // gdb shows no reason for a refusal, and would be left with no process.
            Err(error) if is_gdb => self.report_failed_jump(error),
            Err(error) => return Err(error),
        }
        self.breakpoints.clear(&mut self.debugger);
        (self.plan, self.is_alive) = (plan, true);
        self.stop = Stop { thread, reason: StopReason::Step };
        self.select(thread);
        self.queue_arrival(Report::Halt(thread), !is_same_program);
        Ok(())
    }

    pub(super) fn finish_jump(&mut self, interrupted: &mut dyn FnMut() -> bool) {
        let Some(Jump { place, shown }) = self.plan.jump.take() else { return };
        let outcome = self.jump(&place, interrupted);
        let thread = self.debugger.current_thread();
        let report = match outcome {
            Ok(thread) => Report::Halt(thread),
            Err(error) if error.is::<Interrupted>() => {
                Report::Stop(Stop { thread, reason: StopReason::Interrupted })
            }
            Err(error) => {
                self.report_failed_jump(error);
                Report::Halt(thread)
            }
        };
        self.queue_arrival(report, shown != Some(self.stored_code()));
    }

    /// Goes where an argument of `run` says: nothing is the start, `N` is an event and `cN` is a
    /// checkpoint. Returns the thread to show.
    fn jump(&mut self, place: &str, interrupted: &mut dyn FnMut() -> bool) -> Result<ThreadId> {
        if let Some(number) = place.strip_prefix('c') {
            return self.checkpoints.go_to(&mut self.debugger, number);
        }
        if place.is_empty() {
            self.debugger.restart()?;
        } else {
            let event = place.parse().ok().with_context(|| {
                format!("`run` takes the number of an event, or nothing, and not {place:?}")
            })?;
            self.debugger.go_to_event(event, interrupted)?;
        }
        Ok(self.debugger.current_thread())
    }

    /// A place that does not exist is the user's slip, and no failure of the replay.
    fn report_failed_jump(&mut self, error: anyhow::Error) {
        self.console.push(format!("backspin: {error:#}"));
        if error.is::<Divergence>() || error.is::<Damaged>() {
            self.failure.get_or_insert(error);
        }
    }

    /// Only news of an `exec` makes gdb look afresh at the program and its libraries.
    fn queue_arrival(&mut self, report: Report, has_other_code: bool) {
        let exec = Report::Stop(Stop { thread: report.thread(), reason: StopReason::Exec });
        let reports = has_other_code.then_some(exec).into_iter().chain([report]);
        self.plan.queued = reports.map(|report| (None, report)).collect();
    }

    fn stored_code(&self) -> Vec<Mapping> {
        let mut mappings = self.debugger.mappings();
        mappings.retain(|it| it.protection & PROT_EXEC != 0 && it.object.is_some());
        mappings
    }
}
