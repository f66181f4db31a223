//! Signals sent to the recorder. Whoever sends one means the program.
//!
//! The two share a process group, so a signal for the group reaches the program by itself. The
//! kernel does not say which kind a signal was: one is passed on unless the program gets its twin.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::time::{Duration, Instant};

use anyhow::Result;
use linux_raw_sys::general::SI_KERNEL;

use super::disposition::STOPPING;
use crate::record::recorder::Recorder;
use crate::sys::{process, query};
use crate::tracee::{Signal, SignalInfo, Task};

/// How far apart the recorder and the program may notice one signal.
const TWIN_WINDOW: Duration = Duration::from_millis(40);
/// What a terminal sends to its whole foreground group.
const FROM_TERMINAL: u64 =
    STOPPING | Signal::mask(&[Signal::SIGINT, Signal::SIGQUIT, Signal::SIGWINCH]);
/// What the kernel sends the recorder about its own doings.
const OWN: u64 = Signal::mask(&[Signal::SIGCHLD, Signal::SIGPIPE, Signal::SIGXFSZ]);

/// What the program must inherit, and the recorder has changed for itself.
#[derive(Clone, Copy)]
pub struct Inherited {
    mask: u64,
    ignores_children: bool,
}

impl Inherited {
    pub fn restore(self) -> io::Result<()> {
        query::set_ignored(Signal::SIGCHLD.0.into(), self.ignores_children)?;
        process::set_signal_mask(self.mask).map(drop)
    }
}

#[derive(Default)]
pub struct Relay {
    /// What the recorder has received, and what the program has, with the times.
    received: VecDeque<(SignalInfo, Instant)>,
    arrived: VecDeque<(SignalInfo, Instant)>,
    asked_to_stop: bool,
    program_stopped: bool,
}

impl Relay {
    /// Blocks every signal, so that they come through [`Recorder::wait_for_news`] alone.
    pub fn install() -> io::Result<(Self, Inherited)> {
        let mask = process::block_signals(u64::MAX)?;
        // A tracer that ignores `SIGCHLD` is not told of stops.
        let ignores_children = query::set_ignored(Signal::SIGCHLD.0.into(), false)?;
        Ok((Self::default(), Inherited { mask, ignores_children }))
    }

    pub fn note_arrival(&mut self, info: &SignalInfo) {
        let now = Instant::now();
        if self.received.is_empty() {
            while self.arrived.pop_front_if(|(_, time)| now - *time > TWIN_WINDOW).is_some() {}
        }
        self.arrived.push_back((*info, now));
    }

    /// A shell waits for the recorder, so that has to stop when the whole job is told to.
    pub fn follow_job_control(&mut self, program_stopped: bool) {
        self.program_stopped = program_stopped;
        if program_stopped && std::mem::take(&mut self.asked_to_stop) {
            let _ = process::signal_process(std::process::id() as i32, Signal::SIGSTOP.0.into());
        }
    }

    fn has_twin(&self, info: &SignalInfo, time: Instant) -> bool {
        self.arrived.iter().any(|(other, other_time)| {
            (other.signal(), other.code(), other.sender())
                == (info.signal(), info.code(), info.sender())
                && time.saturating_duration_since(*other_time) <= TWIN_WINDOW
        })
    }
}

impl Recorder {
    /// Sleeps until a task stops, a signal comes, or the clock ticks.
    pub fn wait_for_news(&mut self) -> Result<()> {
        let Some(info) =
            process::take_signal(u64::MAX, self.clock.until_next_tick()).map(SignalInfo)
        else {
            return Ok(());
        };
        let signal = info.signal();
        if signal.bit() & OWN != 0 {
            return Ok(());
        }
        if signal.bit() & STOPPING != 0 || signal == Signal::SIGCONT {
            self.relay.asked_to_stop = signal != Signal::SIGCONT;
            self.relay.follow_job_control(self.relay.program_stopped);
        }
        let from_terminal = info.code() == SI_KERNEL as i32 && signal.bit() & FROM_TERMINAL != 0;
        let from_program = info.code() <= 0 && self.processes().contains(&info.sender());
        if !from_terminal && !from_program {
            self.relay.received.push_back((info, Instant::now()));
            self.clock.hurry();
        }
        Ok(())
    }

    /// Returns whether more are waiting.
    pub fn relay_signals(&mut self, now: Instant) -> bool {
        while let Some((info, time)) =
            self.relay.received.pop_front_if(|(_, time)| now - *time >= TWIN_WINDOW)
        {
            if self.relay.has_twin(&info, time) {
                continue;
            }
            let mut targets = self.processes();
            if targets.contains(&self.root.0) {
                targets = BTreeSet::from([self.root.0]);
            }
            for pid in targets {
                let pending = Task(pid)
                    .status_masks(["ShdPnd"])
                    .is_ok_and(|[mask]| mask & info.signal().bit() != 0);
                if !pending {
                    let _ = process::signal_process(pid, info.signal().0.into());
                }
            }
        }
        !self.relay.received.is_empty()
    }

    fn processes(&self) -> BTreeSet<i32> {
        let untracked = self.untracked.iter().map(|task| task.0);
        self.threads.values().map(|thread| thread.process.pid).chain(untracked).collect()
    }
}
