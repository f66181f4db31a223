//! Replay with no debugger. It uses several cores where the trace has independent programs.
//!
//! A *program* is what one `exec` started: its threads, and its forks until they `exec` in turn. It
//! is named by that event's index. Each *lane* is a thread with a replayer of its own. It reads every
//! event, plays the programs that it was the first to reach, and passes over the others.

mod coordinator;
mod merger;
mod survey;

use std::collections::BTreeSet;
use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::sync::mpsc::SyncSender;
use std::thread::{self, Scope};

use anyhow::Result;
use rrpage::replay::tap::Direction;
use rustix::thread::sched_getcpu;
use trace_format::{Event, Pages, Stream, ThreadId};

use self::coordinator::{Coordinator, Lane, MAX_LANES};
use self::merger::Merger;
use super::affinity::cores_besides;
use super::observer::Played;
use super::output::{Gate, OutputOptions};
use super::replayer::Replayer;
use super::tap::{Tap, Tapped};
use super::watchdog::Watchdog;
use crate::sys::affinity::pin;
use crate::trace::{Entry, Trace};

pub fn run(trace: &Trace, output: OutputOptions, may_use_counter: bool) -> Result<()> {
    run_lanes(trace, output, may_use_counter, None)
}

/// Replays with no output, and sends `sink` all that the program writes or reads, in order.
pub fn tap(trace: &Trace, direction: Direction, sink: SyncSender<Tapped>) -> Result<()> {
    run_lanes(trace, OutputOptions::default(), true, Some(&Merger::new(direction, sink)))
}

fn run_lanes(
    trace: &Trace,
    output: OutputOptions,
    may_use_counter: bool,
    merger: Option<&Merger>,
) -> Result<()> {
    let own_core = sched_getcpu();
    let spare = cores_besides(own_core).take(MAX_LANES - 1);
    let coordinator = Arc::new(Coordinator::new());
    let setup = Setup { coordinator: &coordinator, trace, output, may_use_counter, merger };

    let mut replayer = Replayer::on_core(trace, output, own_core, may_use_counter)?;
    let _pinned = replayer.pin();
    thread::scope(|scope| {
        let mut spare = Some(spare.collect::<Vec<_>>()).filter(|cores| !cores.is_empty());
        let mut call_for_help = || spare.take().into_iter().for_each(|it| setup.start(scope, it));
        setup.drive(&mut replayer, &mut call_for_help);
    });
    merger.map_or(Ok(()), |merger| merger.release(coordinator.settled()))?;
    coordinator.outcome()
}

/// What every lane starts from.
#[derive(Clone, Copy)]
struct Setup<'a> {
    coordinator: &'a Arc<Coordinator>,
    trace: &'a Trace,
    output: OutputOptions,
    may_use_counter: bool,
    merger: Option<&'a Merger>,
}

impl<'a> Setup<'a> {
    /// A lane that cannot start is no failure: the first plays whatever is left.
    fn start(self, scope: &'a Scope<'a, '_>, cores: Vec<usize>) {
        let _ = thread::Builder::new().spawn_scoped(scope, move || {
            pin(None, cores[0]);
            let programs = survey::independent_programs(self.trace, || self.coordinator.is_over())?;
            let useful = self.coordinator.offer(programs);
            for &core in cores.iter().take(useful).skip(1) {
                let _ = thread::Builder::new().spawn_scoped(scope, move || self.run_lane(core));
            }
            (useful > 0).then(|| self.run_lane(cores[0]))?
        });
    }

    fn run_lane(self, core: usize) -> Option<()> {
        pin(None, core);
        let mut replayer =
            Replayer::on_core(self.trace, self.output, core, self.may_use_counter).ok()?;
        self.drive(&mut replayer, &mut || {});
        Some(())
    }

    fn drive(self, replayer: &mut Replayer, at_later_exec: &mut dyn FnMut()) {
        let lane = self.coordinator.add_lane();
        replayer.output().set_echo(self.merger.is_none());
        replayer.output().tap = self.merger.map(|merger| Tap::new(merger.direction));
        replayer.output().set_gate(in_turn(lane.clone()));
        let outcome = play_share(self, replayer, &lane, at_later_exec);
        lane.finish(outcome);
    }
}

/// Holds a lane's output back until all earlier events have been played, and drops it if one failed.
fn in_turn(lane: Lane) -> Gate {
    let stdout_is_terminal = io::stdout().is_terminal();
    Box::new(move |stream, bytes| {
        let is_shown = lane.await_turn();
        if is_shown && (stream == Stream::Stderr || stdout_is_terminal) {
            lane.progress().make_way_for(bytes);
        }
        is_shown
    })
}

fn play_share(
    setup: Setup,
    replayer: &mut Replayer,
    lane: &Lane,
    at_later_exec: &mut dyn FnMut(),
) -> Result<()> {
    let (mut watchdog, mut foreign) = (Watchdog::default(), BTreeSet::<ThreadId>::new());
    while lane.move_to(replayer.position().index(), !replayer.processes().is_empty())
        && let Some(entry) = replayer.peek()?
    {
        let thread = replayer.processes().current_id();
        if let Event::Exec(_) = entry.event() {
            if replayer.position().event_number() > 0 {
                at_later_exec();
            }
            if lane.claim(replayer.position().index()) {
                foreign.remove(&thread);
            } else if foreign.insert(thread) && replayer.processes().thread(thread).is_some() {
                replayer.give_up_thread()?;
            }
        }
        if passes_over(thread, &entry, lane, &mut foreign) {
            replayer.pass(&entry);
        } else {
            let played = replayer.play(&mut watchdog);
            if let Some((merger, tap)) = setup.merger.zip(replayer.output().tap.as_ref()) {
                merger.add(lane, tap.take());
                merger.release(setup.coordinator.settled())?;
            }
            if played? == Played::Claimed {
                watchdog.check(replayer)?;
            }
        }
        if lane.is_first() {
            replayer.position().report_to(&lane.progress());
        }
    }
    Ok(())
}

/// Whether this lane leaves an event to others. It keeps `foreign`, the threads that they play, up to
/// date.
fn passes_over(
    current: ThreadId,
    entry: &Entry,
    lane: &Lane,
    foreign: &mut BTreeSet<ThreadId>,
) -> bool {
    match entry.event() {
        Event::Switch(_)
        | Event::Object { .. }
        | Event::ObjectWrite { .. }
        | Event::ObjectResize { .. }
        | Event::ObjectClear { .. }
        | Event::Pages(Pages { object: Some(_), .. })
        | Event::ObjectRetire(_) => false,
        Event::End { .. } => !lane.is_first(),
        _ if !foreign.contains(&current) => false,
        Event::Spawn(spawn) => {
            foreign.insert(spawn.thread);
            true
        }
        Event::Exit { .. } => foreign.remove(&current),
        _ => true,
    }
}
