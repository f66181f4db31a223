//! What `--stats` prints.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt;

use super::pauses::Pause;
use crate::procfs::ProcDir;
use crate::tracee::Task;

/// Counts what happens during a recording.
#[derive(Default)]
pub struct Counters(RefCell<Stats>);

#[derive(Default)]
pub struct Stats {
    fast_calls: u64,
    stops: u64,
    /// The stops that the main loop saw. The rest ended code that the supervisor injected.
    causes: BTreeMap<&'static str, u64>,
    last_cause: &'static str,
    longest_pause: Pause,
    points_by_state: u64,
    points_by_count: u64,
    twins: u64,
    snapshots: Tally,
    trace_bytes: u64,
    fallible_operations: u64,
}

#[derive(Default)]
struct Tally {
    taken: u64,
    put_off: u64,
    last_reason: String,
}

impl Counters {
    pub fn count_stop(&self, cause: &'static str) {
        let mut stats = self.0.borrow_mut();
        *stats.causes.entry(cause).or_default() += 1;
        stats.last_cause = cause;
    }

    pub fn last_cause(&self) -> &'static str {
        self.0.borrow().last_cause
    }

    pub fn count_fast_calls(&self, calls: u64) {
        let mut stats = self.0.borrow_mut();
        stats.fast_calls = stats.fast_calls.saturating_add(calls);
    }

    pub fn count_point_by_state(&self) {
        self.0.borrow_mut().points_by_state += 1;
    }

    pub fn count_point_by_count(&self) {
        self.0.borrow_mut().points_by_count += 1;
    }

    pub fn count_twin(&self) {
        self.0.borrow_mut().twins += 1;
    }

    pub fn count_snapshot(&self) {
        self.0.borrow_mut().snapshots.taken += 1;
    }

    pub fn count_snapshot_put_off(&self, reason: String) {
        let tally = &mut self.0.borrow_mut().snapshots;
        (tally.put_off, tally.last_reason) = (tally.put_off + 1, reason);
    }

    pub fn why_snapshot_was_put_off(&self) -> String {
        self.0.borrow().snapshots.last_reason.clone()
    }

    pub fn finish(
        &self,
        trace_bytes: u64,
        fallible_operations: u64,
        longest_pause: Pause,
    ) -> Stats {
        Stats {
            stops: Task::stops_seen(),
            longest_pause,
            trace_bytes,
            fallible_operations,
            ..self.0.take()
        }
    }
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "fast syscalls: {}", self.fast_calls)?;
        writeln!(f, "ptrace stops: {}", self.stops)?;
        let mut causes: Vec<_> =
            self.causes.iter().map(|(cause, count)| (*cause, *count)).collect();
        causes.push(("set-up", self.stops.saturating_sub(self.causes.values().sum())));
        causes.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
        for (cause, count) in causes {
            writeln!(f, "  {cause}: {count}")?;
        }
        writeln!(f, "points named by state: {}", self.points_by_state)?;
        writeln!(f, "points named by count: {}", self.points_by_count)?;
        writeln!(f, "twins: {}", self.twins)?;
        writeln!(f, "{}", self.snapshots)?;
        writeln!(f, "longest pause: {}", self.longest_pause)?;
        if cfg!(debug_assertions) {
            writeln!(f, "fallible operations: {}", self.fallible_operations)?;
        }
        let peak = ProcDir::own().peak_resident_bytes().unwrap_or(0);
        writeln!(f, "recorder's peak resident bytes: {peak}")?;
        writeln!(f, "trace bytes: {}", self.trace_bytes)
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "snapshots: {}\nsnapshots put off: {}", self.taken, self.put_off)?;
        if self.put_off == 0 { Ok(()) } else { write!(f, " ({})", self.last_reason) }
    }
}
