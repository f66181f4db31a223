//! The threads that are held in a stop until they get the baton, or until an operation has finished.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::rc::Rc;

use rrpage::record::Holder;

use crate::record::model::{Continuation, Group, Thread};
use crate::record::pending::Pending;

#[derive(Default)]
pub struct Waiting {
    for_operation: RefCell<Vec<(Pending, Continuation)>>,
    /// A queue for each group that has such waiters.
    for_baton: RefCell<Vec<Queue>>,
}

/// Thousands may wait for one baton, so they are kept by the index with which the baton names them.
struct Queue {
    group: Rc<Group>,
    waiters: HashMap<u32, Box<Continuation>>,
}

impl Waiting {
    pub fn add(&self, pending: Option<Pending>, continuation: Continuation) {
        if let Some(pending) = pending {
            return self.for_operation.borrow_mut().push((pending, continuation));
        }
        let (thread, mut queues) = (continuation.halted().thread(), self.for_baton.borrow_mut());
        let position = queues.iter().position(|it| thread.is_in(&it.group)).unwrap_or_else(|| {
            queues.push(Queue { group: thread.group(), waiters: HashMap::new() });
            queues.len() - 1
        });
        queues[position].waiters.insert(thread.slot.index, continuation.into());
    }

    /// For a thread that has been killed. Returns whether it was waiting.
    pub fn remove(&self, thread: &Thread) -> bool {
        let (mut queues, mut others) =
            (self.for_baton.borrow_mut(), self.for_operation.borrow_mut());
        let position = others.iter().position(|(_, it)| it.halted().is(thread));
        position.map(|position| others.remove(position)).is_some()
            || queues.iter_mut().any(|queue| queue.waiters.remove(&thread.slot.index).is_some())
    }

    pub fn for_baton(&self) -> Vec<Rc<Thread>> {
        let queues = self.for_baton.borrow();
        queues.iter().flat_map(|it| it.waiters.values()).map(|it| it.halted().thread()).collect()
    }

    pub fn visit(
        &self,
        visit: &mut dyn FnMut(&mut Continuation) -> io::Result<()>,
    ) -> io::Result<()> {
        self.for_operation.borrow_mut().iter_mut().try_for_each(|(_, it)| visit(it))?;
        let mut queues = self.for_baton.borrow_mut();
        queues.iter_mut().flat_map(|it| it.waiters.values_mut()).try_for_each(|it| visit(it))
    }

    /// Whether any thread waits for something that the recorder is doing.
    pub fn has_own_work(&self) -> bool {
        self.for_operation.borrow().iter().any(|(pending, _)| pending.own_work().is_some())
    }

    pub fn has_pending(&self) -> bool {
        !self.for_operation.borrow().is_empty()
    }

    /// The threads that have a chance of going on.
    pub fn take_ready(&self) -> Vec<Continuation> {
        let mut others = self.for_operation.borrow_mut();
        let done = others.extract_if(.., |(pending, _)| pending.is_done());
        let mut ready: Vec<_> = done.map(|(_, continuation)| continuation).collect();
        self.for_baton.borrow_mut().retain_mut(|Queue { group, waiters }| {
            let next = match group.baton.holder() {
                Holder::Firm(index) | Holder::Revocable(index) if group.size() != 0 => Some(index),
                // The baton is free, or the group has merged into another.
                _ => waiters.keys().next().copied(),
            };
            ready.extend(next.and_then(|index| waiters.remove(&index)).map(|it| *it));
            !waiters.is_empty()
        });
        ready
    }
}
