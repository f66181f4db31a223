//! Notices a thread that has diverged into a loop with no stop in it.
//!
//! Each task has a soft limit on CPU time, so the kernel sends it `SIGXCPU` every second.

use std::io;
use std::time::Duration;

use anyhow::Result;
use trace_format::{Event, Registers};

use super::error::mismatch;
use super::observer::Observer;
use super::replayer::Replayer;
use super::stops;
use crate::tracee::{Signal, Stop, Stopped};

/// A thread may run this long to reach its next stop, plus `MAX_SLOWDOWN` times as long as the whole
/// recording had taken by then.
const SPARE_TIME: Duration = Duration::from_secs(2);
const MAX_SLOWDOWN: u32 = 50;

#[derive(Default)]
pub struct Watchdog {
    /// The event that the thread has been running to.
    index: u64,
    used: Duration,
    allowed: Option<Duration>,
}

impl Observer for Watchdog {
    fn claims(&mut self, _: &Stopped, stop: Stop, _: &mut Registers) -> io::Result<bool> {
        Ok(stop == Stop::Signal(Signal::SIGXCPU))
    }
}

impl Watchdog {
    /// To be called after each stop that it claimed.
    pub fn check(&mut self, replayer: &mut Replayer) -> Result<()> {
        let index = replayer.position().index();
        if self.index != index {
            *self = Self { index, ..Self::default() };
            return Ok(());
        }
        self.used += Duration::from_secs(1);
        if self.used <= *self.allowed.get_or_insert_with(|| allowance(replayer)) {
            return Ok(());
        }
        let expected = replayer.peek()?.map(|stop| stops::describe(&stop.event()));
        let place = replayer.processes().current()?.0.registers.ip();
        let found = format!("the thread still running after {:?}, at {place}", self.used);
        Err(replayer.locate(mismatch(expected.unwrap_or_default(), found)))
    }
}

fn allowance(replayer: &Replayer) -> Duration {
    let next_clock = replayer.position().upcoming().find_map(|entry| match entry.event() {
        Event::Clock(nanoseconds) => Some(Duration::from_nanos(nanoseconds)),
        _ => None,
    });
    next_clock.map_or(Duration::MAX, |elapsed| SPARE_TIME + elapsed * MAX_SLOWDOWN)
}
