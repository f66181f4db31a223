//! Finishes a blocking write that only tracing has cut short.
//!
//! A write that has made progress returns its count when its thread is woken. Natively only a signal
//! with a handler does that. So the thread is sent through its `syscall` instruction again, for one
//! piece after another, and the program sees their sum.

use std::os::unix::fs::FileTypeExt;
use std::{fs, io};

use linux_raw_sys::general::{__NR_sendto, __NR_write, O_NONBLOCK};
use linux_raw_sys::net::MSG_NOSIGNAL;
use trace_format::syscalls::{Param, Wait};
use trace_format::{Registers, Span};

use super::made::{Call, UNMOVED};
use super::restart::RESTART_CODES;
use crate::procfs::{FdInfo, ProcDir};
use crate::record::failure::refusable;
use crate::record::files;
use crate::tracee::Task;

/// The kernel writes no more than this in one call.
const LONGEST_WRITE: i64 = 0x7fff_f000;

/// A write of which a piece is on its way into the kernel, or in it.
#[derive(Clone)]
pub struct Remainder {
    /// The registers with which the write would return now.
    returning: Registers,
    /// Those with which the piece is made.
    piece: Registers,
}

impl Remainder {
    /// For a call that the kernel has left with `registers`. If it is a write with bytes to go, gives
    /// the registers with which the thread writes the next piece.
    pub fn of(
        task: Task,
        call: &Call,
        registers: &Registers,
    ) -> io::Result<Option<(Self, Registers)>> {
        let Some(rest) = unwritten(task, call, registers.rax as i64)? else { return Ok(None) };
        let fd = call.args[0] as u32;
        // Another thread may have closed the descriptor.
        let (Ok(FdInfo { flags, .. }), Ok(status)) =
            (refusable(ProcDir::from(task).fd_info(fd))?, fs::metadata(files::link(task, fd)))
        else {
            return Ok(None);
        };
        if flags & O_NONBLOCK != 0 || status.is_file() {
            return Ok(None);
        }
        // A socket that has taken some bytes raises no signal when it takes no more.
        let number = if status.file_type().is_socket() { __NR_sendto } else { __NR_write };
        let mut piece =
            Registers { rip: registers.rip - 2, rax: number.into(), ..registers.normalized() };
        piece.set_syscall_args([fd.into(), rest.start.0, rest.length, MSG_NOSIGNAL.into(), 0, 0]);
        Ok(Some((Self { returning: Registers { orig_rax: UNMOVED, ..*registers }, piece }, piece)))
    }

    /// The registers with which the thread enters the kernel for this piece.
    pub fn entering(&self) -> Registers {
        Registers { rip: self.returning.rip, orig_rax: self.piece.rax, ..self.piece }
    }

    /// The registers with which the write returns if this piece is never begun.
    pub fn without_piece(&self) -> Registers {
        self.returning
    }

    /// The same, once the kernel has left this piece with the registers `piece`.
    pub fn with_piece(&self, piece: &Registers) -> Registers {
        Registers { rax: self.returning.rax + (piece.rax as i64).max(0) as u64, ..self.returning }
    }

    /// Whether a piece was written whole or not begun, so that nothing stands in the next one's way.
    pub fn is_unhindered(piece: &Registers) -> bool {
        piece.rax == piece.rdx || RESTART_CODES.contains(&(piece.rax as i64))
    }
}

/// The first stretch of a write's memory that lies beyond the `result` bytes that it has written.
fn unwritten(task: Task, call: &Call, result: i64) -> io::Result<Option<Span>> {
    if call.wait != Wait::UntilWritable || result <= 0 {
        return Ok(None);
    }
    let whole = match call.row.params().get(1) {
        Some(Param::Sent) => (call.args[2] as i64).min(LONGEST_WRITE),
        _ => LONGEST_WRITE,
    };
    let mut to_skip = result as u64;
    for piece in call.sent(task, whole)? {
        if piece.length > to_skip {
            return Ok(Some(Span::between(piece.start + to_skip, piece.end())));
        }
        to_skip -= piece.length;
    }
    Ok(None)
}
