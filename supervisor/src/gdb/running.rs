//! Runs the replay as the debugger asks, and picks the stops that it is told of.
//!
//! A debugger believes that it chooses which threads run. In a replay they all run as recorded, and
//! gdb aborts on a stop in a thread that it believes to be held. So those stops are left out, or,
//! where gdb only holds the others to step over a breakpoint, put off until it lets them run.

use std::collections::VecDeque;

use anyhow::Result;
use trace_format::{Addr, ThreadId};

use super::jumping::Jump;
use super::signals;
use super::target::Inferior;
use crate::debugger::{Direction, Motion, Stop, StopReason};
use crate::tracee::Signal;

#[derive(Clone)]
pub struct Request {
    pub direction: Direction,
    pub step: Option<ThreadId>,
    /// With `is_locked`, the only threads that the debugger expects to run.
    pub threads: Vec<ThreadId>,
    pub is_locked: bool,
}

impl Request {
    pub fn new(direction: Direction) -> Self {
        Self { direction, step: None, threads: Vec::new(), is_locked: false }
    }

    pub fn backward(sole_thread: Option<ThreadId>) -> Self {
        let threads = Vec::from_iter(sole_thread);
        Self { is_locked: !threads.is_empty(), threads, ..Self::new(Direction::Backward) }
    }

    fn holds(&self, thread: ThreadId) -> bool {
        self.is_locked && !self.threads.is_empty() && !self.threads.contains(&thread)
    }
}

pub struct Plan {
    pub request: Request,
    /// The thread of the latest `Hc`, if that named one.
    pub sole_thread: Option<ThreadId>,
    /// Why `run` did not go where it was told to, until the user has heard.
    pub complaint: Option<anyhow::Error>,
    /// What the next requests get in place of any motion, if they go this way; `None` is for either.
    pub owed: VecDeque<(Option<Direction>, Report)>,
    /// A `run` that the next request is to finish.
    pub jump: Option<Jump>,
}

impl Default for Plan {
    fn default() -> Self {
        let request = Request::new(Direction::Forward);
        Self { request, sole_thread: None, complaint: None, owed: VecDeque::new(), jump: None }
    }
}

#[derive(Clone, Copy)]
pub enum Report {
    Stop(Stop),
    /// The thread stands still for no reason of its own.
    Halt(ThreadId),
    /// The thread is still at the breakpoint that it is to step over, so a finished step would count
    /// as another hit. gdb hears instead of a signal that it ignores.
    Distraction(ThreadId),
}

impl Report {
    pub fn thread(self) -> ThreadId {
        match self {
            Self::Stop(Stop { thread, .. }) | Self::Halt(thread) | Self::Distraction(thread) => {
                thread
            }
        }
    }
}

impl Inferior {
    /// Carries out the latest request.
    pub fn run_to_stop(&mut self, interrupted: &mut dyn FnMut() -> bool) -> Result<Report> {
        let report = self.next_report(interrupted)?;
        if let Report::Stop(Stop { reason: StopReason::Exec, .. }) = report {
            // A debugger forgets them, and removes none.
            self.remove_all_breakpoints();
        }
        Ok(report)
    }

    fn next_report(&mut self, interrupted: &mut dyn FnMut() -> bool) -> Result<Report> {
        if let Some(outcome) = self.run_call(interrupted) {
            return outcome;
        }
        self.abandon_calls()?;
        let request = self.plan.request.clone();
        match self.plan.owed.pop_front() {
            Some((direction, report))
                if direction.is_none_or(|it| it == request.direction)
                    && !request.holds(report.thread()) =>
            {
                return Ok(report);
            }
            _ => self.plan.owed.clear(),
        }
        let motion = request.step.map_or(Motion::Continue, Motion::Step);
        let step_over = self.step_over(&request);
        let mut stop = loop {
            let stop = self.debugger.resume(request.direction, motion, interrupted)?;
            match stop.reason {
                StopReason::Signal(info) if self.is_passed(info.signal(), stop.thread) => {}
                StopReason::Breakpoint | StopReason::Watchpoint(_) | StopReason::Signal(_)
                    if request.holds(stop.thread) =>
                {
                    if let Some(report) = step_over.and_then(|it| self.cut_short(it)) {
                        self.plan.owed.push_back((Some(request.direction), Report::Stop(stop)));
                        return Ok(report);
                    }
                }
                _ => break stop,
            }
            if interrupted() {
                break Stop { reason: StopReason::Interrupted, ..stop };
            }
        };
        if request.holds(stop.thread) {
            stop.thread = self.expected_thread().unwrap_or(stop.thread);
        }
        Ok(Report::Stop(stop))
    }

    /// The thread and the breakpoint, if the request is to step the one over the other.
    fn step_over(&mut self, request: &Request) -> Option<(ThreadId, Addr)> {
        let thread = request.step.filter(|_| self.files.client_is_gdb)?;
        let position = self.debugger.registers(thread).ok()?.ip();
        self.inserted.is_lifted(position).then_some((thread, position))
    }

    /// What makes gdb end a step over a breakpoint, and let every thread run.
    fn cut_short(&mut self, (thread, breakpoint): (ThreadId, Addr)) -> Option<Report> {
        Some(match self.debugger.registers(thread).ok()?.ip() == breakpoint {
            true => Report::Distraction(thread),
            false => Report::Stop(Stop { thread, reason: StopReason::Step }),
        })
    }

    /// A live thread that the latest request lets stop.
    pub fn expected_thread(&self) -> Option<ThreadId> {
        let mut threads = self.plan.request.threads.iter().copied().chain([self.selected]);
        threads.find(|thread| self.tid_of(*thread).is_some())
    }

    /// gdb must hear of a signal that interrupts a forward step, so as to step over its handler.
    fn is_passed(&self, signal: Signal, thread: ThreadId) -> bool {
        let Request { direction, step, .. } = self.plan.request;
        self.passed_signals.contains(&signals::to_gdb(signal))
            && (direction, step) != (Direction::Forward, Some(thread))
    }
}
