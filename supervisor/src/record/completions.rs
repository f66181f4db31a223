//! Decides when the completions of asynchronous I/O reach the program, and logs them.
//!
//! They reach it whenever a thread of its address space is about to run on after a syscall or any other
//! stop. A thread may also poll its ring and make no call. So one that keeps completions waiting is brought
//! to rest, as it would be for a signal.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{fs, io};

use rrpage::record::Class;
use trace_format::{Bytes, Event, Span, Stream};

use super::call::UNMOVED;
use super::files::{self, FileId};
use super::journal::{Journal, read_memory};
use super::memory::{AddressSpaces, Object, Placement};
use super::model::{AtRest, Halted, Owner, State, Thread, Threads, Turn};
use super::outputs::Outputs;
use super::points::Points;
use super::rings::{Rings, Witness};
use crate::tracee::{Stopped, Task};

/// How long a completion waits for a syscall, besides the allowance for the cost of a point.
const PATIENCE: Duration = Duration::from_micros(500);

pub struct Completions {
    rings: Rc<Rings>,
    threads: Rc<Threads>,
    journal: Rc<Journal>,
    points: Rc<Points>,
    spaces: Rc<AddressSpaces>,
    outputs: Rc<Outputs>,
}

/// A step that is taken with the rings, for a thread that has the baton.
pub type Step<'a, T> = &'a mut dyn FnMut(&Rings, &mut Stopped, &dyn Witness) -> io::Result<T>;

impl Completions {
    pub fn new(
        rings: Rc<Rings>,
        threads: Rc<Threads>,
        journal: Rc<Journal>,
        points: Rc<Points>,
        spaces: Rc<AddressSpaces>,
        outputs: Rc<Outputs>,
    ) -> Self {
        Self { rings, threads, journal, points, spaces, outputs }
    }

    pub fn rings(&self) -> &Rings {
        &self.rings
    }

    /// Logs all that `step` does.
    pub fn witness<T>(&self, turn: &mut Turn, step: Step<T>) -> io::Result<T> {
        self.witness_for(turn, step)
    }

    fn witness_for<T>(&self, halted: &mut Halted, step: Step<T>) -> io::Result<T> {
        let scribe = Scribe { owner: self, thread: halted.thread(), error: Cell::default() };
        let outcome = step(&self.rings, halted, &scribe)?;
        scribe.error.take().map_or(Ok(outcome), Err)
    }

    /// For a thread that has entered any slow call.
    pub fn forward(&self, turn: &mut Turn) -> io::Result<()> {
        if !self.rings.is_used_by(turn.task()) {
            return Ok(());
        }
        self.witness(turn, &mut |rings, stopped, witness| rings.forward(stopped, witness))
    }

    /// `keeps_stop` says that the thread has to stay in the kind of stop that it is in.
    pub fn publish(&self, turn: &mut Turn<AtRest>, keeps_stop: bool) -> io::Result<()> {
        let task = turn.task();
        if !self.rings.is_used_by(task) && !turn.thread().space().slot.has_rings.load(Relaxed) {
            return Ok(());
        }
        let may_inject = !keeps_stop && turn.registers()?.orig_rax == UNMOVED;
        self.witness_for(turn, &mut |rings, stopped, witness| {
            rings.publish(stopped, may_inject, witness)
        })?;
        turn.thread().space().slot.has_rings.store(self.rings.is_used_by(task), Relaxed);
        Ok(())
    }

    /// Whether a thread that has been interrupted is to come to rest, so that it sees its completions.
    pub fn are_due(&self, thread: &Thread) -> bool {
        let waited = thread.group().quiet_for();
        waited >= PATIENCE
            && self.rings.has_news_for(thread.task())
            && waited >= self.points.patience(thread, PATIENCE)
    }

    /// Returns whether the next tick should come soon.
    pub fn tick(&self) -> bool {
        let groups =
            self.rings.tasks().into_iter().filter_map(|it| Some(self.threads.get(it)?.group()));
        let holders = groups.filter_map(|group| self.threads.holder_in(&group));
        let mut is_any_running = false;
        for holder in holders.filter(|it| it.state() == State::Running) {
            is_any_running = true;
            if self.are_due(&holder) {
                holder.interrupt();
            }
        }
        is_any_running
    }
}

impl Owner for Completions {
    fn inherit(&self, parent: &Thread, child: &Thread) -> io::Result<()> {
        self.rings.inherit(parent.task(), child.task(), child.shares_space_with(parent))
    }

    fn forget(&self, thread: &Thread) {
        self.rings.forget(thread.task());
    }
}

struct Scribe<'a> {
    owner: &'a Completions,
    thread: Rc<Thread>,
    /// The first failure, which ends the trace once the step is over.
    error: Cell<Option<io::Error>>,
}

impl Scribe<'_> {
    fn thread_of(&self, task: Task) -> Rc<Thread> {
        self.owner.threads.get(task).unwrap_or_else(|| self.thread.clone())
    }

    fn note(&self, outcome: io::Result<()>) {
        self.error.set(self.error.take().or(outcome.err()));
    }
}

impl Witness for Scribe<'_> {
    fn log(&self, task: Task, event: &Event) {
        self.owner.journal.log(&self.thread_of(task), event);
    }

    fn log_written(&self, task: Task, span: Span, bytes: &[u8]) {
        let journal = &self.owner.journal;
        let log = |address, bytes: Bytes<'_>| self.log(task, &Event::Write { address, bytes });
        // Only the thread that has the baton can be kept still while the writer reads its memory.
        let is_own = task == self.thread.task();
        if bytes.len() as u64 == span.length && !(is_own && journal.is_behind()) {
            log(span.start, Bytes(bytes));
        } else if is_own {
            self.note(journal.log_memory(&self.thread, span));
        } else {
            self.note(read_memory(task, span, log));
        }
    }

    fn log_sent(&self, task: Task, span: Span, stream: Option<Stream>) {
        let Completions { journal, outputs, .. } = self.owner;
        if let Some(stream) = stream {
            // A write that has taken long has lost its lock. Taking that puts all earlier output first.
            let is_late =
                !outputs.is_writing(&self.thread) && outputs.try_lock(&self.thread, stream);
            self.note(outputs.log_sent(&self.thread_of(task), stream, span));
            if is_late {
                outputs.unlock(&self.thread);
            }
        } else if task == self.thread.task() {
            self.note(journal.log_sent_spans(&self.thread, vec![span]));
        }
    }

    fn note_closed(&self, task: Task, fd: u32) {
        let descriptors = self.thread_of(task).descriptors();
        // By the time that it completes, the number may be another file's.
        if descriptors.class(fd) == Class::Plain
            || fs::symlink_metadata(files::link(task, fd)).is_err()
        {
            descriptors.set(fd, Class::Unknown);
        }
    }

    fn warn(&self, message: String) {
        self.owner.journal.warn(message);
    }

    fn sharers(&self) -> Vec<Task> {
        self.owner
            .threads
            .sharers(&self.thread)
            .iter()
            .chain([&self.thread])
            .map(|it| it.task())
            .collect()
    }

    fn stream_at(&self, fd: u32) -> Option<Stream> {
        if let Class::Output(stream) = self.thread.descriptors().class(fd) {
            return Some(stream);
        }
        let status = fs::metadata(files::link(self.thread.task(), fd)).ok()?;
        self.owner.outputs.stream_of(FileId::of(&status))
    }

    fn add_object(&self, size: u64, name: &str) -> Rc<Object> {
        self.owner.spaces.objects().add_memory(size, name)
    }

    fn log_view(&self, object: &Rc<Object>, placement: Placement) {
        self.note(self.owner.spaces.log_view(&self.thread, object, placement));
    }

    fn log_unmapped(&self, range: Span) {
        self.note(self.owner.spaces.log(&self.thread, &Event::Unmap(range)));
    }

    fn shows(&self, range: Span, object: &Object) -> bool {
        let view = self.owner.spaces.views().at(&self.thread.space(), range.start);
        view.is_some_and(|it| it.object.id == object.id && it.range == range)
    }
}
