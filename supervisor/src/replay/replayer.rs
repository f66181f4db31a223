//! The state of a replay, and its main loop.

use std::collections::BTreeMap;

use anyhow::Result;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use trace_format::{Event, ProcessId, Registers, ThreadId};

use super::approach::LazyCounter;
use super::channel::Channel;
use super::host::Host;
use super::lanes::Lane;
use super::objects::{Contents, Objects};
use super::observer::{Observer, Played};
use super::output::OutputOptions;
use super::space::{Space, SpaceId};
use super::threads::Thread;
use super::{batch, effects};
use crate::cpu::{Relayout, this_cpu};
use crate::executor::Request;
use crate::points::{PageHashes, Search};
use crate::sys::affinity::Pinned;
use crate::trace::{Cursor, Entry, Trace};

pub struct Replayer {
    pub(super) trace: Trace,
    pub(super) channel: Channel,
    /// What every `Exec` starts from.
    pub(super) blank: Space,
    pub(super) core: usize,
    /// Whether the user has been told that this machine lacks a core that the trace is bound to.
    pub(super) warned_of_core: bool,
    /// How many bytes of events the next batch may hold.
    pub(super) batch_size: usize,
    /// Whether the program's output is repeated.
    pub echo: bool,
    pub output_options: OutputOptions,
    /// With no debugger, its place among the replayers that share the trace.
    pub(super) lane: Option<Lane>,
    pub(super) relayout: Relayout,
    pub(super) counter: LazyCounter,
    pub state: State,
}

/// All that a replay has built up, apart from the contents of objects.
#[derive(Clone)]
pub struct State {
    pub(super) cursor: Cursor,
    /// How many events have passed, which is the index of the next.
    pub index: u64,
    /// How many of those were stops.
    pub stops: u64,
    /// The thread that the next event belongs to.
    pub current: ThreadId,
    pub threads: BTreeMap<ThreadId, Thread>,
    pub spaces: BTreeMap<SpaceId, Space>,
    pub objects: Objects,
    /// For the next `Point` or `Checksum`.
    pub(super) page_hashes: PageHashes,
    /// For the next `Point`, if a count names it.
    pub(super) branches: Option<u64>,
    /// For the next event, once its thread has started towards that point.
    pub(super) search: Option<Search>,
}

impl State {
    /// Oldest first.
    pub fn threads_of(&self, process: ProcessId) -> impl Iterator<Item = (ThreadId, &Thread)> {
        let threads = self.threads.iter().filter(move |(_, thread)| thread.process.id == process);
        threads.map(|(id, thread)| (*id, thread))
    }

    /// A thread's registers as the program knows them, which is never in a stub.
    pub fn registers(&self, thread: ThreadId) -> Option<Registers> {
        let Thread { registers, space, .. } = self.threads.get(&thread)?;
        Some(Registers { rip: self.spaces[space].patches.origin(registers.ip()).0, ..*registers })
    }

    /// The events to come, up to any damage.
    pub fn upcoming(&self) -> impl Iterator<Item = Entry> {
        let mut cursor = self.cursor.clone();
        std::iter::from_fn(move || cursor.read().ok()?)
    }
}

/// A state that a replay can return to, any number of times.
pub struct Snapshot {
    pub(super) state: State,
    pub(super) contents: Contents,
}

impl Replayer {
    pub fn new(trace: &Trace) -> Result<Self> {
        Self::on_core(trace, rustix::thread::sched_getcpu())
    }

    pub(super) fn on_core(trace: &Trace, core: usize) -> Result<Self> {
        let _pinned = Pinned::to(core);
        let channel = Channel::new()?;
        let blank = Space::new(Host::blank(&channel)?);
        // Every object and every address space takes a descriptor.
        let maximum = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
        let state = State {
            cursor: trace.cursor(),
            index: 0,
            stops: 0,
            current: ThreadId(1),
            threads: BTreeMap::new(),
            spaces: BTreeMap::new(),
            objects: Objects::default(),
            page_hashes: PageHashes::default(),
            branches: None,
            search: None,
        };
        let relayout = Relayout::new(&trace.header().cpu, &this_cpu());
        let (trace, batch_size) = (trace.clone(), batch::SMALLEST);
        Ok(Self {
            trace,
            channel,
            blank,
            core,
            warned_of_core: false,
            batch_size,
            echo: false,
            output_options: OutputOptions::default(),
            lane: None,
            relayout,
            counter: LazyCounter::new(|| None),
            state,
        })
    }

    /// Moves this thread to the core that the tasks run on. Supervisor and task take turns, and
    /// waking one on another core costs several times as much.
    pub fn pin(&self) -> Pinned {
        Pinned::to(self.core)
    }

    /// The next event, or `None` after the last.
    pub fn peek(&mut self) -> Result<Option<Entry>> {
        self.state.cursor.peek()
    }

    /// Plays the next event, and perhaps more that the observer allows. After an error, the event
    /// that failed is still the next.
    pub fn play(&mut self, observer: &mut dyn Observer) -> Result<Played> {
        let Some(entry) = self.peek()? else { return Ok(Played::Events) };
        let event = entry.event();
        effects::check_ranges(&event)?;
        if batch::starts_with(&event) {
            return self.play_batch(observer);
        }
        if let (Event::Point(point), None) = (&event, &self.state.search) {
            let branches_passed = self.approach_point()?;
            self.begin_search(point.clone(), branches_passed)?;
        }
        if self.needs_executor(&event)? {
            let outcome = self.run_counted(Request::default(), None)?;
            return self.arrive(outcome.reason).map(|()| Played::Events);
        }
        if !event.is_stop() {
            self.apply(&event)?;
        } else if self.run_to(&event, observer)? == Played::Claimed {
            return Ok(Played::Claimed);
        }
        self.pass(&entry);
        Ok(Played::Events)
    }

    /// Moves on from an event that has been played.
    pub(super) fn pass(&mut self, entry: &Entry) {
        let state = &mut self.state;
        if entry.event().is_stop() {
            state.stops += 1;
            if let Some(thread) = state.threads.get_mut(&state.current) {
                (thread.last_stop, thread.last_event) = (Some(state.index), state.stops);
            }
        }
        state.index += 1;
        state.cursor.advance(entry);
    }

    pub fn snapshot(&self) -> Result<Snapshot> {
        Ok(Snapshot { state: self.state.clone(), contents: self.state.objects.save()? })
    }

    pub fn restore(&mut self, snapshot: &Snapshot) -> Result<()> {
        self.state = snapshot.state.clone();
        self.state.objects.restore(&self.trace, &snapshot.contents)
    }
}
