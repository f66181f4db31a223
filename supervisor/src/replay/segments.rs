//! Replay with no debugger, of a trace that has snapshots.
//!
//! What lies between two snapshots replays alone, so each core takes the next such *segment*: it loads
//! the snapshot before it, plays its events, and checks that it then equals the snapshot after it.
//! Output is held back until every earlier segment has ended. A failure costs only the rest of its
//! own segment, and the first in the trace is the one that is reported.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;

use anyhow::{Result, ensure};
use rustix::thread::sched_getcpu;
use trace_format::Stream;

use super::error::damaged;
use super::observer::Played;
use super::output::{self, OutputOptions};
use super::replayer::Replayer;
use super::watchdog::Watchdog;
use super::{lanes, snapshots};
use crate::progress::Progress;
use crate::sys::affinity::pin;
use crate::trace::{Damaged, Trace};

const MOST_HELD_BYTES: usize = 64 << 20;

/// Replays a whole trace, and repeats its output.
pub fn run(trace: &Trace, output: OutputOptions, may_use_counter: bool) -> Result<()> {
    let later = trace.snapshots().iter().skip(trace.start().iter().len());
    let later = later.map(|snapshot| trace.starting_at(|it| it.index <= snapshot.index));
    let starts: Vec<_> = [trace.clone()].into_iter().chain(later).collect();
    if starts.len() == 1 {
        lanes::run(trace, output, may_use_counter)?;
    } else {
        run_segments(&starts, output, may_use_counter)?;
    }
    trace.lost_snapshot().map_or(Ok(()), |damage| Err(damage.into()))
}

fn run_segments(starts: &[Trace], output: OutputOptions, may_use_counter: bool) -> Result<()> {
    let (trace, own_core) = (&starts[0], sched_getcpu());
    let queue = Arc::new(Queue::new(starts.iter().map(Trace::stops_before).collect()));
    let mut own = Replayer::on_core(trace, output, own_core, may_use_counter)?;
    let helpers = own.spare_cores().into_iter().take(starts.len() - 1);
    thread::scope(|scope| {
        // A helper that cannot start is no failure: the others play what is left.
        for core in helpers {
            let queue = &queue;
            let _ = thread::Builder::new().spawn_scoped(scope, move || {
                pin(None, core);
                let replayer = Replayer::on_core(trace, output, core, may_use_counter);
                replayer.map(|mut replayer| work(&mut replayer, starts, queue))
            });
        }
        let _pinned = own.pin();
        work(&mut own, starts, &queue);
    });
    queue.state().failure.take().map_or(Ok(()), Err)
}

fn work(replayer: &mut Replayer, starts: &[Trace], queue: &Arc<Queue>) {
    while let Some(number) = queue.claim() {
        let gate = queue.clone();
        replayer
            .output()
            .set_gate(Box::new(move |stream, bytes| gate.admit(number, stream, bytes)));
        let (mut lost, mut is_whole) = (None, false);
        let outcome = reach(replayer, &starts[..=number], &mut lost).and_then(|()| {
            let next = starts.get(number + 1);
            replayer.output().set_echo(true);
            play_until(replayer, next, &|replayer| queue.report(number, replayer))?;
            is_whole = true;
            next.map_or(Ok(()), |next| snapshots::verify(replayer, next))
        });
        queue.finish(number, Ending { failure: lost.or(outcome.err()), is_whole });
    }
}

/// Goes to the last of `starts`, from an earlier one if its snapshot is damaged. That damage is `lost`.
fn reach(
    replayer: &mut Replayer,
    starts: &[Trace],
    lost: &mut Option<anyhow::Error>,
) -> Result<()> {
    replayer.output().set_echo(false);
    for (number, start) in starts.iter().enumerate().rev() {
        match replayer.start_again(start) {
            Err(error) if number > 0 && error.is::<Damaged>() => *lost = Some(error),
            Err(error) => return Err(error),
            Ok(()) => break,
        }
    }
    if lost.is_some() { play_until(replayer, starts.last(), &|_| {}) } else { Ok(()) }
}

/// Plays up to the snapshot that `next` starts with, or else to the end of the trace.
fn play_until(
    replayer: &mut Replayer,
    next: Option<&Trace>,
    report: &dyn Fn(&Replayer),
) -> Result<()> {
    let (end, mut watchdog) = (next.and_then(Trace::start).map(|it| it.index), Watchdog::default());
    // A snapshot lies between two chunks, and no batch reaches past its own.
    while end.is_none_or(|end| replayer.position().index() < end) && replayer.peek()?.is_some() {
        if replayer.play(&mut watchdog)? == Played::Claimed {
            watchdog.check(replayer)?;
        }
        report(replayer);
    }
    let is_there = end.is_none_or(|end| replayer.position().index() == end);
    ensure!(is_there, damaged("a snapshot is not where it claims to be"));
    Ok(())
}

struct Ending {
    failure: Option<anyhow::Error>,
    /// Whether all of the segment's events were played.
    is_whole: bool,
}

/// Deals the segments out, and puts their output and their endings in order.
struct Queue {
    /// For each segment, the number of the last stop before it.
    stops: Vec<u64>,
    state: Mutex<State>,
    moved: Condvar,
}

struct State {
    claimed: usize,
    /// The first segment that has not ended. Its output is shown as it comes.
    head: usize,
    held: BTreeMap<usize, Vec<(Stream, Vec<u8>)>>,
    held_bytes: usize,
    endings: BTreeMap<usize, Ending>,
    failure: Option<anyhow::Error>,
    progress: Progress,
    stdout_is_terminal: bool,
}

impl Queue {
    fn new(stops: Vec<u64>) -> Self {
        let (claimed, head, held, held_bytes, endings, failure) = Default::default();
        let (progress, stdout_is_terminal) =
            (Progress::new("replaying"), io::stdout().is_terminal());
        let state = State {
            claimed,
            head,
            held,
            held_bytes,
            endings,
            failure,
            progress,
            stdout_is_terminal,
        };
        Self { stops, state: state.into(), moved: Condvar::new() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn claim(&self) -> Option<usize> {
        let mut state = self.state();
        state.claimed += 1;
        Some(state.claimed - 1).filter(|number| *number < self.stops.len())
    }

    fn report(&self, number: usize, replayer: &Replayer) {
        let state = self.state();
        if state.head == number {
            replayer.position().report_to(&state.progress);
        }
    }

    /// Says whether to show a piece of output now. Otherwise it is kept.
    fn admit(&self, number: usize, stream: Stream, bytes: &[u8]) -> bool {
        let must_wait = |it: &mut State| it.head != number && it.held_bytes > MOST_HELD_BYTES;
        let state = self.moved.wait_while(self.state(), must_wait);
        let mut state = state.unwrap_or_else(PoisonError::into_inner);
        if state.head == number {
            state.make_way_for(stream, bytes);
            return true;
        }
        state.held_bytes += bytes.len();
        match state.held.entry(number).or_default() {
            held if held.last().is_none_or(|(last, _)| *last != stream) => {
                held.push((stream, bytes.into()))
            }
            held => held.last_mut().into_iter().for_each(|(_, last)| last.extend(bytes)),
        }
        false
    }

    fn finish(&self, number: usize, ending: Ending) {
        let state = &mut *self.state();
        state.endings.insert(number, ending);
        while let Some(Ending { failure, is_whole }) = state.endings.remove(&state.head) {
            state.head += 1;
            state.failure = state.failure.take().or(failure);
            if let Some(stops) = self.stops.get(state.head).filter(|_| !is_whole) {
                let note = format!(
                    "backspin: warning: a part of the trace does not replay; going on from the \
                     snapshot before event {}\n",
                    stops + 1
                );
                state.show(Stream::Stderr, note.as_bytes());
            }
            for (stream, bytes) in state.held.remove(&state.head).unwrap_or_default() {
                state.held_bytes -= bytes.len();
                state.show(stream, &bytes);
            }
        }
        self.moved.notify_all();
    }
}

impl State {
    fn make_way_for(&self, stream: Stream, bytes: &[u8]) {
        if stream == Stream::Stderr || self.stdout_is_terminal {
            self.progress.make_way_for(bytes);
        }
    }

    fn show(&self, stream: Stream, bytes: &[u8]) {
        self.make_way_for(stream, bytes);
        output::write(stream, bytes);
    }
}
