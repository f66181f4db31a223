//! `--timeout`: ends a run that hangs, with the trace showing where each thread was.

use std::time::{Duration, Instant};

use crate::record::model::State;
use crate::record::recorder::Recorder;
use crate::tracee::Signal;

/// How long threads that make no syscall get to come to rest. Replay cannot run them any further.
const GRACE: Duration = Duration::from_millis(100);

impl Recorder {
    fn is_out_of_time(&self, now: Instant) -> bool {
        self.options.timeout.is_some_and(|limit| self.journal.elapsed(now) >= limit)
    }

    pub fn enforce_time_limit(&mut self, now: Instant) {
        if !self.is_out_of_time(now) {
            return;
        }
        match self.timed_out {
            None => {
                self.timed_out = Some(now);
                self.journal
                    .warn("the program has run out of time (--timeout), and is killed".into());
                let running = self
                    .threads
                    .values_mut()
                    .filter(|thread| matches!(thread.state, State::Running));
                running.for_each(|thread| thread.interrupt());
            }
            Some(since) if now - since >= GRACE => {
                for task in self.threads.keys().chain(&self.untracked) {
                    let _ = task.send(Signal::SIGKILL);
                }
            }
            Some(_) => {}
        }
    }
}
