//! What an owner tells the recorder when it is done with a thread.

use std::rc::Rc;

use super::halted::{AtRest, Halted};
use super::thread::Thread;
use super::turn::Turn;
use crate::record::failure::Result;
use crate::record::pending::Pending;

#[must_use]
pub enum Next {
    /// The thread has been resumed.
    Resumed,
    /// It is ready for whatever the owners have in store for a thread at rest.
    Proceed(Turn<AtRest>),
    /// It goes on as soon as it has the baton, which may be at once.
    WithBaton(Continuation),
    /// The same, once an operation has finished.
    After(Pending, Continuation),
    /// It has died with this `wait` status, and nothing more is to come from it.
    Gone(Rc<Thread>, i32),
}

/// A waiting thread, and the owner that knows what it is in the middle of.
pub enum Continuation {
    AtRest(AtRest),
    Syscall(Halted),
    /// It is in its exit stop, and the kernel's last writes for it have yet to be logged.
    Exit(Halted),
    /// It is in its exit stop, with nothing more to log. Alone of these, it needs no baton.
    Death(Halted),
}

impl Next {
    pub fn resume(halted: Halted) -> Result<Self> {
        halted.resume()?;
        Ok(Self::Resumed)
    }
}

impl Continuation {
    pub fn halted(&self) -> &Halted {
        match self {
            Self::AtRest(at_rest) => at_rest,
            Self::Syscall(halted) | Self::Exit(halted) | Self::Death(halted) => halted,
        }
    }
}
