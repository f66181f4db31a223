//! The scheduler's clock. Threads pass the baton among themselves; the clock steps in only when one
//! keeps it too long.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Result;
use rrpage::record::Holder;

use crate::record::model::{Group, State, Thread};
use crate::record::recorder::{Fate, Recorder};

/// While a thread waits for something that the clock may have to bring about.
const TICK: Duration = Duration::from_millis(1);
/// While one may start to, unseen. It is also how exact the times are that the fast path logs.
const IDLE_TICK: Duration = Duration::from_millis(4);
/// How long a thread that makes syscalls may keep others waiting. A handoff costs microseconds.
const SLICE: Duration = Duration::from_millis(2);
/// The same for a thread that makes none, besides the allowance for the cost of a point.
const SLICE_WITHOUT_SYSCALLS: Duration = Duration::from_millis(15);
/// What is older than this survives the recorder's death.
const FLUSH_INTERVAL: Duration = Duration::from_millis(400);
/// How many bytes of a log are worth moving to the trace while its group runs.
const EARLY_DRAIN: usize = 128 << 10;

pub struct Clock {
    next_tick: Instant,
    next_flush: Instant,
}

impl Clock {
    pub fn new() -> Self {
        let now = Instant::now();
        Self { next_tick: now + IDLE_TICK, next_flush: now + FLUSH_INTERVAL }
    }

    /// There is something new to keep an eye on.
    pub fn hurry(&mut self) {
        self.next_tick = self.next_tick.min(Instant::now() + TICK);
    }

    pub fn until_next_tick(&self) -> Duration {
        self.next_tick.saturating_duration_since(Instant::now())
    }
}

impl Thread {
    /// For the holder of the baton, while it makes no syscall.
    pub fn has_had_its_slice(&self, scale: f64) -> bool {
        self.group.contested.get().is_some_and(|(turn, since)| {
            turn == self.group.baton.turn()
                && since.elapsed() >= self.patience(SLICE_WITHOUT_SYSCALLS.mul_f64(scale))
        })
    }
}

impl Recorder {
    pub fn keep_time(&mut self, now: Instant) -> Result<()> {
        self.slots.arena.clock.store(self.journal.elapsed(now).as_nanos() as u64, Relaxed);
        if now < self.clock.next_tick {
            return Ok(());
        }
        if now >= self.clock.next_flush {
            self.clock.next_flush = now + FLUSH_INTERVAL;
            self.drain_all();
            self.objects.retire_unused(&mut self.journal);
            self.journal.flush();
            self.release_orphaned_newborn();
        }
        self.shuffle_priorities(now);
        self.enforce_time_limit(now);
        let mut urgent = self.relay_signals(now) | self.watch_threads(now)?;
        for group in self.groups.clone() {
            // Done now, it need not be done while the group waits with a full log.
            if group.undrained() >= EARLY_DRAIN {
                self.journal.drain(&group);
            }
            urgent |= self.watch_group(&group, now);
        }
        self.clock.next_tick = now + if urgent { TICK } else { IDLE_TICK };
        Ok(())
    }

    /// Returns whether a thread is waiting for the baton.
    fn watch_group(&mut self, group: &Rc<Group>, now: Instant) -> bool {
        let (baton, progressed) = (&group.baton, group.look(now));
        if !baton.has_waiters() {
            group.contested.set(None);
            baton.overdue.store(false, Relaxed);
            return false;
        }
        let Some((_, since)) = group.contested.get().filter(|(turn, _)| *turn == baton.turn())
        else {
            group.contested.set(Some((baton.turn(), now)));
            group.next_look.set(TICK);
            return true;
        };
        let scale = self.slice_scale();
        if now - since >= SLICE.mul_f64(scale) {
            baton.overdue.store(true, Relaxed);
        }
        match baton.holder() {
            Holder::Revocable(slot) if !progressed => self.wake(baton.revoke(slot)),
            Holder::Firm(slot) if !progressed || now - since >= SLICE_WITHOUT_SYSCALLS => {
                let is_holder = |index, its_group| index == slot && Rc::ptr_eq(its_group, group);
                let holder = self.threads.values().find(|it| is_holder(it.slot.index, &it.group));
                match holder.map(|holder| holder.task).and_then(|task| self.threads.get_mut(&task))
                {
                    Some(holder) => {
                        let age = now - since;
                        let may_spin =
                            age >= group.next_look.get().max(holder.space.point_cost.get());
                        let is_due = may_spin || holder.has_had_its_slice(scale);
                        if is_due && matches!(holder.state, State::Running) {
                            group.next_look.set(2 * age);
                            holder.interrupt();
                        }
                    }
                    // It was handed the baton as it was being killed.
                    None => self.wake(baton.release(slot)),
                }
            }
            _ => {}
        }
        true
    }

    /// Returns whether a thread is waiting for something other than the baton.
    fn watch_threads(&mut self, now: Instant) -> Result<bool> {
        let mut urgent = false;
        let mut dead = Vec::new();
        for thread in self.threads.values_mut() {
            if let Some(deadline) = thread.deferred.deadline() {
                urgent = true;
                if now >= deadline
                    && matches!(thread.state, State::Running | State::InCall(_))
                    && !thread.job_stopped
                {
                    thread.interrupt();
                }
            }
            if thread.suspended && thread.is_on_the_move() {
                urgent = true;
                thread.interrupt();
            }
            match thread.state {
                State::WantsOutput(_) | State::WantsStop(..) | State::Delayed { .. } => {
                    urgent = true
                }
                // A leader's death is not reported while its process has other threads.
                State::Dying { status } if thread.task.is_zombie() => {
                    dead.push((thread.task, status))
                }
                State::Dying { .. } => urgent = true,
                _ => {}
            }
        }
        for (task, status) in dead {
            self.with_thread(task, |_, _| Ok(Fate::Gone { status }))?;
        }
        Ok(urgent)
    }
}
