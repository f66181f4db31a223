//! `run`, which goes straight to the start, an event or a checkpoint.
//!
//! A debugger resumes a program as soon as it has started it, Delve in the direction that it last
//! went, and that request gets a stop at once. But gdb passes Ctrl-C on only after it has resumed,
//! so a long way is finished then.

use std::time::{Duration, Instant};

use anyhow::Result;
use linux_raw_sys::general::PROT_EXEC;

use super::commands;
use super::running::{Plan, Report};
use super::target::Inferior;
use crate::debugger::{Interrupted, Mapping, Stop, StopReason};

/// How long gdb is kept waiting for the program to start.
const START_TIME: Duration = Duration::from_millis(250);

/// One that is under way.
pub struct Jump {
    place: String,
    /// The code that gdb was shown, unless it was of another program than gdb has loaded.
    shown: Option<Vec<Mapping>>,
}

impl Inferior {
    pub fn start_at(&mut self, place: &str) -> Result<()> {
        self.abandon_calls()?;
        let (program, is_gdb) = (self.debugger.executable(), self.files.client_is_gdb);
        let began = Instant::now();
        let outcome = commands::jump(self, place, &mut || is_gdb && began.elapsed() > START_TIME);
        let is_same_program = self.debugger.executable() == program;
        let (mut thread, mut plan) = (self.debugger.current_thread(), Plan::default());
        match outcome {
            Ok(shown) => thread = shown,
            Err(error) if error.is::<Interrupted>() => {
                let shown = is_same_program.then(|| self.stored_code());
                plan.jump = Some(Jump { place: place.into(), shown });
            }
            // gdb shows no reason for a refusal, and would be left with no process.
            Err(error) if is_gdb => plan.complaint = Some(error),
            Err(error) => return Err(error),
        }
        self.remove_all_breakpoints();
        (self.plan, self.is_alive) = (plan, true);
        (self.stop, self.selected) = (Stop { thread, reason: StopReason::Step }, thread);
        self.owe_arrival(Report::Halt(thread), !is_same_program);
        Ok(())
    }

    pub fn finish_jump(&mut self, interrupted: &mut dyn FnMut() -> bool) {
        let Some(Jump { place, shown }) = self.plan.jump.take() else { return };
        let outcome = commands::jump(self, &place, interrupted);
        let thread = self.debugger.current_thread();
        let report = match outcome {
            Ok(thread) => Report::Halt(thread),
            Err(error) if error.is::<Interrupted>() => {
                Report::Stop(Stop { thread, reason: StopReason::Interrupted })
            }
            Err(error) => {
                self.plan.complaint = Some(error);
                Report::Halt(thread)
            }
        };
        self.owe_arrival(report, shown != Some(self.stored_code()));
    }

    /// Only news of an `exec` makes gdb look afresh at the program and its libraries.
    fn owe_arrival(&mut self, report: Report, has_other_code: bool) {
        let exec = Report::Stop(Stop { thread: report.thread(), reason: StopReason::Exec });
        let reports = has_other_code.then_some(exec).into_iter().chain([report]);
        self.plan.owed = reports.map(|report| (None, report)).collect();
    }

    fn stored_code(&self) -> Vec<Mapping> {
        let mut mappings = self.debugger.mappings();
        mappings.retain(|it| it.protection & PROT_EXEC != 0 && it.object.is_some());
        mappings
    }
}
