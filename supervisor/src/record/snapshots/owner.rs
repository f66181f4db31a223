//! Takes each snapshot through its phases.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;
use std::ops::ControlFlow::{self, Break, Continue};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use trace_format::{ProcessId, ThreadId};

use super::freezer::Freezer;
use super::gathering::{Still, Visitor, may_withhold};
use super::handover::Handover;
use super::timing::{Extent, LONGEST_DYING, Limits, Policy, Timing};
use crate::record::failure::{Failure, Result};
use crate::record::journal::Journal;
use crate::record::model::{
    AtRest, Continuation, Halted, Next, SpaceId, State, Thread, Threads, Turn,
};
use crate::record::pauses::Pauses;
use crate::record::pending::Pending;
use crate::record::signals::Signals;
use crate::record::stats::Counters;
use crate::record::stops::Stops;
use crate::tracee::{ExtendedState, Signal, Stop, Stopped, Task, Waited, is_gone};

/// How often threads that have yet to stop are interrupted.
const URGING: Duration = Duration::from_millis(1);
/// How often an idle program is looked at, to see whether it runs.
const GLANCE: Duration = Duration::from_millis(100);
/// Threads that have stopped are frozen however late it is, if that takes less than this.
const QUICK_FREEZE: Duration = Duration::from_millis(10);
const WORK: &str = "taking a snapshot";

/// Shows a visitor each thread that the recorder keeps waiting.
pub type Waiters<'a> =
    &'a dyn Fn(&mut dyn FnMut(&mut Continuation) -> io::Result<()>) -> io::Result<()>;

pub struct Snapshots {
    threads: Rc<Threads>,
    stops: Rc<Stops>,
    journal: Rc<Journal>,
    signals: Rc<Signals>,
    counters: Rc<Counters>,
    pauses: Rc<Pauses>,
    freezer: Freezer,
    /// `None` if no snapshots are taken.
    timing: Option<RefCell<Timing>>,
    phase: RefCell<Phase>,
    withheld: RefCell<HashMap<Task, (Stopped, Stop)>>,
    /// The threads that wait in `vfork`, with their vector registers.
    in_vfork: RefCell<HashMap<Task, (ThreadId, ExtendedState)>>,
    /// Whether parked threads have to go on waiting.
    is_parking: Rc<Cell<bool>>,
    dying: Rc<Cell<Option<Dying>>>,
    /// The thread that is to die now, whether or not its snapshot was taken.
    has_waited: Cell<Option<ThreadId>>,
    owes_first: Cell<bool>,
    attempts: Cell<u32>,
    /// How long the latest snapshot that was considered would take to freeze the program.
    expected: Cell<Duration>,
    next_look: Cell<Instant>,
}

#[derive(Clone)]
enum Phase {
    Idle,
    Looking { until: Instant, limits: Limits },
    Gathering(Attempt),
    Holding(Attempt, Arc<Handover>),
    Writing(Attempt, Arc<Handover>),
}

#[derive(Clone, Copy)]
struct Attempt {
    began: Instant,
    limits: Limits,
    /// The address space whose death it comes before.
    dying: Option<SpaceId>,
    pause: Duration,
}

/// A thread that waits for a snapshot before it takes a fatal signal.
#[derive(Clone, Copy)]
struct Dying {
    space: SpaceId,
    deadline: Instant,
    /// Whether its group is all that is recorded, so that nobody else has to wait.
    is_alone: bool,
}

impl Snapshots {
    #[allow(clippy::too_many_arguments, reason = "it names each owner that a snapshot involves")]
    pub fn new(
        policy: Option<Policy>,
        threads: Rc<Threads>,
        stops: Rc<Stops>,
        journal: Rc<Journal>,
        signals: Rc<Signals>,
        counters: Rc<Counters>,
        pauses: Rc<Pauses>,
        freezer: Freezer,
    ) -> Self {
        let (now, (withheld, in_vfork, is_parking, dying, has_waited, owes_first)) =
            (Instant::now(), Default::default());
        Self {
            threads,
            stops,
            journal,
            signals,
            counters,
            pauses,
            freezer,
            timing: policy.map(|policy| Timing::new(policy, now).into()),
            phase: Phase::Idle.into(),
            withheld,
            in_vfork,
            is_parking,
            dying,
            has_waited,
            owes_first,
            attempts: 0.into(),
            expected: Cell::default(),
            next_look: now.into(),
        }
    }

    /// For a program that was already running: takes a snapshot before any thread runs again.
    pub fn take_first(&self, stopped_at: Instant) {
        self.owes_first.set(true);
        self.gather(Limits { gathering: Duration::from_secs(10), ..Limits::NONE });
        if let Phase::Gathering(attempt) = &mut *self.phase.borrow_mut() {
            attempt.began = stopped_at;
        }
    }

    /// Whether nothing could be replayed if the program were let go now.
    pub fn has_yet_to_freeze_first(&self) -> bool {
        self.owes_first.get() && !matches!(*self.phase.borrow(), Phase::Writing(..))
    }

    /// Whether the first has been tried so often that the program should be left in peace.
    pub fn has_failed_first(&self) -> bool {
        const MOST_ATTEMPTS: u32 = 2;
        self.owes_first.get()
            && self.attempts.get() >= MOST_ATTEMPTS
            && matches!(*self.phase.borrow(), Phase::Idle)
    }

    /// Whether a thread that has been interrupted is to come to rest at once.
    pub fn is_gathering(&self) -> bool {
        matches!(*self.phase.borrow(), Phase::Gathering(_))
    }

    /// Whether the recorder has to leave every thread as it is.
    pub fn is_holding(&self) -> bool {
        matches!(*self.phase.borrow(), Phase::Holding(..))
    }

    /// Whether it keeps any thread waiting.
    pub fn is_in_the_way(&self) -> bool {
        self.is_parking.get() || self.dying.get().is_some()
    }

    /// Sees each stop and each death first, and gives back those that the recorder is to deal with.
    pub fn intercept(&self, thread: &Thread, waited: Waited) -> Option<Waited> {
        self.in_vfork.borrow_mut().remove(&thread.task());
        if !self.is_parking.get() {
            return Some(waited);
        }
        let was_withheld = self.withheld.borrow().contains_key(&thread.task());
        match waited {
            Waited::Stopped(stopped, stop) if !was_withheld && may_withhold(thread, stop) => {
                self.withheld.borrow_mut().insert(thread.task(), (stopped, stop));
                None
            }
            // Only `SIGKILL` moves a thread that is still.
            waited if was_withheld || self.is_holding() => {
                self.put_off("a thread was killed meanwhile");
                self.stops.push(thread.task(), waited);
                None
            }
            waited => Some(waited),
        }
    }

    /// For a parent that is about to wait for its child.
    pub fn note_vfork(&self, parent: &Halted) -> io::Result<()> {
        if self.timing.is_some() {
            let known = (parent.thread().id, parent.extended_state()?);
            self.in_vfork.borrow_mut().insert(parent.task(), known);
        }
        Ok(())
    }

    /// Parks a thread at rest, with its baton, if a snapshot needs that.
    pub fn admit(&self, turn: Turn<AtRest>) -> ControlFlow<Next, Turn<AtRest>> {
        let thread = turn.thread();
        if self.signals.kept_fatal(&thread).is_some_and(|signal| self.delays_death(&thread, signal))
        {
            let dying = self.dying.clone();
            let snapshot = Pending::until(move || dying.get().is_none());
            return Break(Next::After(snapshot, Continuation::AtRest(turn.keep())));
        }
        let phase = self.phase.borrow().clone();
        if let Phase::Looking { limits, .. } = phase {
            self.gather(limits);
        }
        if !self.is_parking.get() {
            return Continue(turn);
        }
        let is_parking = self.is_parking.clone();
        Break(Next::After(
            Pending::until(move || !is_parking.get()),
            Continuation::AtRest(turn.keep()),
        ))
    }

    /// Moves on as far as it can. Returns whether that has let any thread go.
    pub fn poll(&self, now: Instant, waiters: Waiters) -> Result<bool> {
        let Some(timing) = &self.timing else { return Ok(false) };
        let (was_parking, was_dying) = (self.is_parking.get(), self.dying.get().is_some());
        if self.dying.get().is_some_and(|dying| now >= dying.deadline) {
            self.put_off("a dying process could not wait for it");
            self.dying.set(None);
        }
        let phase = self.phase.borrow().clone();
        match phase {
            Phase::Idle if self.would_drop_crash(now, &timing.borrow()) => {
                return Err(Failure::must_end(
                    "a signal has killed the program, and the trace is to keep that",
                ));
            }
            Phase::Idle => self.consider(now, &mut timing.borrow_mut()),
            Phase::Looking { until, limits } => {
                if now >= until || now >= self.next_look.get() && !self.ask_holders(now) {
                    self.gather(limits);
                }
            }
            Phase::Gathering(attempt) => self.go_on_gathering(now, attempt, waiters)?,
            Phase::Holding(attempt, handover) if !handover.is_holding() => {
                self.let_go(attempt, handover)
            }
            Phase::Holding(attempt, _) => {
                if now - attempt.began > attempt.limits.pause {
                    self.put_off("reading what no twin can hold took too long");
                }
            }
            Phase::Writing(attempt, handover) => self.conclude(attempt, &handover, timing),
        }
        Ok(was_parking && !self.is_parking.get() || was_dying && self.dying.get().is_none())
    }

    /// Whether the window is about to move on, for what a killed program has left running.
    fn would_drop_crash(&self, now: Instant, timing: &Timing) -> bool {
        self.stops.root_status().is_some_and(|status| status & 0x7f != 0)
            && self.threads.count() != 0
            && timing.is_bounded()
            && timing.is_due(now, self.journal.needs_snapshot())
    }

    /// Starts a snapshot if one is due.
    fn consider(&self, now: Instant, timing: &mut Timing) {
        let dying = self.dying.get();
        let is_needed = self.owes_first.get() || self.journal.needs_snapshot();
        if !timing.was_busy() && now >= self.next_look.get() {
            self.next_look.set(now + GLANCE);
            self.holders().iter().take(1).for_each(|_| timing.note_busy());
        }
        if dying.is_none()
            && (!timing.is_due(now, is_needed) || self.journal.is_behind() && !is_needed)
        {
            return;
        }
        let extent = self.freezer.estimate(dying.map(|it| it.space));
        timing.note_estimate(extent);
        self.expected.set(extent.pause());
        let limits = match dying {
            Some(dying) if dying.is_alone => timing.utmost_limits(),
            Some(_) => timing.usual_limits(),
            None if !timing.is_due(now, is_needed) => return,
            None if is_needed => timing.utmost_limits(),
            None => timing.limits(now),
        };
        if extent.pause() > limits.expected {
            let pause = extent.pause().as_millis();
            self.counters
                .count_snapshot_put_off(format!("it would hold the program for {pause} ms"));
            self.warn_if_window_grows(timing);
            timing.note_put_off(now);
            self.dying.set(None);
        } else if dying.is_some() && extent.work() > 2 * LONGEST_DYING {
            self.counters.count_snapshot_put_off("a dying process could not wait for it".into());
            self.dying.set(None);
        } else if dying.is_some() || self.journal.needs_snapshot() {
            self.gather(limits);
        } else {
            self.phase.replace(Phase::Looking { until: now + timing.patience(), limits });
            self.next_look.set(now);
        }
    }

    /// For a snapshot that is too large for its pause.
    fn warn_if_window_grows(&self, timing: &Timing) {
        if timing.is_overdue(Instant::now()) {
            self.journal.warn(
                "the trace keeps more than --keep-last asks for, since a snapshot would hold the \
                 program for too long; --stats says how long, and a --max-pause of twice that allows it",
            );
        }
    }

    /// Asks the threads that run to stop at the end of their next syscall. Says whether there are any.
    fn ask_holders(&self, now: Instant) -> bool {
        self.next_look.set(now + URGING);
        let holders = self.holders();
        holders.iter().for_each(|thread| thread.slot.needs_help.store(true, SeqCst));
        !holders.is_empty()
    }

    fn holders(&self) -> Vec<Rc<Thread>> {
        let holders =
            self.threads.groups().into_iter().filter_map(|it| self.threads.holder_in(&it));
        holders.filter(|thread| thread.holds_baton()).collect()
    }

    fn gather(&self, limits: Limits) {
        self.attempts.update(|count| count.saturating_add(1));
        let (began, dying) = (Instant::now(), self.dying.get().map(|it| it.space));
        self.phase.replace(Phase::Gathering(Attempt {
            began,
            limits,
            dying,
            pause: Duration::ZERO,
        }));
        self.is_parking.set(true);
        self.next_look.set(began);
    }

    fn go_on_gathering(&self, now: Instant, attempt: Attempt, waiters: Waiters) -> io::Result<()> {
        self.in_vfork
            .borrow_mut()
            .retain(|task, (id, _)| self.threads.get(*task).is_some_and(|it| it.id == *id));
        let mut still = self.withheld.borrow().len() + self.in_vfork.borrow().len();
        waiters(&mut |waiter| {
            // A call that waits with the baton has set the kernel to change a mapped file.
            let is_writing =
                matches!(waiter, Continuation::Syscall(it) if it.thread().holds_baton());
            still += usize::from(!is_writing && !matches!(waiter, Continuation::Death(_)));
            Ok(())
        })?;
        // Naming a point in a large heap can leave too little time for a twin of it.
        let (spent, expected) = (now - attempt.began, self.expected.get());
        let is_too_late = expected > QUICK_FREEZE && spent + expected > attempt.limits.pause;
        if still == self.threads.count() && still != 0 && self.freezer.is_ready() && !is_too_late {
            self.pauses.blame(WORK);
            return match self.freeze(attempt, waiters) {
                Err(error) if is_gone(&error) => {
                    self.put_off("a thread was killed meanwhile");
                    Ok(())
                }
                outcome => outcome,
            };
        }
        if is_too_late || spent > attempt.limits.gathering {
            self.put_off("a thread took too long to stop");
        } else if now >= self.next_look.get() {
            self.next_look.set(now + URGING);
            let withheld = self.withheld.borrow();
            for thread in self.threads.filter(|it| !withheld.contains_key(&it.task())) {
                self.stops.expect(thread.task());
                match thread.state() {
                    State::JobStopped => {
                        drop(crate::faults::uncounted(|| thread.task().interrupt()))
                    }
                    _ => thread.interrupt(),
                }
            }
        }
        Ok(())
    }

    fn freeze(&self, attempt: Attempt, waiters: Waiters) -> io::Result<()> {
        let mut each = |visit: Visitor| {
            waiters(&mut |waiter| visit(&waiter.halted().thread(), Still::Waiting(waiter)))?;
            let thread = |task: &Task| self.threads.get(*task).ok_or(rustix::io::Errno::SRCH);
            for (task, (_, extended)) in self.in_vfork.borrow().iter() {
                visit(&*thread(task)?, Still::InVfork(extended))?;
            }
            self.withheld.borrow_mut().iter_mut().try_for_each(|(task, (stopped, stop))| {
                visit(&*thread(task)?, Still::Withheld(stopped, *stop))
            })
        };
        self.journal.drain_all();
        let is_bounded = self.timing.as_ref().is_some_and(|timing| timing.borrow().is_bounded());
        self.freezer.leave_out_idle_files(is_bounded);
        let handover = Arc::new(Handover::default());
        let Some((capture, held)) = self.freezer.freeze(
            &mut each,
            (attempt.dying, attempt.limits.expected),
            handover.clone(),
        )?
        else {
            self.put_off("a thread was being killed");
            return Ok(());
        };
        let pause = Extent { held, ..Extent::default() }.pause();
        if pause > attempt.limits.expected {
            self.timing.iter().for_each(|timing| self.warn_if_window_grows(&timing.borrow()));
            let pause = pause.as_millis();
            self.put_off(&format!("with no twin, it would hold the program for {pause} ms"));
            return Ok(());
        }
        let needs_hold = capture.needs_hold();
        self.journal.snapshot(Box::new(capture));
        if needs_hold {
            self.phase.replace(Phase::Holding(attempt, handover));
        } else {
            self.let_go(attempt, handover);
        }
        Ok(())
    }

    /// Lets the program run on, while the writer finishes.
    fn let_go(&self, attempt: Attempt, handover: Arc<Handover>) {
        let pause = self.release_threads(attempt);
        self.phase.replace(Phase::Writing(Attempt { pause, ..attempt }, handover));
    }

    /// Returns for how long they were held.
    fn release_threads(&self, attempt: Attempt) -> Duration {
        self.is_parking.set(false);
        self.give_back_stops();
        let pause = attempt.began.elapsed();
        // Nobody is left to feel the pause before the program's death.
        if self.dying.get().is_none_or(|dying| !dying.is_alone) {
            self.pauses.note_work(pause, WORK);
        }
        pause
    }

    fn give_back_stops(&self) {
        for (task, (stopped, stop)) in self.withheld.take() {
            self.stops.push(task, Waited::Stopped(stopped, stop));
        }
    }

    fn conclude(&self, attempt: Attempt, handover: &Handover, timing: &RefCell<Timing>) {
        match handover.outcome() {
            None => return,
            Some(Ok(cost)) => {
                timing.borrow_mut().note_taken(attempt.began, *cost + attempt.pause);
                self.counters.count_snapshot();
                self.freezer.note_taken();
                self.owes_first.set(false);
            }
            // It has been counted.
            Some(Err(_)) if handover.check().is_err() => {}
            Some(Err(reason)) => {
                timing.borrow_mut().note_put_off(Instant::now());
                self.counters.count_snapshot_put_off(reason.clone());
            }
        }
        self.dying.update(|dying| dying.filter(|_| attempt.dying.is_none()));
        self.phase.replace(Phase::Idle);
    }

    /// Gives up the snapshot that is under way, and lets every thread go.
    fn put_off(&self, reason: &str) {
        match self.phase.replace(Phase::Idle) {
            Phase::Idle | Phase::Looking { .. } => return,
            Phase::Gathering(attempt) => {
                self.release_threads(attempt);
                self.dying.update(|dying| dying.filter(|_| attempt.dying.is_none()));
            }
            Phase::Holding(attempt, handover) => {
                handover.call_off();
                self.let_go(attempt, handover);
            }
            Phase::Writing(attempt, handover) => {
                handover.call_off();
                self.phase.replace(Phase::Writing(attempt, handover));
            }
        }
        self.counters.count_snapshot_put_off(reason.into());
        self.timing.iter().for_each(|timing| timing.borrow_mut().note_put_off(Instant::now()));
    }

    /// Whether a thread that is about to take a fatal signal is to wait for a snapshot first.
    fn delays_death(&self, thread: &Thread, signal: Signal) -> bool {
        let (now, is_first) = (Instant::now(), thread.process.id == ProcessId(1));
        let is_wanted = |timing: &RefCell<Timing>| timing.borrow().wants_last(now, is_first);
        if self.dying.get().is_some()
            || self.has_waited.get() == Some(thread.id)
            || !(is_first || signal.bit() & Signal::DUMPING != 0)
            || !self.timing.as_ref().is_some_and(is_wanted)
        {
            return false;
        }
        let phase = self.phase.borrow().clone();
        match phase {
            Phase::Gathering(attempt) => _ = self.release_threads(attempt),
            // The new one is worth more, and there is no time for both.
            Phase::Writing(_, handover) if !self.owes_first.get() => handover.call_off(),
            _ => {}
        }
        if matches!(*self.phase.borrow(), Phase::Looking { .. } | Phase::Gathering(_)) {
            self.phase.replace(Phase::Idle);
        }
        self.timing.iter().filter(|_| is_first).for_each(|it| it.borrow_mut().note_crash(now));
        let is_alone = thread.group().size() as usize == self.threads.count();
        self.has_waited.set(Some(thread.id));
        self.dying.set(Some(Dying {
            space: thread.space().id,
            deadline: now + LONGEST_DYING,
            is_alone,
        }));
        true
    }
}

/// Whatever ends the recording, no stop is lost, and the writer does not go on for nothing.
impl Drop for Snapshots {
    fn drop(&mut self) {
        match &*self.phase.borrow() {
            Phase::Writing(Attempt { dying: None, .. }, _) if self.owes_first.get() => {}
            Phase::Holding(_, handover) | Phase::Writing(_, handover) => handover.call_off(),
            _ => {}
        }
        self.give_back_stops();
    }
}
