//! The CPU's own counter: which event it is on each model, and the settings that spoil it.

use std::hint::black_box;
use std::sync::atomic::{AtomicU32, Ordering};
use std::{fs, io};

use rustix::thread::{CpuSet, sched_getaffinity};

use super::interface::{ALARM, Counter, Unusable};
use crate::cpu::cpuid;
use crate::sys::affinity::Pinned;
use crate::sys::perf::{Count, Event, Overflow};
use crate::tracee::Stopped;

/// rr allows about a hundred branches on Intel's CPUs and 10,000 on AMD's. The executor covers ten
/// times that in well under a millisecond.
const MAX_SKID: u64 = 100_000;

/// On Zen, locked instructions that were committed after running speculatively.
const SPEC_LOCK_MAP_COMMITS: u64 = 0x0825;

#[derive(Debug, PartialEq)]
pub struct Pmu {
    pub event: u64,
    pub flaw: Option<Flaw>,
}

/// What makes a model's count inexact now and then, too seldom for the self-test to see.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flaw {
    CountsFirmware,
    SpeculativeLocks,
}

impl Counter for Pmu {
    fn max_skid(&self) -> u64 {
        MAX_SKID
    }

    fn start(&self, stopped: &Stopped, alarm: Option<u64>) -> io::Result<Count> {
        let overflow = alarm.map(|period| Overflow { period, signal: ALARM.0 });
        Count::open(Event::Raw(self.event), stopped.task().0, overflow)
    }
}

impl Pmu {
    pub fn of_this_cpu() -> Result<Self, Unusable> {
        // With no PMU, the model is beside the point.
        Count::open(Event::AnyBranch, 0, None)?;
        let ([_, ebx, ecx, edx], [signature, ..]) = (cpuid(0, 0), cpuid(1, 0));
        let pmu = Self::of(&zerocopy::transmute!([ebx, edx, ecx]), signature)?;
        if may_run_on_efficiency_core()? {
            return Err(Unusable {
                cause: "this CPU has two kinds of core, and it counts on only one".into(),
                remedy: "run Backspin under `taskset -c $(cat /sys/devices/cpu_core/cpus)`",
            });
        }
        pmu.flaw.map_or(Ok(()), Flaw::rule_out)?;
        Ok(pmu)
    }

    /// `signature` is `eax` of `cpuid` leaf 1.
    pub fn of(vendor: &[u8; 12], signature: u32) -> Result<Self, Unusable> {
        let family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
        let model = signature >> 4 & 0xf | signature >> 12 & 0xf0;
        #[rustfmt::skip]
        let (event, flaw) = match (vendor, family, model) {
            // Nehalem to Coffee Lake: BR_INST_RETIRED.CONDITIONAL.
            (b"GenuineIntel", 6,
                0x1a | 0x1e | 0x2e | 0x25 | 0x2c | 0x2f | 0x2a | 0x2d | 0x3a | 0x3e | 0x3c | 0x3f
                | 0x45 | 0x46 | 0x3d | 0x47 | 0x4f | 0x56 | 0x4e | 0x55 | 0x5e | 0x8e | 0x9e,
            ) => (0x01c4, None),
            // Comet Lake.
            (b"GenuineIntel", 6, 0xa5 | 0xa6) => (0x01c4, Some(Flaw::CountsFirmware)),
            // Ice Lake to Meteor Lake and Granite Rapids: BR_INST_RETIRED.COND.
            (b"GenuineIntel", 6,
                0x7e | 0x6a | 0x8c | 0x8d | 0xa7 | 0x97 | 0x9a | 0xb7 | 0xba | 0xbf | 0xaa | 0x8f
                | 0xcf | 0xad,
            ) => (0x11c4, Some(Flaw::CountsFirmware)),
            // Silvermont to Tremont: BR_INST_RETIRED.JCC.
            (b"GenuineIntel", 6, 0x37 | 0x4c | 0x5c | 0x5f | 0x7a | 0x9c) => (0x7ec4, None),
            // Zen to Zen 5.
            (b"AuthenticAMD", 0x17 | 0x19 | 0x1a, _) => (0x00d1, Some(Flaw::SpeculativeLocks)),
            _ => return Err(Unusable {
                cause: format!(
                    "Backspin knows of no exact event for {} family {family:#x} model {model:#x}",
                    vendor.escape_ascii()
                ),
                remedy: "use another CPU",
            }),
        };
        Ok(Self { event, flaw })
    }
}

impl Flaw {
    fn rule_out(self) -> Result<(), Unusable> {
        let (is_present, cause, remedy) = match self {
            Self::CountsFirmware => (
                ["cpu", "cpu_core"].iter().any(|pmu| {
                    fs::read(format!("/sys/devices/{pmu}/freeze_on_smi"))
                        .is_ok_and(|it| it == b"0\n")
                }),
                "it is inexact, as it runs on while the firmware does",
                "write 1 to /sys/devices/cpu*/freeze_on_smi",
            ),
            Self::SpeculativeLocks => (
                locks_speculatively()?,
                "it is inexact while AMD's SpecLockMap optimisation is on",
                "turn that off as https://github.com/rr-debugger/rr/wiki/Zen describes",
            ),
        };
        if is_present { Err(Unusable { cause: cause.into(), remedy }) } else { Ok(()) }
    }
}

fn locks_speculatively() -> io::Result<bool> {
    let (commits, word) =
        (Count::open(Event::Raw(SPEC_LOCK_MAP_COMMITS), 0, None)?, AtomicU32::new(0));
    for _ in 0..16 {
        black_box(&word).fetch_add(1, Ordering::SeqCst);
    }
    Ok(commits.read()? != 0)
}

fn may_run_on_efficiency_core() -> io::Result<bool> {
    const HYBRID: u32 = 1 << 15;
    const ATOM: u32 = 0x20;
    let is_hybrid = cpuid(0, 0)[0] >= 0x1a && cpuid(7, 0)[3] & HYBRID != 0;
    let allowed = sched_getaffinity(None)?;
    let is_atom = |core| {
        let _pinned = Pinned::to(core);
        cpuid(0x1a, 0)[0] >> 24 == ATOM
    };
    Ok(is_hybrid && (0..CpuSet::MAX_CPU).filter(|core| allowed.is_set(*core)).any(is_atom))
}
