//! A call that would block with the baton held, and that is tried again after a short sleep.
//!
//! The sleep ends as an interrupted call does, so a signal's handler ends the wait as it would natively.

use std::io;
use std::time::Duration;

use linux_raw_sys::general::CLOCK_MONOTONIC;
use zerocopy::IntoBytes;

use super::family::{Deadline, Family};
use crate::procfs::ProcDir;
use crate::record::call::{Call, restart};
use crate::record::failure::Result;
use crate::record::model::Turn;

const DELAY: Duration = Duration::from_millis(2);

pub struct Retry;

impl Retry {
    pub fn deadline(turn: &Turn) -> io::Result<Deadline> {
        let ahead = turn.task().proc().monotonic_offset() - ProcDir::own().monotonic_offset();
        let end = Duration::from_nanos(restart::now().wrapping_add(ahead as u64)) + DELAY;
        let time = turn.thread().slot.spare();
        turn.write(time, [end.as_secs(), end.subsec_nanos().into()].as_bytes())?;
        Ok(Deadline { clock: CLOCK_MONOTONIC, time })
    }
}

impl Family for Retry {
    fn amend(&mut self, turn: &mut Turn, _: &Call, _: i64) -> Result<i64> {
        // The kernel restarts a call only on its way through signal handling.
        turn.interrupt()?;
        Ok(restart::ERESTARTSYS)
    }
}
