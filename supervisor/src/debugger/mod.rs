//! Runs one process of a trace in both directions. The others keep pace, and any of them can take
//! its place.
//!
//! The process is always stopped at a moment of the recording, and shows only the program's own
//! state: no breakpoint byte, no detour, and no register that points into a stub or `rrpage`.
//!
//! A client needs nothing below this module: the types that it has to name to use a [`Debugger`] are
//! exported here. `docs/reverse-execution.md` tells how going backward works.

mod alarm;
mod answers;
mod arguments;
mod arming;
mod backward;
mod catches;
mod cutting;
mod diversion;
mod forward;
mod history;
mod inspect;
mod jumps;
mod observer;
mod options;
mod partway;
mod request;
mod run;
mod scouts;
mod session;
mod start;
mod stop;
mod timeline;
mod traps;
mod travel;

pub use self::alarm::Interrupted;
pub use self::catches::{Catches, Syscalls};
pub use self::cutting::pack_by_replay;
pub use self::inspect::{Mapping, ThreadInfo, auxiliary_value};
pub use self::options::Options;
pub use self::session::{Bookmark, Debugger};
pub use self::stop::{Direction, Motion, Stop, StopReason};
pub use crate::executor::{Access, Binary, Condition, Operation, Sign, Unary, Watchpoint};
pub use crate::points::condition_holds;
pub use crate::replay::Divergence;
pub use crate::trace::ProcessFacts;
pub use crate::tracee::{ExtendedState, Gpr, Signal, SignalInfo};
