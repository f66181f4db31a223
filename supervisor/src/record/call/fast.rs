//! Takes a call out of the fast path's hands, wherever in `rrpage` its thread has stopped.

use std::sync::atomic::Ordering::Relaxed;

use rrpage::layout::{ARENA, IMAGE};
use rrpage::record::{Log, Phase, ThreadSlot, has_fast_path};
use trace_format::{Addr, Registers};

use super::made::{Call, UNMOVED, is_in_syscall};
use crate::tracee::image;

/// How far the fast path had got. All registers are those of the program's own site.
#[allow(clippy::large_enum_variant, reason = "it is taken apart at once")]
pub enum Abandoned {
    /// The trace knows nothing of the call, and the thread has the baton.
    Fresh(Call),
    /// `Enter` is in the log, and the kernel has done nothing.
    Entered(Call),
    /// The kernel has finished it, but its outputs may not be in place.
    Returned(Call, Registers),
    /// All is in place and in the log, and the thread has the baton.
    Done(Registers),
}

/// Ends the transaction of a thread that is stopped in `rrpage` with the registers `live`. The thread
/// must not be resumed there.
pub fn abandon(slot: &ThreadSlot, log: &Log, live: &Registers) -> Abandoned {
    if let Some(registers) = before_time_stamp(slot, live) {
        return Abandoned::Done(registers);
    }
    let (ip, registers) = (live.ip(), site_registers(slot, live));
    let (phase, rax) = if is_entering(ip) {
        (Phase::Fresh, 0)
    } else if (image::RECORD_RETURNED..image::RECORD_STORED).contains(&ip) {
        (Phase::Returned, live.rax)
    } else {
        (slot.progress(log), slot.result.load(Relaxed) as u64)
    };
    let mut call = Call::new(registers.rax as u32, &registers);
    // The program can write to its slot, and must not make the supervisor finish just any call.
    match if has_fast_path(call.row.handler(), &call.args) { phase } else { Phase::Fresh } {
        Phase::Fresh => Abandoned::Fresh(call),
        Phase::Entered => Abandoned::Entered(call),
        Phase::Returned => {
            let plan = call.plan.insert(slot.plan.get());
            call.kernel_args = plan.kernel_args(call.row, &call.args);
            // On its way out of the kernel, the call may yet be restarted.
            let is_leaving = ip == image::RECORD_RETURNED && is_in_syscall(live);
            let orig_rax = if is_leaving { live.orig_rax } else { UNMOVED };
            Abandoned::Returned(call, Registers { rax, orig_rax, ..registers })
        }
        Phase::Done => Abandoned::Done(Registers { rax, ..registers }),
    }
}

/// If a thread is in `rrpage` for an `rdtsc`, the registers with which it would run its stub's copy of
/// that instruction instead. Its trap may be off, so only a thread that is no longer recorded may.
pub fn before_time_stamp(slot: &ThreadSlot, live: &Registers) -> Option<Registers> {
    let ip = live.ip();
    if (image::TSC_BYPASS..image::TSC_SAVED).contains(&ip) {
        let rsp = if ARENA.contains(Addr(live.rsp)) { slot.saved.get().rsp } else { live.rsp };
        return Some(Registers { rip: live.rdx, rsp, ..*live }.normalized());
    }
    let is_inside = (image::TSC_SAVED..image::TSC_END).contains(&ip)
        || IMAGE.contains(ip) && slot.reads_time_stamp.load(Relaxed);
    is_inside.then(|| {
        let (Registers { cs, ss, ds, es, fs, gs, fs_base, gs_base, .. }, saved) =
            (*live, slot.saved.get());
        Registers { rip: saved.rdx, cs, ss, ds, es, fs, gs, fs_base, gs_base, ..saved }.normalized()
    })
}

/// The call with which a thread last entered `rrpage`.
pub fn last_fast_call(slot: &ThreadSlot) -> Call {
    let saved = slot.saved.get();
    Call::new(saved.rax as u32, &saved)
}

/// The registers with which a thread that is stopped in `rrpage` made its call.
pub fn site_registers(slot: &ThreadSlot, live: &Registers) -> Registers {
    let mut registers = if is_entering(live.ip()) {
        let switched_stacks = ARENA.contains(Addr(live.rsp));
        let rsp = if switched_stacks { slot.saved.get().rsp } else { live.rsp };
        Registers { rip: live.rcx, rsp, ..*live }
    } else {
        let Registers { cs, ss, ds, es, fs, gs, fs_base, gs_base, .. } = *live;
        Registers { cs, ss, ds, es, fs, gs, fs_base, gs_base, ..slot.saved.get() }
    }
    .normalized();
    (registers.rcx, registers.r11, registers.orig_rax) = (registers.rip, registers.eflags, UNMOVED);
    registers
}

/// On the way in, the slot does not have the program's registers yet.
fn is_entering(ip: Addr) -> bool {
    ip == image::ENTRY || (image::RECORD_BYPASS..image::RECORD_SAVED).contains(&ip)
}
