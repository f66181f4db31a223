//! A tracee's memory, as the syscall table's marshalling needs it.

use std::io;

use linux_raw_sys::general::PROT_WRITE;
use trace_format::syscalls::{Fault, Memory};
use trace_format::{Addr, MAX_PAYLOAD, Span};

use crate::procfs::maps;
use crate::record::failure::refusable;
use crate::sys::ptrace;
use crate::tracee::{self, Task};

/// Access with the program's own rights.
pub struct TaskMemory {
    task: Task,
    /// Every span that a write was tried on.
    written: Vec<Span>,
    /// Marshalling knows only bad pointers, so any other error is kept for [`Self::finish`].
    error: Option<io::Error>,
}

impl TaskMemory {
    pub fn new(task: Task) -> Self {
        Self { task, written: Vec::new(), error: None }
    }

    /// Returns the spans that writes were tried on, unless a fault was really a failure of ours.
    pub fn finish(self) -> io::Result<Vec<Span>> {
        self.error.map_or(Ok(self.written), Err)
    }

    /// The program's own access would make its stack grow. Ours does so only through `/proc`.
    fn access(
        &mut self,
        at: Addr,
        mut work: impl FnMut(Task) -> io::Result<()>,
    ) -> Result<(), Fault> {
        let outcome = refusable(work(self.task)).and_then(|first| match first {
            Ok(()) => Ok(first),
            Err(_) => {
                refusable(tracee::Memory::open(self.task).map(|it| it.peek(at, &mut [0])))?.ok();
                refusable(work(self.task))
            }
        });
        let refused = outcome.map_err(|error| self.error = Some(error));
        refused.ok().and_then(Result::ok).ok_or(Fault)
    }
}

impl Memory for TaskMemory {
    fn read(&mut self, at: Addr, into: &mut [u8]) -> Result<(), Fault> {
        self.access(at, |task| task.read(at, into))
    }

    fn write(&mut self, at: Addr, bytes: &[u8]) -> Result<(), Fault> {
        self.written.push(Span { start: at, length: bytes.len() as u64 });
        self.access(at, |task| task.write(at, bytes))
    }

    fn copy(&mut self, to: Addr, from: Addr, length: u64) -> Result<(), Fault> {
        copy_in_pieces(self, to, from, length)
    }
}

/// Access through an open handle, which still works once the process is no longer dumpable.
pub struct HandleMemory<'a>(pub &'a tracee::Memory);

impl Memory for HandleMemory<'_> {
    fn read(&mut self, at: Addr, into: &mut [u8]) -> Result<(), Fault> {
        if self.0.peek(at, into) == into.len() { Ok(()) } else { Err(Fault) }
    }

    fn write(&mut self, at: Addr, bytes: &[u8]) -> Result<(), Fault> {
        self.0.poke(at, bytes).map_err(|_| Fault)
    }

    fn copy(&mut self, to: Addr, from: Addr, length: u64) -> Result<(), Fault> {
        copy_in_pieces(self, to, from, length)
    }
}

fn copy_in_pieces(
    memory: &mut impl Memory,
    to: Addr,
    from: Addr,
    length: u64,
) -> Result<(), Fault> {
    let mut buffer = vec![0; length.min(MAX_PAYLOAD as u64) as usize];
    for offset in (0..length).step_by(MAX_PAYLOAD) {
        let piece = &mut buffer[..(length - offset).min(MAX_PAYLOAD as u64) as usize];
        memory.read(from + offset, piece)?;
        memory.write(to + offset, piece)?;
    }
    Ok(())
}

/// As much of `span` as the kernel can have written before it faulted.
pub fn writable_start(task: Task, span: Span) -> io::Result<Span> {
    let mut buffer = vec![0; span.length.min(MAX_PAYLOAD as u64) as usize];
    let mut end = span.start;
    while end < span.end() {
        let wanted = (span.end() - end).min(buffer.len() as u64) as usize;
        let readable = task.read_some(end, &mut buffer[..wanted])?;
        let writable =
            refusable(ptrace::write_memory(task.0, end.0, &buffer[..readable]))?.unwrap_or(0);
        end = end + writable as u64;
        if writable < wanted {
            break;
        }
    }
    Ok(Span::between(span.start, end))
}

/// Where the writable mappings end that follow each other from `start` on.
pub fn end_of_writable(task: Task, start: Addr) -> io::Result<Addr> {
    let writable = maps::read(task)?.into_iter().filter(|it| it.protection & PROT_WRITE != 0);
    Ok(writable.fold(start, |end, it| if it.range.contains(end) { it.range.end() } else { end }))
}
