//! Carries plain requests and their completions between a program's shadow rings and the kernel's.
//! Whatever gives `None` here is left to the supervisor, which can go on from any step.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicU32, compiler_fence};

use linux_raw_sys::net::MSG_TRUNC;
use trace_format::syscalls::Memory;
use trace_format::syscalls::uring::*;
use trace_format::{Addr, Span};
use zerocopy::{FromZeros, IntoBytes};

use super::board::{Board, BoardRing, RingPlaces, TAG};
use super::entry::ProgramMemory;
use super::log::Draft;
use super::{Arena, Class, ThreadSlot, aio, transfers};

struct Ring<'a> {
    board: &'a Board,
    shared: &'a BoardRing,
    places: RingPlaces,
    params: Params,
}

fn rings(board: &Board) -> impl Iterator<Item = Ring<'_>> {
    let used = board.rings.iter().take(board.ring_count.load(Relaxed) as usize);
    used.filter(|it| it.places.get().shadow != 0).map(|shared| Ring {
        board,
        shared,
        places: shared.places.get(),
        params: shared.params.get(),
    })
}

fn check_watches(board: &Board) -> Option<()> {
    let mut watches = board.watches.iter().take(board.watch_count.load(Relaxed) as usize);
    let are_even = watches.all(|watch| {
        let watch = watch.get();
        let [first, second] = watch.words.map(|it| ProgramMemory::word(Addr(it)).load(Acquire));
        u64::from(first ^ second) & watch.mask == 0
    });
    (are_even && !board.needs_supervisor.load(Relaxed)).then_some(())
}

/// Comes before a call that could tell whether completions wait, or that `submits`.
#[inline(never)]
pub(super) fn prepare(arena: &Arena, thread: &ThreadSlot, submits: bool) -> Option<()> {
    let board = arena.board()?;
    check_watches(board)?;
    for ring in rings(board) {
        let Params { cq_head, sq_head, sq_tail, sq_entries, .. } = ring.params;
        ring.real(cq_head).store(ring.shadow(cq_head).load(Relaxed), Release);
        if !submits {
            continue;
        }
        let tail = ring.shadow(sq_tail).load(Relaxed);
        let waiting = tail.wrapping_sub(ring.real(sq_head).load(Acquire));
        (ring.shared.may_submit.load(Relaxed) && waiting <= sq_entries).then_some(())?;
        let first = ring.real(sq_tail).load(Relaxed);
        (tail.wrapping_sub(first) <= waiting).then_some(())?;
        for later in 0..tail.wrapping_sub(first) {
            ring.submit(arena, thread, first.wrapping_add(later))?;
        }
    }
    Some(())
}

/// Comes after the `Return` of any call. [`settle`] follows once the events are in the log.
#[inline(never)]
pub(super) fn publish<'log>(board: &Board, mut draft: Draft<'log>) -> Option<Draft<'log>> {
    check_watches(board)?;
    rings(board).try_for_each(|ring| ring.publish(&mut draft))?;
    aio::publish(board, &mut draft).map(|()| draft)
}

#[inline(never)]
pub(super) fn settle(board: &Board) {
    let used = board.rings.iter().take(board.ring_count.load(Relaxed) as usize);
    used.for_each(|ring| ring.is_unsettled.store(false, Relaxed));
    aio::settle(board);
}

impl Ring<'_> {
    fn shadow(&self, offset: u32) -> &AtomicU32 {
        ProgramMemory::word(Addr(self.places.shadow) + offset.into())
    }

    fn real(&self, offset: u32) -> &AtomicU32 {
        ProgramMemory::word(Addr(self.places.real) + offset.into())
    }

    fn submit(&self, arena: &Arena, thread: &ThreadSlot, index: u32) -> Option<()> {
        let (own, entry) =
            (index & self.params.sq_entries.wrapping_sub(1), self.params.array_entry(index));
        let position = entry.map_or(own, |entry| self.shadow(entry).load(Relaxed));
        let sqe_at = |base, position| Addr(base) + u64::from(position) * size_of::<Sqe>() as u64;
        let mut sqe = Sqe::new_zeroed();
        (position < self.params.sq_entries).then_some(())?;
        ProgramMemory.read(sqe_at(self.places.shadow_sqes, position), sqe.as_mut_bytes()).ok()?;
        (!sqe.has(!(IOSQE_FIXED_FILE | IOSQE_ASYNC))).then_some(())?;
        let (tag, flight) = self.shared.flight_for(index);
        if !sqe.is_inert() {
            (flight.is_staging(index) || !flight.is_busy.load(Relaxed)).then_some(())?;
            flight.is_submitted.store(false, Relaxed);
            flight.index.store(index, Relaxed);
            flight.sqe.set(sqe);
            // The supervisor watches a file and then looks for writes under way. This is the other half.
            flight.is_busy.store(true, SeqCst);
            sqe = Sqe { user_data: tag, ..self.redirect(arena, thread, sqe)? };
        }
        ProgramMemory.write(sqe_at(self.places.real_sqes, own), sqe.as_bytes()).ok()?;
        entry.into_iter().for_each(|entry| self.real(entry).store(own, Relaxed));
        self.real(self.params.sq_tail).store(index.wrapping_add(1), Release);
        if sqe.user_data == tag {
            flight.is_submitted.store(true, Release);
        }
        Some(())
    }

    /// What the kernel gets for a transfer to or from one buffer.
    fn redirect(&self, arena: &Arena, thread: &ThreadSlot, mut sqe: Sqe) -> Option<Sqe> {
        let buffer = Span { start: Addr(sqe.addr), length: sqe.len.into() };
        let is_plain = match sqe.opcode {
            OP_READ | OP_WRITE | OP_WRITE_FIXED => true,
            OP_SEND | OP_RECV => sqe.ioprio <= RECVSEND_POLL_FIRST && sqe.op_flags & MSG_TRUNC == 0,
            OP_READ_FIXED => {
                let [start, length] = self.shared.buffers.get(usize::from(sqe.buf_index))?;
                let whole = Span { start: Addr(start.load(Relaxed)), length: length.load(Relaxed) };
                (sqe.opcode, sqe.buf_index) = (OP_READ, 0);
                whole.intersection(buffer) == Some(buffer)
            }
            _ => false,
        };
        (is_plain && sqe.attr_type_mask == 0).then_some(())?;
        let (transfer, _) = sqe.transfer()?;
        sqe.addr = transfers::redirect(self.board, transfer, buffer)?.0;
        if transfer.fills_memory() {
            return Some(sqe);
        }
        if sqe.has(IOSQE_FIXED_FILE) {
            let [device, inode] = self.shared.files.get(sqe.fd as usize)?;
            let (device, inode) = (device.load(Relaxed), inode.load(Relaxed));
            (inode != BoardRing::SPECIAL && !arena.watched.may_contain(device, inode))
                .then_some(())?;
        } else {
            (arena.descriptors_of(thread).class(sqe.fd) == Class::Plain).then_some(())?;
        }
        Some(sqe)
    }

    fn publish(&self, draft: &mut Draft) -> Option<()> {
        let Params { sq_head, sq_flags, cq_tail, cq_entries, .. } = self.params;
        let (first, tail) = (self.shadow(cq_tail).load(Relaxed), self.real(cq_tail).load(Acquire));
        let words = [
            (sq_head, self.real(sq_head).load(Acquire)),
            (sq_flags, self.params.shown_flags(self.real(sq_flags).load(Acquire))),
            (cq_tail, tail),
        ];
        let is_new = |(offset, value): &(u32, u32)| self.shadow(*offset).load(Relaxed) != *value;
        if !words.iter().any(is_new) {
            return Some(());
        }
        let count = tail.wrapping_sub(first);
        (self.shared.may_publish.load(Relaxed) && count <= cq_entries).then_some(())?;
        self.shared.settled_tail.store(first, Relaxed);
        compiler_fence(SeqCst);
        self.shared.is_unsettled.store(true, Relaxed);
        compiler_fence(SeqCst);

        let offsets = (0..count).map(|later| self.params.cqe(first.wrapping_add(later)));
        let shadow_at = |offset: u32| Addr(self.places.shadow) + offset.into();
        for offset in offsets.clone() {
            let mut cqe = Cqe::new_zeroed();
            ProgramMemory.read(Addr(self.places.real) + offset.into(), cqe.as_mut_bytes()).ok()?;
            if cqe.user_data >> 56 == TAG >> 56 {
                cqe.user_data = self.complete(&cqe, draft)?;
            }
            ProgramMemory.write(shadow_at(offset), cqe.as_bytes()).ok()?;
        }
        for offset in offsets {
            let cqe = Span { start: shadow_at(offset), length: size_of::<Cqe>() as u64 };
            draft.push_write(cqe.start, ProgramMemory::bytes(cqe));
        }
        for (offset, value) in words.into_iter().filter(is_new) {
            self.shadow(offset).store(value, Release);
            draft.push_write(shadow_at(offset), &value.to_ne_bytes());
        }
        Some(())
    }

    /// Logs what a request of the fast path's has done, and gives its `user_data`.
    fn complete(&self, cqe: &Cqe, draft: &mut Draft) -> Option<u64> {
        let flight = self.shared.flight_with(cqe.user_data)?;
        let sqe = flight.sqe.get();
        let (transfer, last_argument) = sqe.transfer()?;
        let args = [sqe.descriptor(), sqe.addr, sqe.len.into(), last_argument];
        transfers::complete(self.board, draft, transfer, args, cqe.res.into())?;
        flight.is_busy.store(false, Relaxed);
        Some(sqe.user_data)
    }
}
