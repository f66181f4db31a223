//! A transfer to or from one buffer, whichever kind of ring it goes through.

use trace_format::syscalls::Memory;
use trace_format::syscalls::uring::Transfer;
use trace_format::{Addr, Bytes, Completion, Event, MAX_PAYLOAD, Span, digest_wide};

use super::board::Board;
use super::entry::ProgramMemory;
use super::log::Draft;
use crate::layout::RESERVED;

/// The address that the kernel gets for the buffer.
pub(super) fn redirect(board: &Board, transfer: Transfer, buffer: Span) -> Option<Addr> {
    let is_own = buffer.start.page_down() != Addr::NULL && !buffer.overlaps(RESERVED);
    (is_own && buffer.length <= MAX_PAYLOAD as u64).then_some(())?;
    if transfer.fills_memory() {
        board.window(buffer.start).get().place_of(buffer)
    } else {
        Some(buffer.start)
    }
}

/// Delivers and logs what it has done. `args` are those of its syscall.
pub(super) fn complete(
    board: &Board,
    draft: &mut Draft,
    transfer: Transfer,
    [descriptor, start, room, last]: [u64; 4],
    result: i64,
) -> Option<()> {
    let length = room.min(result.max(0) as u64);
    let data = Span { start: Addr(start), length };
    if length != 0 && transfer.fills_memory() {
        let place = board.window(data.start).get().place_of(data)?;
        ProgramMemory.copy(data.start, place, length).ok()?;
        draft.push_write(data.start, ProgramMemory::bytes(data));
    } else if length != 0 {
        draft.push_input(data.start, length as u32, digest_wide(ProgramMemory::bytes(data)));
    }
    let (number, args) = (transfer as u32, [descriptor, start, length, last]);
    draft.push(&Event::Completion(Completion { number, args, result, name: Bytes(&[]) }));
    Some(())
}
