//! Covers most of the way to a counted point natively, where this machine has a counter too.

use std::io;

use anyhow::{Context, Result, ensure};
use trace_format::Registers;

use super::address_space::AddressSpace;
use super::error::mismatch;
use super::observer::{self, Halt, Observer};
use super::thread::ReplayedThread;
use crate::counter::{ALARM, Counter};
use crate::tracee::{Stop, Stopped};

const COUNTER_FAILED: &str = "the branch counter failed, so replay with --no-counter";

struct AwaitAlarm;

impl Observer for AwaitAlarm {
    fn claims(&mut self, _: &Stopped, stop: Stop, _: &mut Registers) -> io::Result<bool> {
        Ok(stop == Stop::Signal(ALARM))
    }
}

/// Runs a thread from its last stop to shortly before it has passed `goal` branches, if it can.
/// Returns how many it has passed.
pub fn approach(
    thread: &mut ReplayedThread,
    space: &mut AddressSpace,
    counter: &dyn Counter,
    goal: u64,
) -> Result<u64> {
    // Once the count is the goal's, the thread may be past the point.
    let alarm = goal.saturating_sub(counter.max_skid() + 1);
    if alarm < counter.max_skid() {
        return Ok(0);
    }

    thread.registers.rip = space.runnable(thread.registers.ip()).0;
    let host = space.host_to_change()?;
    host.load(thread)?;
    let (task, _) = host.parts();
    // The thread has not moved yet, so the executor can still count all the way.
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
    Err(mismatch(format!("a point after {goal} branches"), found))
}
