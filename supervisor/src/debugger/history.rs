//! What the kernel knew of a process at some moment, gathered from the events before that moment.
//!
//! Replay needs none of it, so it is read from the trace only when someone asks. The reading goes on
//! from where it last stopped, or starts again at the nearest snapshot.

use std::collections::HashMap;

use linux_raw_sys::general::{
    CLOCK_BOOTTIME, CLOCK_MONOTONIC, CLOCK_MONOTONIC_COARSE, CLOCK_MONOTONIC_RAW, CLOCK_REALTIME,
    CLOCK_REALTIME_COARSE,
};
use syscalls::Sysno;
use trace_format::{Event, Instruction, ProcessId};

use crate::trace::{Context, Cursor, ProcessFacts, Trace};

const NANOSECONDS: u64 = 1_000_000_000;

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
            index: trace.first_index(),
            context: Context::new(trace),
            processes: HashMap::new(),
            readings: HashMap::new(),
            timestamp_counter: 0,
        }
    }

    /// Reads up to the event with this index, which a replay has reached, and so is not damaged.
    pub fn at(&mut self, index: u64) -> &Self {
        let nearest = self.trace.starting_at(|snapshot| snapshot.index <= index);
        if index < self.index || nearest.start().is_some_and(|it| it.index > self.index) {
            *self = Self::new(&nearest);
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
                let facts = ProcessFacts::after_exec(old, self.index, exec.arguments.0);
                self.processes.insert(exec.process, facts);
            }
            Event::Spawn(spawn) if spawn.process != ids.process => {
                let facts = self.process(ids.process).for_child(self.index, ids.pid);
                self.processes.insert(spawn.process, facts);
            }
            Event::ProcessPast(ref past) => {
                let start = self.trace.index_of_start(past.start);
                self.processes.get_mut(&ids.process)?.resume(past, start);
            }
            Event::Map { range, .. } | Event::Unmap(range) => {
                self.processes.get_mut(&ids.process)?.vacate(range)
            }
            Event::Return(result) => {
                self.processes.get_mut(&ids.process)?.note_call(&thread.call.as_ref()?.0, result)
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
