//! Measures how long the recorder holds threads for its own work, and enforces `--max-pause`.
//!
//! A stopped thread waits for the recorder in three ways: while the supervisor's thread deals with
//! the stops that it has collected, while an operation such as a copy is pending for the thread, and
//! while stops pile up because the trace's writer is behind. The wait for another thread's turn to
//! end is the schedule, and is not counted.

use std::cell::Cell;
use std::fmt;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::failure::{Failure, Result};
use super::pending::Pending;

#[derive(Clone, Copy, Default)]
pub enum Cause {
    #[default]
    Nothing,
    /// Dealing with a stop, under the name that `--stats` counts it by.
    Stop(&'static str),
    /// Anything else, such as "naming a point".
    Work(&'static str),
}

#[derive(Clone, Copy, Default)]
pub struct Pause {
    length: Duration,
    cause: Cause,
}

pub struct Pauses {
    limit: Option<Duration>,
    longest: Cell<Pause>,
    /// When the supervisor's thread began its present round of work, and its present step.
    began: Cell<(Instant, Instant)>,
    /// The longest step of this round, which takes the blame for all of it.
    longest_step: Cell<Pause>,
    blamed: Cell<Option<Cause>>,
    stalled_since: Cell<Option<Instant>>,
}

impl Pauses {
    pub fn new(limit: Option<Duration>) -> Self {
        let (now, (longest, longest_step, blamed, stalled_since)) =
            (Instant::now(), Default::default());
        Self { limit, longest, began: (now, now).into(), longest_step, blamed, stalled_since }
    }

    pub fn longest(&self) -> Pause {
        self.longest.get()
    }

    /// The supervisor's thread has stopped waiting. `is_stalled` says that it leaves stops in the
    /// queue until the writer has caught up.
    pub fn begin_round(&self, is_stalled: bool) {
        let now = Instant::now();
        self.began.set((now, now));
        self.longest_step.take();
        let since = self.stalled_since.take();
        since.inspect(|since| self.note(now - *since, Cause::Work("waiting for the disk")));
        self.stalled_since.set(is_stalled.then(|| since.unwrap_or(now)));
    }

    /// Names the work of the present step, in place of the cause that [`Self::end_step`] is given.
    pub fn blame(&self, work: &'static str) {
        self.blamed.set(Some(Cause::Work(work)));
    }

    pub fn end_step(&self, cause: Cause) {
        let (now, (round, step)) = (Instant::now(), self.began.get());
        self.began.set((round, now));
        let step = Pause { length: now - step, cause: self.blamed.take().unwrap_or(cause) };
        self.longest_step.update(|longest| longest.or_longer(step));
        self.note(now - round, self.longest_step.get().cause);
    }

    /// Counts the wait for `pending` from now on, if that is the recorder's own work.
    pub fn watch(self: &Rc<Self>, mut pending: Pending) -> Pending {
        let Some(work) = pending.own_work() else { return pending };
        let (pauses, since) = (self.clone(), Instant::now());
        Pending::until(move || {
            pauses.note(since.elapsed(), Cause::Work(work));
            pending.is_done()
        })
        .for_own_work(work)
    }

    /// Counts work for which the whole program was stopped.
    pub fn note_work(&self, length: Duration, work: &'static str) {
        self.note(length, Cause::Work(work));
    }

    /// Fails once a pause has passed the limit, even if it is not over.
    pub fn check(&self) -> Result<()> {
        match self.longest() {
            pause if self.limit.is_some_and(|limit| pause.length > limit) => Err(Failure::MustEnd(
                format!("a pause was longer than --max-pause allows: {pause}"),
            )),
            _ => Ok(()),
        }
    }

    fn note(&self, length: Duration, cause: Cause) {
        self.longest.update(|longest| longest.or_longer(Pause { length, cause }));
    }
}

impl Pause {
    fn or_longer(self, other: Self) -> Self {
        if other.length > self.length { other } else { self }
    }
}

impl fmt::Display for Pause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let microseconds = self.length.as_micros();
        write!(f, "{}.{:03} ms", microseconds / 1000, microseconds % 1000)?;
        match self.cause {
            Cause::Nothing => Ok(()),
            Cause::Stop(name) => write!(f, " (a stop: {name})"),
            Cause::Work(work) => write!(f, " ({work})"),
        }
    }
}
