//! Keeps a fast timer from holding a thread in one place, once the trace has ended.
//!
//! Each tick takes a stop, and so does its handler's return. If the next tick is always there by then, the
//! program gets no further. So a thread that two ticks find in the same state is *muted*: all signals wait
//! until its next call, or for a moment if it makes none. It stops before any call can see that mask.

use std::collections::HashMap;
use std::io;
use std::time::{Duration, Instant};

use trace_format::Registers;

use crate::record::call::is_in_syscall;
use crate::record::signals::is_tick;
use crate::tracee::{Resume, Signal, SignalInfo, Stop, Stopped, Task};

pub const LONGEST_MUTE: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct Ticks {
    /// Where each thread's last tick found it.
    last: HashMap<Task, Registers>,
    muted: HashMap<Task, Muted>,
}

struct Muted {
    own_mask: u64,
    /// `None` once it has been interrupted.
    until: Option<Instant>,
}

impl Ticks {
    /// Resumes a thread with the signal that it has stopped for, which may then have to wait.
    pub fn deliver(&mut self, stopped: Stopped, info: &SignalInfo) -> io::Result<()> {
        if !is_tick(info) || !self.has_stood_still(&stopped)? {
            return stopped.resume_with(Resume::Continue, info.signal());
        }
        let (own_mask, until) = (stopped.signal_mask()?, Some(Instant::now() + LONGEST_MUTE));
        stopped.set_signal_mask(own_mask | !(Signal::FAULTS | Signal::SIGSYS.bit()))?;
        self.muted.insert(stopped.task(), Muted { own_mask, until });
        // The kernel queues a blocked signal again. Even a call through a shortcut now stops.
        stopped.resume_with(Resume::ToSyscallExit, info.signal())
    }

    /// For every stop. Says whether the thread has stopped only because it was muted.
    pub fn unmute(&mut self, stopped: &Stopped, stop: Stop) -> io::Result<bool> {
        let Some(Muted { own_mask, .. }) = self.muted.remove(&stopped.task()) else {
            return Ok(false);
        };
        stopped.set_signal_mask(own_mask)?;
        Ok(stop == Stop::SyscallExit)
    }

    /// Interrupts the threads that have been muted for long enough, and says whether any is muted.
    pub fn keep_time(&mut self, now: Instant) -> bool {
        for (task, muted) in &mut self.muted {
            if muted.until.take_if(|until| *until <= now).is_some() {
                // If this fails it has been killed.
                let _ = task.interrupt();
            }
        }
        !self.muted.is_empty()
    }

    pub fn forget(&mut self, task: Task) {
        self.last.remove(&task);
        self.muted.remove(&task);
    }

    /// A tick that has interrupted a call cannot wait, since the program may be about to see `EINTR`.
    fn has_stood_still(&mut self, stopped: &Stopped) -> io::Result<bool> {
        if stopped.is_32_bit()? {
            return Ok(false);
        }
        let (task, registers) = (stopped.task(), stopped.registers()?);
        let is_still = self.last.remove(&task) == Some(registers) && !is_in_syscall(&registers);
        if !is_still {
            self.last.insert(task, registers);
        }
        Ok(is_still)
    }
}
