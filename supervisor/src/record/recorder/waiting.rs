//! The threads that are held in a stop until they get the baton, or until an operation has finished.

use std::cell::RefCell;
use std::rc::Rc;

use rrpage::record::Holder;

use crate::record::model::{Continuation, Thread};
use crate::record::pending::Pending;

#[derive(Default)]
pub struct Waiting(RefCell<Vec<(Option<Pending>, Continuation)>>);

impl Waiting {
    pub fn add(&self, pending: Option<Pending>, continuation: Continuation) {
        self.0.borrow_mut().push((pending, continuation));
    }

    /// For a thread that has been killed. Returns whether it was waiting.
    pub fn remove(&self, thread: &Thread) -> bool {
        let mut all = self.0.borrow_mut();
        let position = all.iter().position(|(_, it)| it.halted().is(thread));
        position.map(|position| all.remove(position)).is_some()
    }

    pub fn for_baton(&self) -> Vec<Rc<Thread>> {
        let all = self.0.borrow();
        all.iter()
            .filter(|(pending, _)| pending.is_none())
            .map(|(_, it)| it.halted().thread())
            .collect()
    }

    pub fn has_pending(&self) -> bool {
        self.0.borrow().iter().any(|(pending, _)| pending.is_some())
    }

    /// The threads that have a chance of going on. Thousands may be waiting, so this is kept cheap.
    pub fn take_ready(&self) -> Vec<Continuation> {
        let is_ready = |(pending, continuation): &mut (Option<Pending>, Continuation)| match pending
        {
            Some(pending) => pending.is_done(),
            None => {
                let thread = continuation.halted().thread();
                !matches!(thread.group().baton.holder(),
                    Holder::Firm(holder) | Holder::Revocable(holder) if holder != thread.slot.index)
            }
        };
        self.0.borrow_mut().extract_if(.., is_ready).map(|(_, continuation)| continuation).collect()
    }
}
