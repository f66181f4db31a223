//! Finds the first instruction of a program, or of a forked process.

use anyhow::Result;
use trace_format::{Event, ProcessId};

use crate::replay::{Observer, Replayer};
use crate::trace::Damaged;

/// The `Exec` or `Spawn` from which a process is debugged: its first from `index` on.
#[derive(Clone, Copy)]
pub struct Origin {
    pub process: ProcessId,
    pub index: u64,
}

impl Origin {
    pub const FIRST: Self = Self { process: ProcessId(1), index: 0 };
}

/// Keeps batches short of the event at this index.
struct Before(u64);

impl Observer for Before {
    fn may_batch(&self, index: u64, _: &Event) -> bool {
        index < self.0
    }
}

/// Keeps each batch from running a thread that did not start it.
struct NoFurtherStop;

impl Observer for NoFurtherStop {
    fn may_batch(&self, _: u64, event: &Event) -> bool {
        !event.is_stop()
    }
}

/// Plays up to an origin, and on until its process is about to run or to end.
pub fn play_past(replayer: &mut Replayer, Origin { process, index }: Origin) -> Result<()> {
    while replayer.state.index < index && replayer.peek()?.is_some() {
        replayer.play(&mut Before(index))?;
    }
    let mut has_started = false;
    loop {
        let Some(entry) = replayer.peek()? else {
            return Err(Damaged::BadContents("it holds no program".into()).into());
        };
        let is_ours = replayer.thread().is_ok_and(|thread| thread.process.id == process);
        match entry.event() {
            Event::Exec(exec) if exec.process == process => has_started = true,
            Event::Spawn(spawn) if spawn.process == process => has_started = true,
            Event::End { .. } if has_started => return Ok(()),
            _ if !(has_started && is_ours) => {}
            Event::Signal { .. } | Event::Exit { .. } => return Ok(()),
            event if event.is_stop() => return Ok(()),
            _ => {}
        }
        replayer.play(&mut NoFurtherStop)?;
    }
}
