//! The recorder. `docs/architecture.md` shows its owners, and defines the words that they use.
//!
//! One thread traces every task. The modules form layers, and each imports only from those before it:
//!
//! 1. [`call`], [`undo`] and [`arena`] know single tasks, and nothing of the trace.
//! 2. [`model`] has the threads, and the types that say what state a stopped one is in.
//! 3. The owners: [`journal`], [`samples`], [`twins`], [`points`], [`schedule`], [`instructions`],
//!    [`signals`], [`outputs`], [`memory`], [`rings`], [`completions`], [`seccomp`], [`ptrace`],
//!    [`lifecycle`], [`syscalls`] and [`snapshots`].
//! 4. [`recorder`] waits and dispatches. If it fails, [`pass_through`] takes over.

mod arena;
mod attach;
mod audit;
mod call;
mod chaos;
mod completions;
mod failure;
mod files;
mod install;
mod instructions;
mod journal;
mod kill_switch;
mod launch;
mod lifecycle;
mod memory;
mod model;
mod options;
mod outputs;
mod parent;
mod pass_through;
mod pauses;
mod pending;
mod points;
mod ptrace;
mod recorder;
mod rings;
mod run;
mod run_attached;
mod samples;
mod schedule;
mod seccomp;
mod signals;
mod snapshots;
mod stats;
mod stops;
mod syscalls;
mod table;
mod trapping;
mod twins;
mod undo;

pub use attach::{Refusal, Target};
pub use launch::{CannotStart, OWN_FAILURE};
pub use options::Options;
pub use parent::pass_on;
pub use run::{Fate, Recorded, run};
pub use run_attached::{Attached, replayable_size, run_attached};
