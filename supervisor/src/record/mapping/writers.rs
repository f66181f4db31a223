//! Writes that began before their file was mapped. Nothing logs them, so the copy must hold them whole.

use std::time::{Duration, Instant};
use std::{fs, thread};

use rrpage::record::Phase;
use trace_format::syscalls::Handler;

use super::files::{self, FileId};
use crate::record::model::{State, Thread};
use crate::record::recorder::Recorder;
use crate::record::syscall::Call;
use crate::tracee::Task;

/// A `splice` may be waiting for input that only the recorder can let come.
const LONGEST_WAIT: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_micros(100);

impl Recorder {
    /// For a file that the fast path already leaves alone.
    pub fn await_writers(&mut self, file: FileId) {
        let deadline = Instant::now() + LONGEST_WAIT;
        let writers = self.threads.values().filter(|thread| thread.is_changing(file));
        for task in writers.map(|thread| thread.task).collect::<Vec<Task>>() {
            while self.threads[&task].is_changing(file)
                && !self.has_stop_in_backlog(task)
                && Instant::now() < deadline
                && self.collect_stops().is_ok()
            {
                thread::sleep(PAUSE);
            }
        }
    }
}

impl Thread {
    fn is_changing(&self, file: FileId) -> bool {
        let changes = |call: &Call| match call.row.handler() {
            Handler::ChangeFile { fd, .. } => {
                fs::metadata(files::link(self.task, call.argument(fd) as u32))
                    .is_ok_and(|status| FileId::of(&status) == file)
            }
            _ => false,
        };
        match &self.state {
            State::InCall(call) => changes(call),
            State::Running if self.slot.phase() == Phase::Entered => changes(&self.fast_call()),
            _ => false,
        }
    }
}
