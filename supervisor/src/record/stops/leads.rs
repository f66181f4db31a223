//! Where to look for the next stop, when there are too many tasks to look at them all each time.
//!
//! A wait for any task makes the kernel go through every tracee, which takes half a millisecond for
//! 4,000. A wait for one task takes a microsecond. So the recorder asks after the tasks that it has dealt
//! with lately, and after those that `SIGCHLD` names. A `SIGCHLD` is lost while another is pending, so a
//! *sweep* of all tasks has to follow. It comes once the recorder has been idle for as long as a sweep
//! takes, or else busy for many times as long. Sweeps thus take the same share of the time at any size.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::sys::process;
use crate::tracee::{Signal, SignalInfo, Task};

/// Up to this many tasks, a sweep is as quick as following leads.
pub const FEW_TASKS: usize = 48;
const SWEEP_PER_TASK: Duration = Duration::from_nanos(150);
const BUSY_PER_SWEEP: u32 = 24;
const RECENT: usize = 4;

pub struct Leads {
    recent: VecDeque<Task>,
    /// The tasks that `SIGCHLD` has named.
    named: Vec<Task>,
    /// When the first and the last sign of life came that no sweep has followed.
    unswept: Option<(Instant, Instant)>,
    /// How many stops had been seen at the last look. Injecting code takes `SIGCHLD` too.
    stops_seen: u64,
    /// A look has taken a `SIGCHLD`, which may have been the trace's writer waking the recorder.
    was_woken: bool,
}

impl Leads {
    pub fn new() -> Self {
        let (recent, named) = Default::default();
        Self { recent, named, unswept: None, stops_seen: 0, was_woken: false }
    }

    pub fn expect(&mut self, task: Task) {
        self.recent.retain(|other| *other != task);
        self.recent.push_front(task);
        self.recent.truncate(RECENT);
    }

    /// The tasks that are worth asking after now.
    pub fn take(&mut self) -> Vec<Task> {
        self.was_woken |= self.await_signal(Duration::ZERO);
        if std::mem::replace(&mut self.stops_seen, Task::stops_seen()) != self.stops_seen {
            self.note_life();
        }
        self.named.retain(|task| !self.recent.contains(task));
        self.named.drain(..).chain(self.recent.iter().copied()).collect()
    }

    /// When the next sweep of so many tasks is due, if one is.
    pub fn next_sweep(&self, tasks: usize) -> Option<Instant> {
        let cost = SWEEP_PER_TASK * tasks as u32;
        self.unswept.map(|(first, last)| (first + cost * BUSY_PER_SWEEP).min(last + cost))
    }

    /// For a sweep that is about to begin.
    pub fn note_sweep(&mut self) {
        self.named.clear();
        (self.unswept, self.stops_seen) = (None, Task::stops_seen());
    }

    pub fn note_life(&mut self) {
        let now = Instant::now();
        self.unswept = Some((self.unswept.map_or(now, |(first, _)| first), now));
    }

    /// Sleeps until a task stops, `longest` has passed, or a sweep of so many tasks is due.
    pub fn sleep(&mut self, longest: Duration, tasks: usize) {
        if !std::mem::take(&mut self.was_woken) {
            let until_sweep =
                self.next_sweep(tasks).map(|due| due.saturating_duration_since(Instant::now()));
            self.await_signal(until_sweep.unwrap_or(longest).min(longest));
        }
    }

    fn await_signal(&mut self, longest: Duration) -> bool {
        let info = process::take_signal(Signal::SIGCHLD.bit(), longest);
        let Some(sender) = info.map(|info| SignalInfo(info).sender()) else { return false };
        self.named.extend((sender > 0).then_some(Task(sender)));
        self.note_life();
        true
    }
}
