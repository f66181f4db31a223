//! `run` and `restart`, which go straight to the start, an event or a checkpoint.
//!
//! A client resumes a program as soon as it has started it (Delve in the direction that it last
//! went), and that request gets a stop at once. But gdb passes Ctrl-C on only after it has resumed
//! the program, so a long jump is finished during that request.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use linux_raw_sys::general::PROT_EXEC;
use trace_format::ThreadId;

use super::Session;
use crate::debugger::{Divergence, Interrupted, Mapping, Stop, StopReason};
use crate::gdb::plan::{Jump, Plan, Report};
use crate::gdb::threads::KnownThreads;
use crate::trace::Damaged;

/// How long gdb is kept waiting for the program to start.
const START_TIME: Duration = Duration::from_millis(250);

impl Session {
    pub fn start_at(&mut self, place: &str) -> Result<()> {
        self.abandon_calls()?;
        let (program, is_gdb) = (self.debugger.executable(), self.client.is_gdb);
        let (pid, began) = (self.debugger.pid(), Instant::now());
        self.inferior.breakpoints.clear(&mut self.debugger);
        let outcome = self.jump(place, &mut || is_gdb && began.elapsed() > START_TIME);
        let is_same_program = self.debugger.executable() == program;
        if !is_same_program || self.debugger.pid() != pid {
            self.inferior.threads = KnownThreads::default();
        }
        // At `run`, gdb reads an executable again if that has changed.
        let is_same_program =
            is_same_program && !(is_gdb && self.files.executable_was_rebuilt(&self.debugger));
        let (mut thread, mut plan) = (self.debugger.current_thread(), Plan::default());
        plan.is_starting = true;
        match outcome {
            Ok(shown) => thread = shown,
            Err(error) if error.is::<Interrupted>() => {
                let shown = (is_same_program && !self.has_jit_code()).then(|| self.stored_code());
                plan.jump = Some(Jump::Run { place: place.into(), shown });
            }
            // gdb shows no reason for a refusal, and would be left with no process.
            Err(error) if is_gdb => self.report_failed_jump(error),
            Err(error) => return Err(error),
        }
        self.held.retain(|held| held.pid != self.debugger.pid());
        (self.plan, self.is_alive) = (plan, true);
        self.stop = Stop { thread, reason: StopReason::Step };
        self.select(thread);
        self.queue_arrival(Report::Halt(thread), !is_same_program);
        Ok(())
    }

    /// Gives the gdb command with which the script goes to a checkpoint. gdb keeps its threads only
    /// if it is not told to `run`, but nothing less makes it read another program or a JIT's code.
    pub(super) fn prepare_restart(&mut self, number: &str) -> String {
        let is_near = self.checkpoints.is_in_present_program(&self.debugger, number);
        match number.parse::<u64>() {
            Ok(known) if self.checkpoints.exists(number) && (!is_near || self.has_jit()) => {
                format!("run c{known}")
            }
            _ => {
                self.plan.jump = Some(Jump::Restart(format!("c{number}")));
                self.plan.queued.clear();
                self.abandon_calls().unwrap_or_else(|error| self.report_failed_jump(error));
                "backspin-restart-in-place".into()
            }
        }
    }

    /// Gives the gdb command that the script is to run once it has arrived.
    pub(super) fn after_restart(&mut self) -> String {
        if self.has_stale_watchpoints { "backspin-refresh-watchpoints" } else { "echo" }.into()
    }

    /// Drops what is left of a `run` that gdb gave up for a Ctrl-C before it resumed the program.
    /// The replay stays where it has got to.
    pub(super) fn forget_run(&mut self) {
        if self.plan.is_starting && self.client.is_gdb {
            self.plan = Plan { was_given_up: true, ..Plan::default() };
        }
    }

    /// After such a `run`, gdb may not have read the program's libraries. News of an `exec` makes it
    /// look afresh, but would turn a step into a `continue`, so this is only for the user's `continue`.
    pub(super) fn prepare_continue(&mut self) {
        if std::mem::take(&mut self.plan.was_given_up) {
            let exec = Stop { thread: self.debugger.threads()[0].id, reason: StopReason::Exec };
            self.plan.queued = [(None, Report::Stop(exec))].into();
        }
    }

    /// Queues the reports of its arrival. It returns one only if gdb is not ready for those yet.
    pub(super) fn finish_jump(&mut self, interrupted: &mut dyn FnMut() -> bool) -> Option<Report> {
        self.plan.is_starting = false;
        match self.plan.jump.take()? {
            Jump::Run { place, shown } => self.finish_run(place, shown, interrupted),
            Jump::Restart(place) => {
                if let Some(thread) = self.plan.request.step {
                    self.plan.jump = Some(Jump::Restart(place));
                    return Some(Report::IgnoredSignal(thread));
                }
                let thread = self.jump(&place, interrupted).unwrap_or_else(|error| {
                    self.report_failed_jump(error);
                    self.selected
                });
                self.has_stale_watchpoints = self.inferior.breakpoints.has_watchpoints();
                let libraries = self.libraries_have_changed().then_some(Report::Libraries(thread));
                let reports = libraries.into_iter().chain([Report::Halt(thread)]);
                self.plan.queued = reports.map(|report| (None, report)).collect();
            }
        }
        None
    }

    fn finish_run(
        &mut self,
        place: String,
        shown: Option<Vec<Mapping>>,
        interrupted: &mut dyn FnMut() -> bool,
    ) {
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
        let has_other_code = shown != Some(self.stored_code()) || self.has_jit_code();
        self.queue_arrival(report, has_other_code);
    }

    /// Goes where an argument of `run` says: nothing is the start, `N` is an event, `cN` is a
    /// checkpoint and `pN` is this moment in another process. Returns the thread to show.
    fn jump(&mut self, place: &str, interrupted: &mut dyn FnMut() -> bool) -> Result<ThreadId> {
        if let Some(number) = place.strip_prefix('c') {
            return self.checkpoints.go_to(&mut self.debugger, number);
        }
        if let Some(pid) = place.strip_prefix('p') {
            let switched =
                pid.parse().map_err(Into::into).and_then(|pid| self.debugger.switch_to(pid));
            switched.ok().with_context(|| {
                format!("no process {pid} is alive at this moment; `info processes` lists those that are")
            })?;
        } else if place.is_empty() {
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

    /// Only news of an `exec` makes gdb look afresh at the program and its libraries. gdb then meets
    /// the threads in the order that it did before, which gives them their old numbers.
    fn queue_arrival(&mut self, report: Report, has_other_code: bool) {
        let oldest = self.debugger.threads()[0].id;
        let exec = Report::Stop(Stop { thread: oldest, reason: StopReason::Exec });
        let known = self.inferior.threads.all().iter().filter(|_| self.client.is_gdb);
        let threads = known.map(|known| known.info.id).filter(|thread| *thread != oldest);
        let reports =
            has_other_code.then_some(exec).into_iter().chain(threads.map(Report::NewThread));
        self.plan.queued = reports.chain([report]).map(|report| (None, report)).collect();
    }

    fn stored_code(&self) -> Vec<Mapping> {
        let mut mappings = self.debugger.mappings();
        mappings.retain(|it| it.protection & PROT_EXEC != 0 && it.object.is_some());
        mappings
    }
}
