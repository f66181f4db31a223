//! When a thread has to give the baton up.

use std::cell::RefCell;
use std::io;
use std::ops::ControlFlow::{self, Break, Continue};
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use trace_format::syscalls::{Handler, Wait};
use trace_format::{Addr, Event, ThreadId};

use super::groups::Groups;
use super::slices::Slices;
use super::spinning::{SpinLoop, spins_at};
use crate::record::call::Call;
use crate::record::chaos::{Chaos, ChaosCalls, ChaosTraps, LOWEST_PRIORITY};
use crate::record::journal::Journal;
use crate::record::model::{
    AtRest, Continuation, Group, Halted, Next, Owner, State, Thread, Threads, Turn,
};
use crate::record::pending::Pending;
use crate::record::points::Points;
use crate::record::table::Table;

pub struct Scheduler {
    threads: Rc<Threads>,
    journal: Rc<Journal>,
    groups: Rc<Groups>,
    chaos: Option<Rc<RefCell<Chaos>>>,
    chaos_calls: Option<ChaosCalls>,
    slices: Slices,
    /// The threads that job control has stopped, whether or not they have come to rest.
    job_stopped: Table<ThreadId, ()>,
    suspended: Rc<Table<ThreadId, Suspension>>,
    /// How long threads are to be held up when they are next at rest.
    delays: Table<ThreadId, Duration>,
    /// The threads that have been found spinning, and have yet to come to rest.
    spinners: Table<ThreadId, ()>,
}

/// How far a thread has got that another has attached to.
#[derive(Clone, Copy, PartialEq)]
enum Suspension {
    Asked,
    AtRest,
}

impl Scheduler {
    pub fn new(
        threads: Rc<Threads>,
        journal: Rc<Journal>,
        groups: Rc<Groups>,
        points: Rc<Points>,
        (chaos, traps): (Option<Rc<RefCell<Chaos>>>, Rc<ChaosTraps>),
    ) -> Self {
        let chaos_calls = chaos.clone().map(|chaos| ChaosCalls::new(chaos, traps));
        let (job_stopped, suspended, delays, spinners) = Default::default();
        let slices = Slices::new(threads.clone(), points);
        Self {
            threads,
            journal,
            groups,
            chaos,
            chaos_calls,
            slices,
            job_stopped,
            suspended,
            delays,
            spinners,
        }
    }

    pub fn groups(&self) -> &Groups {
        &self.groups
    }

    /// Returns whether the next tick should come soon.
    pub fn tick(&self, groups: &[Rc<Group>], now: Instant) -> bool {
        if let Some(mut chaos) = self.chaos.as_ref().map(|it| it.borrow_mut())
            && chaos.reshuffles(now)
        {
            for thread in self.threads.filter(|_| true) {
                thread.group().baton.set_rank(thread.slot.index, chaos.draw_priority());
            }
        }
        if let (Some(chaos), Some(calls)) = (&self.chaos, &self.chaos_calls)
            && chaos.borrow_mut().advance(now)
        {
            self.threads.filter(|_| true).iter().for_each(|thread| calls.watch(thread));
        }
        let asked = self.suspended.select(|id, it| (*it == Suspension::Asked).then_some(id));
        if !asked.is_empty() {
            let moving =
                self.threads.filter(|it| asked.contains(&it.id) && !self.is_job_stopped(it));
            moving.iter().for_each(|thread| thread.interrupt());
        }
        let watch = |group| self.slices.watch(group, now, self.slice_scale());
        groups.iter().map(watch).fold(!asked.is_empty(), |any, waits| any | waits)
    }

    /// Interrupts the threads that chaos wants to hold up now. Returns when the next is due, which
    /// may be long before the next tick.
    pub fn burn_fuses(&self, now: Instant) -> Option<Instant> {
        let (burnt, next) = self.chaos_calls.as_ref()?.burn(now);
        for id in burnt {
            let is_due = |it: &Thread| it.id == id && it.state() == State::Running;
            self.threads.find(is_due).inspect(|thread| thread.interrupt());
        }
        next
    }

    /// Whether a thread that was interrupted at `ip` is to come to rest, so that another can run.
    pub fn preempts(&self, turn: &Turn, ip: Addr) -> bool {
        let thread = turn.thread();
        let baton = &thread.group().baton;
        let spins = baton.has_waiters() && spins_at(&thread.space().memory, ip);
        let preempts = self.slices.is_spin_worth_point(&thread, spins)
            || baton.has_waiters() && self.slices.is_over(&thread, self.slice_scale());
        if preempts && spins && self.chaos.is_none() && !thread.is_traced() {
            self.spinners.set(thread.id, ());
        }
        baton.overdue.fetch_or(preempts, Relaxed);
        preempts || self.chaos_calls.as_ref().is_some_and(|calls| calls.catches(&thread))
    }

    /// The loop in which the thread has just been preempted for spinning.
    pub fn take_spin_loop(&self, turn: &Turn<AtRest>) -> io::Result<Option<SpinLoop>> {
        let thread = turn.thread();
        if self.spinners.remove(thread.id).is_none() {
            return Ok(None);
        }
        Ok(SpinLoop::at(&thread.space().memory, turn.registers()?.ip()))
    }

    /// Ends the turn of a thread that waits for another, if another can run.
    pub fn yield_turn(&self, turn: &Turn<AtRest>) {
        let baton = &turn.thread().group().baton;
        baton.overdue.fetch_or(baton.has_waiters(), Relaxed);
    }

    /// Takes the baton from a thread at rest if it is not to run now.
    pub fn admit(&self, turn: Turn<AtRest>) -> io::Result<ControlFlow<Next, Turn<AtRest>>> {
        let thread = turn.thread();
        let (id, baton) = (thread.id, &thread.group().baton);
        let pending = if self.is_suspended(&thread) {
            self.suspended.set(id, Suspension::AtRest);
            let suspended = self.suspended.clone();
            Pending::until(move || suspended.get(id).is_none())
        } else if self.is_job_stopped(&thread) {
            turn.release().listen()?;
            return Ok(Break(Next::Resumed));
        } else if let Some(delay) =
            self.delays.remove(id).or_else(|| self.chaos_calls.as_ref()?.at_rest(&thread))
        {
            if self.chaos.is_some() {
                self.journal.log(&thread, &Event::Delay(delay.as_nanos() as u64));
                baton.set_rank(thread.slot.index, LOWEST_PRIORITY);
            }
            Pending::until_time(Instant::now() + delay)
        } else if baton.overdue.load(Relaxed) && baton.has_waiters() {
            thread.slot.was_preempted.store(true, Relaxed);
            return Ok(Break(Next::WithBaton(Continuation::AtRest(turn.release()))));
        } else {
            self.chaos_calls.iter().try_for_each(|calls| calls.prepare_to_run(&thread))?;
            return Ok(Continue(turn));
        };
        Ok(Break(Next::After(pending, Continuation::AtRest(turn.release()))))
    }

    /// Does with the baton what suits a slow call that is about to enter the kernel.
    pub fn enter_call(&self, turn: Turn, call: &Call, is_output: bool) -> Halted {
        let (thread, wait) = (&turn.thread(), call.wait);
        if let Some(delay) = self.chaos_calls.as_ref().and_then(|calls| calls.at_call(thread, call))
        {
            self.delay(thread, delay);
        }
        let baton = &thread.group().baton;
        let is_overdue = baton.overdue.load(Relaxed);
        let is_wanted = baton.has_waiters() && !is_overdue;
        thread.slot.was_preempted.fetch_or(is_overdue, Relaxed);
        match wait {
            Wait::Never => turn.keep(),
            _ if call.row.handler() == Handler::Wake && thread.slot.take_preemption() => {
                turn.release()
            }
            Wait::Rarely if is_wanted => turn.make_revocable(),
            // The next thread might only queue for the lock on the output.
            Wait::UntilWritable if is_wanted && is_output => turn.make_revocable(),
            _ => turn.release(),
        }
    }

    /// Lets a thread go on from a stop that changed nothing, unless job control has stopped it.
    pub fn carry_on(&self, halted: Halted) -> io::Result<Next> {
        if self.is_job_stopped(&halted.thread()) { halted.listen() } else { halted.resume() }?;
        Ok(Next::Resumed)
    }

    pub fn is_job_stopped(&self, thread: &Thread) -> bool {
        self.job_stopped.get(thread.id).is_some()
    }

    /// Returns whether that is news.
    pub fn note_job_control(&self, thread: &Thread, is_stopped: bool) -> bool {
        let old = if is_stopped {
            self.job_stopped.set(thread.id, ())
        } else {
            self.job_stopped.remove(thread.id)
        };
        old.is_some() != is_stopped
    }

    /// Brings a thread to rest, and keeps it so until [`Self::resume`].
    pub fn suspend(&self, thread: &Thread) {
        self.suspended.set(thread.id, Suspension::Asked);
        if !self.is_job_stopped(thread) {
            thread.interrupt();
        }
    }

    pub fn resume(&self, thread: &Thread) {
        self.suspended.remove(thread.id);
    }

    pub fn is_suspended(&self, thread: &Thread) -> bool {
        self.suspended.get(thread.id).is_some()
    }

    /// Holds the thread up, without the baton, when it is next at rest.
    pub fn delay(&self, thread: &Thread, delay: Duration) {
        self.delays.set(thread.id, delay);
    }

    /// Whether a trap of chaos that the thread has hit for the `hits`th time is a change point.
    pub fn delays_at_trap(&self, thread: &Thread, hits: u8) -> bool {
        let delay =
            self.chaos.as_ref().and_then(|chaos| chaos.borrow_mut().delay_at_trap(thread, hits));
        delay.inspect(|delay| self.delay(thread, *delay)).is_some()
    }

    fn slice_scale(&self) -> f64 {
        self.chaos.as_ref().map_or(1.0, |chaos| chaos.borrow().slice_scale())
    }
}

impl Owner for Scheduler {
    fn inherit(&self, parent: &Thread, child: &Thread) -> io::Result<()> {
        let Some(chaos) = &self.chaos else { return Ok(()) };
        let (priority, delays) = chaos.borrow_mut().draw_birth(child);
        child.group().baton.set_rank(child.slot.index, priority);
        for (thread, delay) in [child, parent].into_iter().zip(delays) {
            delay.inspect(|delay| self.delay(thread, *delay));
            self.chaos_calls.iter().for_each(|calls| calls.watch(thread));
        }
        Ok(())
    }

    fn forget(&self, thread: &Thread) {
        self.job_stopped.remove(thread.id);
        self.suspended.remove(thread.id);
        self.delays.remove(thread.id);
        self.spinners.remove(thread.id);
        self.chaos_calls.iter().for_each(|calls| calls.forget(thread));
    }
}
