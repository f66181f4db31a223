//! `SIOCETHTOOL`, which writes through a pointer in its `ifreq`.
//!
//! The common queries have a known size. Any other command is recorded as an unknown `ioctl` is.

use std::rc::Rc;

use trace_format::{Addr, Span};

use super::plain::Undescribed;
use crate::record::call::{Call, writable_start};
use crate::record::failure::{Result, refusable};
use crate::record::journal::Journal;
use crate::record::model::Turn;
use crate::record::syscalls::family::{Family, Verdict};

/// Where `ifr_data` is.
const DATA: u64 = 16;

pub struct Ethtool {
    journal: Rc<Journal>,
    other: Undescribed,
    output: Option<Span>,
}

impl Ethtool {
    pub fn new(journal: Rc<Journal>, other: Undescribed) -> Self {
        Self { journal, other, output: None }
    }
}

impl Family for Ethtool {
    fn before(&mut self, turn: &mut Turn, call: &mut Call) -> Result<Verdict> {
        let request = Addr(call.args[2]);
        if let Ok(start) = refusable(turn.read_value(request + DATA))?.map(Addr)
            && let Ok([command, count]) = refusable(turn.read_value::<[u32; 2]>(start))?
            && let Some(length) = size_of_answer(command, count)
        {
            self.output = Some(Span { start, length });
            return Ok(Verdict::Run);
        }
        self.other.before(turn, call)
    }

    fn after(&mut self, turn: &mut Turn, call: &Call, result: i64) -> Result<()> {
        let Some(output) = self.output else { return self.other.after(turn, call, result) };
        // The kernel also writes the `ifreq` back, with its name cut at any colon.
        for span in [Span { start: Addr(call.args[2]), length: DATA }, output] {
            self.journal.log_memory(&turn.thread(), writable_start(turn.task(), span)?)?;
        }
        Ok(())
    }
}

/// The most that a query writes. `count` is the word after the command.
fn size_of_answer(command: u32, count: u32) -> Option<u64> {
    const GSET: u32 = 0x1;
    const GDRVINFO: u32 = 0x3;
    const GWOL: u32 = 0x5;
    const GMSGLVL: u32 = 0x7;
    const GLINK: u32 = 0xa;
    const GRINGPARAM: u32 = 0x10;
    const GPERMADDR: u32 = 0x20;
    const GCHANNELS: u32 = 0x3c;
    const GET_TS_INFO: u32 = 0x41;
    const GLINKSETTINGS: u32 = 0x4c;
    Some(match command {
        GLINK | GMSGLVL => 8,
        GWOL => 20,
        GRINGPARAM | GCHANNELS => 36,
        GSET | GET_TS_INFO => 44,
        GDRVINFO => 196,
        GPERMADDR => 8 + u64::from(count.min(32)),
        // Three masks follow the header, each of at most 127 words.
        GLINKSETTINGS => 48 + 3 * 4 * 127,
        _ => return None,
    })
}
