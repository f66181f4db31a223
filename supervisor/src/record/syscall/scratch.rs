//! Redirects a slow call's outputs, and collects them.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use linux_raw_sys::errno::EFAULT;
use linux_raw_sys::general::{
    MAP_ANONYMOUS, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, PROT_READ, PROT_WRITE,
};
use rrpage::layout::{LARGE_SCRATCH, RESERVED};
use syscalls::Sysno;
use trace_format::syscalls::{self as table, Args, Fault, Memory, Unprepared, Wait};
use trace_format::{Addr, MAX_PAYLOAD, Span};

use super::Call;
use crate::record::model::Thread;
use crate::record::recorder::Recorder;
use crate::sys::ptrace;
use crate::tracee::Task;

/// The parts of [`LARGE_SCRATCH`] that an address space has mapped.
#[derive(Clone, Default)]
pub struct LargeScratch {
    used: u64,
    free: Vec<Span>,
}

impl LargeScratch {
    fn take(&mut self, task: Task, length: u64) -> Option<Span> {
        if let Some(index) = self.free.iter().position(|span| span.length >= length) {
            return Some(self.free.swap_remove(index));
        }
        let span = Span {
            start: LARGE_SCRATCH.start + self.used,
            length: length.checked_next_power_of_two()?,
        };
        if span.end() > LARGE_SCRATCH.end() {
            return None;
        }
        let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE;
        let protection = PROT_READ | PROT_WRITE;
        task.inject(Sysno::mmap, &[span.start.0, span.length, protection.into(), flags.into()])
            .ok()?;
        self.used += span.length;
        Some(span)
    }
}

impl Call {
    /// Returns the arguments for the kernel. Where the outputs cannot be redirected, the call is
    /// made with the baton held firmly.
    pub fn prepare(&mut self, thread: &Thread) -> Args {
        let memory = &mut TaskMemory::new(thread.task);
        let may_be_seen = thread.group.size() > 1 || thread.space.slot.maps_shared.load(Relaxed);
        if self.wait != Wait::Never && may_be_seen {
            let mut prepare = |scratch| {
                table::prepare(self.row, &self.args, Some(scratch), memory, &mut self.plan)
            };
            let prepared = prepare(thread.slot.scratch()).or_else(|unprepared| {
                let Unprepared::NeedsScratch(length) = unprepared else { return Err(unprepared) };
                self.large_scratch =
                    thread.space.layout.borrow_mut().large_scratch.take(thread.task, length);
                prepare(self.large_scratch.ok_or(unprepared)?)
            });
            match prepared {
                Ok(args) => return args,
                // The kernel will meet the same bad pointer, perhaps only after it has waited.
                Err(Unprepared::Fault) => {}
                Err(Unprepared::NeedsScratch(_)) => self.wait = Wait::Never,
            }
        }
        table::prepare(self.row, &self.args, None, memory, &mut self.plan).unwrap_or(self.args)
    }

    pub fn release_scratch(&mut self, thread: &Thread) {
        thread.space.layout.borrow_mut().large_scratch.free.extend(self.large_scratch.take());
    }
}

impl Recorder {
    /// Puts a finished call's outputs in place and logs them. Returns its result, which becomes
    /// `EFAULT` if there was no such place.
    pub fn collect_outputs(
        &mut self,
        thread: &Thread,
        call: &Call,
        mut result: i64,
    ) -> Result<i64> {
        let mut memory = TaskMemory::new(thread.task);
        let mut spans = Vec::new();
        let finished =
            table::finish(call.row, &call.args, &call.plan, result, &mut memory, &mut |span| {
                spans.push(span)
            });
        if finished.is_err() {
            result = -i64::from(EFAULT);
            spans.extend(memory.written.into_iter().filter(|span| !RESERVED.contains(span.start)));
        }
        for span in spans {
            let faulted = result == -i64::from(EFAULT);
            let span = if faulted { writable_start(thread.task, span)? } else { span };
            self.journal.log_memory(thread, span)?;
        }
        Ok(result)
    }
}

/// As much of `span` as the kernel can have written before it faulted.
pub fn writable_start(task: Task, span: Span) -> io::Result<Span> {
    let mut buffer = vec![0; span.length.min(MAX_PAYLOAD as u64) as usize];
    let mut end = span.start;
    while end < span.end() {
        let wanted = (span.end() - end).min(buffer.len() as u64) as usize;
        let readable = task.read_some(end, &mut buffer[..wanted])?;
        let writable = ptrace::write_memory(task.0, end.0, &buffer[..readable]).unwrap_or(0);
        end = end + writable as u64;
        if writable < wanted {
            break;
        }
    }
    Ok(Span::between(span.start, end))
}

pub struct TaskMemory {
    task: Task,
    /// Every span that a write was tried on.
    written: Vec<Span>,
}

impl TaskMemory {
    pub fn new(task: Task) -> Self {
        Self { task, written: Vec::new() }
    }
}

impl Memory for TaskMemory {
    fn read(&mut self, at: Addr, into: &mut [u8]) -> Result<(), Fault> {
        self.task.read(at, into).map_err(|_| Fault)
    }

    fn write(&mut self, at: Addr, bytes: &[u8]) -> Result<(), Fault> {
        self.written.push(Span { start: at, length: bytes.len() as u64 });
        self.task.write(at, bytes).map_err(|_| Fault)
    }

    fn copy(&mut self, to: Addr, from: Addr, length: u64) -> Result<(), Fault> {
        let mut buffer = vec![0; length.min(MAX_PAYLOAD as u64) as usize];
        for offset in (0..length).step_by(MAX_PAYLOAD) {
            let piece = &mut buffer[..(length - offset).min(MAX_PAYLOAD as u64) as usize];
            self.read(from + offset, piece)?;
            self.write(to + offset, piece)?;
        }
        Ok(())
    }
}
