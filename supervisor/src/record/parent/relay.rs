//! Signals sent to the recorder. Whoever sends one means the program.
//!
//! The two share a process group, so a signal for the group reaches the program by itself. The
//! kernel does not say which kind a signal was: one is passed on unless the program gets its twin.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use linux_raw_sys::general::SI_KERNEL;

use crate::faults;
use crate::procfs::ProcDir;
use crate::record::signals::STOPPING;
use crate::record::stops::Stops;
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
    /// Blocks every signal, so that they come through [`Self::sleep`] alone.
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

    /// Sleeps until a task stops, a signal comes, or `longest` has passed.
    pub fn sleep(&mut self, longest: Duration, stops: &Stops) {
        let Some(info) = process::take_signal(u64::MAX, longest).map(SignalInfo) else { return };
        let signal = info.signal();
        if signal.bit() & OWN != 0 {
            return;
        }
        if signal.bit() & STOPPING != 0 || signal == Signal::SIGCONT {
            self.asked_to_stop = signal != Signal::SIGCONT;
            self.follow_job_control(self.program_stopped);
        }
        let from_terminal = info.code() == SI_KERNEL as i32 && signal.bit() & FROM_TERMINAL != 0;
        let from_program = info.code() <= 0 && stops.tasks().contains(&Task(info.sender()));
        if !from_terminal && !from_program {
            self.received.push_back((info, Instant::now()));
        }
    }

    /// Passes on the signals whose twins have not come. Returns whether more are waiting.
    pub fn pass_on(&mut self, now: Instant, stops: &Stops) -> bool {
        while let Some((info, time)) =
            self.received.pop_front_if(|(_, time)| now - *time >= TWIN_WINDOW)
        {
            if !self.has_twin(&info, time) {
                faults::uncounted(|| send(info.signal(), stops));
            }
        }
        !self.received.is_empty()
    }

    fn has_twin(&self, info: &SignalInfo, time: Instant) -> bool {
        self.arrived.iter().any(|(other, other_time)| {
            (other.signal(), other.code(), other.sender())
                == (info.signal(), info.code(), info.sender())
                && time.saturating_duration_since(*other_time) <= TWIN_WINDOW
        })
    }
}

/// The signal is for the first process, or for all the rest once that has ended.
fn send(signal: Signal, stops: &Stops) {
    let is_target = |task: &&Task| match stops.root_status() {
        None => **task == stops.root(),
        Some(_) => ProcDir::from(**task).thread_group().is_ok_and(|pid| pid == task.0),
    };
    for task in stops.tasks().iter().filter(is_target) {
        if !task.status_masks(["ShdPnd"]).is_ok_and(|[pending]| pending & signal.bit() != 0) {
            let _ = process::signal_process(task.0, signal.0.into());
        }
    }
}
