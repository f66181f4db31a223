//! The supervisor's side of the tap, which copies all that a program writes or reads.
//!
//! `rrpage::replay::tap` says which bytes those are. The player copies them within a batch, so a tap
//! costs no stop. Only for a `Return` that is played alone does the supervisor copy them itself.

use std::cell::RefCell;

use anyhow::Result;
use rrpage::replay::TAPPED;
use rrpage::replay::tap::{self, Direction, Piece, Record, Visitor};
use trace_format::{Addr, Completion, Registers, Span};
use zerocopy::{FromBytes, IntoBytes, TryFromBytes};

use crate::tracee::Task;

/// The most that the kernel transfers in one call.
const MAX_TRANSFER: u64 = 0x7fff_f000;

pub struct Tap {
    pub direction: Direction,
    blocks: RefCell<Vec<Tapped>>,
}

/// What was copied during a run of events of one process.
pub struct Tapped {
    /// The index of the first of those events.
    pub(super) index: u64,
    pub(super) records: Vec<u8>,
}

impl Tap {
    pub fn new(direction: Direction) -> Self {
        Self { direction, blocks: RefCell::default() }
    }

    /// Fetches the `length` bytes that the player has copied in the batch that started at `index`.
    pub fn after_batch(&self, task: Task, index: u64, length: u64) -> Result<()> {
        if length > 0 {
            let mut records = vec![0; length.min(TAPPED.length) as usize];
            task.read(TAPPED.start, &mut records)?;
            self.blocks.borrow_mut().push(Tapped { index, records });
        }
        Ok(())
    }

    /// Is called before the `Return` at `index` is played alone.
    pub fn before_return(&self, task: Task, index: u64, registers: &Registers, result: i64) {
        self.copy(task, index, &|copier| tap::visit(self.direction, registers, result, copier));
    }

    pub fn before_completion(&self, task: Task, index: u64, completion: &Completion) {
        self.copy(task, index, &|copier| tap::visit_completion(self.direction, completion, copier));
    }

    fn copy(&self, task: Task, index: u64, visit: &dyn Fn(&mut Copier) -> Option<()>) {
        let mut copier = Copier { task, records: Vec::new() };
        // A call can succeed on memory that is not there, as a write to `/dev/null` does.
        let _ = visit(&mut copier);
        if !copier.records.is_empty() {
            self.blocks.borrow_mut().push(Tapped { index, records: copier.records });
        }
    }

    pub fn take(&self) -> Vec<Tapped> {
        self.blocks.take()
    }
}

impl Tapped {
    /// Each piece, with the index of its `Return`.
    pub fn pieces(&self) -> impl Iterator<Item = (u64, Piece, &[u8])> {
        let mut rest = &self.records[..];
        std::iter::from_fn(move || {
            let (record, after) = Record::try_read_from_prefix(rest).ok()?;
            let bytes;
            (bytes, rest) = after.split_at_checked(record.length as usize)?;
            Some((self.index + u64::from(record.event), record.piece, bytes))
        })
    }
}

struct Copier {
    task: Task,
    records: Vec<u8>,
}

impl Visitor for Copier {
    fn load<T: FromBytes + IntoBytes>(&mut self, at: Addr) -> Option<T> {
        self.task.read_value(at).ok()
    }

    fn copy(&mut self, piece: Piece, Span { start, length }: Span) -> Option<()> {
        let room = MAX_TRANSFER.saturating_sub(self.records.len() as u64);
        let mut bytes = vec![0; length.min(room) as usize];
        self.task.read(start, &mut bytes).ok()?;
        self.records.extend(Record { piece, event: 0, length: bytes.len() as u64 }.as_bytes());
        self.records.extend(bytes);
        Some(())
    }
}
