//! Digests of what a call on the slow path hands to the kernel. `rrpage` logs the same for its calls.
//!
//! Most are taken as the call begins. Data is taken as it ends, when its result says how much was sent.
//! What cannot be read gets no digest, since the kernel cannot have read it either.

use std::collections::BTreeMap;
use std::io;

use rrpage::layout::RESERVED;
use trace_format::syscalls::{self, Fault, Memory};
use trace_format::{Addr, Event, Span, digest_wide};

use super::events::{Journal, read_memory};
use crate::record::call::Call;
use crate::record::model::Thread;
use crate::tracee::Task;

/// Longer than most paths, and a divisor of the page size.
const BLOCK: u64 = 512;

impl Journal {
    pub fn log_inputs(&self, thread: &Thread, call: &Call) -> io::Result<()> {
        let (mut memory, mut spans) = (ReadAhead::new(thread.task()), Vec::new());
        let _ = syscalls::inputs(call.row, &call.args, &mut memory, &mut |it| spans.push(it));
        for span in spans.into_iter().filter(|span| span.length != 0 && !span.overlaps(RESERVED)) {
            let mut bytes = vec![0; span.length as usize];
            if memory.read(span.start, &mut bytes).is_ok() {
                self.log(thread, &input(span.start, &bytes));
            }
        }
        memory.error.map_or(Ok(()), Err)
    }

    pub fn log_sent(&self, thread: &Thread, call: &Call, result: i64) -> io::Result<()> {
        self.log_sent_spans(thread, call.sent(thread.task(), result)?)
    }

    pub fn log_sent_spans(&self, thread: &Thread, mut spans: Vec<Span>) -> io::Result<()> {
        let task = thread.task();
        spans.retain(|span| !span.overlaps(RESERVED));
        if spans.is_empty() {
            return Ok(());
        }
        self.log_read(thread, spans.iter().map(|span| span.length).sum(), move |emit| {
            spans.into_iter().try_for_each(|span| {
                read_memory(task, span, |address, bytes| emit(&input(address, bytes.0)))
            })
        })
    }
}

fn input(address: Addr, bytes: &[u8]) -> Event<'static> {
    Event::Input { address, length: bytes.len() as u32, digest: digest_wide(bytes) }
}

/// Reads whole blocks and keeps them, so that a string costs one syscall rather than one for each word.
struct ReadAhead {
    task: Task,
    blocks: BTreeMap<Addr, Vec<u8>>,
    /// A failure other than a bad pointer.
    error: Option<io::Error>,
}

impl ReadAhead {
    fn new(task: Task) -> Self {
        Self { task, blocks: BTreeMap::new(), error: None }
    }

    fn rest_of_block(&mut self, at: Addr) -> Result<&[u8], Fault> {
        let start = Addr(at.0 / BLOCK * BLOCK);
        if !self.blocks.contains_key(&start) {
            let mut block = vec![0; BLOCK as usize];
            let read = self.task.read_some(start, &mut block);
            if read.map_err(|error| self.error = Some(error)) != Ok(block.len()) {
                return Err(Fault);
            }
            self.blocks.insert(start, block);
        }
        Ok(&self.blocks[&start][(at - start) as usize..])
    }
}

impl Memory for ReadAhead {
    fn read(&mut self, at: Addr, into: &mut [u8]) -> Result<(), Fault> {
        let mut done = 0;
        while done < into.len() {
            let rest = self.rest_of_block(at + done as u64)?;
            let length = rest.len().min(into.len() - done);
            into[done..][..length].copy_from_slice(&rest[..length]);
            done += length;
        }
        Ok(())
    }

    fn write(&mut self, _: Addr, _: &[u8]) -> Result<(), Fault> {
        Err(Fault)
    }

    fn copy(&mut self, _: Addr, _: Addr, _: u64) -> Result<(), Fault> {
        Err(Fault)
    }
}
