//! Ends the turns that have kept other threads waiting for too long.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rrpage::record::Holder;

use crate::record::model::{Group, State, Thread, Threads};
use crate::record::points::Points;
use crate::record::table::Table;

/// How long a thread that makes syscalls may keep others waiting. A handoff costs microseconds.
const SLICE: Duration = Duration::from_millis(2);
/// The same for a thread that makes none, besides the allowance for the cost of a point.
const SLICE_WITHOUT_SYSCALLS: Duration = Duration::from_millis(15);
/// How old a turn is when the first look is taken at whether its thread spins.
const FIRST_LOOK: Duration = Duration::from_millis(1);

pub struct Slices {
    threads: Rc<Threads>,
    points: Rc<Points>,
    /// By the index of the group.
    contests: Table<u32, Contest>,
    /// For how long each group's holders have been seen to spin, since that last led to a point.
    spun: Table<u32, Duration>,
}

/// A turn that keeps another thread waiting.
#[derive(Clone, Copy)]
struct Contest {
    turn: u32,
    since: Instant,
    /// How old it is to be at the next look at whether its thread spins.
    next_look: Duration,
    /// Its age at the last look, if that found it spinning.
    last_spin: Option<Duration>,
}

impl Slices {
    pub fn new(threads: Rc<Threads>, points: Rc<Points>) -> Self {
        Self { threads, points, contests: Table::default(), spun: Table::default() }
    }

    /// For the holder of the baton, while it makes no syscall. Slices are multiplied by `scale`.
    pub fn is_over(&self, holder: &Thread, scale: f64) -> bool {
        self.contest_in(&holder.group()).is_some_and(|contest| {
            contest.since.elapsed()
                >= self.points.patience(holder, SLICE_WITHOUT_SYSCALLS.mul_f64(scale))
        })
    }

    /// Takes what a look at the holder has found, and says whether spinning has now cost as much as a point.
    /// Spins that each end sooner add up, as those do that give up and sleep.
    pub fn is_spin_worth_point(&self, holder: &Thread, spins: bool) -> bool {
        let group = holder.group();
        let Some(contest) = self.contest_in(&group) else { return spins };
        let (age, patience) = (contest.since.elapsed(), self.points.patience_with_spin(holder));
        self.contests.set(group.index(), Contest { last_spin: spins.then_some(age), ..contest });
        let mut spun = self.spun.row(group.index());
        *spun += contest.last_spin.filter(|_| spins).map_or(Duration::ZERO, |last| age - last);
        let is_worth_it = spins && age.max(*spun) >= patience;
        if is_worth_it {
            *spun = Duration::ZERO;
        }
        is_worth_it
    }

    /// Returns whether a thread is waiting for the baton.
    pub fn watch(&self, group: &Rc<Group>, now: Instant, scale: f64) -> bool {
        let (baton, progressed) = (&group.baton, group.look(now));
        if !baton.has_waiters() {
            self.contests.remove(group.index());
            baton.overdue.store(false, Relaxed);
            return false;
        }
        let Some(contest) = self.contest_in(group) else {
            let contest =
                Contest { turn: baton.turn(), since: now, next_look: FIRST_LOOK, last_spin: None };
            self.contests.set(group.index(), contest);
            return true;
        };
        let age = now - contest.since;
        if age >= SLICE.mul_f64(scale) {
            baton.overdue.store(true, Relaxed);
        }
        match baton.holder() {
            Holder::Revocable(slot) if !progressed => group.wake(baton.revoke(slot)),
            Holder::Firm(slot) if !progressed || age >= SLICE_WITHOUT_SYSCALLS => {
                let Some(holder) = self.threads.with_index(slot).filter(|it| it.is_in(group))
                else {
                    // It was handed the baton as it was being killed.
                    group.wake(baton.release(slot));
                    return true;
                };
                let may_spin = age >= contest.next_look;
                if holder.state() == State::Running && (may_spin || self.is_over(&holder, scale)) {
                    self.contests.set(group.index(), Contest { next_look: 2 * age, ..contest });
                    holder.interrupt();
                }
            }
            _ => {}
        }
        true
    }

    fn contest_in(&self, group: &Group) -> Option<Contest> {
        self.contests.get(group.index()).map(|it| *it).filter(|it| it.turn == group.baton.turn())
    }
}
