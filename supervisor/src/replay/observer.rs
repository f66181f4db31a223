//! How a debugger gets a say while threads run natively.

use std::io;

use anyhow::{Result, anyhow};
use rrpage::layout::IMAGE;
use trace_format::{Event, Registers};

use crate::tracee::{Resume, Signal, SignalInfo, Stop, Stopped, Task, Waited, death_status};

pub trait Observer {
    /// Whether the event at `index` may be played along with the one before it.
    fn may_batch(&self, _index: u64, _event: &Event) -> bool {
        true
    }

    /// Waits for the running task. It may interrupt it.
    fn wait(&mut self, task: Task) -> io::Result<Waited> {
        task.wait()
    }

    /// Whether the thread, which is in the program's code, stopped for the observer and is to stay
    /// where it is. It may correct the registers.
    fn claims(&mut self, _task: &Stopped, _stop: Stop, _: &mut Registers) -> io::Result<bool> {
        Ok(false)
    }
}

pub struct Unobserved;

impl Observer for Unobserved {}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Played {
    /// At least one event has passed, and no thread is partway to its next stop.
    Events,
    /// The observer claimed a stop. The next event is the one that the thread was running to.
    Claimed,
}

/// Why a task stopped running.
pub(super) enum Halt {
    /// Just after a syscall instruction outside the RR page. The call is in `orig_rax`, and not made.
    Syscall,
    Fault(SignalInfo),
    /// Interrupted while in `rrpage`.
    InRrpage,
    Claimed,
}

/// Resumes a task, with no signal, until it stops for a reason that matters.
pub(super) fn run(task: &mut Stopped, observer: &mut dyn Observer) -> Result<(Halt, Registers)> {
    loop {
        let stop = task
            .run_with_wait(Resume::Continue, |task| observer.wait(task))
            .map_err(explain_death)?;
        let mut registers = task.registers()?;
        let in_rrpage = IMAGE.contains(registers.ip());
        let halt = match stop {
            Stop::Seccomp => Halt::Syscall,
            Stop::Interrupted if in_rrpage => Halt::InRrpage,
            _ if !in_rrpage && observer.claims(task, stop, &mut registers)? => Halt::Claimed,
            Stop::Signal(_) => match task.signal_info()? {
                info if info.is_fault() => Halt::Fault(info),
                info if info.signal() == Signal::SIGSYS && info.code() > 0 => Halt::Syscall,
                _ => continue,
            },
            _ => continue,
        };
        return Ok((halt, registers));
    }
}

fn explain_death(error: io::Error) -> anyhow::Error {
    let Some(status) = death_status(&error) else { return error.into() };
    anyhow!(
        "a replayed process was killed by signal {}; if memory ran out, free some and replay again",
        status & 0x7f
    )
}
