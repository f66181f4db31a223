//! Appending to the trace.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::rc::{Rc, Weak};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use trace_format::{Addr, Bytes, Event, MAX_PAYLOAD, ObjectId, Registers, Span, ThreadId};

use crate::faults;
use crate::record::arena::SpaceArena;
use crate::record::failure::{Failure, Result};
use crate::record::files;
use crate::record::model::{Group, Halted, InStop, Thread, Threads, Turn};
use crate::record::pending::Pending;
use crate::record::table::Table;
use crate::trace::snapshots::Source;
use crate::trace::{Emit, Ticket, TraceWriter};
use crate::tracee::{Task, is_gone};

const CLOCK_RESOLUTION_NANOSECONDS: u64 = 100_000;
/// Up to this much is read at once, which is quicker than a round trip to the writer's thread.
const LONGEST_DIRECT_READ: u64 = MAX_PAYLOAD as u64;
/// How many bytes of a log are worth moving to the trace while its group runs.
const EARLY_DRAIN: usize = 128 << 10;

/// The logs that the recorder reads count towards its resident memory, and there may be many.
const MOST_RESIDENT: usize = 8 << 20;

pub struct Journal {
    threads: Rc<Threads>,
    writer: RefCell<TraceWriter>,
    /// Whose events the trace is in the middle of.
    current: Cell<Option<ThreadId>>,
    began: Instant,
    warnings: RefCell<HashSet<String>>,
    /// The logs that have been read since they were last taken out of resident memory, and how much.
    resident: RefCell<Vec<Weak<SpaceArena>>>,
    resident_total: Cell<usize>,
    /// The last read that needs each thread to keep still.
    reads: Table<ThreadId, Ticket>,
    /// Whether a full queue makes the program wait, and does not end the trace.
    waits_for_disk: bool,
}

impl Journal {
    pub fn new(writer: TraceWriter, threads: Rc<Threads>, waits_for_disk: bool) -> Self {
        let (current, warnings, resident, resident_total, reads) = Default::default();
        Self {
            threads,
            writer: writer.into(),
            current,
            began: Instant::now(),
            warnings,
            resident,
            resident_total,
            reads,
            waits_for_disk,
        }
    }

    pub fn elapsed(&self, now: Instant) -> Duration {
        now - self.began
    }

    /// Logs an event of `thread`, after all that its group has logged itself.
    pub fn log(&self, thread: &Thread, event: &Event) {
        // Logging cannot fail, but it can panic.
        faults::check().expect("logging");
        let group = thread.group();
        self.drain(&group);
        self.switch_to(thread.id);
        if event.is_stop() || matches!(event, Event::Return(_) | Event::Exit { .. }) {
            self.note_progress(thread);
        }
        self.append(event);
    }

    /// Logs a stop whose events `produce` makes later, on the writer's thread. `thread` runs on meanwhile.
    pub fn log_stop_later(
        &self,
        thread: &Thread,
        produce: impl FnOnce(Emit) -> io::Result<()> + Send + 'static,
    ) {
        self.drain(&thread.group());
        self.switch_to(thread.id);
        self.note_progress(thread);
        self.writer.borrow_mut().append_later(produce);
    }

    fn note_progress(&self, thread: &Thread) {
        let now = Instant::now();
        thread.group().note_progress(now);
        let time = self.elapsed(now).as_nanos() as u64;
        if time.saturating_sub(thread.slot.logged_time.load(Relaxed))
            >= CLOCK_RESOLUTION_NANOSECONDS
        {
            thread.slot.logged_time.store(time, Relaxed);
            self.append(&Event::Clock(time));
        }
    }

    /// Logs an event that belongs to no thread in particular.
    pub fn append(&self, event: &Event) {
        self.writer.borrow_mut().append(event);
    }

    pub fn log_registers(&self, thread: &Thread, registers: &Registers) {
        let registers = registers.normalized();
        self.log(thread, &Event::SetRegisters { registers, extended: Bytes(&[]) });
    }

    /// Logs the general registers given, and the vector registers that the thread has now.
    pub fn log_all_registers(&self, halted: &Halted, registers: &Registers) -> io::Result<()> {
        let (registers, extended) = (registers.normalized(), halted.extended_state()?);
        let extended = Bytes(extended.trimmed());
        self.log(&halted.thread(), &Event::SetRegisters { registers, extended });
        Ok(())
    }

    /// Logs what `span` holds, up to its first unreadable page.
    pub fn log_memory(&self, thread: &Thread, span: Span) -> io::Result<()> {
        let task = thread.task();
        self.log_read(thread, span.length, move |emit| {
            read_memory(task, span, |address, bytes| emit(&Event::Write { address, bytes }))
        })
    }

    /// Logs a part of a file, with one event for each piece and its offset.
    pub fn log_file(
        &self,
        thread: &Thread,
        file: File,
        range: Range<u64>,
        event: impl for<'a> Fn(u64, Bytes<'a>) -> Event<'a> + Send + 'static,
    ) -> io::Result<()> {
        self.log_read(thread, range.end.saturating_sub(range.start), move |emit| {
            files::read_pieces(&file, range, |offset, bytes| emit(&event(offset, Bytes(bytes))))
        })
    }

    /// Has `read` make events from `length` bytes. If they are many, the thread waits for that.
    pub fn log_read(
        &self,
        thread: &Thread,
        length: u64,
        read: impl FnOnce(Emit) -> io::Result<()> + Send + 'static,
    ) -> io::Result<()> {
        if let Some(ticket) = self.start_read(thread, length, read)? {
            self.reads.set(thread.id, ticket);
        }
        Ok(())
    }

    /// The same, but it is for the caller to keep what is read still until the ticket is done.
    pub fn start_read(
        &self,
        thread: &Thread,
        length: u64,
        read: impl FnOnce(Emit) -> io::Result<()> + Send + 'static,
    ) -> io::Result<Option<Ticket>> {
        if length <= LONGEST_DIRECT_READ && !self.is_behind() {
            return read(&mut |event| self.log(thread, event)).map(|()| None);
        }
        self.drain(&thread.group());
        self.switch_to(thread.id);
        let ticket = self.writer.borrow_mut().append_later(move |emit| match read(emit) {
            // A thread that is killed meanwhile never runs on what is missing.
            Err(error) if is_gone(&error) => Ok(()),
            outcome => outcome,
        });
        Ok(Some(ticket))
    }

    pub fn last_read(&self, thread: &Thread) -> Option<Ticket> {
        self.reads.get(thread.id).map(|ticket| ticket.clone())
    }

    /// The reading of what was logged for a thread, if the writer has yet to finish that.
    pub fn take_pending(&self, thread: &Thread) -> Option<Pending> {
        let reading = self.reads.remove(thread.id).and_then(pending)?;
        Some(reading.for_own_work("writing a call's data to the trace"))
    }

    /// Changes the thread's private memory, now and in replay.
    pub fn poke(&self, thread: &Thread, address: Addr, bytes: &[u8]) -> io::Result<()> {
        thread.space().memory.poke(address, bytes)?;
        self.log(thread, &Event::Poke { address, bytes: Bytes(bytes) });
        Ok(())
    }

    /// Has a part of a file copied into the trace. It must not change until the ticket is done.
    pub fn store(&self, id: ObjectId, file: File, size: u64, part: Range<u64>) -> Ticket {
        self.writer.borrow_mut().store(id, file, size, part)
    }

    /// Moves a group's published events to the trace. Its threads may be running.
    pub fn drain(&self, group: &Group) {
        self.threads.read_logs(group, |run, arena| {
            run.first_thread.into_iter().for_each(|thread| self.switch_to(thread));
            self.writer.borrow_mut().append_encoded(run.events);
            self.current.set(run.last_thread);
            self.limit_resident_memory(arena, run.events.len());
        });
    }

    fn limit_resident_memory(&self, arena: &Rc<SpaceArena>, bytes: usize) {
        let (before, now) = arena.count_resident(bytes);
        if before == 0 {
            self.resident.borrow_mut().push(Rc::downgrade(arena));
        }
        self.resident_total.update(|total| total + now - before);
        if self.resident_total.get() > MOST_RESIDENT {
            self.resident.take().iter().filter_map(Weak::upgrade).for_each(|it| it.forget_pages());
            self.resident_total.set(0);
        }
    }

    pub fn drain_all(&self) {
        self.threads.groups().iter().for_each(|group| self.drain(group));
    }

    /// Drains the logs that are filling up, so that their groups need not wait for that when full.
    pub fn drain_early(&self, groups: &[Rc<Group>]) {
        for group in groups {
            if group.unread_bytes() >= EARLY_DRAIN && !self.is_behind() {
                self.drain(group);
            }
        }
    }

    /// Empties the thread's log, which nobody can be appending to.
    pub fn recycle<T: InStop>(&self, turn: &Turn<T>) {
        let thread = turn.halted().thread();
        self.drain(&thread.group());
        thread.space().slot.clear_log();
    }

    /// [`Self::recycle`], for a turn that has just begun.
    pub fn recycled<T: InStop>(&self, turn: Turn<T>) -> Turn<T> {
        self.recycle(&turn);
        turn
    }

    fn switch_to(&self, thread: ThreadId) {
        if self.current.replace(Some(thread)) != Some(thread) {
            self.append(&Event::Switch(thread));
        }
    }

    /// Hands over what is buffered, so that it soon survives the recorder's death.
    pub fn flush(&self) {
        self.writer.borrow_mut().flush();
    }

    /// Has a snapshot written of `source`, whose threads are all still.
    pub fn snapshot(&self, source: Box<dyn Source + Send>) {
        self.drain_all();
        self.append(&Event::Clock(self.began.elapsed().as_nanos() as u64));
        self.writer.borrow_mut().snapshot(source);
    }

    /// Whether the trace cannot keep to its size without another snapshot.
    pub fn needs_snapshot(&self) -> bool {
        self.writer.borrow().needs_snapshot()
    }

    /// Whether the writer has all that it can take. It wakes the recorder when that is over.
    pub fn is_behind(&self) -> bool {
        self.writer.borrow().is_behind()
    }

    /// Ends the trace here, and drops all that is logged from now on.
    pub fn close(&self, why: &str) {
        self.drain_all();
        self.append(&Event::Clock(self.began.elapsed().as_nanos() as u64));
        self.writer.borrow_mut().end(why);
    }

    /// Fails once the trace can no longer grow.
    pub fn check(&self) -> Result<()> {
        const SLOW: &str = "the disk stays slower than the program";
        self.writer.borrow().make_way();
        let state = (self.writer.borrow().failure(), self.writer.borrow().has_overflowed());
        match state {
            (Some(why), _) => return Err(Failure::MustEnd(why)),
            (None, true) if self.waits_for_disk => self.warn(format!(
                "{SLOW}, which now waits for it; with --max-pause, the trace would end instead"
            )),
            (None, true) => {
                return Err(Failure::MustEnd(format!(
                    "{SLOW}, which --max-pause keeps from waiting"
                )));
            }
            (None, false) => {}
        }
        Ok(())
    }

    /// Tells the user something, once, and keeps it in the trace.
    pub fn warn(&self, message: impl Into<String>) {
        let message = message.into();
        if self.warnings.borrow_mut().insert(message.clone()) {
            let _ = writeln!(io::stderr(), "backspin: warning: {message}");
            self.append(&Event::Warning(&message));
        }
    }

    /// Waits until all that has happened so far can be replayed. Returns the size of the trace.
    pub fn make_replayable(&self) -> u64 {
        self.drain_all();
        self.append(&Event::Clock(self.began.elapsed().as_nanos() as u64));
        self.writer.borrow_mut().keep_replayable()
    }

    /// Logs the last event, with the reason if the program has not ended. Returns why the trace is
    /// shorter still, if that is so.
    ///
    /// It waits for the writer, unless a program is being held that must not wait or need not.
    pub fn finish(&self, early: Option<&str>) -> Option<String> {
        self.end(early, self.waits_for_disk)
    }

    /// The same for a program that is about to be left, and so never waits.
    pub fn finish_at_once(&self, early: Option<&str>) -> Option<String> {
        self.end(early, false)
    }

    fn end(&self, early: Option<&str>, may_wait: bool) -> Option<String> {
        self.drain_all();
        // With this, replay can tell how long any stretch may take.
        self.append(&Event::Clock(self.began.elapsed().as_nanos() as u64));
        self.append(&Event::End { early });
        let mut writer = self.writer.borrow_mut();
        let failure = writer.failure();
        match early.filter(|_| !may_wait || failure.is_some()) {
            Some(why) => writer.cut_off(why),
            None => return writer.finish().err(),
        }
        failure
    }

    /// Waits until a finished trace is all written, and returns its size unless that has failed.
    pub fn final_size(&self) -> Option<u64> {
        self.writer.borrow_mut().finish().ok()
    }
}

/// The wait for a job of the writer's, unless that is done already.
fn pending(ticket: Ticket) -> Option<Pending> {
    (!ticket.is_done()).then(|| Pending::until(move || ticket.is_done()))
}

/// Passes `take` each piece of `span` that fits an event, up to the first unreadable page.
pub fn read_memory(task: Task, span: Span, mut take: impl FnMut(Addr, Bytes)) -> io::Result<()> {
    let mut buffer = vec![0; span.length.min(MAX_PAYLOAD as u64) as usize];
    let mut address = span.start;
    while address < span.end() {
        let wanted = (span.end() - address).min(buffer.len() as u64) as usize;
        let length = task.read_some(address, &mut buffer[..wanted])?;
        if length == 0 {
            break;
        }
        take(address, Bytes(&buffer[..length]));
        address = address + length as u64;
    }
    Ok(())
}
