//! The one core that a replay runs on.
//!
//! The supervisor and its tasks take turns, and waking one of them on another core costs several
//! times as much, so all stay on one core. Any core will do, unless the program generated code: that
//! may run `cpuid` with no trap, and `cpuid` tells the cores apart. The recording was then bound to a
//! core, and the replay moves to one that gives the same answers.

use rustix::thread::{CpuSet, sched_getaffinity};

use crate::cpu::core_identity;
use crate::sys::affinity::{Pinned, pin};

/// The other cores that this thread may run on.
pub fn cores_besides(own: usize) -> impl Iterator<Item = usize> {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    (own + 1..CpuSet::MAX_CPU).chain(0..own).filter(move |core| allowed.is_set(*core))
}

pub struct Affinity {
    core: usize,
    has_warned: bool,
}

impl Affinity {
    pub fn new(core: usize) -> Self {
        Self { core, has_warned: false }
    }

    /// Keeps this thread on the core until the guard is dropped.
    pub fn pin(&self) -> Pinned {
        Pinned::to(self.core)
    }

    /// Moves this thread to a core that has the recorded one's identity, and returns that core. If
    /// there is none, it warns once.
    pub fn bind(&mut self, recorded: usize, identity: u32) -> Option<usize> {
        let mut cores = [recorded].into_iter().chain(0..CpuSet::MAX_CPU);
        let Some(core) = cores.find(|core| core_identity(*core) == Some(identity)) else {
            if !std::mem::replace(&mut self.has_warned, true) {
                eprintln!(
                    "backspin: warning: the program generated code, which may have run cpuid \
                     unrecorded, and no core here answers as core {recorded} did; if the replay \
                     diverges, replay on the machine that recorded it"
                );
            }
            return None;
        };
        pin(None, core);
        self.core = core;
        Some(core)
    }
}
