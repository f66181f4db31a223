//! The call in which a thread is killed. It never returns, but the kernel may have done its work.

use std::io;

use anyhow::Result;
use rrpage::layout::IMAGE;
use rrpage::record::Phase;
use trace_format::syscalls::{FileChange, Handler};
use trace_format::{Bytes, Event, MAX_PAYLOAD};

use super::Call;
use crate::record::model::{Next, State, Thread};
use crate::record::recorder::Recorder;

impl Recorder {
    /// Logs what others can see of it. The thread is in its exit stop, and was in `state`.
    pub fn log_last_call(&mut self, thread: &Thread, state: State) -> Result<()> {
        let Some((mut call, result)) = unlogged_call(thread, state)? else { return Ok(()) };
        let change = match call.row.handler() {
            _ if result < 0 => return Ok(()),
            Handler::ChangeFile { change, .. } => change,
            Handler::ResizePath { .. } => return self.log_file_change(thread, &call, None, result),
            _ => return Ok(()),
        };
        self.log_file_change(thread, &call, Some(change), result)?;

        // The lock is let go as soon as the output is logged.
        let is_unlogged =
            |stream: &_| self.slots.arena.output_lock(*stream).is_held_by(&thread.slot);
        call.output = thread.stream_written_by(&call).filter(is_unlogged);
        let Some(stream) = call.output else { return Ok(()) };
        if let FileChange::Copy { .. } = change {
            return self.log_output(thread, &call, change, result);
        }
        // Replay may have no memory left to print from.
        for span in call.sent(thread.task, result) {
            let mut bytes = vec![0; span.length as usize];
            let length = thread.task.read_some(span.start, &mut bytes)?;
            for bytes in bytes[..length].chunks(MAX_PAYLOAD).map(Bytes) {
                self.journal.log(thread, &Event::OutputCopy { stream, bytes });
            }
        }
        Ok(())
    }
}

/// A call whose end may not have been logged, and its result.
fn unlogged_call(thread: &Thread, state: State) -> io::Result<Option<(Box<Call>, i64)>> {
    let live = thread.task.registers()?;
    let leaves_call = live.orig_rax as i32 >= 0;
    Ok(match state {
        State::WantsBaton(Next::Complete(call, registers)) => Some((call, registers.rax as i64)),
        State::InCall(call) => Some((call, live.rax as i64)),
        State::Remainder(remainder) => {
            let last_piece = if leaves_call { (live.rax as i64).max(0) } else { 0 };
            Some((remainder.call, remainder.registers.rax as i64 + last_piece))
        }
        State::Running if IMAGE.contains(live.ip()) => {
            let (phase, result) = thread.fast_progress(&live);
            (phase == Phase::Returned).then(|| (thread.fast_call(), result as i64))
        }
        // It was killed while the recorder was dealing with the call's end.
        State::Running if leaves_call => {
            Some((Call::new(live.orig_rax as u32, &live), live.rax as i64))
        }
        _ => None,
    })
}
