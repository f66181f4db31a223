//! Finds the first instruction of a program, or of a forked process.

use std::io;

use anyhow::{Result, ensure};
use trace_format::{Event, ProcessId, Registers};

use super::alarm::{Alarm, Interrupted};
use super::arguments;
use crate::replay::{Observer, Replayer};
use crate::trace::Damaged;
use crate::tracee::{Stop, Stopped, Task, Waited};

/// The `Exec` or `Spawn` from which a process is debugged: its first from `index` on.
#[derive(Clone, Copy)]
pub struct Origin {
    pub process: ProcessId,
    pub index: u64,
}

impl Origin {
    pub const FIRST: Self = Self { process: ProcessId(1), index: 0 };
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
    while replayer.position().index() < origin.index && replayer.peek()?.is_some() {
        ensure!(!alarm.is_interrupted(), Interrupted);
        arguments::play(replayer, &mut Before(origin.index, alarm))?;
    }
    play_past(replayer, origin.process)
}

/// Plays past a process's next `Exec` or `Spawn`, until it is about to run or to end.
pub fn play_past(replayer: &mut Replayer, process: ProcessId) -> Result<()> {
    let mut has_started = false;
    loop {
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
