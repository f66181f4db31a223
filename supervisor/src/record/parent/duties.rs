//! Passes signals on, enforces `--timeout`, and stands in for a container's first process.

use std::cell::{Cell, RefCell};
use std::io::{self, Write};
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::relay::Relay;
use crate::record::stops::Stops;
use crate::sys::process;
use crate::tracee::{Signal, SignalInfo, Task};

/// How long threads that make no syscall get to come to rest. Replay cannot run them any further.
const GRACE: Duration = Duration::from_millis(100);

pub struct Parent {
    stops: Rc<Stops>,
    relay: RefCell<Relay>,
    deadline: Option<Instant>,
    /// When the time limit was found to be reached.
    timed_out: Cell<Option<Instant>>,
}

#[derive(PartialEq)]
pub enum TimeLimit {
    NotReached,
    /// The program is killed shortly. Its threads should come to rest, so that the trace shows where.
    JustReached,
    Passed,
}

impl Parent {
    pub fn new(stops: Rc<Stops>, relay: Relay, timeout: Option<Duration>) -> Self {
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        Self { stops, relay: relay.into(), deadline, timed_out: Cell::default() }
    }

    /// Sleeps until a task stops, a signal comes, or `longest` has passed.
    pub fn sleep(&self, longest: Duration) {
        self.relay.borrow_mut().sleep(longest, &self.stops);
    }

    pub fn note_arrival(&self, info: &SignalInfo) {
        self.relay.borrow_mut().note_arrival(info);
    }

    pub fn note_job_control(&self, pid: i32, is_stopped: bool) {
        if Task(pid) == self.stops.root() {
            self.relay.borrow_mut().follow_job_control(is_stopped);
        }
    }

    /// Returns whether more signals wait to be passed on.
    pub fn relay_signals(&self, now: Instant) -> bool {
        self.relay.borrow_mut().pass_on(now, &self.stops)
    }

    pub fn enforce_time_limit(&self, now: Instant) -> TimeLimit {
        if self.deadline.is_none_or(|deadline| now < deadline) {
            return TimeLimit::NotReached;
        }
        let Some(since) = self.timed_out.get() else {
            self.timed_out.set(Some(now));
            let warning = "the program has run out of time (--timeout), and is killed";
            let _ = writeln!(io::stderr(), "backspin: warning: {warning}");
            return TimeLimit::JustReached;
        };
        if now - since >= GRACE {
            self.kill_all();
        }
        TimeLimit::Passed
    }

    pub fn has_timed_out(&self) -> bool {
        self.timed_out.get().is_some()
    }

    /// A container ends with its first process, in whose place Backspin may be. Returns whether all
    /// is over, though processes that were never traced may be left.
    pub fn ends_container(&self) -> bool {
        let ends = std::process::id() == 1 && self.stops.root_status().is_some();
        if ends {
            self.kill_all();
        }
        ends && self.stops.tasks().is_empty()
    }

    /// As `wait` gives it. Only death by `SIGKILL` can go unseen, while code is being injected.
    pub fn status(&self) -> i32 {
        self.stops
            .root_status()
            .filter(|_| !self.has_timed_out())
            .unwrap_or(Signal::SIGKILL.0.into())
    }

    fn kill_all(&self) {
        self.stops
            .tasks()
            .iter()
            .for_each(|task| drop(process::signal_thread(task.0, Signal::SIGKILL.0.into())));
    }
}
