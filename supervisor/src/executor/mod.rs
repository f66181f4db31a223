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
mod request;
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

use trace_format::Span;

use self::cache::Cache;
pub use self::condition::{Binary, Condition, Operation, Sign, Unary};
pub use self::emit::Counted;
pub use self::layout::BRANCHES;
pub use self::probe::{Place, Probe, Test};
pub use self::request::{Breakpoints, OnHit, Outcome, Reason, Request};
pub use self::watch::{Access, Watchpoint};
use crate::tracee::{Memory, Stopped};

/// The executor of one address space. Its code lives in that space, so a `fork` of the task goes
/// with a clone of this, which is cheap. It maps nothing until its first run.
#[derive(Clone, Default)]
pub struct Executor {
    cache: Arc<Cache>,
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

    /// From now on, runs add what is `counted` to `count`. A probe finds the sum in the word at
    /// [`BRANCHES`].
    pub fn count_from(&mut self, counted: Counted, count: u64) {
        Arc::make_mut(&mut self.cache).count_from(counted, count);
    }

    /// The count that [`Self::count_from`] began.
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
