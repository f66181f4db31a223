//! The one description of each syscall, which the recorder, `rrpage` and `dump` all read.

mod row;

pub use row::*;
