//! Takes a call out of the fast path's hands, wherever in `rrpage` its thread has stopped.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::__NR_io_getevents;
use rrpage::layout::{ARENA, IMAGE};
use rrpage::record::{Log, Phase, ThreadSlot, has_fast_path};
use trace_format::syscalls::aio::{EVENT_SIZE, HEAD};
use trace_format::{Addr, Registers, Span};
use zerocopy::IntoBytes;

use super::made::{Call, UNMOVED, is_in_syscall};
use crate::tracee::{Memory, image};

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
    /// It has logged a lap of a loop that spins, and may be without the baton.
    Yielded(Registers),
}

/// To read the clock, `rrpage` calls the vDSO on its own stack.
pub fn is_in_rrpage(registers: &Registers) -> bool {
    IMAGE.contains(registers.ip()) || ARENA.contains(Addr(registers.rsp))
}

/// Ends the transaction of a thread that is stopped in `rrpage` with the registers `live`. The thread
/// must not be resumed there.
pub fn abandon(slot: &ThreadSlot, log: &Log, live: &Registers) -> Abandoned {
    if let Some(registers) = before_instruction(slot, live) {
        return Abandoned::Done(registers);
    }
    let (ip, registers) = (live.ip(), site_registers(slot, live));
    if slot.is_yielding.load(Relaxed) {
        return Abandoned::Yielded(registers);
    }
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

/// If a thread is in `rrpage` for an instruction, the registers with which it would run its stub's copy
/// instead. That may be logged already, so only a thread that is no longer recorded may.
pub fn before_instruction(slot: &ThreadSlot, live: &Registers) -> Option<Registers> {
    let ip = live.ip();
    if (image::INSTRUCTION_BYPASS..image::INSTRUCTION_SAVED).contains(&ip) {
        let rsp = if ARENA.contains(Addr(live.rsp)) { slot.saved.get().rsp } else { live.rsp };
        return Some(Registers { rip: live.rdx, rsp, ..*live }.normalized());
    }
    let is_inside = (image::INSTRUCTION_SAVED..image::INSTRUCTION_END).contains(&ip)
        || IMAGE.contains(ip) && slot.runs_instruction.load(Relaxed);
    let saved =
        (is_inside && !slot.is_yielding.load(Relaxed)).then(|| saved_registers(slot, live))?;
    Some(Registers { rip: saved.rdx, ..saved }.normalized())
}

/// The call with which a thread last entered `rrpage`.
pub fn last_fast_call(slot: &ThreadSlot) -> Call {
    let saved = slot.saved.get();
    Call::new(saved.rax as u32, &saved)
}

/// The registers with which a thread that is stopped in `rrpage` made its call, or ended its lap.
pub fn site_registers(slot: &ThreadSlot, live: &Registers) -> Registers {
    if slot.is_yielding.load(Relaxed) {
        let [rip, rax, rdx] = slot.after_lap.get();
        return Registers { rip, rax, rdx, ..saved_registers(slot, live) }.normalized();
    }
    let mut registers = if is_entering(live.ip()) {
        let switched_stacks = ARENA.contains(Addr(live.rsp));
        let rsp = if switched_stacks { slot.saved.get().rsp } else { live.rsp };
        Registers { rip: live.rcx, rsp, ..*live }
    } else {
        saved_registers(slot, live)
    }
    .normalized();
    (registers.rcx, registers.r11, registers.orig_rax) = (registers.rip, registers.eflags, UNMOVED);
    registers
}

fn saved_registers(slot: &ThreadSlot, live: &Registers) -> Registers {
    let Registers { cs, ss, ds, es, fs, gs, fs_base, gs_base, .. } = *live;
    Registers { cs, ss, ds, es, fs, gs, fs_base, gs_base, ..slot.saved.get() }
}

/// On the way in, the slot does not have the program's registers yet.
fn is_entering(ip: Addr) -> bool {
    ip == image::ENTRY || (image::RECORD_BYPASS..image::RECORD_SAVED).contains(&ip)
}

/// For a call that was abandoned as entered. If it has begun to take events from a shadow of native AIO,
/// this puts them back, and gives the memory that it may have written them to.
pub fn undo_reaping(slot: &ThreadSlot, call: &Call, memory: &Memory) -> io::Result<Option<Span>> {
    if call.number != __NR_io_getevents || !slot.is_reaping.load(Relaxed) {
        return Ok(None);
    }
    memory.poke(Addr(call.args[0]) + HEAD.into(), slot.head_before.load(Relaxed).as_bytes())?;
    let count = slot.result.load(Relaxed) as u32;
    Ok(Some(Span { start: Addr(call.args[3]), length: u64::from(count) * u64::from(EVENT_SIZE) }))
}
