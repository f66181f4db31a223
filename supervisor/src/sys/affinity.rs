//! Choosing the core that a thread runs on.

use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Keeps a thread, or else this one, on `core`. Returns whether that is possible.
pub fn pin(thread: Option<Pid>, core: usize) -> bool {
    core < CpuSet::MAX_CPU && {
        let mut only = CpuSet::new();
        only.set(core);
        sched_setaffinity(thread, &only).is_ok()
    }
}

/// Keeps this thread, and the processes that it starts meanwhile, on one core if it can.
pub struct Pinned(Option<CpuSet>);

impl Pinned {
    pub fn to(core: usize) -> Self {
        Self(sched_getaffinity(None).ok().filter(|_| pin(None, core)))
    }

    pub fn succeeded(&self) -> bool {
        self.0.is_some()
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if let Some(before) = &self.0 {
            let _ = sched_setaffinity(None, before);
        }
    }
}
