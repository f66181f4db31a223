//! The counting executor: runs a replayed thread from a cache of translated code, so that it can
//! stop after an exact number of instructions, or in a given state, with no hardware counter.
//!
//! Between runs the task's registers and memory are the program's own, so native running and this
//! kind can alternate freely. `docs/points.md` describes the translation.

mod assembler;
mod block;
mod cache;
mod condition;
mod emit;
mod layout;
mod path;
mod probe;
mod run;
mod source;
mod suspect;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;
mod verify;
mod watch;
mod x87;

use std::io;
use std::sync::Arc;

use trace_format::{Addr, Span};

pub use self::assembler::Gpr;
use self::cache::Cache;
pub use self::condition::{Binary, Condition, Operation, Sign, Unary};
pub use self::layout::BRANCHES;
pub use self::probe::{Place, Probe, Test};
pub use self::watch::{Access, Watchpoint};
use crate::tracee::{Memory, Signal, Stopped};

/// The executor of one address space. Its code lives in that space, so a `fork` of the task goes
/// with a clone of this, which is cheap. It maps nothing until its first run.
#[derive(Clone, Default)]
pub struct Executor {
    cache: Arc<Cache>,
}

/// Given bytes that were read from an address, puts back those that detours replaced.
pub type Overlay<'a> = &'a dyn Fn(Addr, &mut [u8]);

/// How far to run. The default runs to the next syscall or fault.
///
/// The budget is looked at first: when it ends at a probe, a breakpoint or a syscall, the next run
/// reports that, having executed nothing. The probe comes before a breakpoint at the same moment.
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
    /// What it puts back may change only together with a call of [`Executor::invalidate`].
    pub overlay: Option<Overlay<'a>>,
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

impl Executor {
    /// Runs a stopped task from its present registers. It never makes a syscall for the program,
    /// not even one that the task is stopped in, and it drops signals that others send.
    pub fn run(
        &mut self,
        task: &mut Stopped,
        memory: &Memory,
        request: Request,
    ) -> io::Result<Outcome> {
        run::run(Arc::make_mut(&mut self.cache), task, memory, request)
    }

    /// From now on, runs add their conditional branches (`jcc`, `loop` and `jrcxz`) to `count`, as
    /// a CPU's counter does. A probe finds the sum in the word at [`BRANCHES`].
    pub fn count_branches_from(&mut self, count: u64) {
        Arc::make_mut(&mut self.cache).count_branches_from(count);
    }

    /// That sum.
    pub fn branches(&self) -> u64 {
        self.cache.branches.unwrap_or(0)
    }

    /// To be called when memory is mapped, unmapped or protected, and when memory that is neither
    /// writable nor shared changes: by a poke, by `madvise`, or with the object that it views.
    pub fn invalidate(&mut self, span: Span) {
        if self.cache.depends_on(span) {
            Arc::make_mut(&mut self.cache).invalidate(span);
        }
    }
}
