//! Covers most of the way to a counted point natively, where this machine has a counter too.

use std::cell::LazyCell;
use std::io;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use trace_format::Registers;

use super::Replayer;
use super::observer::{self, Halt, Observer};
use crate::counter::{ALARM, Counter};
use crate::tracee::{Stop, Stopped};

/// Only a trace with counted points pays for the self-test.
pub type LazyCounter = LazyCell<Option<Rc<dyn Counter>>>;

const COUNTER_FAILED: &str = "the branch counter failed, so replay with --no-counter";

struct AwaitAlarm;

impl Observer for AwaitAlarm {
    fn claims(&mut self, _: &Stopped, stop: Stop, _: &mut Registers) -> io::Result<bool> {
        Ok(stop == Stop::Signal(ALARM))
    }
}

impl Replayer {
    /// Runs a thread from its last stop to shortly before the point that is next, if it can.
    /// Returns how many branches it has passed.
    pub(super) fn approach_point(&mut self) -> Result<u64> {
        let Some(goal) = self.state.branches else { return Ok(0) };
        let Some(counter) = Option::clone(&self.counter) else { return Ok(0) };
        // Once the count is the goal's, the thread may be past the point.
        let alarm = goal.saturating_sub(counter.max_skid() + 1);
        if alarm < counter.max_skid() {
            return Ok(0);
        }

        let (thread, space) = self.current()?;
        thread.registers.rip = space.runnable(thread.registers.ip()).0;
        let host = space.host()?;
        host.load(thread)?;
        let (task, _) = host.parts();
        // The executor can do without it, so long as the thread has not moved.
        let Ok(count) = counter.start(task, Some(alarm)) else { return Ok(0) };
        let start = counter.read(task, &count).context(COUNTER_FAILED)?;
        // The watchdog sends the same signal every second, which bounds a loop with no branch.
        let mut passed = 0;
        let (halt, registers) = loop {
            let (halt, registers) = observer::run(task, &mut AwaitAlarm)?;
            let now = counter.read(task, &count).context(COUNTER_FAILED)?.wrapping_sub(start);
            let has_stalled = std::mem::replace(&mut passed, now) == now;
            if !matches!(halt, Halt::Claimed) || passed >= alarm || has_stalled {
                break (halt, registers);
            }
        };
        host.save(thread)?;
        ensure!(
            passed < goal,
            "{COUNTER_FAILED}: its interrupt, set for {alarm} branches, let a thread run {passed}, \
             and the point is at {goal}"
        );
        if matches!(halt, Halt::Claimed) {
            return Ok(passed);
        }
        let found = format!("a syscall or a fault at {} after {passed}", registers.ip());
        Err(self.diverged(self.state.stops + 1, format!("a point after {goal} branches"), found))
    }
}
