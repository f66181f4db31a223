//! A lap of a loop in which a thread waits for another, recorded without the supervisor.
//!
//! The loop has a trap, at which replay stops. Here a stub stands in for that trap, and a thread that has
//! to wait passes the baton on.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::compiler_fence;

use trace_format::{Addr, Event, Instruction};

use super::fast_path::begin_draft;
use super::{Arena, Phase, ThreadSlot, turns};
use crate::gate::ring_doorbell;

/// `code` is what the trap at `site` has replaced, and leads to `next_in_lap` while the thread waits.
#[inline(always)]
pub(super) fn record_lap(
    arena: &Arena,
    thread: &ThreadSlot,
    (site, code): (Addr, [u8; 2]),
    next_in_lap: u64,
) -> Option<()> {
    let (laps, log) = (&arena.space().laps, &arena.space().log);
    let (rbx, rcx, eflags) = thread.saved.lend(|saved| (saved.rbx, saved.rcx, saved.eflags));
    let (kind, [rax, rdx]) = (Instruction::spin(code, eflags), laps.saved());
    let next = site.0.wrapping_add(kind.length());
    let waits = next == next_in_lap;
    // The supervisor lifts a trap that brings nothing, so it has to see some laps, and all lonely ones.
    if waits && !arena.group_of(thread).baton.has_waiters() {
        return None;
    }
    laps.spins_allowed.store(laps.spins_allowed.load(Relaxed).checked_sub(1)?, Relaxed);

    let mut draft = begin_draft(arena, thread, log);
    draft.push(&Event::Instruction { kind, address: site, values: [rax, rbx, rcx, rdx] });
    thread.commit(log, draft.head()?, Phase::Done);
    if waits {
        thread.after_lap.set([next, rax, rdx]);
        thread.is_yielding.store(true, SeqCst);
        // The supervisor may have let it run on with a signal that waits for it.
        if !thread.declines.load(SeqCst) {
            // The next thread may run before this one's next instruction, and must find it waiting.
            arena.group_of(thread).baton.start_waiting(thread.index());
            turns::release(arena, thread);
            turns::acquire(arena, thread);
        }
        if thread.needs_help.load(SeqCst) {
            ring_doorbell();
        }
        laps.save([rax, rdx]);
        compiler_fence(SeqCst);
        thread.is_yielding.store(false, SeqCst);
    }
    Some(())
}
