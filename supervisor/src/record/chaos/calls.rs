//! Change points at syscalls and shortly after them, for programs whose code traps cannot cover.
//!
//! An interpreter runs the same instructions for everything, and generated code has no traps. But a
//! thread mostly meets others just after it has started or woken up. So a thread's first calls in each
//! phase take the slow path, and each may be followed by a delay: at once, or after a *fuse* of some
//! microseconds, which ends at whatever instruction the thread has reached. A call that does not wait
//! starts the fuse afresh, since a runtime makes several on its way from a wait back to the program.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use linux_raw_sys::general::__NR_futex;
use trace_format::ThreadId;
use trace_format::syscalls::{Handler, Param, SignalCall, Wait};

use super::temperament::{AfterCall, Chaos};
use super::traps::ChaosTraps;
use crate::record::call::Call;
use crate::record::model::{SlowPath, Thread};
use crate::record::table::Table;

/// How many of a thread's calls are looked at, in each phase and after each birth.
const MOST_CALLS: u8 = 64;
/// A kind of wait is rare, and so likely to be the program's own, until there have been this many.
/// A futex never is, since runtimes use them for everything.
const RARE_WAITS: u8 = 4;

pub struct ChaosCalls {
    chaos: Rc<RefCell<Chaos>>,
    traps: Rc<ChaosTraps>,
    counts: Table<ThreadId, Counts>,
    /// By the number of the call.
    waits_seen: Table<u32, u8>,
    fuses: Table<ThreadId, Fuse>,
}

#[derive(Clone, Copy, Default)]
struct Counts {
    calls: u8,
    waits: u8,
}

#[derive(Clone, Copy)]
enum Fuse {
    /// It is lit when the thread next runs.
    Laid(Duration),
    Burning {
        length: Duration,
        end: Instant,
    },
    /// The thread has been interrupted. It may have been waiting for a core all the while.
    Burnt(Duration),
    /// The interrupt has found it further on.
    Caught,
    /// In place of a time: the traps are armed afresh when the thread next runs.
    Traps,
}

impl ChaosCalls {
    pub fn new(chaos: Rc<RefCell<Chaos>>, traps: Rc<ChaosTraps>) -> Self {
        let (counts, waits_seen, fuses) = Default::default();
        Self { chaos, traps, counts, waits_seen, fuses }
    }

    /// Looks at the thread's next calls.
    pub fn watch(&self, thread: &Thread) {
        if self.chaos.borrow().has_large_code() {
            self.counts.set(thread.id, Counts::default());
            thread.set_slow_path(SlowPath::Chaotic, true);
        }
    }

    /// For a slow call that is about to enter the kernel. Returns the delay that is to follow it.
    pub fn at_call(&self, thread: &Thread, call: &Call) -> Option<Duration> {
        let fuse = self.fuses.remove(thread.id);
        let mut chaos = self.chaos.borrow_mut();
        if matches!(call.row.handler(), Handler::Signal(SignalCall::SetTimer(_))) {
            chaos.company().note_timer();
        }
        let waits = matches!(call.wait, Wait::Always | Wait::UntilReadable);
        let counts = self.count(thread, waits)?;
        if let Some(Fuse::Laid(length) | Fuse::Burning { length, .. } | Fuse::Burnt(length)) = fuse
            && !waits
        {
            self.fuses.set(thread.id, Fuse::Laid(length));
            return None;
        }
        if !chaos.company().is_kept_by(thread) {
            return None;
        }
        let next = if waits {
            let mut seen = self.waits_seen.row(call.number);
            *seen = seen.saturating_add(1);
            chaos.after_wait(thread, counts.waits, *seen <= RARE_WAITS && call.number != __NR_futex)
        } else if call.row.params().first().is_some_and(|it| matches!(it, Param::Fd | Param::Text))
            || call.row.handler() == Handler::Wake
        {
            chaos.after_other_call(thread, counts.calls)
        } else {
            None
        };
        let fuse = match next? {
            AfterCall::Delay => return Some(chaos.draw_delay(thread)),
            AfterCall::Fuse(length) => Fuse::Laid(length),
            AfterCall::Traps => Fuse::Traps,
        };
        self.fuses.set(thread.id, fuse);
        None
    }

    /// Counts a call, if the thread is being watched.
    fn count(&self, thread: &Thread, waits: bool) -> Option<Counts> {
        let before = self.counts.remove(thread.id)?;
        let counts = Counts { calls: before.calls + 1, waits: before.waits + u8::from(waits) };
        thread.set_slow_path(SlowPath::Chaotic, counts.calls < MOST_CALLS);
        if counts.calls < MOST_CALLS {
            self.counts.set(thread.id, counts);
        }
        Some(counts)
    }

    /// For a thread at rest that has the baton. Returns the delay that it has to sit out first, if any.
    pub fn at_rest(&self, thread: &Thread) -> Option<Duration> {
        let fuse = *self.fuses.get(thread.id)?;
        match fuse {
            Fuse::Laid(_) | Fuse::Burning { .. } | Fuse::Traps => {}
            Fuse::Burnt(length) => drop(self.fuses.set(thread.id, Fuse::Laid(length * 5 / 4))),
            Fuse::Caught => {
                let mut chaos = self.chaos.borrow_mut();
                match chaos.another_fuse() {
                    Some(length) => self.fuses.set(thread.id, Fuse::Laid(length)),
                    None => self.fuses.remove(thread.id),
                };
                return Some(chaos.draw_delay(thread));
            }
        }
        None
    }

    /// For a thread that is about to run.
    pub fn prepare_to_run(&self, thread: &Thread) -> std::io::Result<()> {
        let fuse = self.fuses.get(thread.id).map(|it| *it);
        if let Some(Fuse::Traps) = fuse {
            self.fuses.remove(thread.id);
            return self.traps.arm(thread);
        }
        self.traps.arm_if_due(thread)?;
        if let Some(Fuse::Laid(length)) = fuse {
            self.fuses.set(thread.id, Fuse::Burning { length, end: Instant::now() + length });
        }
        Ok(())
    }

    /// Gives the threads whose fuse has just burnt down, and the time at which the next one will.
    pub fn burn(&self, now: Instant) -> (Vec<ThreadId>, Option<Instant>) {
        let (mut burnt, mut next) = (Vec::new(), None);
        for (id, fuse) in self.fuses.select(|id, fuse| Some((id, *fuse))) {
            match fuse {
                Fuse::Burning { length, end } if end <= now => {
                    self.fuses.set(id, Fuse::Burnt(length));
                    burnt.push(id);
                }
                Fuse::Burning { end, .. } => {
                    next = Some(next.map_or(end, |it: Instant| it.min(end)))
                }
                Fuse::Laid(_) | Fuse::Burnt(_) | Fuse::Caught | Fuse::Traps => {}
            }
        }
        (burnt, next)
    }

    /// For a thread that an interrupt has found in its own code. Returns whether it is to stop there.
    pub fn catches(&self, thread: &Thread) -> bool {
        let fuse = self.fuses.get(thread.id);
        let fuse = fuse.filter(|it| matches!(**it, Fuse::Burnt(_) | Fuse::Caught));
        fuse.map(|mut fuse| *fuse = Fuse::Caught).is_some()
    }

    pub fn forget(&self, thread: &Thread) {
        self.counts.remove(thread.id);
        self.fuses.remove(thread.id);
        self.chaos.borrow_mut().forget(thread);
    }
}
