//! Finds the first instruction of a program.

use anyhow::Result;
use trace_format::{Event, ProcessId};

use crate::replay::{Observer, Replayer};
use crate::trace::Damaged;

/// Keeps each batch from running a thread that did not start it.
struct NoFurtherStop;

impl Observer for NoFurtherStop {
    fn may_batch(&self, _: u64, event: &Event) -> bool {
        !event.is_stop()
    }
}

/// Plays the next `Exec` of `process`, and on until the new program is about to run or to end.
pub fn play_past_exec(replayer: &mut Replayer, process: ProcessId) -> Result<()> {
    let mut has_started = false;
    loop {
        let Some(entry) = replayer.peek()? else {
            return Err(Damaged::BadContents("it holds no program".into()).into());
        };
        let is_ours = replayer.thread().is_ok_and(|thread| thread.process.id == process);
        match entry.event() {
            Event::Exec(exec) if exec.process == process => has_started = true,
            Event::End { .. } if has_started => return Ok(()),
            _ if !(has_started && is_ours) => {}
            Event::Signal { .. } | Event::Exit { .. } => return Ok(()),
            event if event.is_stop() => return Ok(()),
            _ => {}
        }
        replayer.play(&mut NoFurtherStop)?;
    }
}
