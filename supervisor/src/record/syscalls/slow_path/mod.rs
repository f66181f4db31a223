//! Takes a call through its steps.

mod entering;
mod interrupted;
mod leaving;

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use trace_format::{Registers, ThreadId};

use super::families::Families;
use super::routing::Routing;
use super::stages::{Stage, Syscall};
use super::timeouts::SocketTimeouts;
use crate::record::call::{Call, restart, rewound};
use crate::record::failure::{Failure, Result};
use crate::record::journal::Journal;
use crate::record::model::{Continuation, Halted, Next, SlowPath, Thread, Turn};
use crate::record::outputs::Outputs;
use crate::record::points::Points;
use crate::record::ptrace::Tracers;
use crate::record::schedule::Scheduler;
use crate::record::seccomp::Filters;
use crate::record::signals::Signals;
use crate::record::stats::Counters;
use crate::record::table::Table;

pub struct Syscalls {
    families: Families,
    routing: Routing,
    timeouts: SocketTimeouts,
    journal: Rc<Journal>,
    points: Rc<Points>,
    scheduler: Rc<Scheduler>,
    signals: Rc<Signals>,
    filters: Rc<Filters>,
    tracers: Rc<Tracers>,
    outputs: Rc<Outputs>,
    counters: Rc<Counters>,
    stages: Table<ThreadId, Stage>,
}

impl Syscalls {
    #[allow(clippy::too_many_arguments, reason = "it names each owner that a call passes by")]
    pub fn new(
        families: Families,
        routing: Routing,
        timeouts: SocketTimeouts,
        journal: Rc<Journal>,
        points: Rc<Points>,
        scheduler: Rc<Scheduler>,
        signals: Rc<Signals>,
        filters: Rc<Filters>,
        tracers: Rc<Tracers>,
        outputs: Rc<Outputs>,
        counters: Rc<Counters>,
    ) -> Self {
        let stages = Table::default();
        Self {
            families,
            routing,
            timeouts,
            journal,
            points,
            scheduler,
            signals,
            filters,
            tracers,
            outputs,
            counters,
            stages,
        }
    }

    /// For a thread that has waited in the middle of a call, and now has the baton.
    pub fn go_on(&self, turn: Turn) -> Result<Next> {
        match self.stages.remove(turn.thread().id) {
            Some(Stage::Traced(call)) => self.obey_tracer(turn, *call),
            Some(Stage::Entered(syscall)) => self.begin(turn, syscall),
            Some(Stage::Returned(syscall, registers)) => self.complete(turn, *syscall, &registers),
            Some(Stage::Abandoned(registers)) => self.rewind(turn, &registers),
            _ => Err(Failure::must_end("it waited for a call that it is not in")),
        }
    }

    /// For a thread that was found in a call, which began at this time and which the kernel may restart.
    pub fn note_wait(&self, thread: &Thread, began: u64) {
        thread.slot.wait_began.store(began, Relaxed);
        self.timeouts.backdate(thread, Duration::from_nanos(restart::now().saturating_sub(began)));
    }

    /// For a thread whose `exec` has succeeded.
    pub fn note_exec(&self, thread: &Thread) {
        self.stages.remove(thread.id);
        self.families.note_exec(thread);
        thread.set_slow_path(SlowPath::UserDispatch, false);
    }

    pub fn tick(&self, now: Instant) {
        self.timeouts.tick(now);
    }

    pub fn forget(&self, thread: &Thread) {
        self.timeouts.forget(thread);
        self.stages.remove(thread.id);
        self.outputs.unlock(thread);
        self.families.forget(thread);
    }

    /// Puts a thread back before the call that it has entered with `registers`.
    fn rewind(&self, turn: Turn, registers: &Registers) -> Result<Next> {
        let (thread, registers) = (turn.thread(), rewound(registers));
        thread.slot.has_declined.store(true, Relaxed);
        self.outputs.unlock(&thread);
        self.journal.log_registers(&thread, &registers);
        Ok(Next::Proceed(turn.rest_with(&registers)?))
    }

    fn await_baton(&self, halted: Halted, stage: Stage) -> Next {
        self.stages.set(halted.thread().id, stage);
        Next::WithBaton(Continuation::Syscall(halted))
    }

    fn syscall(&self, thread: &Thread, call: Call) -> Box<Syscall> {
        let (family, signals_before) =
            (self.families.of(&call), self.signals.taken_in_space(thread));
        Box::new(Syscall { call, family, signals_before })
    }
}
