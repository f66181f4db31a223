//! Replay with no debugger. It uses several cores where the trace has independent programs.
//!
//! A *program* is what one `exec` started: its threads, and its forks until they `exec` in turn. It
//! is named by that event's index. Each *lane* is a thread with a replayer of its own. It reads every
//! event, plays the programs that it was the first to reach, and passes over the others.

mod board;
mod survey;

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::thread::{self, Scope};

use anyhow::Result;
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu};
use trace_format::{Event, ThreadId};

use self::board::Board;
pub(super) use self::board::Lane;
use super::approach::LazyCounter;
use super::watchdog::Watchdog;
use super::{OutputOptions, Played, Replayer};
use crate::counter;
use crate::sys::affinity::pin;
use crate::trace::{Entry, Trace};

/// Each lane has its own copy of every object.
const MAX_LANES: usize = 4;

pub fn run(trace: &Trace, output: OutputOptions, may_use_counter: bool) -> Result<()> {
    let (allowed, own_core) = (sched_getaffinity(None).unwrap_or_default(), sched_getcpu());
    let later_first = (own_core + 1..CpuSet::MAX_CPU).chain(0..own_core);
    let spare = later_first.filter(|core| allowed.is_set(*core)).take(MAX_LANES - 1);
    let (board, started) = (Arc::new(Board::new()), trace.header().started);
    let setup = Setup { board: &board, path: trace.path(), started, output, may_use_counter };

    let mut replayer = Replayer::on_core(trace, own_core)?;
    let _pinned = replayer.pin();
    thread::scope(|scope| {
        let mut spare = Some(spare.collect::<Vec<_>>()).filter(|cores| !cores.is_empty());
        let mut call_for_help = || spare.take().into_iter().for_each(|it| setup.start(scope, it));
        setup.drive(&mut replayer, &mut call_for_help);
    });
    board.outcome()
}

/// What every lane starts from.
#[derive(Clone, Copy)]
struct Setup<'a> {
    board: &'a Arc<Board>,
    path: &'a Path,
    /// Tells the trace from another that has taken its place.
    started: u64,
    output: OutputOptions,
    may_use_counter: bool,
}

impl<'a> Setup<'a> {
    /// A lane that cannot start is no failure: the first plays whatever is left.
    fn start(self, scope: &'a Scope<'a, '_>, cores: Vec<usize>) {
        let _ = thread::Builder::new().spawn_scoped(scope, move || {
            pin(None, cores[0]);
            let programs = survey::independent_programs(&self.open()?, || self.board.is_over())?;
            let useful = self.board.offer(programs);
            for &core in cores.iter().take(useful).skip(1) {
                let _ = thread::Builder::new().spawn_scoped(scope, move || self.run_lane(core));
            }
            (useful > 0).then(|| self.run_lane(cores[0]))?
        });
    }

    fn run_lane(self, core: usize) -> Option<()> {
        pin(None, core);
        let mut replayer = Replayer::on_core(&self.open()?, core).ok()?;
        self.drive(&mut replayer, &mut || {});
        Some(())
    }

    fn drive(self, replayer: &mut Replayer, at_later_exec: &mut dyn FnMut()) {
        let lane = self.board.add_lane();
        (replayer.echo, replayer.output_options) = (true, self.output);
        replayer.lane = Some(lane.clone());
        if self.may_use_counter {
            replayer.counter = LazyCounter::new(|| counter::find().ok());
        }
        let outcome = replayer.play_share(&lane, at_later_exec);
        lane.finish(outcome);
    }

    fn open(self) -> Option<Trace> {
        Trace::open(self.path).ok().filter(|trace| trace.header().started == self.started)
    }
}

impl Replayer {
    fn play_share(&mut self, lane: &Lane, at_later_exec: &mut dyn FnMut()) -> Result<()> {
        let (mut watchdog, mut foreign) = (Watchdog::default(), BTreeSet::<ThreadId>::new());
        while lane.move_to(self.state.index, !self.state.threads.is_empty())
            && let Some(entry) = self.peek()?
        {
            let thread = self.state.current;
            if let Event::Exec(_) = entry.event() {
                if self.state.stops > 0 {
                    at_later_exec();
                }
                if lane.claim(self.state.index) {
                    foreign.remove(&thread);
                } else if foreign.insert(thread) && self.thread().is_ok() {
                    self.exit()?;
                }
            }
            if self.passes_over(&entry, lane, &mut foreign) {
                self.pass(&entry);
            } else if self.play(&mut watchdog)? == Played::Claimed {
                watchdog.check(self)?;
            }
            if lane.is_first() {
                self.state.cursor.report_to(&lane.progress());
            }
        }
        Ok(())
    }

    /// `foreign` is the threads that other lanes play.
    fn passes_over(&self, entry: &Entry, lane: &Lane, foreign: &mut BTreeSet<ThreadId>) -> bool {
        match entry.event() {
            Event::Switch(_)
            | Event::Object { .. }
            | Event::ObjectWrite { .. }
            | Event::ObjectResize { .. }
            | Event::ObjectRetire(_) => false,
            Event::End { .. } => !lane.is_first(),
            _ if !foreign.contains(&self.state.current) => false,
            Event::Spawn(spawn) => {
                foreign.insert(spawn.thread);
                true
            }
            Event::Exit { .. } => foreign.remove(&self.state.current),
            _ => true,
        }
    }
}
