//! What a caller asks of a run, and what it hears back.

use trace_format::Addr;

use super::condition::Condition;
use super::probe::Probe;
use super::source::Overlay;
use super::watch::Watchpoint;
use crate::procfs::maps::Mapping;
use crate::tracee::Signal;

/// How far to run. The default runs to the next syscall or fault.
///
/// The budget is looked at first. If it runs out just at a probe, a breakpoint or a syscall, the
/// next run reports that, having executed nothing.
/// The probe comes before a breakpoint at the same moment.
#[derive(Clone, Copy, Default)]
pub struct Request<'a> {
    /// Stop after exactly this many instructions. One with a `rep` prefix counts once, and so do the
    /// repetitions that it completes before a fault.
    pub budget: Option<u64>,
    pub breakpoints: Breakpoints<'a>,
    /// Any number, of any size. Each of the program's accesses of their kind costs a few cycles more.
    pub watchpoints: &'a [Watchpoint],
    pub probe: Option<&'a Probe>,
    /// Asked every few milliseconds whether to stop: for Ctrl-C, and for time limits.
    pub interrupt: Option<&'a dyn Fn() -> bool>,
    /// The bytes that it puts back may change only together with a call of `Executor::invalidate`.
    pub overlay: Option<Overlay<'a>>,
    /// Whether stores through another mapping, now or later, may change the file behind this one.
    pub may_change: Option<&'a dyn Fn(&Mapping) -> bool>,
}

/// A breakpoint is hit when the instruction at its address is about to run. It must not also be
/// planted in memory or in a debug register.
#[derive(Clone, Copy, Default)]
pub struct Breakpoints<'a> {
    pub addresses: &'a [Addr],
    pub conditions: &'a [Condition],
    pub on_hit: OnHit,
    /// Whether the instruction at which the run starts is exempt, as when continuing from a hit.
    pub skip_start: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OnHit {
    #[default]
    Stop,
    /// Run on, at a few cycles a hit, and report the last in [`Outcome::latest_hit`].
    Note,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outcome {
    /// Instructions completed.
    pub executed: u64,
    pub reason: Reason,
    /// With [`OnHit::Note`], how many instructions had been completed at the last hit.
    pub latest_hit: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Budget,
    Breakpoint,
    /// The probe stopped the thread. From `points::Search::run`: the thread is at the point.
    Probe,
    /// `rip` is at a `syscall`, `sysenter` or `int 0x80`, which has not run, or is `layout::ENTRY`
    /// or in the vsyscall page.
    Syscall,
    /// An instruction raised this signal, and the registers are as they would be natively: before
    /// an instruction that faults, which is not counted, and after an `int3`, which is.
    Fault(Signal),
    /// The last instruction set off debug registers that the caller had armed. Bit N of `slots`
    /// stands for register N.
    Watchpoint {
        slots: u8,
    },
    /// The last instruction set off this one of [`Request::watchpoints`], and no smaller one.
    Access {
        watchpoint: usize,
    },
    Interrupted,
}
