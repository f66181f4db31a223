//! Takes a call out of the fast path's hands, wherever in `rrpage` the thread has stopped.

use anyhow::Result;
use rrpage::layout::ARENA;
use rrpage::record::Phase;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use trace_format::{Addr, Registers};

use super::Call;
use super::disturbed::was_interrupted;
use crate::record::model::{Next, Thread, UNMOVED};
use crate::record::recorder::Recorder;
use crate::tracee::image;

impl Recorder {
    /// Moves the thread back to the program's site, and brings it to rest before or after its call.
    /// It stays in the stop that it is in.
    pub fn take_over(&mut self, thread: &mut Thread, live: Registers) -> Result<()> {
        let (slot, ip) = (&thread.slot, live.ip());
        slot.needs_help.store(false, SeqCst);
        let mut registers = if is_entering(ip) {
            let switched_stacks = ARENA.contains(Addr(live.rsp));
            let rsp = if switched_stacks { slot.saved.get().rsp } else { live.rsp };
            Registers { rip: live.rcx, rsp, ..live }
        } else {
            let Registers { cs, ss, ds, es, fs, gs, fs_base, gs_base, .. } = live;
            Registers { cs, ss, ds, es, fs, gs, fs_base, gs_base, ..slot.saved.get() }
        }
        .normalized();
        (registers.rcx, registers.r11, registers.orig_rax) =
            (registers.rip, registers.eflags, UNMOVED);

        let (phase, result) = thread.fast_progress(&live);
        let mut call = Call::new(registers.rax as u32, &registers);
        self.wake_holder(&thread.group);
        if phase != Phase::Returned {
            self.unlock_output(thread);
        }
        match phase {
            Phase::Fresh => {
                self.journal.log(thread, &call.enter_event());
                self.rewind(thread, registers)
            }
            Phase::Entered => self.with_baton(thread, Next::Rewind(Box::new(registers))),
            // The signal that woke it has gone to a sibling.
            Phase::Returned
                if ip == image::DOORBELL_RUNG
                    && thread.arrived.is_none()
                    && was_interrupted(&Registers {
                        orig_rax: registers.rax,
                        rax: result,
                        ..live
                    }) =>
            {
                self.unlock_output(thread);
                thread.restarting = true;
                self.with_baton(thread, Next::Rewind(Box::new(registers)))
            }
            Phase::Returned => {
                call.plan = thread.slot.plan.get();
                call.output = thread.stream_written_by(&call);
                if ip == image::RECORD_RETURNED && live.orig_rax as i32 >= 0 {
                    // It is still on its way out of the kernel, which may yet restart the call.
                    registers.orig_rax = live.orig_rax;
                }
                registers.rax = result;
                self.conclude(thread, call, registers)
            }
            Phase::Done => {
                thread.rest_with(&Registers { rax: result, ..registers })?;
                self.proceed(thread)
            }
        }
    }
}

impl Thread {
    /// The call with which it last entered `rrpage`.
    pub fn fast_call(&self) -> Box<Call> {
        let saved = self.slot.saved.get();
        Call::new(saved.rax as u32, &saved)
    }

    /// How far the call of a thread that is stopped in `rrpage` has got, and its result if any.
    pub(super) fn fast_progress(&self, live: &Registers) -> (Phase, u64) {
        if is_entering(live.ip()) {
            (Phase::Fresh, 0)
        } else if (image::RECORD_RETURNED..image::RECORD_STORED).contains(&live.ip()) {
            (Phase::Returned, live.rax)
        } else {
            (self.slot.progress(&self.group.log), self.slot.result.load(Relaxed) as u64)
        }
    }
}

/// Whether the slot does not have the program's registers yet.
fn is_entering(ip: Addr) -> bool {
    ip == image::ENTRY || (image::RECORD_BYPASS..image::RECORD_SAVED).contains(&ip)
}
