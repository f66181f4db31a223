//! Moves the baton for threads that are in a ptrace stop.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Instant;

use anyhow::Result;
use rrpage::record::Holder;
use rustix::thread::futex;

use crate::record::model::{Group, Next, State, Thread};
use crate::record::recorder::{Fate, Recorder};
use crate::tracee::Resume;

impl Thread {
    /// Whether it is held for a baton that another has. Thousands may be, so this is kept cheap.
    fn is_queueing(&self) -> bool {
        matches!(self.state, State::WantsBaton(_))
            && matches!(self.group.baton.holder(),
                Holder::Firm(holder) | Holder::Revocable(holder) if holder != self.slot.index)
    }
}

impl Recorder {
    /// Does `next` as soon as the thread has the baton, which may be at once.
    pub fn with_baton(&mut self, thread: &mut Thread, next: Next) -> Result<()> {
        if thread.group.baton.try_take(thread.slot.index) {
            return self.take_turn(thread, next);
        }
        thread.slot.waits_stopped.store(true, SeqCst);
        thread.group.baton.start_waiting(thread.slot.index);
        thread.state = State::WantsBaton(next);
        self.held.push(thread.task);
        self.clock.hurry();
        Ok(())
    }

    /// Leaves a thread that has the baton stopped until what `state` names has happened.
    pub fn hold_without_baton(&mut self, thread: &mut Thread, state: State) {
        self.release_baton(thread);
        thread.state = state;
        self.held.push(thread.task);
        self.clock.hurry();
    }

    fn take_turn(&mut self, thread: &mut Thread, next: Next) -> Result<()> {
        thread.slot.waits_stopped.store(false, SeqCst);
        self.journal.recycle(&thread.group);
        match next {
            Next::Proceed => self.proceed(thread),
            Next::Begin(call) => self.begin(thread, call),
            Next::Complete(call, registers) => self.complete(thread, call, *registers),
            Next::Rewind(registers) => self.rewind(thread, *registers),
            Next::Die { status, was_running } => self.die(thread, status, was_running),
        }
    }

    /// Lets every held thread go on that has got what it was waiting for.
    pub fn release_held_threads(&mut self) -> Result<()> {
        // One thread's turn can end in a handoff to another that is held.
        let mut moved = true;
        while std::mem::take(&mut moved) {
            for task in std::mem::take(&mut self.held) {
                if self.threads.get(&task).is_some_and(|thread| thread.is_queueing()) {
                    self.held.push(task);
                    continue;
                }
                self.with_thread(task, |recorder, thread| {
                    moved |= recorder.try_to_release(thread)?;
                    Ok(Fate::Lives)
                })?;
            }
        }
        Ok(())
    }

    fn try_to_release(&mut self, thread: &mut Thread) -> Result<bool> {
        match thread.take_state() {
            // One that was killed meanwhile would be resumed from its exit stop, unseen.
            State::WantsBaton(next)
                if thread.group.baton.try_take(thread.slot.index)
                    && (matches!(next, Next::Die { .. }) || !thread.task.is_exiting()) =>
            {
                self.take_turn(thread, next)?;
            }
            State::WantsOutput(call) if self.try_lock_output(thread, &call) => {
                self.with_baton(thread, Next::Begin(call))?;
            }
            State::Delayed { until } if until <= Instant::now() => {
                self.with_baton(thread, Next::Proceed)?
            }
            State::WantsStop(call, task) if self.is_held_still(task) != Some(false) => {
                self.with_baton(thread, Next::Begin(call))?;
            }
            State::Suspended if !thread.suspended => self.with_baton(thread, Next::Proceed)?,
            state => {
                let waits = matches!(
                    state,
                    State::WantsBaton(_)
                        | State::WantsOutput(_)
                        | State::WantsStop(..)
                        | State::Suspended
                        | State::Delayed { .. }
                );
                if waits {
                    self.held.push(thread.task);
                }
                thread.state = state;
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Lets a thread that is at rest, and has the baton, do whatever comes next for it.
    pub fn proceed(&mut self, thread: &mut Thread) -> Result<()> {
        self.count_branches_afresh(thread);
        thread.slot.mark_done();
        if let Some(object) = thread.must_join.take()
            && self.join_mappers(thread, &object)
        {
            thread.must_join = Some(object);
            return self.with_baton(thread, Next::Proceed);
        }
        if let Some(info) = thread.arrived.take() {
            return self.deliver(thread, info);
        }
        if thread.suspended {
            self.hold_without_baton(thread, State::Suspended);
            return Ok(());
        }
        let baton = &thread.group.baton;
        if thread.job_stopped {
            self.release_baton(thread);
            thread.state = State::JobStopped;
            return Ok(thread.carry_on()?);
        }
        if let Some(delay) = thread.delay.take() {
            self.sit_out(thread, delay);
            return Ok(());
        }
        if baton.overdue.load(Relaxed) && baton.has_waiters() {
            self.release_baton(thread);
            return self.with_baton(thread, Next::Proceed);
        }
        thread.make_cpuid_fault_if_needed()?;
        thread.fetch_deferred_signal()?;
        thread.foresee_sudden_death()?;
        self.update_fast_path(thread);
        thread.space.slot.set_running(&thread.slot);
        Ok(thread.task.resume(Resume::Continue)?)
    }

    /// For a thread that holds it firmly.
    pub fn release_baton(&self, thread: &Thread) {
        self.wake(thread.group.baton.release(thread.slot.index));
    }

    /// For a thread that runs no more in this group, whatever it was doing.
    pub fn leave_baton(&self, thread: &Thread, group: &Group) {
        let (baton, index) = (&group.baton, thread.slot.index);
        baton.stop_waiting(index);
        // A free baton is taken too: the thread may have died halfway through passing it on.
        if baton.try_take(index) {
            self.wake(baton.release(index));
        } else {
            self.wake_holder(group);
        }
    }

    /// A thread that was stopped for good in `rrpage` may have named a new holder and not woken it.
    pub fn wake_holder(&self, group: &Group) {
        if let Holder::Firm(holder) = group.baton.holder() {
            self.wake(Some(holder));
        }
    }

    /// Wakes the thread in this slot, if it sleeps in `rrpage`. Held threads need no waking.
    pub fn wake(&self, slot: Option<u32>) {
        if let Some(thread) = slot.map(|slot| self.slots.arena.thread(slot))
            && !thread.waits_stopped.load(SeqCst)
        {
            thread.wakeups.fetch_add(1, SeqCst);
            let _ = futex::wake(&thread.wakeups, futex::Flags::empty(), 1);
        }
    }
}
