//! How a running thread gives the baton up, and gets it again.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::entry::kernel;
use super::{Arena, Baton, Holder, ThreadSlot};
use crate::gate::ring_doorbell;

/// Enough for the supervisor to queue a thread that a signal has woken.
const OFFER_NANOSECONDS: u64 = 200_000;

pub(super) fn release(arena: &Arena, thread: &ThreadSlot) {
    if let Some(next) = arena.group_of(thread).baton.release(thread.index()) {
        let next = arena.sleeper(next);
        if next.waits_stopped.load(SeqCst) {
            ring_doorbell();
        } else {
            next.wakeups.fetch_add(1, SeqCst);
            kernel::wake(&next.wakeups);
        }
    }
}

#[inline(always)]
pub(super) fn acquire(arena: &Arena, thread: &ThreadSlot) {
    if !arena.group_of(thread).baton.try_take(thread.index()) {
        await_baton(arena, thread);
    }
    arena.space().set_running(thread.address());
}

/// For a call that cannot block: lets the others have their turns first, if they have waited too long.
#[inline(always)]
pub(super) fn pass_if_overdue(arena: &Arena, thread: &ThreadSlot) {
    if arena.group_of(thread).baton.overdue.load(Relaxed) {
        thread.was_preempted.store(true, Relaxed);
        release(arena, thread);
        acquire(arena, thread);
    }
}

/// Offers the baton to a thread that has just been woken. If that `is_owed` a turn, the offer stands for a moment.
#[cold]
pub(super) fn give_way(arena: &Arena, thread: &ThreadSlot, is_owed: bool) {
    let (began, head) = (is_owed.then(kernel::now), arena.space().log.head());
    if arena.group_of(thread).baton.try_take(thread.index()) {
        release(arena, thread);
    }
    kernel::yield_processor();
    // A clock that cannot be read stands still.
    while began.is_some_and(|it| (1..OFFER_NANOSECONDS).contains(&kernel::now().wrapping_sub(it)))
        && arena.group_of(thread).baton.holder() == Holder::Nobody
        && arena.space().log.head() == head
    {
        kernel::yield_processor();
    }
}

#[cold]
fn await_baton(arena: &Arena, thread: &ThreadSlot) {
    let wakeups = &arena.sleeper(thread.index()).wakeups;
    thread.awaits_baton.store(true, Relaxed);
    let sleep = |seen| {
        if thread.is_recalled.load(SeqCst) {
            ring_doorbell()
        } else {
            arena.notices.post(thread.index());
            kernel::sleep(wakeups, seen)
        }
    };
    Baton::acquire(|| &arena.group_of(thread).baton, thread.index(), wakeups, sleep);
    thread.awaits_baton.store(false, Relaxed);
}
