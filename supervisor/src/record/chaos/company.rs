//! Whether a thread has anything to race with.

use std::cell::Cell;
use std::rc::Rc;

use linux_raw_sys::general::{__NR_wait4, __NR_waitid};

use crate::record::model::{Thread, Threads};
use crate::tracee::Signal;

const INTERVAL_TIMERS: u64 = Signal::mask(&[Signal::SIGALRM, Signal::SIGVTALRM, Signal::SIGPROF]);

pub struct Company {
    threads: Rc<Threads>,
    has_timer: Cell<bool>,
}

impl Company {
    pub fn new(threads: Rc<Threads>) -> Self {
        Self { threads, has_timer: Cell::new(false) }
    }

    /// Even a lone thread can race with a timer's signal. The fast path sets interval timers unseen,
    /// so those are known by their handlers.
    pub fn note_timer(&self) {
        self.has_timer.set(true);
    }

    /// A launcher that only waits for its child to end is no company.
    pub fn is_kept_by(&self, thread: &Thread) -> bool {
        let awaits_child = |other: &Thread| {
            other.call_in_kernel().is_some_and(|it| [__NR_wait4, __NR_waitid].contains(&it.number))
        };
        self.has_timer.get()
            || thread.group().size() > 1
            || self.threads.find(|other| other.id != thread.id && !awaits_child(other)).is_some()
            || thread
                .task()
                .status_masks(["SigCgt"])
                .is_ok_and(|[caught]| caught & INTERVAL_TIMERS != 0)
    }
}
