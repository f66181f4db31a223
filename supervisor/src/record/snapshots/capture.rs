//! The program as a snapshot's writer reads it, on a thread of its own.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use trace_format::{Addr, Registers, Span, ThreadId};

use super::handover::Handover;
use super::holding::HeldPages;
use super::shared::SharedObjects;
use crate::procfs::maps;
use crate::record::twins::Twin;
use crate::spans;
use crate::trace::snapshots::{Sink, Source, Target, ThreadState, Wanted};
use crate::tracee::contents::read_own_pages_but;
use crate::tracee::{ExtendedState, Signal, Task};

pub struct Capture {
    handover: Arc<Handover>,
    /// Each with the place of its address space in `spaces`.
    threads: BTreeMap<ThreadId, (Task, ThreadState, usize)>,
    spaces: Vec<Space>,
    pub objects: SharedObjects,
    cost: Duration,
}

pub struct Space {
    pub task: Task,
    pub copy: Frozen,
    /// The memory that is as the last whole snapshot has it, in order.
    pub unchanged: Vec<Span>,
    /// Whether a twin may lack some of its memory.
    pub has_fork_advice: bool,
    /// What a replay has in place of the bytes of code that are only the recording's, in order.
    pub originals: Vec<(Addr, u8)>,
}

/// What keeps an address space's private memory as it is until the writer has read it.
pub enum Frozen {
    /// The whole program waits.
    Held,
    /// Its process is about to die, and keeps the baton meanwhile.
    Dying,
    Twin(Twin),
}

impl Capture {
    pub fn new(handover: Arc<Handover>) -> Self {
        let (threads, spaces, objects, cost) = Default::default();
        Self { handover, threads, spaces, objects, cost }
    }

    /// Returns its place.
    pub fn add_space(&mut self, space: Space) -> usize {
        self.spaces.push(space);
        self.spaces.len() - 1
    }

    pub fn add_twin(&mut self, space: usize, twin: Twin) {
        self.spaces[space].copy = Frozen::Twin(twin);
    }

    pub fn add_thread(
        &mut self,
        (id, task): (ThreadId, Task),
        (registers, extended): (Registers, ExtendedState),
        space: usize,
    ) {
        let extended = extended.trimmed().into();
        let state = ThreadState { registers, extended, name: None, ignored_signals: 0 };
        self.threads.insert(id, (task, state, space));
    }

    /// Whether the program has to wait for the writer at all.
    pub fn needs_hold(&self) -> bool {
        let is_whole = |it: &Space| !matches!(it.copy, Frozen::Held) && !it.has_fork_advice;
        self.objects.needs_hold() || !self.spaces.iter().all(is_whole)
    }

    fn space_of(&self, thread: ThreadId) -> io::Result<&Space> {
        self.threads
            .get(&thread)
            .map(|(_, _, space)| &self.spaces[*space])
            .ok_or_else(unknown_thread)
    }

    fn read_space(
        &self,
        thread: ThreadId,
        task: Task,
        ranges: &[Span],
        sink: Sink,
    ) -> io::Result<(ThreadId, Vec<Span>)> {
        let Space { originals, unchanged, .. } = self.space_of(thread)?;
        let unread = read_own_pages_but(task, ranges, unchanged, &mut |start, pages| {
            self.handover.check()?;
            let first = originals.partition_point(|(address, _)| address.0 < start);
            let mut within =
                originals[first..].iter().map(|(at, byte)| ((at.0 - start) as usize, *byte));
            let mut pages = std::borrow::Cow::Borrowed(pages);
            while let Some((at, byte)) = within.next().filter(|(at, _)| *at < pages.len()) {
                pages.to_mut()[at] = byte;
            }
            sink(Target::Space(thread), start, &pages)
        })?;
        Ok((thread, unread))
    }

    /// Reads the objects for which the program has to wait, or with `steady` the others.
    fn read_objects(&self, wanted: &mut Wanted, steady: bool, sink: Sink) -> io::Result<()> {
        for object in wanted.objects.iter_mut().filter(|it| self.objects.is_steady(it.id) == steady)
        {
            let (target, task_of) = (Target::Object(object.id), |id| Ok(self.space_of(id)?.task));
            self.objects.read(object, &task_of, &mut |offset, pages| {
                self.handover.check().and_then(|()| sink(target, offset, pages))
            })?;
        }
        Ok(())
    }
}

impl Source for Capture {
    fn thread(&self, id: ThreadId) -> io::Result<ThreadState> {
        self.threads.get(&id).map(|(_, state, _)| state.clone()).ok_or_else(unknown_thread)
    }

    fn read(&mut self, wanted: &mut Wanted, sink: Sink) -> io::Result<()> {
        let (mut later, mut held) = (Vec::new(), HeldPages::default());
        let keep: Sink = &mut |target, start, pages| held.add(target, start, pages, sink);
        for (thread, ranges) in &wanted.spaces {
            let space = self.space_of(*thread)?;
            let (now, rest) = match space.copy {
                Frozen::Held => (ranges.clone(), Vec::new()),
                _ if space.has_fork_advice => part_by_fork_advice(space.task, ranges)?,
                _ => (Vec::new(), ranges.clone()),
            };
            if !now.is_empty() {
                wanted.unchanged.push(self.read_space(*thread, space.task, &now, keep)?);
            }
            later.extend((!rest.is_empty()).then_some((*thread, rest)));
        }
        self.read_objects(wanted, false, keep)?;
        self.handover.release();
        held.pass_on(&mut |to, at, pages| {
            self.handover.check().and_then(|()| sink(to, at, pages))
        })?;

        self.threads.values_mut().for_each(|(task, state, _)| note_names_and_signals(*task, state));
        for (thread, ranges) in later {
            let space = self.space_of(thread)?;
            let twin = if let Frozen::Twin(twin) = &space.copy { Some(twin) } else { None };
            let read = self.read_space(thread, twin.map_or(space.task, Twin::task), &ranges, sink);
            if twin.is_some_and(|twin| !twin.is_alive()) {
                return Err(io::Error::other("the program came to need its twin's room"));
            }
            wanted.unchanged.push(read?);
        }
        self.read_objects(wanted, true, sink)?;
        self.spaces.clear();
        let spent = clock_gettime(ClockId::ThreadCPUTime);
        self.cost = Duration::new(spent.tv_sec as u64, spent.tv_nsec as u32);
        self.handover.check()
    }

    fn conclude(&mut self, outcome: &io::Result<()>) {
        self.handover.conclude(outcome.as_ref().map(|()| self.cost).map_err(ToString::to_string));
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        self.handover.conclude(Err("the trace could not take it".into()));
    }
}

/// Only a debugger uses these, so they may be a moment newer than the snapshot.
fn note_names_and_signals(task: Task, state: &mut ThreadState) {
    let by_default = [Signal::SIGCHLD, Signal::SIGCONT, Signal::SIGURG, Signal::SIGWINCH];
    let by_default: u64 = by_default.iter().map(|signal| signal.bit()).sum();
    let [ignored, caught] = task.status_masks(["SigIgn", "SigCgt"]).unwrap_or_default();
    (state.name, state.ignored_signals) = (task.proc().comm().ok(), ignored | by_default & !caught);
}

/// The parts of `ranges` that a `fork` leaves out or wipes, and the rest.
fn part_by_fork_advice(task: Task, ranges: &[Span]) -> io::Result<(Vec<Span>, Vec<Span>)> {
    let mut mappings = maps::read_in_detail(task)?;
    mappings.retain(|(_, details)| ["dc", "wf", "dp"].iter().any(|flag| details.has_flag(flag)));
    Ok(spans::split(ranges, &mappings.iter().map(|(it, _)| it.range).collect::<Vec<_>>()))
}

fn unknown_thread() -> io::Error {
    io::Error::other("the events have a thread that the recorder does not")
}
