//! Spreads a backward search over the cores.
//!
//! While the search re-runs what lies between two snapshots, *scouts* re-run the *segments* before that
//! one. A scout is a forked copy of the debugger with a replay of its own, and says only whether its
//! segment is clear of hits. The search skips those that are. It re-runs any other itself, so a scout
//! that fails costs only time.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};
use trace_format::ProcessId;

use super::alarm::Alarm;
use super::run::Run;
use super::timeline::{Moment, Timeline};
use super::traps::Traps;
use crate::replay::{OutputOptions, Replayer};
use crate::sys::process;
use crate::trace::Trace;
use crate::tracee::{Child, Task, Waited};

/// Most searches end sooner than this, and those get no scouts.
const SHORT_SEARCH: Duration = Duration::from_millis(50);
/// A scout that has run for less has little lead, which is not worth a second run if it finds a hit.
const LEAST_LEAD: Duration = Duration::from_millis(250);
const POLL_INTERVAL: Duration = Duration::from_millis(2);

pub struct Scouts<'a> {
    traps: &'a Traps,
    began: Instant,
    /// Those that the search has yet to reach, the latest last.
    segments: Vec<Segment>,
    /// `None` until the first scout is sent.
    idle_cores: Option<Vec<usize>>,
}

struct Segment {
    /// The indices of the snapshots around it.
    start: u64,
    end: u64,
    state: State,
}

enum State {
    Unknown,
    Scouted { scout: Child, core: usize, since: Instant },
    Clear,
    ForTheSearch,
}

impl<'a> Scouts<'a> {
    /// For a search from the present back to `floor`.
    pub fn new(run: &Run, traps: &'a Traps, floor: Moment) -> Self {
        let pairs = run.timeline().snapshots().windows(2);
        let segments = pairs
            .filter(|it| floor.index <= it[0] && it[1] <= run.now().index)
            .map(|it| Segment { start: it[0], end: it[1], state: State::Unknown });
        Self { traps, began: Instant::now(), segments: segments.collect(), idle_cores: None }
    }

    /// Returns the moment from which the search is to go on: the present one, unless segments just
    /// before that are clear. It sends scouts ahead of that.
    pub fn skip_clear(&mut self, run: &Run) -> Result<Moment> {
        let (mut end, mut is_long) = (run.now(), self.began.elapsed() >= SHORT_SEARCH);
        while self.segments.last().is_some_and(|it| Moment::at(it.end) >= end) {
            let is_next = self.segments.last().is_some_and(|it| Moment::at(it.end) == end);
            if is_next {
                self.await_last(run)?;
            }
            match self.segments.pop() {
                Some(Segment { start, state: State::Clear, .. }) if is_next => {
                    end = Moment::at(start)
                }
                Some(Segment { state: State::Scouted { core, .. }, .. }) => self.free(core),
                _ => {}
            }
            is_long = true;
        }
        if is_long {
            self.send(run);
        }
        Ok(end)
    }

    fn await_last(&mut self, run: &Run) -> Result<()> {
        loop {
            self.collect();
            match self.segments.last() {
                Some(Segment { state: State::Scouted { since, .. }, .. })
                    if since.elapsed() >= LEAST_LEAD => {}
                _ => return Ok(()),
            }
            run.heed_user()?;
            self.send(run);
            thread::sleep(POLL_INTERVAL);
        }
    }

    fn collect(&mut self) {
        for segment in &mut self.segments {
            if let State::Scouted { scout, core, .. } = &segment.state
                && let Ok(Some(Waited::Dead(status))) = scout.0.poll()
            {
                self.idle_cores.iter_mut().for_each(|cores| cores.push(*core));
                segment.state = if status == 0 { State::Clear } else { State::ForTheSearch };
            }
        }
    }

    fn free(&mut self, core: usize) {
        self.idle_cores.iter_mut().for_each(|cores| cores.push(core));
    }

    fn send(&mut self, run: &Run) {
        self.collect();
        let (trace, debugger) = (run.replayer().trace(), getpid());
        // The search is likely to end at a segment that is not clear.
        let ahead = self.segments.iter_mut().rev();
        let ahead = ahead.take_while(|it| !matches!(it.state, State::ForTheSearch));
        for segment in ahead.filter(|it| matches!(it.state, State::Unknown)) {
            let cores = self.idle_cores.get_or_insert_with(|| run.replayer().spare_cores());
            let Some(core) = cores.pop() else { return };
            let forked = process::fork_to_work(&mut || {
                set_parent_process_death_signal(Some(Signal::KILL)).is_ok()
                    && getppid() == Some(debugger)
                    && is_clear(trace, segment, (run.process(), self.traps), core).unwrap_or(false)
            });
            segment.state = forked.map_or(State::ForTheSearch, |pid| State::Scouted {
                scout: Child(Task(pid)),
                core,
                since: Instant::now(),
            });
        }
    }
}

fn is_clear(
    trace: &Trace,
    segment: &Segment,
    (process, traps): (ProcessId, &Traps),
    core: usize,
) -> Result<bool> {
    let mut replayer = Replayer::on_core(trace, OutputOptions::default(), core, false)?;
    let (_pinned, mut never) = (replayer.pin(), || false);
    replayer.output().set_echo(false);
    replayer.start_again(&trace.starting_at(|snapshot| snapshot.index <= segment.start))?;
    let mut timeline = Timeline::new(&replayer, None)?;
    let mut run = Run::new(&mut replayer, &mut timeline, process, Alarm::new(&mut never)?);
    run.without_timed_checkpoints(|run| {
        while run.now().index < segment.end {
            let entry = run.next_event()?;
            if run.is_ours() && traps.catches.before(&entry.event()).is_some()
                || run.advance(traps, segment.end)?.is_some()
            {
                return Ok(false);
            }
        }
        Ok(true)
    })
}
