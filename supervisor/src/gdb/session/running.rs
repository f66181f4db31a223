//! Runs the replay as the client asks, and picks the stops that it is told of.
//!
//! A client believes that it chooses which threads run. In a replay they all run as recorded, and
//! gdb aborts on a stop in a thread that it believes to be held. So those stops are left out, or,
//! where gdb only holds the others to step over a breakpoint, put off until it lets them run.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use anyhow::Result;
use trace_format::{Addr, ThreadId};

use super::Session;
use crate::debugger::{Catches, Direction, Motion, Signal, Stop, StopReason};
use crate::gdb::plan::{Catching, Report, Request};
use crate::gdb::threads::KnownThreads;

impl Session {
    /// Carries out the latest request. An error becomes a message and a stop.
    pub fn run(&mut self, interrupted: &mut dyn FnMut() -> bool) -> Report {
        let mut report = self.next_report(interrupted).unwrap_or_else(|error| {
            self.console.push(format!("backspin: {error:#}"));
            self.failure.get_or_insert(error);
            Report::Halt(self.expected_thread().unwrap_or_else(|| self.debugger.threads()[0].id))
        });
        if let Report::Stop(Stop { thread, reason }) = report {
            if reason == StopReason::Exec {
                self.forget_program();
                report = if self.client.follows_exec { report } else { Report::Halt(thread) };
            }
            if let StopReason::Fork { pid, shares_memory } = reason {
                self.hold_child(thread, pid, shares_memory);
            }
            let remark = self.remark(reason).filter(|_| self.client.is_gdb);
            self.console.extend(remark);
        }
        self.stop = match report {
            _ if self.debugger.is_in_copy() => self.stop,
            Report::Stop(stop) => stop,
            Report::NoFuture(_) => self.stop,
            _ => Stop { thread: report.thread(), reason: StopReason::Step },
        };
        self.is_stop_shown = false;
        self.select(report.thread());
        match self.debugger.threads().into_iter().find(|it| it.id == report.thread()) {
            Some(info) => self.inferior.threads.meet(info),
            None => self.inspected = None,
        }
        report
    }

    pub fn note_stop_shown(&mut self) {
        self.is_stop_shown = true;
    }

    /// A client forgets all this at an `exec`, without saying so.
    fn forget_program(&mut self) {
        self.inferior.breakpoints.clear(&mut self.debugger);
        (self.inferior.symbols, self.inferior.libraries) = Default::default();
        // The `exec` that ends a `run` is followed by the threads that gdb had.
        if !self.plan.queued.iter().any(|(_, report)| matches!(report, Report::NewThread(_))) {
            self.inferior.threads = KnownThreads::default();
        }
    }

    fn next_report(&mut self, interrupted: &mut dyn FnMut() -> bool) -> Result<Report> {
        if let Some(outcome) = self.run_call(interrupted) {
            return outcome;
        }
        self.abandon_calls()?;
        let request = self.plan.request.clone();
        if let Some(report) = self.finish_jump(interrupted) {
            return Ok(report);
        }
        match self.plan.queued.pop_front() {
            Some((direction, report))
                if direction.is_none_or(|it| it == request.direction)
                    && !request.holds(report.thread()) =>
            {
                return Ok(report);
            }
            _ => self.plan.queued.clear(),
        }
        let thread = self.expected_thread().unwrap_or(self.debugger.current_thread());
        if self.client.is_gdb && interrupted() {
            return Ok(Report::Stop(Stop { thread, reason: StopReason::Interrupted }));
        }
        // With `handle SIGKILL nostop`, gdb would resume from the end for ever.
        if let (StopReason::End { .. }, Direction::Forward) = (self.stop.reason, request.direction)
            && self.client.is_gdb
            && !self.is_stop_shown
        {
            return Ok(Report::NoFuture(thread));
        }
        self.undone_jit_action = None;
        self.debugger.set_catches(self.catches(&request));
        let event = self.debugger.event_number();
        let mut report = self.travel(&request, interrupted)?;
        if request.direction == Direction::Forward {
            return Ok(report);
        }
        if let Report::Stop(Stop { reason: reason @ StopReason::Start, .. }) = &mut report
            && self.catching.execs
            && request.step.is_none()
            && !matches!(self.stop.reason, StopReason::Exec | StopReason::Start)
            && self.debugger.facts().began_with_exec
        {
            *reason = StopReason::Exec;
            return Ok(report);
        }
        self.note_jit_change_undone(report.thread());
        // The loader tells gdb that it is adding a library only after it has listed it, so going
        // backward, gdb never hears that the library has gone.
        // No library is unmapped without an event, which spares most steps the look.
        let is_near = request.step.is_some() && self.debugger.event_number() == event;
        if !is_near && self.libraries_have_changed() {
            self.plan.queued.push_front((Some(request.direction), report));
            return Ok(Report::Libraries(report.thread()));
        }
        Ok(report)
    }

    fn catches(&self, Request { direction, step, .. }: &Request) -> Catches {
        if *direction == Direction::Backward && step.is_some() {
            return Catches::NONE;
        }
        let Catching { syscalls, passed_signals, forks, .. } = &self.catching;
        Catches {
            syscalls: syscalls.clone(),
            forks: self.client.follows_forks && (*direction == Direction::Forward || *forks),
            signals: passed_signals.map_or(0, |passed| !passed),
        }
    }

    /// Moves the replay to the next stop that the client is to be told of.
    fn travel(
        &mut self,
        request: &Request,
        interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<Report> {
        let origin = self.place_of_step(request);
        let step_over = origin.filter(|(_, position)| self.is_step_over(*position));
        let mut motion = request.motion();
        let mut stop = loop {
            let stop = self.debugger.resume(request.direction, motion, interrupted)?;
            match stop.reason {
                StopReason::Signal(info) if self.is_passed(info.signal(), stop.thread) => {}
                reason
                    if request.holds(stop.thread)
                        && (reason.is_catch()
                            || matches!(
                                reason,
                                StopReason::Breakpoint | StopReason::Watchpoint(_)
                            )) =>
                {
                    if let Some(report) = step_over.and_then(|it| self.cut_short(it)) {
                        self.plan.queued.push_back((Some(request.direction), Report::Stop(stop)));
                        return Ok(report);
                    }
                }
                _ => break stop,
            }
            if interrupted() {
                break Stop { reason: StopReason::Interrupted, ..stop };
            }
            if let Some((thread, _)) = self.place_of_step(request).filter(|it| Some(*it) != origin)
            {
                motion = Motion::FinishStep(thread);
            }
        };
        if request.holds(stop.thread) {
            stop.thread = self.expected_thread().unwrap_or(stop.thread);
        }
        Ok(Report::Stop(stop))
    }

    /// The thread that the request steps, and where that is now.
    fn place_of_step(&mut self, request: &Request) -> Option<(ThreadId, Addr)> {
        let thread = request.step?;
        Some((thread, self.debugger.registers(thread).ok()?.ip()))
    }

    /// Whether a step from `position` is gdb's step over a breakpoint.
    fn is_step_over(&mut self, position: Addr) -> bool {
        self.client.is_gdb && self.inferior.breakpoints.was_removed(position)
    }

    /// A report that makes gdb end its step over a breakpoint, and so let every thread run.
    fn cut_short(&mut self, (thread, breakpoint): (ThreadId, Addr)) -> Option<Report> {
        Some(match self.debugger.registers(thread).ok()?.ip() == breakpoint {
            true => Report::IgnoredSignal(thread),
            false => Report::Stop(Stop { thread, reason: StopReason::Step }),
        })
    }

    /// A live thread that the latest request lets stop.
    fn expected_thread(&self) -> Option<ThreadId> {
        let mut threads = self.plan.request.threads.iter().copied().chain([self.selected]);
        threads.find(|thread| self.tid_of(*thread).is_some())
    }

    /// gdb must hear of a signal that interrupts a forward step, so as to step over its handler.
    fn is_passed(&self, signal: Signal, thread: ThreadId) -> bool {
        let Request { direction, step, .. } = self.plan.request;
        self.catching.passed_signals.is_some_and(|passed| passed & signal.bit() != 0)
            && (direction, step) != (Direction::Forward, Some(thread))
    }

    /// What the user should know about a stop, beyond what gdb will say.
    fn remark(&self, reason: StopReason) -> Option<String> {
        match reason {
            StopReason::End { .. } => self.describe_end(),
            StopReason::Watchpoint(_) => {
                let writer =
                    self.debugger.running_pid().filter(|pid| *pid != self.debugger.pid())?;
                let (when, command) = match self.plan.request.direction {
                    Direction::Forward => ("has changed", "reverse-continue"),
                    Direction::Backward => ("is about to change", "continue"),
                };
                Some(format!(
                    "Process {writer} {when} watched memory. To see how, give `process {writer}`, \
                     watch that memory there, and `{command}`."
                ))
            }
            StopReason::Exec if !self.files.loader_is_unchanged(&self.debugger) => Some(
                "This program's loader is not this machine's. Unless `show sysroot` says \
                 \"target:\", give `set sysroot target:` and `run`."
                    .into(),
            ),
            _ => None,
        }
    }

    /// Says how the program ended, if the replay stands at its end.
    pub fn describe_end(&self) -> Option<String> {
        let StopReason::End { status } = self.debugger.last_stop()?.reason else { return None };
        let status = status.map(ExitStatus::from_raw);
        Some(match (status.and_then(|it| it.code()), status.and_then(|it| it.signal())) {
            (Some(code), _) => format!("End of the recording: the program exited with {code}."),
            (_, Some(signal)) => {
                format!("End of the recording: {} killed the program.", Signal(signal as u8))
            }
            _ => "End of the recording, which stopped before the program did.".into(),
        })
    }
}
