//! A thread's slot in the arena.

use core::mem::offset_of;
use core::ops::Range;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicI64, AtomicU32, AtomicU64, compiler_fence};

use trace_format::syscalls::Plan;
use trace_format::{Addr, Registers, Span, ThreadId};

use super::arena::SlotCell;
use super::{AllowedCalls, Head, Log};

const STACK_SIZE: usize = 28 << 10;
/// Room for the 256 KiB reads that event loops like to make.
const SCRATCH_SIZE: usize = 480 << 10;

/// How far the fast path has got with the thread's latest call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Phase {
    /// Nothing has happened that anyone else could see.
    Fresh,
    /// `Enter` is in the log. The kernel has not finished the call.
    Entered,
    /// The kernel has finished the call, and its result is in the slot.
    Returned,
    /// `Return` is in the log.
    Done,
}

impl Phase {
    const ALL: [Self; 4] = [Self::Fresh, Self::Entered, Self::Returned, Self::Done];
}

#[repr(C, align(4096))]
pub struct ThreadSlot {
    /// The program's registers as it entered `rrpage`, with `rip` after its `syscall` instruction.
    pub saved: SlotCell<Registers>,
    pub result: AtomicI64,
    phase: AtomicU32,
    /// While the log's head is being moved: the phase that begins when it has, and where to.
    next_phase: AtomicU32,
    next_head: AtomicU64,
    pub plan: SlotCell<Plan>,
    pub break_before_call: AtomicU64,
    /// The number of the first request that its `io_submit` has put on the board, and their count.
    pub(super) staged: [AtomicU64; 2],
    /// Its `io_getevents` has begun to take events from the shadow, whose head was this.
    pub is_reaping: AtomicBool,
    pub head_before: AtomicU32,
    /// On the monotonic clock, in nanoseconds, for a wait that may have to be resumed.
    pub wait_began: AtomicU64,
    /// Its address space's count of signals when its last wait began.
    pub signals_before: AtomicU64,

    pub id: AtomicU32,
    /// The indices of itself and its group in the commons, and of its address space's descriptor table.
    pub own_index: AtomicU32,
    pub group: AtomicU32,
    pub descriptors: AtomicU32,

    /// It is waiting for the baton in `rrpage`. Unlike the commons, only its own process can change this.
    pub awaits_baton: AtomicBool,
    /// A turn of its has been ended for being too long, and it has woken nobody since.
    pub was_preempted: AtomicBool,
    /// Every call is to take the slow path.
    pub declines: AtomicBool,
    /// A timer's tick waits for it with that signal blocked, which its fast calls must not show.
    pub holds_tick: AtomicBool,
    /// It is in `rrpage` for an instruction such as `rdtsc`, and not for a syscall.
    pub runs_instruction: AtomicBool,
    /// The kernel lets it run `rdtsc`.
    pub may_read_time_stamp: AtomicBool,
    /// It has logged a lap of a loop that spins, and may be without the baton. It then goes on with the
    /// saved registers, but for its `rip`, `rax` and `rdx`, which are these.
    pub is_yielding: AtomicBool,
    pub after_lap: SlotCell<[u64; 3]>,
    /// The fast path has declined or abandoned a call, which is about to trap.
    pub has_declined: AtomicBool,
    /// The supervisor is to finish its call, at the doorbell. Either side may ask for that.
    pub needs_help: AtomicBool,
    /// Recording has ended, so nobody will pass it the baton. It rings the doorbell instead of waiting.
    pub is_recalled: AtomicBool,
    /// A trap while its signal is blocked unblocks it, and the supervisor must undo that.
    pub signal_mask: AtomicU64,
    pub fast_calls: AtomicU64,
    /// Its last `Clock` event.
    pub logged_time: AtomicU64,
    /// For the arguments of syscalls that the supervisor injects.
    spare: SlotCell<[u64; 32]>,
    pub allowed: AllowedCalls,

    stack: SlotCell<[u128; STACK_SIZE / 16]>,
    scratch: SlotCell<[u8; SCRATCH_SIZE]>,
}

impl ThreadSlot {
    /// The offsets of its stack and its scratch space, in which what passed through a call may linger.
    pub const DATA: Range<usize> = offset_of!(Self, stack)..size_of::<Self>();
    pub(super) const PHASE_OFFSET: usize = offset_of!(Self, phase);
    pub(super) const STACK_TOP_OFFSET: usize = offset_of!(Self, stack) + STACK_SIZE;

    pub fn id(&self) -> ThreadId {
        ThreadId(self.id.load(Relaxed))
    }

    pub fn index(&self) -> u32 {
        self.own_index.load(Relaxed)
    }

    pub fn group(&self) -> u32 {
        self.group.load(SeqCst)
    }

    /// As it was a moment ago, for a thread that may be running.
    pub fn phase(&self) -> Phase {
        Phase::ALL[self.phase.load(SeqCst) as usize % Phase::ALL.len()]
    }

    /// For a thread that is back in the program's code, whoever finished its call.
    pub fn mark_done(&self) {
        self.phase.store(Phase::Done as u32, Relaxed);
        self.runs_instruction.store(false, Relaxed);
        self.is_yielding.store(false, Relaxed);
        self.is_reaping.store(false, Relaxed);
        self.staged[1].store(0, Relaxed);
    }

    /// For a call that wakes others. Says whether the thread's turn is to end with it.
    #[inline(always)]
    pub fn take_preemption(&self) -> bool {
        self.was_preempted.load(Relaxed) && self.was_preempted.swap(false, Relaxed)
    }

    #[inline(always)]
    pub(super) fn count_fast_call(&self) {
        self.fast_calls.store(self.fast_calls.load(Relaxed).wrapping_add(1), Relaxed);
    }

    /// For a call that `rrpage` has answered in the kernel's place.
    #[inline(always)]
    pub(super) fn note_returned(&self, result: i64) {
        self.result.store(result, Relaxed);
        compiler_fence(SeqCst);
        self.phase.store(Phase::Returned as u32, Relaxed);
        compiler_fence(SeqCst);
    }

    /// The address at which the caller has it.
    pub(super) fn address(&self) -> Addr {
        Addr(core::ptr::from_ref(self) as u64)
    }

    /// The scratch space of the slot at `slot`.
    pub fn scratch_at(slot: Addr) -> Span {
        Span { start: slot + offset_of!(Self, scratch) as u64, length: SCRATCH_SIZE as u64 }
    }

    pub fn spare_at(slot: Addr) -> Addr {
        slot + offset_of!(Self, spare) as u64
    }

    /// Publishes the events before `head` and begins `phase`, as one step to [`Self::progress`].
    #[inline]
    pub(super) fn commit(&self, log: &Log, head: Head, phase: Phase) {
        let in_order = |step: &dyn Fn()| {
            step();
            compiler_fence(SeqCst);
        };
        in_order(&|| self.next_phase.store(phase as u32, Relaxed));
        in_order(&|| self.next_head.store(head.0, Relaxed));
        in_order(&|| log.publish(head));
        in_order(&|| self.phase.store(phase as u32, Relaxed));
        in_order(&|| self.next_head.store(0, Relaxed));
    }

    /// Ends the transaction of a thread that is stopped in `rrpage`, and says how far it had got.
    /// A thread in mid-commit holds the baton, so nobody else has moved the head.
    pub fn progress(&self, log: &Log) -> Phase {
        let next_head = self.next_head.swap(0, Relaxed);
        let published = next_head != 0 && next_head == log.head().0;
        let phase = if published { &self.next_phase } else { &self.phase }.load(Relaxed);
        Phase::ALL[phase as usize % Phase::ALL.len()]
    }
}
