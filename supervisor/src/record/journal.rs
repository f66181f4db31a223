//! Merges the groups' logs and the supervisor's own events into the trace.

use std::collections::HashSet;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rrpage::record::Head;
use trace_format::{Addr, Bytes, Event, MAX_PAYLOAD, ObjectId, Registers, Span, ThreadId};

use super::model::{Group, Thread};
use super::residence::Residence;
use crate::trace::TraceWriter;

const CLOCK_RESOLUTION_NANOSECONDS: u64 = 100_000;

pub struct Journal {
    writer: TraceWriter,
    /// Whose events the trace is in the middle of.
    current: Option<ThreadId>,
    /// The trace has its last event. The program runs on as before, and what it does is dropped.
    ended: bool,
    began: Instant,
    warnings: HashSet<String>,
    residence: Residence,
}

impl Journal {
    pub fn new(writer: TraceWriter) -> Self {
        Self {
            writer,
            current: None,
            ended: false,
            began: Instant::now(),
            warnings: HashSet::new(),
            residence: Residence::default(),
        }
    }

    pub fn elapsed(&self, now: Instant) -> Duration {
        now - self.began
    }

    /// Logs an event of `thread`, after all that its group has logged itself.
    pub fn log(&mut self, thread: &Thread, event: &Event) {
        self.drain(&thread.group);
        self.switch_to(thread.id);
        if event.is_stop() || matches!(event, Event::Return(_) | Event::Exit { .. }) {
            let now = Instant::now();
            thread.group.note_progress(now);
            let time = self.elapsed(now).as_nanos() as u64;
            if time.saturating_sub(thread.slot.logged_time.load(Relaxed))
                >= CLOCK_RESOLUTION_NANOSECONDS
            {
                thread.slot.logged_time.store(time, Relaxed);
                self.append(&Event::Clock(time));
            }
        }
        self.append(event);
    }

    /// Logs an event that belongs to no thread in particular.
    pub fn append(&mut self, event: &Event) {
        if !self.ended {
            self.writer.append(event);
        }
    }

    pub fn log_registers(&mut self, thread: &Thread, registers: &Registers) {
        let registers = registers.normalized();
        self.log(thread, &Event::SetRegisters { registers, extended: Bytes(&[]) });
    }

    /// Logs the general registers given, and the vector registers that the thread has now.
    pub fn log_all_registers(&mut self, thread: &Thread, registers: &Registers) -> io::Result<()> {
        let (registers, extended) = (registers.normalized(), thread.task.extended_state()?);
        self.log(thread, &Event::SetRegisters { registers, extended: Bytes(extended.trimmed()) });
        Ok(())
    }

    /// Logs what `span` holds now, up to its first unreadable page.
    pub fn log_memory(&mut self, thread: &Thread, span: Span) -> io::Result<()> {
        let mut buffer = vec![0; span.length.min(MAX_PAYLOAD as u64) as usize];
        let mut address = span.start;
        while address < span.end() {
            let wanted = (span.end() - address).min(buffer.len() as u64) as usize;
            let length = thread.task.read_some(address, &mut buffer[..wanted])?;
            if length == 0 {
                break;
            }
            self.log(thread, &Event::Write { address, bytes: Bytes(&buffer[..length]) });
            address = address + length as u64;
        }
        Ok(())
    }

    /// Changes the thread's private memory, now and in replay.
    pub fn poke(&mut self, thread: &Thread, address: Addr, bytes: &[u8]) -> io::Result<()> {
        thread.space.memory.poke(address, bytes)?;
        self.log(thread, &Event::Poke { address, bytes: Bytes(bytes) });
        Ok(())
    }

    /// Moves a group's published events to the trace. Its threads may be running.
    pub fn drain(&mut self, group: &Group) {
        let (from, to) = (group.drained.get(), group.log.head());
        if from == to {
            return;
        }
        if let Some(thread) = from.thread() {
            self.switch_to(thread);
        }
        if !self.ended {
            group.log.read(from, to, |events| {
                self.writer.append_encoded(events);
                self.residence.note_read(group.index(), events.len());
            });
        }
        self.current = to.thread();
        group.drained.set(to);
    }

    /// Empties the log of a group whose baton a stopped thread holds.
    pub fn recycle(&mut self, group: &Group) {
        self.drain(group);
        group.log.clear();
        group.drained.set(Head::default());
    }

    fn switch_to(&mut self, thread: ThreadId) {
        if self.current.replace(thread) != Some(thread) {
            self.append(&Event::Switch(thread));
        }
    }

    pub fn store(&mut self, id: ObjectId, file: File, size: u64) {
        if !self.ended {
            self.writer.store(id, file, size);
        }
    }

    pub fn wait_for_copies(&mut self) {
        self.writer.wait_for_copies();
    }

    pub fn flush(&mut self) {
        self.writer.flush();
        if let Some(failure) = self.writer.failure() {
            self.end_early(failure);
        }
    }

    pub fn has_ended(&self) -> bool {
        self.ended
    }

    /// Tells the user something, once.
    pub fn warn(&mut self, message: String) {
        if !self.ended && !self.warnings.contains(&message) {
            let _ = writeln!(io::stderr(), "backspin: warning: {message}");
            self.warnings.insert(message);
        }
    }

    pub fn end_early(&mut self, why: impl Display) {
        self.warn(format!(
            "recording has stopped: {why}. The program runs on, and the trace replays up to here"
        ));
        self.append(&Event::End { early: Some(&why.to_string()) });
        self.ended = true;
    }

    /// Returns the size of the trace.
    pub fn finish(mut self) -> u64 {
        // With this, replay can tell how long any stretch may take.
        self.append(&Event::Clock(self.began.elapsed().as_nanos() as u64));
        self.append(&Event::End { early: None });
        self.writer.finish().unwrap_or_else(|failure| {
            if !self.ended {
                let _ = writeln!(
                    io::stderr(),
                    "backspin: warning: recording stopped early: {failure:#}. What was written replays"
                );
            }
            0
        })
    }
}
