//! Where the trace has a stopped thread, and what may be done with that thread meanwhile.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use trace_format::Registers;

use crate::faults;
use crate::record::call::{is_in_rrpage, is_in_syscall, restart, site_registers};
use crate::record::model::{Continuation, State, Thread};
use crate::record::undo::Position;
use crate::tracee::{ExtendedState, Resume, Stop, Stopped, Task};

/// A thread that does nothing until the snapshot lets it.
pub enum Still<'a> {
    /// The recorder has yet to hear of this stop.
    Withheld(&'a mut Stopped, Stop),
    Waiting(&'a mut Continuation),
    /// It cannot stop until its child has finished with their memory. It had these vector registers.
    InVfork(&'a ExtendedState),
}

/// Shows a visitor each thread that is still.
pub type Visitor<'a> = &'a mut dyn FnMut(&Thread, Still) -> io::Result<()>;

/// Whether this stop finds the thread where the trace has it, with nothing in memory that the trace
/// lacks. Outputs go to scratch space only in the calls during which another thread may run.
pub fn may_withhold(thread: &Thread, stop: Stop) -> bool {
    let is_redirected =
        || thread.group().size() > 1 || thread.space().slot.maps_shared.load(Relaxed);
    !thread.holds_baton()
        && match (stop, thread.state(), &*thread.undo.position()) {
            (Stop::Interrupted | Stop::GroupStop(_), State::JobStopped, _) => true,
            // It could only be brought to rest by cutting its transfer short.
            (Stop::Interrupted | Stop::SyscallExit, State::InCall, Position::Remainder(..)) => true,
            (Stop::SyscallExit, State::InCall, Position::InCall(_)) => is_redirected(),
            (Stop::Interrupted, State::Running, Position::Live) => is_redirected(),
            _ => false,
        }
}

impl Still<'_> {
    /// The registers that a replay has for it here, if those are known.
    pub fn state(&self, thread: &Thread) -> io::Result<Option<(Registers, ExtendedState)>> {
        let stopped: &Stopped = match self {
            Self::Withheld(stopped, _) => stopped,
            Self::Waiting(continuation) => continuation.halted(),
            Self::InVfork(extended) => {
                return Ok(thread
                    .call_in_kernel()
                    .map(|call| (call.registers, (*extended).clone())));
            }
        };
        Ok(self.registers(thread, stopped.registers()?).zip(Some(stopped.extended_state()?)))
    }

    fn registers(&self, thread: &Thread, live: Registers) -> Option<Registers> {
        if matches!(self, Self::Waiting(Continuation::AtRest(_)))
            || thread.state() == State::JobStopped
        {
            return Some(live);
        }
        match &*thread.undo.position() {
            Position::InCall(call) | Position::Returned(call, _) | Position::Remainder(call, _) => {
                Some(call.registers)
            }
            // It has yet to begin the call that it has entered.
            Position::At(before) => Some(Registers { rip: before.rip + 2, ..**before }),
            Position::Live if is_in_rrpage(&live) => Some(site_registers(&thread.slot, &live)),
            Position::Live | Position::Newborn(_) => None,
        }
    }

    /// Lets `work` inject syscalls, if the thread's stop can be left for that and entered again. A call
    /// that it was in is restarted afterwards, as it would have been.
    pub fn borrow(
        self,
        thread: &Thread,
        work: impl FnOnce(&mut Stopped) -> io::Result<()>,
    ) -> io::Result<()> {
        let stopped: &mut Stopped = match self {
            _ if thread.state() == State::JobStopped => return Ok(()),
            Self::Withheld(stopped, Stop::Interrupted | Stop::SyscallExit) => stopped,
            Self::Waiting(Continuation::AtRest(at_rest)) => {
                // The signal that has ended its wait may be unblocked only until it leaves the kernel.
                if restart::has_eintr(&at_rest.registers()?) {
                    return Ok(());
                }
                // Its tracer may yet pass on the signal of this stop.
                if thread.is_traced() && matches!(at_rest.reason()?, Stop::Signal(_)) {
                    return Ok(());
                }
                at_rest
            }
            Self::Withheld(..) | Self::Waiting(_) | Self::InVfork(_) => return Ok(()),
        };
        let (saved, stops) = (stopped.registers()?, Task::stops_seen());
        faults::as_one(|| {
            work(stopped)?;
            if !is_in_syscall(&saved) || Task::stops_seen() == stops {
                return Ok(());
            }
            // The kernel restarts a call only on its way through signal handling.
            stopped.set_registers(&saved.normalized())?;
            stopped.interrupt()?;
            match stopped.run(Resume::Continue)? {
                Stop::Interrupted => {}
                Stop::Exiting => return Err(stopped.leave_exit_stop()),
                // This makes the kernel report a job-control stop again.
                _ => stopped.interrupt()?,
            }
            stopped.set_registers(&saved)
        })
    }
}
