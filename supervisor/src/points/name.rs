//! Recording: describing a stopped thread's state.

use std::io;

use trace_format::page_hash::page_hash;
use trace_format::{Addr, Bytes, Event, MAX_PAYLOAD, Pairs, Point, Span};

use super::dirty::{DirtyTracking, WriteTracker, Written};
use super::hashes::{self, Hashed};
use super::witnesses::{History, Witnesses};
use super::{pages, resident};
use crate::tracee::{Memory, Stopped, Task, is_gone};

/// Names the points of one address space. A `fork` or an `exec` needs a new one.
pub struct Namer {
    method: Method,
    history: History,
}

enum Method {
    /// The first point tries the kernel's tracking. This holds what the user asked for.
    Unchosen(Option<DirtyTracking>),
    Tracked(WriteTracker),
    /// This holds every page's hash at the last point, in order of address.
    HashAll(Vec<Hashed>),
}

/// What an address space held at some moment.
pub enum Baseline {
    Tracked(Written),
    Hashes(Vec<Hashed>),
}

impl Namer {
    /// With no method given, it uses the fastest that works.
    pub fn new(method: Option<DirtyTracking>) -> Self {
        let method = match method {
            Some(DirtyTracking::Hash) => Method::HashAll(Vec::new()),
            wanted => Method::Unchosen(wanted),
        };
        Self { method, history: History::default() }
    }

    /// Emits `PageHashes` and a `Point` for a task that is stopped between two of the program's own
    /// instructions. The first call may [inject](Stopped::inject) syscalls.
    pub fn name(
        &mut self,
        stopped: &mut Stopped,
        memory: &Memory,
        cpu_nanoseconds: u64,
        emit: &mut dyn FnMut(&Event),
    ) -> io::Result<()> {
        self.choose_method(stopped)?;
        self.describe(stopped, memory, cpu_nanoseconds, emit)
    }

    /// Notes the present state of memory, with no effect on points. It too may inject syscalls.
    pub fn baseline(&mut self, stopped: &mut Stopped, memory: &Memory) -> io::Result<Baseline> {
        self.choose_method(stopped)?;
        Ok(match &self.method {
            Method::Tracked(tracker) => Baseline::Tracked(tracker.add_reader(stopped.task())?),
            _ => Baseline::Hashes(hash_all(stopped.task(), memory)?),
        })
    }

    /// The writable pages that may have changed since [`Self::baseline`].
    pub fn changed_since(
        &self,
        baseline: &Baseline,
        task: Task,
        memory: &Memory,
    ) -> io::Result<Vec<Span>> {
        match (baseline, &self.method) {
            (Baseline::Tracked(reader), Method::Tracked(tracker)) => tracker.take(task, reader),
            (Baseline::Tracked(_), _) => unreachable!("a method is chosen for good"),
            (Baseline::Hashes(old), _) => {
                let changed =
                    hash_all(task, memory)?.into_iter().filter(|it| old.binary_search(it).is_err());
                Ok(changed.map(|[page, _]| Span::pages(Addr(page), 1)).collect())
            }
        }
    }

    fn choose_method(&mut self, stopped: &mut Stopped) -> io::Result<()> {
        if let Method::Unchosen(wanted) = self.method {
            self.method = Method::choose(stopped, wanted)?;
        }
        Ok(())
    }

    /// Like [`Self::name`], for a task in its exit stop, which can run no injected call.
    pub fn name_last(
        mut self,
        stopped: &Stopped,
        memory: &Memory,
        cpu_nanoseconds: u64,
        emit: &mut dyn FnMut(&Event),
    ) -> io::Result<()> {
        if let Method::Unchosen(_) = self.method {
            self.method = Method::HashAll(Vec::new());
        }
        self.describe(stopped, memory, cpu_nanoseconds, emit)
    }

    /// The part of [`Self::name`] that follows the choice of a method. The task does not run.
    pub(super) fn describe(
        &mut self,
        stopped: &Stopped,
        memory: &Memory,
        cpu_nanoseconds: u64,
        emit: &mut dyn FnMut(&Event),
    ) -> io::Result<()> {
        let (task, registers) = (stopped.task(), stopped.registers()?.normalized());
        let (spans, previous) = match &self.method {
            Method::Tracked(tracker) => (tracker.take_written(task)?, &[][..]),
            Method::HashAll(previous) => (resident::all(task)?, &previous[..]),
            Method::Unchosen(_) => unreachable!(),
        };

        let mut witnesses = Witnesses::new(memory, registers, &mut self.history);
        let mut previous = previous.iter().peekable();
        let (mut changed, mut unchanged) = (Vec::new(), Vec::new());
        pages::read(task, memory, spans.into_iter().flat_map(pages::each_in), |page, bytes| {
            let hashed = [page.0, page_hash(bytes)];
            while previous.next_if(|old| old[0] < page.0).is_some() {}
            let is_changed = previous.peek() != Some(&&hashed);
            witnesses.look_at(page, bytes, is_changed);
            if is_changed { &mut changed } else { &mut unchanged }.push(hashed);
        });
        // This also finds out whether the task lived until all its pages were read.
        let extended = stopped.extended_state()?;

        // A page that looks the same as last time may have been different in between.
        emit_hashes(&changed, emit);
        emit_hashes(&hashes::as_runs(&unchanged), emit);
        emit(&Event::Point(Point {
            registers,
            extended: Bytes(extended.trimmed()),
            witnesses: Pairs::new(&witnesses.finish()),
            cpu_nanoseconds,
        }));
        if let Method::HashAll(all) = &mut self.method {
            unchanged.append(&mut changed);
            unchanged.sort();
            *all = unchanged;
        }
        Ok(())
    }
}

impl Method {
    fn choose(stopped: &mut Stopped, wanted: Option<DirtyTracking>) -> io::Result<Self> {
        match crate::faults::as_one(|| WriteTracker::new(stopped)) {
            Ok(tracker) => Ok(Self::Tracked(tracker)),
            Err(error) if is_gone(&error) => Err(error),
            Err(_) if wanted.is_none() => Ok(Self::HashAll(Vec::new())),
            Err(error) => Err(io::Error::other(format!(
                "cannot track dirty pages with userfaultfd: {error}; it needs Linux 6.7, and a \
                 container may refuse it, so let Backspin choose the method"
            ))),
        }
    }
}

/// Emits `PageHashes` and a `Checksum` for all that the program has written. The task does not run.
pub fn checksum(task: Task, memory: &Memory, emit: &mut dyn FnMut(&Event)) -> io::Result<()> {
    emit_hashes(&hash_all(task, memory)?, emit);
    emit(&Event::Checksum);
    Ok(())
}

fn hash_all(task: Task, memory: &Memory) -> io::Result<Vec<Hashed>> {
    let mut hashes = Vec::new();
    let all = resident::all(task)?.into_iter().flat_map(pages::each_in);
    pages::read(task, memory, all, |page, bytes| hashes.push([page.0, page_hash(bytes)]));
    Ok(hashes)
}

fn emit_hashes(hashes: &[Hashed], emit: &mut dyn FnMut(&Event)) {
    for some in hashes.chunks(MAX_PAYLOAD / size_of::<Hashed>()) {
        emit(&Event::PageHashes(Pairs::new(some)));
    }
}
