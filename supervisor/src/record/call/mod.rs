//! One syscall as the program made it, and what can be done to one without knowing the rest of the
//! recording. Both the recorder and the pass-through loop build on this.

pub mod annex;
mod asleep;
mod clone;
mod fast;
pub mod finisher;
pub mod interrupted;
mod made;
mod memory;
mod pieces;
mod remainder;
pub mod restart;
mod scratch;
pub mod sockets;

pub use asleep::Asleep;
pub use clone::CloneRequest;
pub use fast::{
    Abandoned, abandon, before_instruction, is_in_rrpage, last_fast_call, site_registers,
    undo_reaping,
};
pub use made::{Call, UNMOVED, VSYSCALL_PAGE, is_in_syscall, rewound};
pub use memory::{HandleMemory, TaskMemory, writable_start};
pub use pieces::may_be_cut_short;
pub use remainder::Remainder;
pub use scratch::LargeScratch;
