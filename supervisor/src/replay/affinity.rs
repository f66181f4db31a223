//! The one core that a replay runs on.
//!
//! The supervisor and its tasks take turns, and waking one of them on another core costs several
//! times as much, so all stay on one core. Any core will do, unless the program generated code: that
//! may run `cpuid` with no trap, and `cpuid` tells the cores apart. The recording was then bound to a
//! core, and the replay moves to one that gives the same answers.

use rustix::thread::{CpuSet, sched_getaffinity};
use trace_format::PAGE_SIZE;

use crate::cpu::core_identity;
use crate::procfs;
use crate::sys::affinity::{Pinned, pin};
use crate::trace::Trace;

/// What a replayer is taken to need besides the pages of a snapshot, mainly for mapped files.
const LEAST_MEMORY: u64 = 256 << 20;

/// The other cores that this thread may run on.
pub fn cores_besides(own: usize) -> impl Iterator<Item = usize> {
    others(sched_getaffinity(None).unwrap_or_default(), own)
}

fn others(allowed: CpuSet, own: usize) -> impl Iterator<Item = usize> {
    (own + 1..CpuSet::MAX_CPU).chain(0..own).filter(move |core| allowed.is_set(*core))
}

pub struct Affinity {
    core: usize,
    /// Those that this thread could run on before it was pinned.
    allowed: CpuSet,
    has_warned: bool,
}

impl Affinity {
    pub fn new(core: usize) -> Self {
        Self { core, allowed: sched_getaffinity(None).unwrap_or_default(), has_warned: false }
    }

    /// The other cores, as many as memory allows to have a replay of this trace too.
    pub fn spare_cores(&self, trace: &Trace) -> Vec<usize> {
        let pages = trace.snapshots().iter().map(|it| it.landmark.pages).max().unwrap_or(0);
        let memory = procfs::machine_memory().map_or(0, |memory| memory.available / 2);
        let affordable = memory / pages.saturating_mul(PAGE_SIZE).saturating_add(LEAST_MEMORY);
        others(self.allowed, self.core).take((affordable as usize).saturating_sub(1)).collect()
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
