//! A recorded thread in a ptrace stop, and one that is at rest there.

use std::io;
use std::ops::{Deref, DerefMut};
use std::rc::Rc;

use trace_format::Registers;

use super::thread::{State, Thread};
use crate::faults;
use crate::record::call::UNMOVED;
use crate::record::undo::{Position, TrapMethod};
use crate::tracee::{Resume, Signal, Stop, Stopped};

/// Resuming consumes it. One that is dropped instead, as an error or a panic does, leaves its stop
/// in the undo log.
pub struct Halted {
    thread: Rc<Thread>,
    stopped: Option<Stopped>,
}

/// A halted thread that the trace has exactly where it really is: all that it did is logged, and its
/// registers show the program's own code. Only such a thread may receive a signal, or give up the
/// baton between syscalls.
pub struct AtRest(Halted);

/// Either of the two.
pub trait InStop {
    fn halted(&self) -> &Halted;
}

impl Halted {
    pub fn new(thread: Rc<Thread>, stopped: Stopped) -> Self {
        thread.undo.take_stranded();
        thread.state.set(State::Halted);
        Self { thread, stopped: Some(stopped) }
    }

    pub fn thread(&self) -> Rc<Thread> {
        self.thread.clone()
    }

    pub fn is(&self, thread: &Thread) -> bool {
        self.thread.id == thread.id
    }

    pub fn note_exit_stop(&self) {
        self.thread.state.set(State::AtExit);
    }

    /// Gives it registers that the trace accounts for.
    pub fn rest_with(self, registers: &Registers) -> io::Result<AtRest> {
        self.thread.space().note_resting_place(registers.ip());
        self.rest_after_call(&Registers { orig_rax: UNMOVED, ..*registers })
    }

    /// Like [`Self::rest_with`], for the end of a call, which the kernel may yet restart.
    pub fn rest_after_call(self, registers: &Registers) -> io::Result<AtRest> {
        self.thread.undo.move_to(&self, registers)?;
        Ok(AtRest(self))
    }

    /// Finds it at rest, unless its registers show that it has run since it last was.
    pub fn still_at_rest(self, registers: &Registers) -> Result<AtRest, Self> {
        if self.thread.undo.has_not_run(registers) { Ok(AtRest(self)) } else { Err(self) }
    }

    pub fn resume(self) -> io::Result<()> {
        self.resume_with(Signal(0))
    }

    /// Delivers a signal for which no handler runs.
    pub fn resume_with(self, signal: Signal) -> io::Result<()> {
        self.leave_stop(Resume::Continue, signal, None).map(drop)
    }

    /// Resumes it for a call or a piece of one. The undo log has `position` only once it has left.
    pub fn resume_into(self, how: Resume, position: Position) -> io::Result<()> {
        self.leave_stop(how, Signal(0), Some(position)).map(drop)
    }

    /// Lets the kernel go on with the call that it is in.
    pub fn resume_in_call(self) -> io::Result<()> {
        self.leave_stop(Resume::ToSyscallExit, Signal(0), None).map(drop)
    }

    /// Leaves it to job control. It stops again once it is continued.
    pub fn listen(self) -> io::Result<()> {
        if matches!(self.reason()?, Stop::GroupStop(_) | Stop::Interrupted) {
            return self.leave_stop(Resume::Listen, Signal(0), None).map(drop);
        }
        // Injected code has moved it to another kind of stop. This brings the right one back.
        self.interrupt()?;
        self.resume()
    }

    pub fn let_die(mut self) -> io::Result<()> {
        faults::check()?;
        self.thread.state.set(State::Dying);
        faults::uncounted(|| self.stopped.take().map_or(Ok(()), Stopped::let_die))
    }

    /// For a thread that is sure to die at its next instruction.
    pub fn detach(mut self) -> io::Result<()> {
        faults::as_one(|| self.stopped.take().map_or(Ok(()), Stopped::detach))
    }

    fn leave_stop(
        mut self,
        how: Resume,
        signal: Signal,
        position: Option<Position>,
    ) -> io::Result<Rc<Thread>> {
        let is_step = how == Resume::Continue && self.thread.undo.is_stepping();
        let how = if is_step { Resume::Step } else { how };
        let stops_at_calls = self.thread.undo.trap_method() == TrapMethod::SyscallStops;
        let how =
            if how == Resume::Continue && stops_at_calls { Resume::ToSyscallExit } else { how };
        faults::as_one(|| self.stopped.take().map_or(Ok(()), |it| it.resume_with(how, signal)))?;
        let thread = self.thread();
        position.into_iter().for_each(|position| thread.undo.note(position));
        thread.state.set(if thread.undo.note_resumed() { State::InCall } else { State::Running });
        Ok(thread)
    }
}

impl AtRest {
    /// Delivers a signal, and has it stop at the handler's first instruction.
    pub fn step_into_handler(self, signal: Signal) -> io::Result<()> {
        self.thread.space().note_hidden_entry(self.registers()?.ip());
        let thread = self.0.leave_stop(Resume::Step, signal, None)?;
        thread.state.set(State::EnteringHandler(signal));
        Ok(())
    }

    /// Like [`Halted::listen`], for a thread that has given up the baton.
    pub fn listen(self) -> io::Result<()> {
        let thread = self.thread();
        self.0.listen()?;
        thread.state.set(State::JobStopped);
        Ok(())
    }

    pub fn into_halted(self) -> Halted {
        self.0
    }
}

impl Drop for Halted {
    fn drop(&mut self) {
        if let Some(stopped) = self.stopped.take() {
            self.thread.undo.strand(stopped);
        }
    }
}

impl Deref for Halted {
    type Target = Stopped;
    fn deref(&self) -> &Stopped {
        self.stopped.as_ref().expect("only resuming takes the stop")
    }
}

impl DerefMut for Halted {
    fn deref_mut(&mut self) -> &mut Stopped {
        self.stopped.as_mut().expect("only resuming takes the stop")
    }
}

impl Deref for AtRest {
    type Target = Halted;
    fn deref(&self) -> &Halted {
        &self.0
    }
}

impl DerefMut for AtRest {
    fn deref_mut(&mut self) -> &mut Halted {
        &mut self.0
    }
}

impl InStop for Halted {
    fn halted(&self) -> &Halted {
        self
    }
}

impl InStop for AtRest {
    fn halted(&self) -> &Halted {
        &self.0
    }
}
