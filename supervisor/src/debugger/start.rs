//! Finds the first instruction of a program, or of a forked process.

use std::io;
use std::ops::RangeInclusive;

use anyhow::{Result, ensure};
use trace_format::{Event, ProcessId, Registers};

use super::alarm::{Alarm, Interrupted};
use super::arguments;
use crate::replay::{Observer, Replayer};
use crate::trace::{Damaged, Trace};
use crate::tracee::{Stop, Stopped, Task, Waited};

/// The `Exec` or `Spawn` from which a process is debugged: its first from `index` on.
#[derive(Clone, Copy)]
pub struct Origin {
    pub process: ProcessId,
    pub index: u64,
}

impl Origin {
    /// The oldest process, from the start of the trace.
    pub fn first(trace: &Trace) -> Self {
        Self { process: trace.first_process(), index: 0 }
    }
}

/// Keeps batches short of the event at this index, and heeds the user.
struct Before<'a, 'b>(u64, &'a Alarm<'b>);

impl Observer for Before<'_, '_> {
    fn may_batch(&self, index: u64, _: &Event) -> bool {
        index < self.0
    }

    fn wait(&mut self, task: Task) -> io::Result<Waited> {
        self.1.wait(task)
    }

    fn claims(&mut self, _: &Stopped, stop: Stop, _: &mut Registers) -> io::Result<bool> {
        Ok(stop == Stop::Interrupted && self.1.is_interrupted())
    }
}

/// Keeps each batch from running a thread that did not start it.
struct NoFurtherStop;

impl Observer for NoFurtherStop {
    fn may_batch(&self, _: u64, event: &Event) -> bool {
        !event.is_stop()
    }
}

/// Plays up to an origin and past it. After an error, the replayer has to be restored.
pub fn play_to(replayer: &mut Replayer, origin: Origin, alarm: &Alarm) -> Result<()> {
    let ahead = replayer.position().index() + 1..=origin.index;
    let mut snapshots = later_snapshots(replayer.trace());
    snapshots.retain(|index| ahead.contains(index));
    if !snapshots.is_empty() {
        let present = replayer.checkpoint()?;
        if load_latest(replayer, &mut snapshots, ahead)?.is_none() {
            replayer.restore(&present)?;
        }
    }
    play_until(replayer, origin.index, alarm)?;
    play_past(replayer, origin.process)
}

/// Plays until the event at `index` is the next.
pub fn play_until(replayer: &mut Replayer, index: u64, alarm: &Alarm) -> Result<()> {
    while replayer.position().index() < index && replayer.peek()?.is_some() {
        ensure!(!alarm.is_interrupted(), Interrupted);
        arguments::play(replayer, &mut Before(index, alarm))?;
    }
    Ok(())
}

/// The indices of the snapshots that come after the start of the trace.
pub fn later_snapshots(trace: &Trace) -> Vec<u64> {
    let indices = trace.snapshots().iter().map(|it| it.index);
    indices.filter(|index| trace.start().is_none_or(|start| start.index < *index)).collect()
}

/// Loads the latest of `snapshots` that is `within` these indices, and returns its index. Any that is
/// damaged is taken off the list. Unless one is loaded, the replayer has to be restored.
pub fn load_latest(
    replayer: &mut Replayer,
    snapshots: &mut Vec<u64>,
    within: RangeInclusive<u64>,
) -> Result<Option<u64>> {
    while let Some(place) = snapshots.iter().rposition(|index| within.contains(index)) {
        let start = replayer.trace().starting_at(|it| it.index <= snapshots[place]);
        match replayer.start_again(&start) {
            Ok(()) => return Ok(Some(snapshots[place])),
            Err(error) if error.is::<Damaged>() => {
                let event = start.stops_before() + 1;
                eprintln!(
                    "backspin: warning: doing without the snapshot before event {event}: {error}"
                );
                snapshots.remove(place);
            }
            Err(error) => return Err(error),
        }
    }
    Ok(None)
}

/// Plays past a process's next `Exec` or `Spawn`, until it is about to run or to end.
pub fn play_past(replayer: &mut Replayer, process: ProcessId) -> Result<()> {
    let mut has_started = false;
    loop {
        // A process that the trace starts with is where the snapshot has it, whenever it runs next.
        let index = replayer.position().index();
        if has_started && replayer.trace().start().is_some_and(|it| it.index == index) {
            return Ok(());
        }
        let Some(entry) = replayer.peek()? else {
            return Err(Damaged::BadContents("it holds no program".into()).into());
        };
        let is_ours =
            replayer.processes().current().is_ok_and(|(thread, _)| thread.process.id == process);
        match entry.event() {
            Event::Exec(exec) if exec.process == process => has_started = true,
            Event::Spawn(spawn) if spawn.process == process => has_started = true,
            Event::End { .. } if has_started => return Ok(()),
            _ if !(has_started && is_ours) => {}
            Event::Signal { .. } | Event::Exit { .. } => return Ok(()),
            event if event.is_stop() => return Ok(()),
            _ => {}
        }
        arguments::play(replayer, &mut NoFurtherStop)?;
    }
}
