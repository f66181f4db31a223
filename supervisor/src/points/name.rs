//! Recording: describing a stopped thread's state.

use std::io;
use std::sync::{Arc, Mutex};

use trace_format::page_hash::page_hash;
use trace_format::{Addr, Event, Span};

use super::dirty::{DirtyTracking, WriteTracker, Written};
use super::draft::{Draft, Legacy};
use super::hashes::{self, Hashed};
use super::{pages, resident};
use crate::tracee::{Memory, Stopped, Task, is_gone};

/// Names the points of one address space. A `fork` or an `exec` needs a new one.
pub struct Namer {
    method: Method,
    legacy: Arc<Mutex<Legacy>>,
}

enum Method {
    /// The first point tries the kernel's tracking. This holds what the user asked for.
    Unchosen(Option<DirtyTracking>),
    Tracked(WriteTracker),
    HashAll,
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
            Some(DirtyTracking::Hash) => Method::HashAll,
            wanted => Method::Unchosen(wanted),
        };
        Self { method, legacy: Arc::default() }
    }

    /// Begins the point of a task that is stopped between two of the program's own instructions. The
    /// task does not run. `stretch` is a number that changes at each stop in the address space.
    pub fn draft(
        &mut self,
        stopped: &Stopped,
        memory: &Memory,
        stretch: u64,
        cpu_nanoseconds: u64,
    ) -> io::Result<Draft> {
        let listed = match &mut self.method {
            Method::Tracked(tracker) => (tracker.take_written(stopped.task(), stretch)?, false),
            Method::HashAll | Method::Unchosen(_) => (resident::all(stopped.task())?, true),
        };
        Draft::new(stopped, memory, cpu_nanoseconds, listed, self.legacy.clone())
    }

    /// Whether points list only the pages that were written.
    pub fn tracks_writes(&self) -> bool {
        matches!(self.method, Method::Tracked(_))
    }

    pub fn tracker(&self) -> Option<&WriteTracker> {
        if let Method::Tracked(tracker) = &self.method { Some(tracker) } else { None }
    }

    /// See [`WriteTracker::set_aside`].
    pub fn set_aside_written(&mut self, task: Task, stretch: impl Fn() -> u64) -> u64 {
        let Method::Tracked(tracker) = &mut self.method else { return 0 };
        tracker.set_aside(task, stretch)
    }

    /// Notes the present state of memory, with no effect on points. It may inject syscalls.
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

    /// The first call may [inject](Stopped::inject) syscalls. Until then, points list every page.
    pub fn choose_method(&mut self, stopped: &mut Stopped) -> io::Result<()> {
        if let Method::Unchosen(wanted) = self.method {
            self.method = Method::choose(stopped, wanted)?;
        }
        Ok(())
    }
}

impl Method {
    fn choose(stopped: &mut Stopped, wanted: Option<DirtyTracking>) -> io::Result<Self> {
        match crate::faults::as_one(|| WriteTracker::new(stopped)) {
            Ok(tracker) => Ok(Self::Tracked(tracker)),
            Err(error) if is_gone(&error) => Err(error),
            Err(_) if wanted.is_none() => Ok(Self::HashAll),
            Err(error) => Err(io::Error::other(format!(
                "cannot track dirty pages with userfaultfd: {error}; it needs Linux 6.7, and a \
                 container may refuse it, so let Backspin choose the method"
            ))),
        }
    }
}

/// Emits `PageHashes` and a `Checksum` for all that the program has written. The task does not run.
pub fn checksum(task: Task, memory: &Memory, emit: &mut dyn FnMut(&Event)) -> io::Result<()> {
    hashes::emit(&hash_all(task, memory)?, emit);
    emit(&Event::Checksum);
    Ok(())
}

fn hash_all(task: Task, memory: &Memory) -> io::Result<Vec<Hashed>> {
    let mut hashes = Vec::new();
    let all = resident::all(task)?.into_iter().flat_map(pages::each_in);
    pages::read(Some(task), memory, all, |page, bytes| hashes.push([page.0, page_hash(bytes)]));
    Ok(hashes)
}
