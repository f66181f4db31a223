//! Notices when the commons have been scribbled over, so that this costs no more than the trace.
//!
//! Any recorded process can write to the batons and the output locks. A wrong value there could keep
//! another process waiting for ever. So at intervals each sleeper that is not properly queued is woken,
//! and queues afresh. If a
//! baton or a lock then stays with a thread that has no business holding it, recording ends, and the
//! pass-through loop needs neither. The audit relies only on what the supervisor knows itself, and on
//! each thread's own slot.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use rrpage::record::Holder;
use trace_format::syscalls::{Handler, Wait};
use trace_format::{Stream, ThreadId};

use super::arena::Slots;
use super::failure::{Failure, Result};
use super::model::{State, Thread, Threads};

/// A handoff can be caught halfway, but not so many times in a row with nobody getting any further.
const PATIENCE: u32 = 5;

pub struct Audit {
    slots: Rc<Slots>,
    threads: Rc<Threads>,
    /// In how many audits in a row each fault was found.
    faults: RefCell<HashMap<Fault, u32>>,
}

/// A second number is a count of fast calls, which tells one wait from the next.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Fault {
    WaitsInVain(ThreadId, u64),
    LockedInVain(u32, u64),
    /// The group with this index has a waiter that is none of its threads, and slows every handoff.
    Stranger(u32),
}

impl Audit {
    pub fn new(slots: Rc<Slots>, threads: Rc<Threads>) -> Self {
        Self { slots, threads, faults: RefCell::default() }
    }

    /// `stopped` are the threads that wait for the baton in a ptrace stop.
    pub fn run(&self, stopped: Vec<Rc<Thread>>) -> Result<()> {
        let thread_at = |index| self.threads.with_index(index);
        let calls = |thread: &Thread| thread.slot.fast_calls.load(Relaxed);
        stopped.iter().for_each(|thread| thread.queue_stopped());
        let asleep = self.threads.filter(is_asleep);
        let unqueued = asleep.iter().filter(|thread| !is_queued(thread));
        unqueued.for_each(|thread| thread.group().rouse(thread.slot.index));

        let mut found = Vec::new();
        for waiter in asleep.iter().chain(&stopped) {
            if !self.threads.holder_in(&waiter.group()).is_some_and(|it| may_hold_baton(&it)) {
                found.push(Fault::WaitsInVain(waiter.id, calls(waiter)));
            }
        }
        for group in self.threads.groups() {
            if group
                .baton
                .waiters()
                .any(|index| !thread_at(index).is_some_and(|it| it.is_in(&group)))
            {
                found.push(Fault::Stranger(group.index()));
            }
        }
        for stream in [Stream::Stdout, Stream::Stderr] {
            if let Some(index) = self.slots.commons().output_lock(stream).holder()
                && !thread_at(index).is_some_and(|holder| may_hold_lock(&holder))
            {
                found.push(Fault::LockedInVain(index, thread_at(index).map_or(0, |it| calls(&it))));
            }
        }
        let before = self.faults.take();
        self.faults
            .replace(found.into_iter().map(|it| (it, before.get(&it).unwrap_or(&0) + 1)).collect());
        if self.faults.borrow().values().any(|count| *count >= PATIENCE) {
            return Err(Failure::must_end(
                "the program has overwritten the recorder's shared memory",
            ));
        }
        Ok(())
    }
}

fn is_asleep(thread: &Thread) -> bool {
    thread.state() == State::Running && thread.slot.awaits_baton.load(Relaxed)
}

/// Whether the commons say what it takes for a sleeper to be woken when its turn comes.
fn is_queued(thread: &Thread) -> bool {
    let (group, index) = (thread.group(), thread.slot.index);
    matches!(group.baton.holder(), Holder::Firm(it) | Holder::Revocable(it) if it != index)
        && group.baton.is_waiting(index)
        && !group.sleeper(index).waits_stopped.load(Relaxed)
}

fn may_hold_baton(thread: &Thread) -> bool {
    let may_block = thread.call_in_kernel().is_some_and(|call| call.wait != Wait::Never);
    thread.state() != State::JobStopped && (!may_block || is_asleep(thread))
}

fn may_hold_lock(thread: &Thread) -> bool {
    match (thread.state(), thread.call_in_kernel()) {
        (State::Running | State::InCall, Some(call)) => {
            matches!(call.row.handler(), Handler::File(_))
        }
        (State::Running, None) => is_asleep(thread),
        (state, _) => state != State::JobStopped,
    }
}
