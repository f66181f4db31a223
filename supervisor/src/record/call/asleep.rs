//! Finds out when a thread began a wait that nobody saw it begin.
//!
//! The kernel shows when a thread last ran, on the scheduler's clock for its core. That clock leaves out
//! interrupts and stolen time, so it falls behind the monotonic one. It is compared with that one now,
//! which can only date the wait too late. So no timeout is ever cut short.

use std::cell::RefCell;
use std::collections::BTreeMap;

use rustix::thread::{sched_getcpu, sched_yield};

use super::restart;
use crate::faults;
use crate::procfs::{LastRun, ProcDir};
use crate::sys::affinity::Pinned;
use crate::tracee::Task;

/// The field of `/proc/PID/stat` that names the core on which a task last ran.
const PROCESSOR_FIELD: usize = 39;
/// For how many nanoseconds one comparison of the clocks serves.
const LAG_HOLDS_FOR: u64 = 200_000_000;

thread_local! {
    /// By how much each core's clock was behind, and when.
    static LAGS: RefCell<BTreeMap<usize, [u64; 2]>> = const { RefCell::new(BTreeMap::new()) };
}

#[derive(Clone, Copy)]
pub struct Asleep {
    /// On the clock of [`restart::now`].
    pub since: u64,
    sleeps: u64,
}

impl Asleep {
    /// For a thread that sleeps, and is about to be interrupted.
    pub fn find(task: Task) -> Option<Self> {
        faults::uncounted(|| {
            let core = task.stat_field(PROCESSOR_FIELD).ok()? as usize;
            let lag = lag_of(core)?;
            let LastRun { nanoseconds, sleeps } = task.proc().last_run()?;
            let is_same_core = task.stat_field(PROCESSOR_FIELD).ok()? as usize == core;
            let since = nanoseconds.wrapping_add(lag).min(restart::now());
            (is_same_core && nanoseconds != 0).then_some(Self { since, sleeps })
        })
    }

    /// Once the thread has stopped: when its call began, unless that is another call by now.
    pub fn confirmed(self, task: Task) -> Option<u64> {
        let now = faults::uncounted(|| task.proc().last_run())?;
        (now.sleeps <= self.sleeps + 1).then_some(self.since)
    }
}

fn lag_of(core: usize) -> Option<u64> {
    let known = LAGS.with_borrow(|lags| lags.get(&core).copied());
    if let Some([lag, _]) = known.filter(|[_, then]| restart::now() - then < LAG_HOLDS_FOR) {
        return Some(lag);
    }
    let _pinned = Pinned::to(core);
    // This thread's own time is brought up to date only as it passes through the scheduler.
    let measure = |_| {
        sched_yield();
        let own = ProcDir::own().last_run()?.nanoseconds;
        (sched_getcpu() == core).then(|| restart::now().wrapping_sub(own) as i64)
    };
    let lag = (0..2).filter_map(measure).min()? as u64;
    LAGS.with_borrow_mut(|lags| lags.insert(core, [lag, restart::now()]));
    Some(lag)
}
