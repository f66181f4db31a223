//! Writes one snapshot.

use std::collections::BTreeMap;
use std::io;

use trace_format::{
    Addr, Bytes, Call, Event, Exec, ObjectId, Pages, Pairs, ProcessPast, Spawn, ThreadId,
    ThreadPast,
};

use super::catalog::Landmark;
use super::layout::Layout;
use super::outline::{Outline, Process};
use super::pages::{PAGE, PageWriter, Run};
use super::source::{Source, Target, ThreadState, Wanted};
use crate::trace::Emit;
use crate::trace::chunks::ChunkWriter;
use crate::trace::files::Directory;
use crate::trace::parts::{PARTIAL_SNAPSHOT, PartName};

/// The fastest level that still finds repeats within a page.
const COMPRESSION_LEVEL: i32 = 1;
const CHUNK_TARGET: usize = 256 << 10;
/// So that an event stays far below the limit on its payload.
const MOST_RUNS_PER_EVENT: usize = 4096;

/// A snapshot that is yet to be written.
pub struct Draft {
    pub outline: Outline,
    pub number: u32,
    /// Of the chunk that holds the next event.
    pub offset: u64,
}

/// What a whole snapshot takes on the disk.
pub struct Written {
    pub own_bytes: u64,
    /// In the store that has its number.
    pub page_bytes: u64,
    pub stores: Vec<u32>,
}

/// Is asked before each write, with the bytes that the snapshot would then have taken in all.
pub type Admit<'a> = &'a dyn Fn(&std::fs::File, u64) -> io::Result<()>;

type Runs = BTreeMap<Target, Vec<Run>>;

impl Draft {
    /// A snapshot gets its name only once it is whole, and leaves no file if it fails.
    pub fn write(
        &self,
        directory: &Directory,
        source: &mut dyn Source,
        pages: &mut PageWriter,
        admit: Admit,
    ) -> io::Result<Written> {
        let written = self.try_to_write(directory, source, pages, admit);
        if written.is_err() {
            pages.abandon(self.number);
            let _ = directory.remove(&PartName::Pages(self.number).to_string());
            let _ = directory.remove(PARTIAL_SNAPSHOT);
        }
        written
    }

    fn try_to_write(
        &self,
        directory: &Directory,
        source: &mut dyn Source,
        pages: &mut PageWriter,
        admit: Admit,
    ) -> io::Result<Written> {
        let Self { outline, number, offset } = self;
        let Some(first) = outline.threads.values().next().filter(|_| outline.allows_snapshot())
        else {
            return Err(io::Error::other("the events do not stand between two stops"));
        };
        let store_name = PartName::Pages(*number).to_string();
        let mut store = ChunkWriter::new(directory.create(&store_name)?, 0, COMPRESSION_LEVEL)?;
        let mut wanted = outline.wanted();
        let mut runs = self.store_pages(directory, &mut wanted, source, pages, &mut |chunk| {
            let offset = store.length();
            store.append_if(chunk, admit).map(|()| offset)
        })?;
        if store.length() == 0 {
            directory.remove(&store_name)?;
        }
        // The loader then decompresses each chunk once for each target.
        runs.values_mut().for_each(|runs| runs.sort_unstable());

        let (mut chunks, mut events) = (vec![Vec::new()], 0);
        let describer = Describer { outline, wanted: &wanted, source, runs: &runs, pages };
        describer.describe(&mut |event| {
            if chunks.last().is_some_and(|last| last.len() >= CHUNK_TARGET) {
                chunks.push(Vec::new());
            }
            let last = chunks.last_mut().expect("there is always one");
            postcard::to_io(event, last).expect("every event has an encoding");
            events += 1;
        })?;
        let landmark = Landmark {
            index: outline.index,
            stops: outline.stops,
            offset: *offset,
            nanoseconds: outline.nanoseconds,
            first_process: first.process,
            events,
            chunks: chunks.len() as u32,
            pages: runs.values().flatten().map(|run| u64::from(run.pages)).sum(),
            stores: pages.used_stores(),
        };
        chunks.insert(0, postcard::to_stdvec(&landmark).map_err(io::Error::other)?);

        let mut file = ChunkWriter::new(directory.create(PARTIAL_SNAPSHOT)?, 0, COMPRESSION_LEVEL)?;
        for chunk in chunks {
            file.append_if(&chunk, |file, length| admit(file, store.length() + length))?;
        }
        directory.rename(PARTIAL_SNAPSHOT, &PartName::Snapshot(*number).to_string())?;
        let by_space = runs.into_iter().filter_map(|(target, runs)| match target {
            Target::Space(thread) => Some((outline.threads[&thread].space, runs)),
            Target::Object(_) => None,
        });
        pages.commit(by_space.collect());
        Ok(Written {
            own_bytes: file.length(),
            page_bytes: store.length(),
            stores: landmark.stores,
        })
    }

    fn store_pages(
        &self,
        directory: &Directory,
        wanted: &mut Wanted,
        source: &mut dyn Source,
        pages: &mut PageWriter,
        append: super::pages::Append,
    ) -> io::Result<Runs> {
        let (outline, mut runs) = (&self.outline, Runs::new());
        let starts_as_zeros = |target, page| match target {
            Target::Space(thread) => {
                outline.spaces[&outline.threads[&thread].space].0.starts_as_zeros(Addr(page))
            }
            Target::Object(_) => true,
        };
        source.read(wanted, &mut |target, start, bytes| {
            let runs = runs.entry(target).or_default();
            for (start, page) in (start..).step_by(PAGE).zip(bytes.chunks_exact(PAGE)) {
                if page == [0; PAGE] && starts_as_zeros(target, start) {
                    continue;
                }
                Run::add(runs, start, pages.add(self.number, page, append)?);
            }
            Ok(())
        })?;
        for (thread, spans) in &wanted.unchanged {
            let old = pages.latest_within(outline.threads[thread].space, spans);
            let carried = pages.carry((directory, self.number), old, append)?;
            runs.entry(Target::Space(*thread)).or_default().extend(carried);
        }
        pages.flush(self.number, append).map(|()| runs)
    }
}

/// Makes a snapshot's events, once its pages are stored.
struct Describer<'a> {
    outline: &'a Outline,
    wanted: &'a Wanted,
    source: &'a dyn Source,
    runs: &'a Runs,
    pages: &'a PageWriter,
}

impl Describer<'_> {
    fn describe(&self, emit: Emit) -> io::Result<()> {
        let outline = self.outline;
        outline.chaos_seed.into_iter().for_each(|seed| emit(&Event::Chaos { seed }));
        outline.warnings.iter().for_each(|text| emit(&Event::Warning(text)));
        self.describe_objects(emit);
        for (layout, threads) in outline.spaces_with_threads() {
            self.describe_space(layout, &threads, emit)?;
        }
        emit(&Event::Switch(outline.current));
        Ok(())
    }

    fn describe_objects(&self, emit: Emit) {
        for (&id, object) in &self.outline.objects {
            let (size, stored, path) = (object.first_size, object.stored, Bytes(&object.path));
            emit(&Event::Object { id, size, stored, path });
            if let Some(bytes) = &object.contents {
                emit(&Event::ObjectWrite { id, offset: 0, bytes: Bytes(bytes) });
            }
        }
        for object in &self.wanted.objects {
            for pages in &object.changed {
                let (offset, length) = (pages.start, pages.end - pages.start);
                emit(&Event::ObjectClear { id: object.id, offset, length });
            }
            self.describe_pages(Target::Object(object.id), Some(object.id), emit);
        }
        // Whole pages may have been written past an object's end.
        for (&id, object) in &self.outline.objects {
            if object.size != object.first_size || self.runs.contains_key(&Target::Object(id)) {
                emit(&Event::ObjectResize { id, size: object.size });
            }
        }
    }

    fn describe_space(&self, layout: &Layout, threads: &[ThreadId], emit: Emit) -> io::Result<()> {
        let (outline, first) = (self.outline, threads[0]);
        let mut described = Vec::new();
        for &id in threads {
            let (thread, state) = (&outline.threads[&id], self.source.thread(id)?);
            let (process, (known, _)) = (thread.process, &outline.processes[&thread.process]);
            let Process { pid, executable, .. } = *known;
            emit(&Event::Switch(first));
            if id == first {
                let (arguments, auxv) = (Bytes(&known.facts.arguments), Bytes(&known.auxv));
                emit(&Event::Clock(outline.nanoseconds));
                emit(&Event::Exec(Exec { process, pid, executable, arguments, auxv }));
                layout.describe(emit);
                self.describe_pages(Target::Space(first), None, emit);
            } else {
                let (tid, rsp, fs_base) =
                    (thread.tid, state.registers.rsp, state.registers.fs_base);
                let shares_memory = true;
                let spawn = Spawn { thread: id, tid, process, pid, shares_memory, rsp, fs_base };
                emit(&Event::Spawn(spawn));
                emit(&Event::Switch(id));
            }
            self.describe_thread(id, &state, emit)?;
            if !described.contains(&process) {
                described.push(process);
                describe_process(known, state.ignored_signals, emit);
            }
        }
        Ok(())
    }

    fn describe_thread(&self, id: ThreadId, state: &ThreadState, emit: Emit) -> io::Result<()> {
        let (thread, registers) = (&self.outline.threads[&id], state.registers.normalized());
        if let Some(call) = thread.call.as_ref().filter(|_| thread.is_entering)
            && Call::new(registers.rax as u32, call.args.len(), &registers) != *call
        {
            return Err(io::Error::other("a thread is not where its events have it"));
        }
        emit(&Event::SetRegisters { registers, extended: Bytes(&state.extended) });
        if let Some(name) = state.name.as_deref().or(thread.name.as_deref()) {
            emit(&Event::ThreadName(Bytes(name)));
        }
        let (tid, last_stop, call) = (thread.tid, thread.last_stop, thread.call.clone());
        emit(&Event::ThreadPast(ThreadPast { tid, last_stop, call }));
        Ok(())
    }

    fn describe_pages(&self, target: Target, object: Option<ObjectId>, emit: Emit) {
        let runs = self.runs.get(&target).map_or(&[][..], Vec::as_slice);
        let by_chunk = runs.chunk_by(|a, b| a.first.shares_chunk_with(b.first));
        for runs in by_chunk.flat_map(|runs| runs.chunks(MOST_RUNS_PER_EVENT)) {
            let pairs: Vec<_> =
                runs.iter().map(|it| [it.start, it.first.as_run(it.pages)]).collect();
            let (store, chunk) = (runs[0].first.store, self.pages.chunk_of(runs[0].first));
            emit(&Event::Pages(Pages { object, store, chunk, runs: Pairs::new(&pairs) }));
        }
    }
}

fn describe_process(Process { birth, facts, .. }: &Process, ignored_signals: u64, emit: Emit) {
    let undumped: Vec<_> = facts.undumped.iter().map(|it| [it.start.0, it.length]).collect();
    let ids: Vec<_> = facts.ids.iter().map(|(call, id)| [call.id() as u64, *id as u64]).collect();
    emit(&Event::ProcessPast(ProcessPast {
        parent_pid: facts.parent_pid,
        birth: *birth,
        start: facts.start,
        began_with_exec: facts.began_with_exec,
        ignored_signals,
        heap: facts.heap,
        undumped: Pairs::new(&undumped),
        ids: Pairs::new(&ids),
    }));
}
