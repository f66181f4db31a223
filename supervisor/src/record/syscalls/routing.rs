//! Sends the calls that the fast path can take to `rrpage`.

use std::io;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use rrpage::record::has_fast_path;
use trace_format::Registers;

use crate::record::call::Call;
use crate::record::memory::AddressSpaces;
use crate::record::model::Turn;
use crate::record::stats::Counters;
use crate::tracee::image;

pub struct Routing {
    spaces: Rc<AddressSpaces>,
    counters: Rc<Counters>,
}

impl Routing {
    pub fn new(spaces: Rc<AddressSpaces>, counters: Rc<Counters>) -> Self {
        Self { spaces, counters }
    }

    /// Returns whether the thread now stands at `rrpage`'s entry.
    pub(super) fn try_fast_path(&self, turn: &mut Turn, call: &Call) -> io::Result<bool> {
        let thread = turn.thread();
        let was_declined = thread.slot.has_declined.swap(false, Relaxed);
        if call.restarted
            || call.registers.eflags & Registers::TRAP_FLAG != 0
            || !thread.may_use_fast_path()
            || !has_fast_path(call.row.handler(), &call.args)
        {
            return Ok(false);
        }
        let is_new = self.spaces.sites().reroute(turn, call.registers.ip() - 2)?;
        // Even from a site with no detour, the way through `rrpage` spares the second stop.
        if was_declined && !is_new {
            return Ok(false);
        }
        self.counters.count_stop(if is_new { "new call site" } else { "site with no detour" });
        turn.set_registers(&Registers {
            rip: image::ENTRY.0,
            orig_rax: Registers::NO_SYSCALL,
            ..call.registers
        })?;
        Ok(true)
    }
}
