//! All that a trace's events have built up, but for registers and the contents of memory.
//!
//! It is kept from the events and not from the kernel's account of the process, because a snapshot
//! has to be what replay would have: with the same objects, patches, and room for stacks to grow.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use rangemap::RangeSet;
use trace_format::{
    Addr, Backing, Call, Event, Exec, Instruction, ObjectId, PAGE_SIZE, ProcessId, Span, Spawn,
    ThreadId,
};

use super::layout::Layout;
use super::source::{ChangedObject, View, Wanted};
use crate::trace::ProcessFacts;

/// An object that the program cannot reach by any file, and that is as small as the vDSO, has its
/// contents kept here for as long as only events change them.
const LARGEST_KEPT_OBJECT: u64 = 64 << 10;

const MOST_WARNINGS: usize = 64;

const EVERYWHERE: Span = Span { start: Addr::NULL, length: u64::MAX };

/// Cloning it copies no layout.
#[derive(Clone)]
pub struct Outline {
    /// The index of the next event, and the number of the latest stop.
    pub(super) index: u64,
    pub(super) stops: u64,
    pub(super) nanoseconds: u64,
    pub(super) chaos_seed: Option<u64>,
    /// What the recorder has warned of, which may explain a divergence long after.
    pub(super) warnings: Vec<Arc<str>>,
    pub(super) current: ThreadId,
    pub(super) threads: BTreeMap<ThreadId, Thread>,
    pub(super) processes: BTreeMap<ProcessId, Counted<Process>>,
    /// By the index of the event that made each.
    pub(super) spaces: BTreeMap<u64, Counted<Arc<Layout>>>,
    pub(super) objects: BTreeMap<ObjectId, Object>,
    /// Events have come that a later `Point` or `Checksum` needs.
    is_within_point: bool,
}

/// Something with the number of threads that have it.
pub(super) type Counted<T> = (T, u32);

#[derive(Clone)]
pub(super) struct Thread {
    pub tid: i32,
    pub process: ProcessId,
    pub space: u64,
    pub name: Option<Arc<[u8]>>,
    pub last_stop: Option<(u64, u64)>,
    pub call: Option<Call>,
    /// Whether its registers are still those with which it entered that call.
    pub is_entering: bool,
}

#[derive(Clone)]
pub(super) struct Process {
    pub pid: i32,
    pub birth: u64,
    pub executable: ObjectId,
    pub auxv: Arc<[u8]>,
    pub facts: ProcessFacts,
}

#[derive(Clone)]
pub(super) struct Object {
    pub path: Arc<[u8]>,
    pub stored: bool,
    pub first_size: u64,
    pub size: u64,
    /// The pages that may differ from its first contents.
    changed: RangeSet<u64>,
    /// See [`LARGEST_KEPT_OBJECT`].
    pub contents: Option<Vec<u8>>,
}

impl Default for Outline {
    fn default() -> Self {
        let (threads, processes, spaces, objects) = Default::default();
        Self {
            index: 0,
            stops: 0,
            nanoseconds: 0,
            chaos_seed: None,
            warnings: Vec::new(),
            current: ThreadId(1),
            threads,
            processes,
            spaces,
            objects,
            is_within_point: false,
        }
    }
}

impl Outline {
    /// Takes the next event of a trace that has its beginning.
    #[inline]
    pub fn follow(&mut self, event: &Event) {
        self.stops += u64::from(event.is_stop());
        self.apply(event);
        self.index += 1;
    }

    /// Takes the calls at the start of `events` that leave nothing here but their count, as most do.
    #[inline]
    pub fn skim(&mut self, events: &mut &[u8]) {
        let skipped = Event::skip_calls(events, ProcessFacts::cares_for);
        (self.index, self.stops) = (self.index + skipped.events, self.stops + skipped.calls);
    }

    /// Gives up on an event that makes no sense, which replay will refuse too.
    #[inline]
    fn apply(&mut self, event: &Event) -> Option<()> {
        match *event {
            Event::Switch(thread) => self.current = thread,
            Event::Clock(time) => self.nanoseconds = self.nanoseconds.max(time),
            Event::Chaos { seed } => self.chaos_seed = Some(seed),
            Event::Warning(text) => {
                self.warnings.extend((self.warnings.len() < MOST_WARNINGS).then(|| text.into()))
            }
            Event::Enter(ref call) => self.stop(Some(call.clone()))?,
            Event::Instruction { .. } | Event::Fault { .. } => self.stop(None)?,
            Event::Point(_) => {
                self.is_within_point = false;
                self.stop(None)?
            }
            Event::PageHashes(_) | Event::HashesLost | Event::Branches(_) | Event::Laps { .. } => {
                self.is_within_point = true
            }
            Event::Checksum => self.is_within_point = false,
            Event::Return(result) => {
                let call = self.thread()?.call.take()?;
                if ProcessFacts::cares_for(call.number) {
                    self.process()?.facts.note_call(&call, result);
                }
            }
            Event::SetRegisters { .. } => self.thread()?.is_entering = false,
            Event::ThreadName(name) => self.thread()?.name = Some(name.0.into()),
            Event::ThreadPast(ref past) => self.thread()?.tid = past.tid,
            Event::ProcessPast(ref past) => {
                let facts = &mut self.process()?.facts;
                facts.resume(past, facts.start);
            }
            Event::Spawn(ref spawn) => self.spawn(spawn)?,
            Event::Exec(ref exec) => self.exec(exec),
            Event::Exit { .. } => self.remove_current(),

            Event::Map { range, protection, backing } => {
                self.process()?.facts.vacate(range);
                self.layout()?.map(range, protection, backing);
                self.expose(range, backing)?
            }
            Event::Unmap(range) => {
                self.process()?.facts.vacate(range);
                self.layout()?.unmap(range)
            }
            Event::Protect { range, protection } => self.layout()?.protect(range, protection),
            Event::Advise { range, advice } => self.layout()?.advise(range, advice),
            Event::Remap { from, to, keep_source } => {
                self.layout()?.remap(from, to, keep_source);
                for (range, backing) in self.layout()?.views(to).collect::<Vec<_>>() {
                    self.expose(range, backing);
                }
            }
            Event::Detour(ref it) => self.layout()?.patch(it.address, Some(it.stub), event),
            Event::Poke { address, bytes } => {
                if bytes.0.len() <= 3 && bytes.0.first() == Some(&Instruction::CPUID_TRAP) {
                    self.layout()?.patch(address, None, event)
                }
            }
            Event::BindToCore { core, identity } => self.layout()?.core = Some((core, identity)),

            Event::Object { id, size, stored, path } => {
                let is_kept = !stored && size <= LARGEST_KEPT_OBJECT;
                let (path, changed) = (path.0.into(), RangeSet::new());
                let contents = is_kept.then(|| vec![0; size as usize]);
                let object = Object { path, stored, first_size: size, size, changed, contents };
                self.objects.insert(id, object);
            }
            Event::ObjectWrite { id, offset, bytes } => {
                self.objects.get_mut(&id)?.write(offset, bytes.0)
            }
            Event::ObjectResize { id, size } => {
                let object = self.objects.get_mut(&id)?;
                object.note_change(size..object.size);
                object.size = size;
            }
            Event::ObjectRetire(id) => drop(self.objects.remove(&id)),

            // These change only registers and memory, or nothing at all.
            Event::Write { .. }
            | Event::Input { .. }
            | Event::Completion(_)
            | Event::Sample { .. }
            | Event::Output { .. }
            | Event::OutputCopy { .. }
            | Event::Signal { .. }
            | Event::End { .. }
            | Event::Delay(_)
            | Event::Unrecorded(_)
            | Event::ObjectCheck { .. } => {}
            // Only snapshots hold these.
            Event::Pages(_) | Event::ObjectClear { .. } => {}
        }
        Some(())
    }

    /// Whether a snapshot can be taken before the next event.
    pub fn allows_snapshot(&self) -> bool {
        !self.is_within_point && !self.threads.is_empty()
    }

    /// The objects of which the trace has a copy, with their paths.
    pub fn stored_objects(&self) -> impl Iterator<Item = (ObjectId, &[u8])> {
        self.objects.iter().filter(|(_, it)| it.stored).map(|(id, it)| (*id, &*it.path))
    }

    /// The pages that a snapshot has to hold.
    pub fn wanted(&self) -> Wanted {
        let (mut wanted, mut views) = (Wanted::default(), BTreeMap::<_, Vec<_>>::new());
        for (layout, threads) in self.spaces_with_threads() {
            wanted.spaces.push((threads[0], layout.private_ranges()));
            for (range, backing) in layout.views(EVERYWHERE) {
                if let Backing::Private { object, offset } | Backing::Shared { object, offset } =
                    backing
                {
                    let is_shared = matches!(backing, Backing::Shared { .. });
                    let view = View { thread: threads[0], range, offset, is_shared };
                    views.entry(object).or_default().push(view);
                }
            }
        }
        for (&id, object) in &self.objects {
            let (changed, views) = (object.changed_pages(), views.remove(&id).unwrap_or_default());
            if !changed.is_empty() {
                wanted.objects.push(ChangedObject { id, changed, views });
            }
        }
        wanted
    }

    /// Each address space with its threads, the oldest first in both.
    pub(super) fn spaces_with_threads(&self) -> Vec<(&Layout, Vec<ThreadId>)> {
        let mut threads = BTreeMap::<_, Vec<_>>::new();
        self.threads.iter().for_each(|(id, it)| threads.entry(it.space).or_default().push(*id));
        let mut spaces: Vec<_> =
            threads.into_iter().map(|(space, ids)| (&*self.spaces[&space].0, ids)).collect();
        spaces.sort_by_key(|(_, threads)| threads[0]);
        spaces
    }

    #[inline]
    fn stop(&mut self, call: Option<Call>) -> Option<()> {
        let last_stop = Some((self.index, self.stops));
        let thread = self.thread()?;
        (thread.last_stop, thread.call, thread.is_entering) = (last_stop, call, true);
        Some(())
    }

    fn spawn(&mut self, spawn: &Spawn) -> Option<()> {
        let (parent, index) = (self.threads.get(&self.current)?.clone(), self.index);
        if !self.processes.contains_key(&spawn.process) {
            let old = self.process()?;
            let facts = old.facts.for_child(index, old.pid);
            let process = Process { pid: spawn.pid, birth: index, facts, ..old.clone() };
            self.processes.insert(spawn.process, (process, 0));
        }
        if !spawn.shares_memory {
            self.spaces.insert(index, (self.spaces[&parent.space].0.clone(), 0));
        }
        let space = if spawn.shares_memory { parent.space } else { index };
        self.add(spawn.thread, Thread::new(spawn.tid, spawn.process, space, parent.name));
        Some(())
    }

    fn exec(&mut self, exec: &Exec) {
        let (old, threads) = self.processes.remove(&exec.process).unzip();
        let process = Process {
            pid: exec.pid,
            birth: old.as_ref().map_or(self.index, |old| old.birth),
            executable: exec.executable,
            auxv: exec.auxv.0.into(),
            facts: ProcessFacts::after_exec(old.map(|it| it.facts), self.index, exec.arguments.0),
        };
        self.processes.insert(exec.process, (process, threads.unwrap_or(0)));
        self.spaces.insert(self.index, Default::default());
        self.add(self.current, Thread::new(exec.pid, exec.process, self.index, None));
    }

    fn add(&mut self, id: ThreadId, thread: Thread) {
        self.processes.entry(thread.process).and_modify(|(_, threads)| *threads += 1);
        self.spaces.entry(thread.space).and_modify(|(_, threads)| *threads += 1);
        let former = self.threads.insert(id, thread);
        self.release(former);
    }

    fn remove_current(&mut self) {
        let former = self.threads.remove(&self.current);
        self.release(former);
    }

    fn release(&mut self, former: Option<Thread>) {
        fn leave<K: Ord, T>(all: &mut BTreeMap<K, Counted<T>>, key: K) {
            if let Some((_, threads)) = all.get_mut(&key) {
                *threads -= 1;
                if *threads == 0 {
                    all.remove(&key);
                }
            }
        }
        if let Some(thread) = former {
            leave(&mut self.processes, thread.process);
            leave(&mut self.spaces, thread.space);
        }
    }

    /// Notes that stores may reach an object through this view.
    fn expose(&mut self, range: Span, backing: Backing) -> Option<()> {
        if let Backing::Shared { object, offset } = backing {
            self.objects.get_mut(&object)?.note_change(offset..offset.saturating_add(range.length));
        }
        Some(())
    }

    #[inline]
    fn thread(&mut self) -> Option<&mut Thread> {
        self.threads.get_mut(&self.current)
    }

    fn process(&mut self) -> Option<&mut Process> {
        let id = self.thread()?.process;
        Some(&mut self.processes.get_mut(&id)?.0)
    }

    fn layout(&mut self) -> Option<&mut Layout> {
        let id = self.thread()?.space;
        Some(Arc::make_mut(&mut self.spaces.get_mut(&id)?.0))
    }
}

impl Thread {
    fn new(tid: i32, process: ProcessId, space: u64, name: Option<Arc<[u8]>>) -> Self {
        Self { tid, process, space, name, last_stop: None, call: None, is_entering: false }
    }
}

impl Object {
    fn write(&mut self, offset: u64, bytes: &[u8]) {
        let end = offset.saturating_add(bytes.len() as u64);
        self.size = self.size.max(end);
        match self.contents.as_mut().and_then(|it| it.get_mut(offset as usize..end as usize)) {
            Some(place) => place.copy_from_slice(bytes),
            None => self.note_change(offset..end),
        }
    }

    fn note_change(&mut self, bytes: Range<u64>) {
        let pages = Addr(bytes.start).page_down().0
            ..bytes.end.div_ceil(PAGE_SIZE).saturating_mul(PAGE_SIZE);
        if !bytes.is_empty() {
            self.changed.insert(pages);
        }
    }

    /// As far as it now reaches.
    fn changed_pages(&self) -> Vec<Range<u64>> {
        let end = self.size.div_ceil(PAGE_SIZE).saturating_mul(PAGE_SIZE);
        let within = self.changed.iter().map(|pages| pages.start..pages.end.min(end));
        within.filter(|pages| !pages.is_empty()).collect()
    }
}
