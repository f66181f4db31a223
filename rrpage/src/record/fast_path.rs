//! One syscall, recorded without the supervisor.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use linux_raw_sys::errno::{EFAULT, EINTR, ENOMEM};
use linux_raw_sys::general::{
    __NR_rt_sigpending, POLLIN, POLLOUT, SIG_BLOCK, SIG_SETMASK, SIG_UNBLOCK,
};
use trace_format::syscalls::{
    self, Args, DescriptorCall, Handler, Memory, MemoryCall, SignalCall, Syscall, Wait,
};
use trace_format::{
    Addr, Call, Event, MAX_PAYLOAD, Span, Stream, digest_bytes, digest_wide, digest_words,
};

use super::admit::{Admitted, admit, opens_shown_cores};
use super::clock::Clock;
use super::entry::{ProgramMemory, kernel};
use super::log::Draft;
use super::{
    Arena, GroupSlot, Log, Phase, ThreadSlot, aio, kernel_advice, memory_change, move_events,
    rings, turns,
};
use crate::gate::ring_doorbell;
use crate::layout::RESERVED;

/// One wake-up in this many is followed by a yield. A thread that otherwise lets go of the baton
/// only while it holds a lock would starve that lock's waiter.
const WAKES_PER_YIELD: u32 = 8;

/// Returns false if the call is to take the slow path.
#[inline(always)]
pub(super) fn record_call(arena: &Arena, thread: &ThreadSlot, number: u32) -> bool {
    let args = thread.saved.lend(|saved| saved.syscall_args());
    let row = syscalls::describe(number, &args);
    let data = || {
        let [a, b, c, d, e, f] = args;
        [thread.saved.lend(|saved| saved.rip), a, b, c, d, e, f]
    };
    let allowed = &thread.allowed;
    if allowed.needs_verdict(number) && !allowed.is_cached(number, data()) {
        return false;
    }
    if thread.holds_tick.load(Relaxed) && may_meet_mask(number, row, &args)
        || opens_shown_cores(arena, number, &args)
    {
        return false;
    }
    let enters_ring = matches!(row.handler(), Handler::EnterRing);
    let is_aio = matches!(row.handler(), Handler::SubmitAio);
    if (enters_ring || is_aio || row.wait(&args) != Wait::Never && arena.board().is_some())
        && rings::prepare(arena, thread, enters_ring).is_none()
    {
        return false;
    }
    let output = match admit(arena, thread, row.handler(), &args) {
        None => return false,
        Some(Admitted::Ordinary) => None,
        Some(Admitted::Output(stream)) => Some(stream),
    };
    let clock = Clock::for_call(arena, thread, number);
    let call = FastCall { arena, thread, row, args, wait: row.wait(&args), output, clock };
    let made = thread.saved.lend(|saved| Call::new(number, row.arity(), saved));
    let entered = match is_aio {
        true => aio::stage(arena, thread, &args).filter(|_| call.enter(&made).is_some()),
        false => call.enter(&made),
    };
    let result = match entered {
        Some(kernel_args) => call.run(number, kernel_args),
        None => 0,
    };
    if is_aio && let Some(board) = arena.board() {
        board.withdraw(thread, result);
    }
    if entered.is_some() && (thread.needs_help.load(Relaxed) || call.complete(result).is_none()) {
        thread.needs_help.store(true, SeqCst);
        ring_doorbell();
    }
    if let Some(stream) = output {
        arena.output_lock(stream).unlock(thread);
    }
    entered.is_some()
}

/// Logs a digest of memory that the call hands to the kernel.
#[inline(always)]
fn push_input(draft: &mut Draft, span: Span) {
    // A call may ignore a pointer, which can then lead anywhere.
    if span.overlaps(RESERVED) {
        return;
    }
    let mut address = span.start;
    for bytes in ProgramMemory::bytes(span).chunks(MAX_PAYLOAD) {
        draft.push_input(address, bytes.len() as u32, digest_wide(bytes));
        address = address + bytes.len() as u64;
    }
}

/// Whether a call shows or changes the signal mask, or is a wait that a signal should end at once.
#[inline(always)]
fn may_meet_mask(number: u32, row: &Syscall, args: &Args) -> bool {
    matches!(row.handler(), Handler::Signal(_))
        || number == __NR_rt_sigpending
        || row.wait(args) == Wait::Always
}

/// Starts with the time, if that has moved on.
#[inline(always)]
pub(super) fn begin_draft<'log>(arena: &Arena, thread: &ThreadSlot, log: &'log Log) -> Draft<'log> {
    let notify = move || arena.notices.post(thread.index());
    let mut draft = log.draft(thread.id(), &arena.group_of(thread).segment, notify);
    let now = arena.clock.load(Relaxed);
    if now > thread.logged_time.load(Relaxed) {
        thread.logged_time.store(now, Relaxed);
        draft.push(&Event::Clock(now));
    }
    draft
}

struct FastCall<'a> {
    arena: &'a Arena,
    thread: &'a ThreadSlot,
    row: &'static Syscall,
    args: Args,
    wait: Wait,
    output: Option<Stream>,
    clock: Option<Clock>,
}

impl FastCall<'_> {
    /// Not to be kept across a time without the baton, when groups can merge.
    #[inline]
    fn group(&self) -> &GroupSlot {
        self.arena.group_of(self.thread)
    }

    /// Logs `Enter`, and returns the arguments for the kernel.
    #[inline(always)]
    fn enter(&self, call: &Call) -> Option<Args> {
        let (thread, group) = (self.thread, self.group());
        let others_may_run = self.wait != Wait::Never
            && (group.members.load(Relaxed) > 1 || self.arena.space().maps_shared.load(Relaxed));
        let scratch = (others_may_run || self.clock.is_some())
            .then(|| ThreadSlot::scratch_at(thread.address()));
        let prepared = thread.plan.lend(
            #[inline(always)]
            |plan| syscalls::prepare(self.row, &self.args, scratch, &mut ProgramMemory, plan),
        );
        let mut kernel_args = prepared.ok()?;
        if matches!(self.row.handler(), Handler::Memory(MemoryCall::Madvise)) {
            kernel_args[2] = kernel_advice(kernel_args[2]);
        }

        if self.row.timeout(&self.args).is_some() {
            thread.wait_began.store(kernel::now(), Relaxed);
        }

        let log = &self.arena.space().log;
        let mut draft = begin_draft(self.arena, thread, log);
        draft.push_enter(call);
        let mut input = |span| push_input(&mut draft, span);
        syscalls::inputs(self.row, &self.args, &mut ProgramMemory, &mut input).ok()?;
        thread.commit(log, draft.head()?, Phase::Entered);
        Some(kernel_args)
    }

    /// Makes the call, and returns with the baton held.
    #[inline(always)]
    fn run(&self, number: u32, kernel_args: Args) -> i64 {
        let (thread, group) = (self.thread, self.group());
        let baton = &group.baton;
        if self.wait == Wait::Never {
            turns::pass_if_overdue(self.arena, thread);
            let reading = self.clock.and_then(|it| it.answer(thread, number, &kernel_args));
            return reading.unwrap_or_else(|| self.run_holding(number, kernel_args));
        }

        self.invalidate_closed_descriptor();
        thread.signals_before.store(self.arena.space().signals_taken.load(Relaxed), Relaxed);
        // With nobody waiting, a free baton spares a thread that wakes up any wait at all. A writer
        // of output keeps it, since that thread would only queue for the output lock.
        // Keeping it is also the cheaper move, and costs a newcomer to the group only one short wait.
        let keeps_baton = group.members.load(Relaxed) == 1
            || ((baton.has_waiters() || self.output.is_some())
                && !baton.overdue.load(Relaxed)
                && !self.would_wait());
        if keeps_baton {
            baton.make_revocable(thread.index());
        } else {
            if baton.overdue.load(Relaxed) {
                thread.was_preempted.store(true, Relaxed);
            }
            turns::release(self.arena, thread);
        }
        let result = kernel::program_call(thread, number, kernel_args);
        if matches!(self.row.handler(), Handler::Wake) {
            // It may have been preempted with a lock, for which another has spent its whole turn waiting.
            let is_owed = thread.take_preemption();
            if is_owed || result > 0 && self.feels_like_yielding() {
                turns::give_way(self.arena, thread, is_owed);
            }
        }
        if !(keeps_baton && self.group().baton.try_keep(thread.index())) {
            turns::acquire(self.arena, thread);
        }
        self.invalidate_closed_descriptor();
        result
    }

    /// Makes a call that cannot block, and keeps up the supervisor's picture of what it changes.
    #[inline(always)]
    fn run_holding(&self, number: u32, kernel_args: Args) -> i64 {
        let (thread, space) = (self.thread, self.arena.space());
        thread.break_before_call.store(space.program_break.load(Relaxed), Relaxed);
        // The call may overwrite the new mask with the old one.
        let mask = self.mask_afterwards();
        self.invalidate_closed_descriptor();
        let result = kernel::program_call(thread, number, kernel_args);
        if matches!(self.row.handler(), Handler::Memory(MemoryCall::Brk)) {
            space.program_break.store(result as u64, Relaxed);
        }
        if let (Some(mask), 0) = (mask, result) {
            thread.signal_mask.store(mask, Relaxed);
        }
        result
    }

    /// Logs the call's effects and `Return`, or gives `None` if the supervisor must.
    #[inline(always)]
    fn complete(&self, result: i64) -> Option<()> {
        if result == -i64::from(EFAULT) {
            // Only the supervisor can find out which part of a bad buffer was written.
            return None;
        }
        if result == -i64::from(EINTR) || self.may_have_been_cut_short(result) {
            // No signal has stopped this thread, so another took it. The supervisor resumes the wait.
            return None;
        }
        let handler = self.row.handler();
        let may_be_partial =
            matches!(handler, Handler::Memory(MemoryCall::Mprotect | MemoryCall::Mmap))
                || matches!(handler, Handler::Memory(MemoryCall::Madvise))
                    && result != -i64::from(ENOMEM);
        if result < 0 && may_be_partial {
            return None;
        }
        let (thread, log) = (self.thread, &self.arena.space().log);
        let mut draft = begin_draft(self.arena, thread, log);
        let mut written = |span: Span| {
            let mut address = span.start;
            for bytes in ProgramMemory::bytes(span).chunks(MAX_PAYLOAD) {
                draft.push_write(address, bytes);
                address = address + bytes.len() as u64;
            }
        };
        let finished = thread.plan.lend(
            #[inline(always)]
            |plan| {
                syscalls::finish(
                    self.row,
                    &self.args,
                    plan,
                    result,
                    &mut ProgramMemory,
                    &mut written,
                )
            },
        );
        finished.ok()?;
        if let Some(stream) = self.output {
            let mut sent = |span: Span| {
                let digest = digest_bytes(ProgramMemory::bytes(span));
                draft.push(&Event::Output {
                    stream,
                    address: span.start,
                    length: span.length,
                    digest,
                });
            };
            syscalls::sent(self.row, &self.args, result, &mut ProgramMemory, &mut sent).ok()?;
        } else {
            let mut sent = |span| push_input(&mut draft, span);
            syscalls::sent(self.row, &self.args, result, &mut ProgramMemory, &mut sent).ok()?;
        }
        let break_before = Addr(thread.break_before_call.load(Relaxed));
        if let Handler::Memory(call) = handler
            && let Some(change) = memory_change(call, &self.args, result, break_before)
        {
            draft.push(&change);
        }
        if matches!(handler, Handler::Memory(MemoryCall::Mremap)) && result >= 0 {
            let [from, length, new_length, ..] = self.args;
            let (from, to) =
                (Span::pages(Addr(from), length), Span::pages(Addr(result as u64), new_length));
            move_events(from, to, false).for_each(|event| draft.push(&event));
        }
        draft.push_return(result);
        let board = self.arena.board();
        if let Some(board) = board {
            draft = rings::publish(board, draft)?;
        }
        thread.commit(log, draft.head()?, Phase::Done);
        board.into_iter().for_each(rings::settle);
        thread.count_fast_call();
        Some(())
    }

    #[inline(always)]
    fn may_have_been_cut_short(&self, result: i64) -> bool {
        matches!(self.wait, Wait::UntilReadable | Wait::UntilWritable)
            && result > 0
            && self.group().members.load(Relaxed) > 1
            && syscalls::is_short(self.row, &self.args, result as u64, &mut ProgramMemory)
            && kernel::blocks(self.args[0] as u32)
    }

    #[inline(always)]
    fn would_wait(&self) -> bool {
        let fd = self.args[0] as u32;
        match self.wait {
            Wait::Never | Wait::Rarely => false,
            Wait::Always => true,
            // Not worth a syscall to find out while nobody is waiting.
            _ if !self.group().baton.has_waiters() => false,
            Wait::UntilReadable => kernel::would_block(fd, POLLIN),
            Wait::UntilWritable => kernel::would_block(fd, POLLOUT),
        }
    }

    /// Irregular, so that it falls into step with no loop in the program.
    #[inline(always)]
    fn feels_like_yielding(&self) -> bool {
        digest_words(&[self.thread.fast_calls.load(Relaxed)]).is_multiple_of(WAKES_PER_YIELD)
    }

    #[inline(always)]
    fn invalidate_closed_descriptor(&self) {
        let Handler::Descriptor(call) = self.row.handler() else { return };
        let fd = match call {
            DescriptorCall::Close => self.args[0],
            DescriptorCall::DuplicateOnto => self.args[1],
            DescriptorCall::Duplicate | DescriptorCall::CloseRange | DescriptorCall::Unshare => {
                return;
            }
        };
        self.arena.descriptors_of(self.thread).invalidate(fd as u32);
    }

    #[inline(always)]
    fn mask_afterwards(&self) -> Option<u64> {
        if !matches!(self.row.handler(), Handler::Signal(SignalCall::Sigprocmask))
            || self.args[1] == 0
        {
            return None;
        }
        let mut set = [0; 8];
        ProgramMemory.read(Addr(self.args[1]), &mut set).ok()?;
        let (old, set) = (self.thread.signal_mask.load(Relaxed), u64::from_ne_bytes(set));
        match self.args[0] as u32 {
            SIG_BLOCK => Some(old | set),
            SIG_UNBLOCK => Some(old & !set),
            SIG_SETMASK => Some(set),
            _ => None,
        }
    }
}
