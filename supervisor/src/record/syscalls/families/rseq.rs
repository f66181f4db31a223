//! `rseq`. A launched program is told that the kernel lacks it. One that was attached to has used it
//! already, and glibc aborts if a later thread cannot. So there the recorder [stands in](Rseq) for the kernel.

use std::rc::Rc;

use linux_raw_sys::errno::{EBUSY, EFAULT, EINVAL, EPERM};
use trace_format::{Addr, Span};
use zerocopy::IntoBytes;

use crate::record::call::Call;
use crate::record::failure::{Result, refusable};
use crate::record::journal::Journal;
use crate::record::model::Turn;
use crate::record::syscalls::family::{Family, Verdict};
use crate::record::undo::Rseq;

/// The size and the alignment of the first `struct rseq`.
const SMALLEST: u32 = 32;
/// The field of `/proc/PID/stat` that names the core on which a task last ran.
const PROCESSOR_FIELD: usize = 39;

pub struct RegisterRseq(pub Rc<Journal>);

impl Family for RegisterRseq {
    fn before(&mut self, turn: &mut Turn, call: &mut Call) -> Result<Verdict> {
        let (thread, [area, length, flags, signature, ..]) = (turn.thread(), call.args);
        let asked = Rseq { area: Addr(area), length: length as u32, signature: signature as u32 };
        let ends = u64::from(flags as u32) == Rseq::UNREGISTER;
        let errno = match thread.undo.rseq() {
            _ if flags as u32 != 0 && !ends => EINVAL,
            Some(known) if (known.area, known.length) != (asked.area, asked.length) => EINVAL,
            Some(known) if known != asked => EPERM,
            Some(_) if !ends => EBUSY,
            None if ends || asked.length < SMALLEST || !area.is_multiple_of(SMALLEST.into()) => {
                EINVAL
            }
            _ => 0,
        };
        if errno != 0 {
            return Ok(Verdict::fail(errno));
        }
        let core = turn.stat_field(PROCESSOR_FIELD)? as u32;
        let cores = if ends { [0, u32::MAX] } else { [core; 2] };
        if refusable(turn.write(asked.area, cores.as_bytes()))?.is_err() {
            return Ok(Verdict::fail(EFAULT));
        }
        thread.undo.note_rseq((!ends).then_some(asked));
        thread.undo.note_result(call, 0);
        self.0
            .log_memory(&thread, Span { start: asked.area, length: size_of_val(&cores) as u64 })?;
        Ok(Verdict::Return(0))
    }
}
