//! The one description of each syscall, which the recorder, `rrpage` and `dump` all read.

pub mod aio;
mod handler;
mod marshal;
mod param;
mod row;
mod table;
pub mod uring;

pub use handler::{
    DescriptorCall, FileCall, FileChange, Handler, MemoryCall, SignalCall, SlowCall, TimerSetting,
    Wait,
};
pub use marshal::{
    Fault, MSG_WAITFORONE, Memory, Plan, Unprepared, data_buffer, finish, inputs, is_short,
    prepare, sent,
};
pub use param::{Output, Param};
pub use row::{Case, Syscall, Timeout};
pub use table::{command_name, describe, rows};

/// The six registers that carry a syscall's arguments.
pub type Args = [u64; 6];
