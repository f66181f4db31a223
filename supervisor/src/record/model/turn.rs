//! A halted thread that holds the baton. The supervisor makes the same moves for such a thread that
//! a running one makes in `rrpage`, where [`rrpage::record::Baton`] tells the protocol.

use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::SeqCst;

use trace_format::Registers;

use super::halted::{AtRest, Halted, InStop};
use crate::record::failure::{Failure, Result};

/// No other thread of the group runs the program's code while this exists, so its events and its
/// changes to memory have a place in the schedule.
pub struct Turn<T = Halted>(T);

impl<T: InStop> Turn<T> {
    /// Takes the baton if it is free or already the thread's own, and else joins the waiters.
    pub fn take(halted: T) -> Result<Self, T> {
        let thread = halted.halted().thread();
        let (group, index) = (thread.group(), thread.slot.index);
        if !group.baton.try_take(index) {
            thread.queue_stopped();
            if !group.baton.try_take(index) {
                return Err(halted);
            }
        }
        group.sleeper(index).waits_stopped.store(false, SeqCst);
        thread.slot.awaits_baton.store(false, SeqCst);
        Ok(Self(halted))
    }

    /// For a thread that has stopped in the program's code, which only the holder runs.
    pub fn of_running(halted: T) -> Result<Self> {
        let holds = halted.halted().thread().holds_baton();
        holds.then_some(Self(halted)).ok_or_else(|| Failure::must_end("it ran without the baton"))
    }

    pub fn release(self) -> T {
        let thread = self.0.halted().thread();
        let group = thread.group();
        group.wake(group.baton.release(thread.slot.index));
        self.0
    }

    /// For a call that should be short. The clock takes the baton away if it is not.
    pub fn make_revocable(self) -> T {
        let thread = self.0.halted().thread();
        thread.group().baton.make_revocable(thread.slot.index);
        self.0
    }

    /// The thread keeps the baton, to run or to wait with it.
    pub fn keep(self) -> T {
        self.0
    }
}

impl Turn {
    pub fn rest_with(self, registers: &Registers) -> io::Result<Turn<AtRest>> {
        self.0.rest_with(registers).map(Turn)
    }

    pub fn rest_after_call(self, registers: &Registers) -> io::Result<Turn<AtRest>> {
        self.0.rest_after_call(registers).map(Turn)
    }

    pub fn still_at_rest(self, registers: &Registers) -> Result<Turn<AtRest>, Self> {
        self.0.still_at_rest(registers).map(Turn).map_err(Turn)
    }
}

impl Turn<AtRest> {
    /// For a thread that is to be given other registers.
    pub fn into_halted(self) -> Turn {
        Turn(self.0.into_halted())
    }

    /// Lets it run, with the baton.
    pub fn run(self) -> Halted {
        let thread = self.thread();
        thread.space().slot.set_running(thread.slot.address());
        thread.space().slot.laps.begin_stretch();
        self.0.into_halted()
    }
}

impl<T> Deref for Turn<T> {
    type Target = T;
    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for Turn<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}
