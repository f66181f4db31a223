//! The tracer's side: when the program's death is let through, and when the program is killed.

use std::cell::Cell;
use std::io::{self, Write};
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::front::ENDING;
use super::roles::{Arrangement, Line};
use crate::faults;
use crate::record::stops::Stops;
use crate::sys::process;
use crate::tracee::{Signal, Task};

/// The tracer's exit status after `--timeout`.
pub(super) const OUT_OF_TIME: u8 = 128 + Signal::SIGKILL.0;
/// How long threads that make no syscall get to come to rest before `--timeout` kills them.
const TIME_TO_REST: Duration = Duration::from_millis(100);
/// How long the first process's death is held back for others that may be about to end too. It is
/// short, because a zombie takes no Ctrl-C.
const TIME_TO_FOLLOW: Duration = Duration::from_millis(100);
/// The same for others that have been killed already, which only a stuck device keeps for so long.
const TIME_TO_DIE: Duration = Duration::from_secs(10);

pub struct Parent {
    arrangement: Arrangement,
    stops: Rc<Stops>,
    /// The process that stays as the program's parent, for as long as it lives.
    relay: Cell<Option<i32>>,
    deadline: Option<Instant>,
    duration: Option<Duration>,
    /// When the program began to run under the recorder.
    began: Cell<Option<Instant>>,
    /// Whether the process that was started is a [front](super::Front), and has asked for the end.
    is_dismissed: Option<Cell<bool>>,
    /// When the time limit was found to be reached.
    timed_out: Cell<Option<Instant>>,
    killed_for_time: Cell<bool>,
    /// When the first process was found dead, with others left.
    outlived: Cell<Option<Instant>>,
}

#[derive(PartialEq)]
pub enum TimeLimit {
    NotReached,
    /// The program is killed shortly. Its threads should come to rest, so that the trace shows where.
    JustReached,
    Passed,
}

impl Parent {
    /// There is no `line` to a process that is attached to.
    pub fn new(
        line: Option<Line>,
        stops: Rc<Stops>,
        timeout: Option<Duration>,
        duration: Option<Duration>,
    ) -> Self {
        let arrangement = line.as_ref().map_or(Arrangement::StandIn, |line| line.arrangement);
        let is_dismissed = line.is_none().then(Cell::default);
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let relay =
            Cell::new(line.filter(|_| arrangement != Arrangement::StandIn).map(|it| it.starter));
        let (began, timed_out, killed_for_time, outlived) = Default::default();
        Self {
            arrangement,
            stops,
            relay,
            deadline,
            duration,
            began,
            is_dismissed,
            timed_out,
            killed_for_time,
            outlived,
        }
    }

    /// Why the user wants the trace to end now, though the program has not.
    pub fn wish_to_end(&self, now: Instant) -> Option<&'static str> {
        self.began.update(|began| began.or(Some(now)));
        if let Some(is_dismissed) = &self.is_dismissed {
            is_dismissed.update(|it| it || process::take_signal(ENDING, Duration::ZERO).is_some());
            if is_dismissed.get() {
                return Some("it was asked to end");
            }
        }
        let (began, duration) = self.began.get().zip(self.duration)?;
        (now - began >= duration).then_some("its --duration was over")
    }

    /// For how long the program has run under the recorder.
    pub fn recorded_for(&self) -> Duration {
        self.began.get().map_or(Duration::ZERO, |began| began.elapsed())
    }

    /// Sleeps until a task stops, or `longest` has passed.
    pub fn sleep(&self, longest: Duration) {
        self.stops.sleep(longest);
    }

    /// The relay stops with the program, and has to go on with it whoever continues that.
    pub fn note_job_control(&self, pid: i32, is_stopped: bool) {
        if Task(pid) == self.stops.root() && !is_stopped {
            self.continue_relay();
        }
    }

    /// Kills what has to end: at the time limit, with the container, or with a relay that was killed.
    pub fn enforce_limits(&self, now: Instant) -> TimeLimit {
        if self.arrangement == Arrangement::Container && self.stops.root_status().is_some() {
            self.kill_all();
        }
        if self.relay.get().is_some() && self.living_relay().is_none() {
            // `SIGKILL` cannot be passed on. Nobody can tell whether it was for the whole job.
            self.relay.set(None);
            let (root, kill) = (self.stops.root(), Signal::SIGKILL.0.into());
            if self.stops.root_status().is_none() {
                let _ = process::signal_process(root.0, kill);
                let _ = process::signal_group(root.0, kill);
            }
        }
        if self.deadline.is_none_or(|deadline| now < deadline) {
            return TimeLimit::NotReached;
        }
        let Some(since) = self.timed_out.get() else {
            self.timed_out.set(Some(now));
            return TimeLimit::JustReached;
        };
        if now - since >= TIME_TO_REST && !self.stops.tasks().is_empty() {
            if !self.killed_for_time.replace(true) {
                let warning = "the program has run out of time (--timeout), and is killed";
                let _ = writeln!(io::stderr(), "backspin: warning: {warning}");
            }
            self.kill_all();
        }
        TimeLimit::Passed
    }

    pub fn has_timed_out(&self) -> bool {
        self.timed_out.get().is_some()
    }

    /// Whether the first process's death can be held back no longer for the processes that are left.
    pub fn is_outlived(&self) -> bool {
        if !self.stops.is_holding_death() || !self.stops.is_empty() {
            return false;
        }
        let since = self.outlived.get().unwrap_or_else(Instant::now);
        self.outlived.set(Some(since));
        let is_killed = |task: &Task| {
            let pending = faults::uncounted(|| task.status_masks(["ShdPnd"]));
            pending.ok().is_none_or(|[pending]| pending & Signal::SIGKILL.bit() != 0)
        };
        let waited = since.elapsed();
        waited >= TIME_TO_FOLLOW
            && (waited >= TIME_TO_DIE || !self.stops.tasks().iter().all(is_killed))
    }

    /// What the user is told of the run, as `wait` gives it. Only death by `SIGKILL` can go unseen,
    /// while code is being injected.
    pub fn status(&self) -> i32 {
        let is_overruled = self.killed_for_time.get() && self.arrangement != Arrangement::StandIn;
        self.stops.root_status().filter(|_| !is_overruled).unwrap_or(Signal::SIGKILL.0.into())
    }

    /// Returns the tracer's exit status.
    pub fn finish(&self) -> u8 {
        // It may have stopped only after the program was continued.
        self.continue_relay();
        if self.killed_for_time.get() { OUT_OF_TIME } else { 0 }
    }

    fn living_relay(&self) -> Option<i32> {
        self.relay.get().filter(|relay| *relay == std::os::unix::process::parent_id() as i32)
    }

    fn continue_relay(&self) {
        if let Some(relay) = self.living_relay() {
            let _ = process::signal_process(relay, Signal::SIGCONT.0.into());
        }
    }

    fn kill_all(&self) {
        self.stops
            .tasks()
            .iter()
            .for_each(|task| drop(process::signal_thread(task.0, Signal::SIGKILL.0.into())));
    }
}
