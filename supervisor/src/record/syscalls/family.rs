//! What a family of irregular syscalls does around the kernel's part.

use std::rc::Rc;

use trace_format::Addr;

use crate::record::call::Call;
use crate::record::failure::Result;
use crate::record::model::{Group, Halted, Turn};
use crate::record::pending::Pending;

/// One is made for each call, and keeps that call's data from before it until after it.
pub trait Family {
    /// It may change how the call waits, and the arguments that the kernel gets. It is not asked about
    /// a call that the fast path has begun, and is asked again after any wait.
    fn before(&mut self, _: &mut Turn, _: &mut Call) -> Result<Verdict> {
        Ok(Verdict::Run)
    }

    /// Gives the program another result in place of the kernel's.
    fn amend(&mut self, _: &mut Turn, _: &Call, result: i64) -> Result<i64> {
        Ok(result)
    }

    /// Logs the effects that the call's row does not describe. The call may have failed.
    fn after(&mut self, _: &mut Turn, _: &Call, _result: i64) -> Result<()> {
        Ok(())
    }

    /// Logs what others can see of a call that succeeded, though its thread was killed in it.
    fn after_death(&mut self, _: &Halted, _: &Call, _result: u64) -> Result<()> {
        Ok(())
    }

    fn ending(&self) -> Ending {
        Ending::Result
    }
}

/// What is to become of a call that the thread has entered.
pub enum Verdict {
    Run,
    /// It returns this without reaching the kernel.
    Return(i64),
    /// The thread's group first merges into this one.
    Join(Rc<Group>),
    /// The thread first waits for this, without the baton.
    Await(Pending),
    /// The same, but the thread keeps the baton.
    Hold(Pending),
    /// It would block with the baton held, so the thread sleeps for a while and makes it again.
    Later,
    /// The supervisor plays the kernel's part, so the thread sleeps in the call's place. A signal or an
    /// interrupt ends that with a code for a restart, and the deadline ends it with zero. The family then
    /// amends that result, unless the undo log has one that was promised meanwhile.
    Sleep(Option<Deadline>),
}

/// A clock, and the address of a time on it.
pub struct Deadline {
    pub clock: u32,
    pub time: Addr,
}

impl Verdict {
    pub fn fail(errno: u32) -> Self {
        Self::Return(-i64::from(errno))
    }
}

/// What a call does to the thread's registers.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Result,
    /// It returns a result, and changes some other general registers.
    ResultAndRegisters,
    /// It replaces them all, and has no result.
    AllRegisters,
}
