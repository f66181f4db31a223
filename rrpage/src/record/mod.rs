//! The recording half: the fast path, and the memory that it shares with the supervisor.
//!
//! The fast path is a transaction. The supervisor may stop it at any instruction and never resume
//! it, so three rules hold throughout:
//!
//! 1. [`ThreadSlot::progress`] always says how far the call has got.
//! 2. Between two phases, every step can be skipped or repeated without harm.
//! 3. It may touch the program's memory freely: a fault is one more reason to be stopped.

mod admit;
mod aio;
mod allowed;
mod arena;
mod baton;
mod board;
mod clock;
mod descriptors;
mod dispatch;
mod entry;
mod fast_path;
mod instruction;
mod laps;
mod log;
mod memory_change;
mod notices;
mod output;
mod rings;
mod span_list;
mod spin;
mod thread;
mod transfers;
mod turns;

/// The baton's test puts a model checker's in their place.
use core::sync::atomic as atomics;

pub use admit::{
    ONLINE_CPUS, TICK_SIGNALS, TRAP_SIGNALS, has_fast_path, opened_path, reaches_reserved,
};
pub use allowed::{AllowedCalls, SeccompData};
use arena::Arena;
pub use arena::{Commons, GroupSlot, Part, Sleeper, SpaceSlot};
pub use baton::{Baton, Holder};
pub use board::{
    AioFlight, Board, BoardContext, BoardRing, Flight, RingPlaces, TAG, Watch, Window,
};
pub use descriptors::{Class, Descriptors, WatchedFiles};
pub use instruction::INSTRUCTION_DONE;
pub use laps::Laps;
pub use log::{Cursor, Head, Log, Run};
pub use memory_change::{kernel_advice, maps_private_zeros, memory_change, move_events};
pub use notices::Notices;
pub use output::OutputLock;
pub use span_list::SpanList;
pub use thread::{Phase, ThreadSlot};
