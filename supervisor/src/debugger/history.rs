//! What the kernel knew of a process at some moment, gathered from the events before that moment.
//!
//! Replay needs none of it, so it is read from the trace only when someone asks. The reading goes on
//! from where it last stopped, or starts again for an earlier moment.

use std::collections::HashMap;
use std::rc::Rc;

use linux_raw_sys::general::{
    CLOCK_BOOTTIME, CLOCK_MONOTONIC, CLOCK_MONOTONIC_COARSE, CLOCK_MONOTONIC_RAW, CLOCK_REALTIME,
    CLOCK_REALTIME_COARSE, MADV_DODUMP, MADV_DONTDUMP,
};
use syscalls::Sysno;
use trace_format::{Addr, Event, Instruction, ProcessId, Span};

use crate::trace::{Context, Cursor, Trace};

const NANOSECONDS: u64 = 1_000_000_000;

#[derive(Clone, Default)]
pub struct ProcessFacts {
    pub parent_pid: Option<i32>,
    /// The index of the `Exec` or the `Spawn` with which its present program began.
    pub start: u64,
    /// Whether that was an `exec` which a recorded program made.
    pub began_with_exec: bool,
    /// A zero byte follows each argument.
    pub arguments: Rc<[u8]>,
    /// What `brk` has given it.
    pub heap: Option<Span>,
    /// The memory that it wants left out of a core file.
    pub undumped: Vec<Span>,
    /// The latest answer to each call that asks for one of its ids, such as `getuid`.
    pub ids: HashMap<Sysno, i64>,
}

pub struct History {
    trace: Trace,
    cursor: Cursor,
    /// The index of the next event.
    index: u64,
    context: Context,
    processes: HashMap<ProcessId, ProcessFacts>,
    /// The latest reading of each clock, with the wall-clock time at which it was taken.
    readings: HashMap<u32, (u64, u64)>,
    /// The latest result of `rdtsc`.
    pub timestamp_counter: u64,
}

impl History {
    pub fn new(trace: &Trace) -> Self {
        Self {
            trace: trace.clone(),
            cursor: trace.cursor(),
            index: 0,
            context: Context::new(trace),
            processes: HashMap::new(),
            readings: HashMap::new(),
            timestamp_counter: 0,
        }
    }

    /// Reads up to the event with this index, which a replay has reached, and so is not damaged.
    pub fn at(&mut self, index: u64) -> &Self {
        if index < self.index {
            *self = Self::new(&self.trace);
        }
        while self.index < index
            && let Ok(Some(entry)) = self.cursor.read()
        {
            let event = entry.event();
            self.context.pass(&event);
            self.note(&event);
            self.index += 1;
        }
        self
    }

    pub fn process(&self, process: ProcessId) -> ProcessFacts {
        self.processes.get(&process).cloned().unwrap_or_default()
    }

    /// The wall-clock time, in nanoseconds since 1970.
    pub fn time(&self) -> u64 {
        self.context.latest
    }

    /// What one of the kernel's clocks would read now, in nanoseconds.
    pub fn read_clock(&self, clock: u32) -> u64 {
        let since = |(reading, then): (u64, u64)| reading.saturating_add(self.time() - then);
        let reading = |clock| self.readings.get(&clock).copied();
        let monotonic =
            [CLOCK_MONOTONIC, CLOCK_MONOTONIC_COARSE, CLOCK_MONOTONIC_RAW, CLOCK_BOOTTIME];
        match clock {
            CLOCK_REALTIME | CLOCK_REALTIME_COARSE => self.time(),
            _ if monotonic.contains(&clock) => {
                let like = [clock].into_iter().chain(monotonic).find_map(reading);
                since(like.unwrap_or((0, self.trace.header().started)))
            }
            // These count CPU time, which the trace does not hold.
            _ => reading(clock).map_or(0, |(reading, _)| reading),
        }
    }

    fn note(&mut self, event: &Event) -> Option<()> {
        let thread = &self.context.thread;
        let ids = thread.ids?;
        let call = || {
            let (call, _) = thread.call.as_ref()?;
            Some((Sysno::new(call.number as usize)?, &call.args[..]))
        };
        match *event {
            Event::Exec(ref exec) => {
                let old = self.processes.remove(&exec.process);
                let facts = ProcessFacts {
                    start: self.index,
                    began_with_exec: old.is_some(),
                    arguments: exec.arguments.0.into(),
                    heap: None,
                    undumped: Vec::new(),
                    ..old.unwrap_or_default()
                };
                self.processes.insert(exec.process, facts);
            }
            Event::Spawn(spawn) if spawn.process != ids.process => {
                let (parent_pid, start) = (Some(ids.pid), self.index);
                let parent = self.process(ids.process);
                let facts = ProcessFacts { parent_pid, start, began_with_exec: false, ..parent };
                self.processes.insert(spawn.process, facts);
            }
            Event::Map { range, .. } | Event::Unmap(range) => {
                subtract(&mut self.processes.get_mut(&ids.process)?.undumped, range);
            }
            Event::Return(result @ 0..) => {
                let (number, arguments) = call()?;
                note_call(self.processes.get_mut(&ids.process)?, number, arguments, result);
            }
            Event::Write { bytes, .. } => {
                let (Sysno::clock_gettime, &[clock, _]) = call()? else { return None };
                let &[seconds, fraction] = bytes.0.as_chunks().0 else { return None };
                let [seconds, fraction] = [seconds, fraction].map(u64::from_le_bytes);
                let reading = seconds.checked_mul(NANOSECONDS)?.checked_add(fraction)?;
                self.readings.insert(clock as u32, (reading, self.context.latest));
            }
            Event::Instruction {
                kind: Instruction::Rdtsc | Instruction::Rdtscp, values, ..
            } => {
                let [rax, _, _, rdx] = values;
                self.timestamp_counter = rdx << 32 | rax;
            }
            _ => {}
        }
        Some(())
    }
}

fn note_call(facts: &mut ProcessFacts, number: Sysno, arguments: &[u64], result: i64) {
    use Sysno::*;
    match (number, arguments) {
        (brk, _) => {
            let end = Addr(result as u64);
            facts.heap = Some(Span::between(facts.heap.map_or(end, |heap| heap.start), end));
        }
        (madvise, &[start, length, advice])
            if [MADV_DONTDUMP, MADV_DODUMP].contains(&(advice as u32)) =>
        {
            let range = Span::pages(Addr(start), length);
            subtract(&mut facts.undumped, range);
            facts.undumped.extend((advice as u32 == MADV_DONTDUMP).then_some(range));
        }
        (getuid | geteuid | getgid | getegid | getppid | getpgrp, _) => {
            facts.ids.insert(number, result);
        }
        _ => {}
    }
}

fn subtract(spans: &mut Vec<Span>, hole: Span) {
    if spans.iter().any(|span| span.overlaps(hole)) {
        let pieces = |span: &Span| {
            let before = Span::between(span.start, span.end().min(hole.start));
            [before, Span::between(span.start.max(hole.end()), span.end())]
        };
        *spans = spans.iter().flat_map(pieces).filter(|piece| piece.length > 0).collect();
    }
}
