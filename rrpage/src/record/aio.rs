//! Native AIO: plain reads and writes, and the calls for events that need not wait.
//! Whatever gives `None` here is left to the supervisor, which can go on from any step.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicU32, compiler_fence};

use linux_raw_sys::general::{__NR_io_getevents, __NR_io_submit};
use trace_format::syscalls::aio::*;
use trace_format::syscalls::{Args, Memory};
use trace_format::{Addr, Call, Span};
use zerocopy::{FromZeros, IntoBytes};

use super::board::{Board, BoardContext, MOST_STAGED};
use super::entry::ProgramMemory;
use super::fast_path::begin_draft;
use super::log::Draft;
use super::{Arena, Class, Phase, ThreadSlot, rings, transfers, turns};
use crate::gate::ring_doorbell;
use crate::layout::{RESERVED, WINDOWS};

/// The kernel's ring of events, or its shadow.
#[derive(Clone, Copy)]
struct Ring {
    start: Addr,
    size: u32,
}

impl Ring {
    fn word(self, offset: u32) -> &'static AtomicU32 {
        ProgramMemory::word(self.start + offset.into())
    }

    fn head(self) -> u32 {
        self.word(HEAD).load(Acquire) % self.size
    }

    fn count(self) -> u32 {
        (self.word(TAIL).load(Acquire) % self.size + self.size - self.head()) % self.size
    }

    fn event(self, index: u32) -> Addr {
        self.start + u64::from(EVENTS + index % self.size * EVENT_SIZE)
    }

    fn set(self, offset: u32, index: u32, draft: &mut Draft) {
        self.word(offset).store(index % self.size, Release);
        draft.push_write(self.start + offset.into(), (index % self.size).as_bytes());
    }
}

impl BoardContext {
    fn rings(&self) -> [Ring; 2] {
        let size = self.size.load(Relaxed).max(1);
        [&self.shadow, &self.real].map(|it| Ring { start: Addr(it.load(Relaxed)), size })
    }

    /// How many events can cross over now.
    fn crossing(&self) -> u32 {
        let [shadow, real] = self.rings();
        if self.may_publish.load(Relaxed) {
            real.count().min(shadow.size - 1 - shadow.count())
        } else {
            0
        }
    }
}

fn contexts(board: &Board) -> impl Iterator<Item = &BoardContext> {
    board.contexts.iter().take(board.context_count.load(Relaxed) as usize)
}

fn find(board: &Board, id: u64) -> Option<&BoardContext> {
    contexts(board).find(|it| it.shadow.load(Relaxed) == id)
}

/// Puts the requests of an `io_submit` on the board, and gives the arguments for the kernel.
/// [`Board::withdraw`] follows, whatever comes of it.
#[inline(never)]
pub(super) fn stage(arena: &Arena, thread: &ThreadSlot, args: &Args) -> Option<Args> {
    let (board, [id, count, array, ..]) = (arena.board()?, *args);
    let (context, given) = (find(board, id)?, ThreadSlot::scratch_at(thread.address()).start);
    ((1..=MOST_STAGED).contains(&count) && !thread.allowed.needs_verdict(__NR_io_submit))
        .then_some(())?;
    let first = board.aio_count.load(Relaxed);
    board.aio_count.store(first.wrapping_add(count), Relaxed);
    thread.staged[0].store(first, Relaxed);
    for position in 0..count {
        let (tag, place, flight) = board.aio_flight_for(first.wrapping_add(position));
        let (mut object, mut iocb) = (0u64, Iocb::new_zeroed());
        ProgramMemory.read(Addr(array) + 8 * position, object.as_mut_bytes()).ok()?;
        ProgramMemory.read(Addr(object), iocb.as_mut_bytes()).ok()?;
        // The kernel would write the key.
        let is_plain = matches!(iocb.opcode, PREAD | PWRITE) && iocb.key == 0;
        (is_plain && flight.context.load(Relaxed) == 0).then_some(())?;
        flight.iocb.set(iocb);
        flight.object.store(object, Relaxed);
        let buffer = Span { start: Addr(iocb.buffer[0]), length: iocb.buffer[1] };
        (iocb.data, iocb.buffer[0]) = (tag, transfers::redirect(board, iocb.transfer(), buffer)?.0);
        flight.given.set(iocb);
        thread.staged[1].store(position + 1, Release);
        // The supervisor watches a file and then looks for writes under way. This is the other half.
        flight.context.store(id, SeqCst);
        (iocb.opcode == PREAD || arena.descriptors_of(thread).class(iocb.fd) == Class::Plain)
            .then_some(())?;
        ProgramMemory.write(given + 8 * position, place.0.as_bytes()).ok()?;
    }
    Some([context.real.load(Relaxed), count, given.0, 0, 0, 0])
}

/// Records an `io_getevents` for which there are enough events, or returns false.
#[inline(never)]
pub(super) fn get_events(arena: &Arena, thread: &ThreadSlot) -> bool {
    let Some(board) = arena.board() else { return false };
    let args = thread.saved.lend(|saved| saved.syscall_args());
    let log = &arena.space().log;
    let entered = || {
        (!thread.allowed.needs_verdict(__NR_io_getevents)).then_some(())?;
        rings::prepare(arena, thread, false).and_then(|()| ready(board, &args))?;
        let mut draft = begin_draft(arena, thread, log);
        draft.push_enter(&thread.saved.lend(|saved| Call::new(__NR_io_getevents, 5, saved)));
        draft.head()
    };
    let Some(head) = entered() else { return false };
    thread.commit(log, head, Phase::Entered);
    turns::pass_if_overdue(arena, thread);
    // The supervisor has the thread make the call again.
    if thread.needs_help.load(Relaxed) || reap(arena, board, thread, &args).is_none() {
        thread.needs_help.store(true, SeqCst);
        ring_doorbell();
    }
    true
}

/// The shadow, and how many events a call with these arguments gets from it without waiting.
fn ready(board: &Board, &[id, least, most, room, timeout, _]: &Args) -> Option<(Ring, u32)> {
    let context = find(board, id).filter(|it| it.may_publish.load(Relaxed))?;
    let [shadow, _] = context.rings();
    let count = most.min((shadow.count() + context.crossing()).into());
    if timeout != 0 {
        ProgramMemory.read(Addr(timeout), &mut [0; 16]).ok()?;
    }
    let room = Span { start: Addr(room), length: count * u64::from(EVENT_SIZE) };
    (most as i64 >= 0 && least <= count && !room.overlaps(RESERVED))
        .then_some((shadow, count as u32))
}

fn reap(arena: &Arena, board: &Board, thread: &ThreadSlot, args: &Args) -> Option<()> {
    let ((shadow, count), log) = (ready(board, args)?, &arena.space().log);
    let published = rings::publish(board, begin_draft(arena, thread, log))?;
    thread.commit(log, published.head()?, Phase::Entered);
    rings::settle(board);

    let (mut draft, head, room) = (begin_draft(arena, thread, log), shadow.head(), Addr(args[3]));
    thread.head_before.store(shadow.word(HEAD).load(Relaxed), Relaxed);
    thread.result.store(count.into(), Relaxed);
    thread.is_reaping.store(true, SeqCst);
    for later in 0..count {
        let place = room + u64::from(later * EVENT_SIZE);
        ProgramMemory.copy(place, shadow.event(head + later), EVENT_SIZE.into()).ok()?;
    }
    if count != 0 {
        draft.push_write(
            room,
            ProgramMemory::bytes(Span { start: room, length: (count * EVENT_SIZE).into() }),
        );
        shadow.set(HEAD, head + count, &mut draft);
    }
    draft.push_return(count.into());
    thread.commit(log, draft.head()?, Phase::Done);
    thread.is_reaping.store(false, Release);
    thread.count_fast_call();
    Some(())
}

pub(super) fn publish(board: &Board, draft: &mut Draft) -> Option<()> {
    for (context, count) in contexts(board).map(|it| (it, it.crossing())).filter(|it| it.1 != 0) {
        let [shadow, real] = context.rings();
        let (head, tail) = (real.head(), shadow.word(TAIL).load(Relaxed) % shadow.size);
        context.settled_head.store(head, Relaxed);
        context.settled_tail.store(tail, Relaxed);
        context.next_head.store((head + count) % real.size, Relaxed);
        context.is_unsettled.store(true, SeqCst);
        for later in 0..count {
            let mut event = IoEvent::new_zeroed();
            ProgramMemory.read(real.event(head + later), event.as_mut_bytes()).ok()?;
            // Such a request is the supervisor's.
            (!WINDOWS.contains(Addr(event.object))).then_some(())?;
            if let Some(flight) = board.aio_flight_at(event.object) {
                let iocb = flight.iocb.get();
                let args = [iocb.fd.into(), iocb.buffer[0], iocb.buffer[1], iocb.offset];
                transfers::complete(board, draft, iocb.transfer(), args, event.result[0])?;
                (event.data, event.object) = (iocb.data, flight.object.load(Relaxed));
                flight.free();
            }
            ProgramMemory.write(shadow.event(tail + later), event.as_bytes()).ok()?;
            draft.push_write(shadow.event(tail + later), event.as_bytes());
        }
        shadow.set(TAIL, tail + count, draft);
    }
    Some(())
}

pub(super) fn settle(board: &Board) {
    for context in contexts(board).filter(|it| it.is_unsettled.load(Relaxed)) {
        let [_, real] = context.rings();
        real.word(HEAD).store(context.next_head.load(Relaxed), Release);
        compiler_fence(SeqCst);
        context.is_unsettled.store(false, Relaxed);
    }
}
