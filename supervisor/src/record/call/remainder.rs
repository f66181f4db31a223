//! Finishes a transfer that only tracing has cut short.
//!
//! A call that has moved some of its data returns its count when its thread is woken. Natively only a
//! signal with a handler does that. So the thread is sent through its `syscall` instruction again, for
//! one [piece](super::pieces) after another, and the program sees their sum.

use std::io;

use trace_format::Registers;

use super::made::{Call, UNMOVED};
use super::pieces::next_piece;
use super::restart::RESTART_CODES;
use crate::tracee::Task;

/// A transfer of which a piece is on its way into the kernel, or in it.
#[derive(Clone)]
pub struct Remainder {
    /// The registers with which the call would return now.
    returning: Registers,
    /// Those with which the piece is made.
    piece: Registers,
    /// The piece's result if nothing cuts it short.
    whole: u64,
}

impl Remainder {
    /// For a call that the kernel has left with `registers`. If it is a transfer with more to do, gives
    /// the registers with which the thread makes the next piece.
    pub fn of(
        task: Task,
        call: &Call,
        registers: &Registers,
    ) -> io::Result<Option<(Self, Registers)>> {
        if registers.rax as i64 <= 0 || call.i386_number.is_some() {
            return Ok(None);
        }
        let Some(next) = next_piece(task, call, registers.rax)? else { return Ok(None) };
        let mut piece =
            Registers { rip: registers.rip - 2, rax: next.number.into(), ..registers.normalized() };
        piece.set_syscall_args(next.args);
        let returning = Registers { orig_rax: UNMOVED, ..*registers };
        Ok(Some((Self { returning, piece, whole: next.whole }, piece)))
    }

    /// The registers with which the thread enters the kernel for this piece.
    pub fn entering(&self) -> Registers {
        Registers { rip: self.returning.rip, orig_rax: self.piece.rax, ..self.piece }
    }

    /// The registers with which the call returns if this piece is never begun.
    pub fn without_piece(&self) -> Registers {
        self.returning
    }

    /// The same, once the kernel has left this piece with the registers `piece`.
    pub fn with_piece(&self, piece: &Registers) -> Registers {
        Registers { rax: self.returning.rax + (piece.rax as i64).max(0) as u64, ..self.returning }
    }

    /// Whether the piece was moved whole or not begun, so that nothing stands in the next one's way.
    pub fn is_unhindered(&self, piece: &Registers) -> bool {
        piece.rax == self.whole || RESTART_CODES.contains(&(piece.rax as i64))
    }
}
