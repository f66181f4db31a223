//! A `FUTEX2_NUMA` futex is followed by a node number, which the kernel fills in at its first use.
//!
//! A wait would do that while other threads run. So the recorder has it done first, by waking nobody.

use std::rc::Rc;

use linux_raw_sys::general::{__NR_futex_requeue, __NR_futex_waitv, FUTEX_WAITV_MAX, FUTEX2_NUMA};
use syscalls::Sysno;
use trace_format::{Addr, Span};

use crate::record::call::Call;
use crate::record::failure::{Result, refusable};
use crate::record::journal::Journal;
use crate::record::model::Turn;
use crate::record::syscalls::family::{Family, Verdict};

/// `struct futex_waitv`: a value, an address and flags.
type Waiter = [u64; 3];

const NO_NODE: i32 = -1;

pub struct FutexNodes(pub Rc<Journal>);

impl Family for FutexNodes {
    fn before(&mut self, turn: &mut Turn, call: &mut Call) -> Result<Verdict> {
        for [_, futex, flags] in waiters(turn, call)? {
            let node = Span { start: Addr(futex) + 4, length: 4 };
            if flags as u32 & FUTEX2_NUMA != 0
                && refusable(turn.read_value(node.start))? == Ok(NO_NODE)
                && refusable(turn.inject(Sysno::futex_wake, &[futex, 1, 0, flags]))?.is_ok()
            {
                self.0.log_memory(&turn.thread(), node)?;
            }
        }
        Ok(Verdict::Run)
    }
}

fn waiters(turn: &Turn, call: &Call) -> Result<Vec<Waiter>> {
    let count = if call.number == __NR_futex_waitv {
        (call.args[1] as u32).min(FUTEX_WAITV_MAX)
    } else if call.number == __NR_futex_requeue {
        2
    } else {
        return Ok(vec![[0, call.args[0], call.args[3]]]);
    };
    let mut waiters = vec![Waiter::default(); count as usize];
    turn.read_some(Addr(call.args[0]), zerocopy::IntoBytes::as_mut_bytes(&mut waiters[..]))?;
    Ok(waiters)
}
