//! Takes the trace's next event, and hands it to the part that it concerns.
//!
//! Four owners hold all that events have built up, and a checkpoint is a clone of them: the
//! [`Position`] in the trace, the [`Processes`], the [`Objects`] and the [`PointFinder`]. The others
//! only decide how events are played: the [`Batcher`], the [`Output`] and the [`Affinity`].
//!
//! An owner that finds the program off its recorded course returns a [`Mismatch`]. Only the replayer
//! knows the event and the thread, so it turns that into a [`Divergence`].

use anyhow::{Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use trace_format::{Event, ProcessId, Span, Stream, ThreadId};

use super::address_space::AddressSpace;
use super::affinity::Affinity;
use super::batch::{self, Batcher, Ended};
use super::channel::Channel;
use super::checkpoint::{self, Checkpoint};
use super::error::{Divergence, Mismatch, damaged, mismatch};
use super::host::HostTask;
use super::objects::Objects;
use super::observer::{Observer, Played, Unobserved};
use super::output::{self, Author, Output, OutputOptions};
use super::point_finder::PointFinder;
use super::position::Position;
use super::processes::Processes;
use super::stops::{self, Arrival};
use super::thread::{ReplayedThread, ThreadNaming};
use super::{checks, counted, effects, place};
use crate::cpu::{Relayout, this_cpu};
use crate::executor::{Counted, Outcome, Reason, Request};
use crate::points::{self, Search};
use crate::procfs::maps::Mapping;
use crate::sys::affinity::Pinned;
use crate::trace::snapshots::PageReader;
use crate::trace::{Entry, Summary, Trace};
use crate::tracee::{ExtendedState, Signal};

pub struct Replayer {
    trace: Trace,
    relayout: Relayout,
    position: Position,
    processes: Processes,
    objects: Objects,
    points: PointFinder,
    batcher: Batcher,
    output: Output,
    affinity: Affinity,
    pages: PageReader,
}

impl Replayer {
    /// A replayer on the present core, which leaves all counting to the executor, as a debugger needs.
    pub fn new(trace: &Trace, output: OutputOptions) -> Result<Self> {
        Self::on_core(trace, output, rustix::thread::sched_getcpu(), false)
    }

    pub fn on_core(
        trace: &Trace,
        output: OutputOptions,
        core: usize,
        may_use_counter: bool,
    ) -> Result<Self> {
        let affinity = Affinity::new(core);
        let _pinned = affinity.pin();
        let channel = Channel::new()?;
        let blank = AddressSpace::new(HostTask::blank(&channel)?);
        // Every object and every address space takes a descriptor.
        let maximum = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
        Ok(Self {
            trace: trace.clone(),
            relayout: Relayout::new(&trace.header().cpu, &this_cpu()),
            position: Position::start_of(trace),
            processes: Processes::new(blank),
            objects: Objects::default(),
            points: PointFinder::new(may_use_counter),
            batcher: Batcher::new(channel),
            output: Output::new(output),
            affinity,
            pages: PageReader::default(),
        })
    }

    pub fn trace(&self) -> &Trace {
        &self.trace
    }

    /// Starts afresh where `start`, which is the same trace, does, and plays any snapshot there.
    /// After an error, the replayer has to be restored or started again.
    pub fn start_again(&mut self, start: &Trace) -> Result<()> {
        self.position = Position::start_of(start);
        self.objects = Objects::default();
        self.processes.clear();
        self.points.clear();
        let end = start.start().map_or(0, |snapshot| snapshot.index);
        while self.position.index() < end {
            let is_effect = self.peek()?.is_some_and(|entry| !entry.event().is_stop());
            ensure!(is_effect, damaged("a snapshot has too few events"));
            self.play(&mut Unobserved)?;
        }
        Ok(())
    }

    /// Converts `xsave` areas from the recording CPU's layout to this one's.
    pub(super) fn relayout(&self) -> &Relayout {
        &self.relayout
    }

    /// An `xsave` area as the recording's CPU would have laid it out, less its trailing zeros.
    pub(super) fn as_recorded(&self, state: &ExtendedState) -> Vec<u8> {
        let area = Relayout::new(&this_cpu(), &self.trace.header().cpu).apply(state.trimmed());
        ExtendedState::from_area(area).trimmed().into()
    }

    pub fn position(&self) -> &Position {
        &self.position
    }

    pub fn processes(&self) -> &Processes {
        &self.processes
    }

    pub fn objects(&self) -> &Objects {
        &self.objects
    }

    pub fn output(&mut self) -> &mut Output {
        &mut self.output
    }

    /// Keeps this thread on the core that the tasks run on.
    pub fn pin(&self) -> Pinned {
        self.affinity.pin()
    }

    /// The cores on which further replays of the trace can run.
    pub fn spare_cores(&self) -> Vec<usize> {
        self.affinity.spare_cores(&self.trace)
    }

    /// The next event, or `None` after the last.
    pub fn peek(&mut self) -> Result<Option<Entry>> {
        self.position.peek()
    }

    /// Plays the next event, and perhaps more that the observer allows. After an error, the event
    /// that failed is still the next.
    pub fn play(&mut self, observer: &mut dyn Observer) -> Result<Played> {
        self.dispatch(observer).map_err(|error| self.locate(error))
    }

    fn dispatch(&mut self, observer: &mut dyn Observer) -> Result<Played> {
        let Some(entry) = self.peek()? else { return Ok(Played::Events) };
        let event = entry.event();
        effects::check_ranges(&event)?;
        if batch::starts_with(&event, &self.processes) {
            self.play_batch(observer)
        } else if self.needs_executor(&event) {
            let outcome = self.run_counted(Request::default(), None)?;
            self.arrive(outcome.reason).map(|()| Played::Events)
        } else {
            self.play_alone(&entry, observer)
        }
    }

    fn play_batch(&mut self, observer: &mut dyn Observer) -> Result<Played> {
        let Self { batcher, position, processes, objects, output, .. } = self;
        let next =
            |position: &mut Position| position.peek().map(|it| it.expect("the batch held it"));
        match batcher.play(position, processes, objects, output, observer)? {
            Ended::BetweenEvents => Ok(Played::Events),
            Ended::Claimed => Ok(Played::Claimed),
            Ended::Arrived(arrival) => {
                let entry = next(position)?;
                self.complete(&entry, arrival).map(|()| Played::Events)
            }
            Ended::Unplayed => {
                let entry = next(position)?;
                self.play_alone(&entry, observer)
            }
        }
    }

    fn play_alone(&mut self, entry: &Entry, observer: &mut dyn Observer) -> Result<Played> {
        let event = entry.event();
        if event.is_stop() {
            let (thread, space) = self.processes.current_mut()?;
            let Some(arrival) = stops::run_natively(thread, space, observer)? else {
                return Ok(Played::Claimed);
            };
            self.complete(entry, arrival)?;
        } else {
            self.apply(&event)?;
            self.pass(entry);
        }
        Ok(Played::Events)
    }

    /// Checks the current thread against a stop, and passes that.
    fn complete(&mut self, stop: &Entry, arrival: Arrival) -> Result<()> {
        let (thread, space) = self.processes.current_mut()?;
        stops::complete(thread, space, &stop.event(), arrival)?;
        self.pass(stop);
        Ok(())
    }

    /// Moves on from the next event, which has been played or is for another replayer to play.
    pub(super) fn pass(&mut self, entry: &Entry) {
        let (index, before) = (self.position.index(), self.position.event_number());
        self.position.pass(entry);
        if self.position.event_number() != before {
            self.processes.note_stop(self.processes.current_id(), index, before + 1);
        }
    }

    /// Forgets the current thread, whose next program is for another replayer to play.
    pub(super) fn give_up_thread(&mut self) -> Result<()> {
        self.processes.exit()
    }

    fn apply(&mut self, effect: &Event) -> Result<()> {
        let Self { processes, objects, points, .. } = self;
        match *effect {
            Event::Switch(thread) => processes.switch_to(thread),
            Event::Spawn(ref spawn) => processes.spawn(spawn)?,
            Event::Exec(ref exec) => {
                processes.exec(exec, objects.path(exec.executable).unwrap_or_default())?
            }
            Event::Exit { .. } => processes.exit()?,
            Event::ThreadName(name) => processes.rename(name.0)?,
            Event::ThreadPast(ref past) => {
                let (thread, _) = processes.current_mut()?;
                let (index, number) = past.last_stop.unzip();
                thread.last_stop = index.and_then(|index| self.trace.index_of(index));
                (thread.tid, thread.last_event) = (past.tid, number.unwrap_or(0));
            }
            Event::ProcessPast(ref past) => {
                processes.current_mut()?.0.ignored_signals = past.ignored_signals
            }
            Event::Pages(ref pages) => {
                self.pages.read(&self.trace, pages, &mut |start, bytes| match pages.object {
                    Some(id) => objects.write(id, start.0, bytes),
                    None => processes.current_mut()?.1.fill(start, bytes),
                })?;
                pages.object.inspect(|_| processes.invalidate_views());
            }
            Event::ObjectClear { id, offset, length } => {
                objects.clear(id, offset, length)?;
                processes.invalidate_views();
            }
            Event::Return(result) => {
                let (thread, space) = processes.current_mut()?;
                if let Some(tap) = &self.output.tap {
                    tap.before_return(
                        space.host_to_read().task(),
                        self.position.index(),
                        &thread.registers,
                        result,
                    );
                }
                thread.registers.rax = result as u64;
            }
            Event::Completion(ref completion) => {
                if let Some(tap) = &self.output.tap {
                    let task = processes.current()?.1.host_to_read().task();
                    tap.before_completion(task, self.position.index(), completion);
                }
            }
            Event::SetRegisters { registers, extended } => {
                let area = (!extended.0.is_empty()).then(|| self.relayout.apply(extended.0));
                processes.set_registers(registers, area)?;
            }
            Event::BindToCore { core, identity } => {
                if let Some(core) = self.affinity.bind(core as usize, identity) {
                    processes.pin_to(core)?;
                }
            }

            Event::Write { address, bytes } => {
                processes.current_mut()?.1.write(address, bytes.0)?
            }
            Event::Poke { address, bytes } => processes.current_mut()?.1.poke(address, bytes.0)?,
            Event::Detour(ref detour) => processes.current_mut()?.1.add_detour(detour)?,

            Event::Object { id, size, stored, path } => {
                objects.add(&self.trace, id, size, stored, path.0)?
            }
            Event::ObjectWrite { id, offset, bytes } => {
                objects.write(id, offset, bytes.0)?;
                processes.invalidate_views();
            }
            Event::ObjectResize { id, size } => {
                objects.resize(id, size)?;
                processes.invalidate_views();
            }
            Event::ObjectRetire(id) => objects.retire(id),
            Event::ObjectCheck { id, offset, length, digest } => {
                objects.check(id, offset, length, digest)?
            }
            Event::Unrecorded(why) => {
                let why = why.replace(char::is_control, "?");
                return Err(mismatch("a trace of all that the program saw", format!("that {why}")));
            }

            Event::PageHashes(pairs) => points.add_hashes(pairs)?,
            Event::Branches(count) => points.set_count(Counted::Branches, count),
            Event::Laps { site, count } => points.set_count(Counted::Laps(site), count),
            Event::Input { address, length, digest } => {
                let cpu = || self.trace.header().cpu;
                checks::check_input(processes.current()?, (address, length, digest), cpu)?
            }
            Event::Sample { address, length, digest } => {
                let cpu = || self.trace.header().cpu;
                checks::check_sample(processes.current()?.1, (address, length, digest), cpu)?
            }
            Event::HashesLost => points.warn_of_lost_hashes(self.position.event_number() + 1),
            Event::Checksum => points.verify_checksum(processes.current()?.1)?,

            Event::Output { stream, address, length, digest } => {
                let task = processes.current()?.1.host_to_read().task();
                self.repeat(
                    stream,
                    &output::read_checked(task, Span { start: address, length }, digest)?,
                );
            }
            Event::OutputCopy { stream, bytes } => self.repeat(stream, bytes.0),
            Event::End { early: Some(why) } => {
                let why = why.replace(char::is_control, "?");
                let note =
                    format!("backspin: the recording ends here, before the program did: {why}\n");
                self.repeat(Stream::Stderr, note.as_bytes());
            }
            Event::Signal { .. }
            | Event::Clock(_)
            | Event::End { .. }
            | Event::Warning(_)
            | Event::Chaos { .. }
            | Event::Delay(_) => {}

            Event::Map { .. }
            | Event::Unmap(_)
            | Event::Protect { .. }
            | Event::Advise { .. }
            | Event::Remap { .. } => unreachable!("it starts a batch"),
            Event::Enter(_) | Event::Instruction { .. } | Event::Fault { .. } | Event::Point(_) => {
                unreachable!("it is a stop")
            }
        }
        Ok(())
    }

    fn repeat(&self, stream: Stream, bytes: &[u8]) {
        let author = self.processes.thread(self.processes.current_id()).map(Author::of);
        self.output.repeat(author.unwrap_or_default(), stream, bytes);
    }

    /// Whether the current thread would run past this event if it ran natively.
    pub fn needs_executor(&self, event: &Event) -> bool {
        let has_no_trap = |(_, space)| counted::untrapped_cpuid(space, event).is_some();
        match event {
            Event::Point(_) => true,
            Event::Instruction { .. } => self.processes.current().is_ok_and(has_no_trap),
            _ => false,
        }
    }

    /// Runs towards the next event, a stop, and leaves passing that to [`Self::arrive`]. The run
    /// ends with [`Reason::Probe`] at `goal`, or at the stop if that is a point.
    pub fn run_counted(&mut self, request: Request, goal: Option<&mut Search>) -> Result<Outcome> {
        let run = || {
            let entry = self.position.peek()?;
            let event = entry.as_ref().map(Entry::event);
            let (thread, space) = self.processes.current_mut()?;
            if let Some(Event::Point(point)) = &event {
                self.points.begin(point.clone(), &self.relayout, thread, space)?;
            }
            let may_change = |mapping: &Mapping| self.objects.has_changed(&mapping.name);
            let request = Request { may_change: Some(&may_change), ..request };
            counted::run(thread, space, event.as_ref(), request, goal.or(self.points.search()))
        };
        run().map_err(|error| self.locate(error))
    }

    /// Checks and passes the stop that a counted run has come to.
    pub fn arrive(&mut self, reason: Reason) -> Result<()> {
        let Some(entry) = self.peek()? else { return Ok(()) };
        if reason == Reason::Probe {
            self.points.finish();
            self.pass(&entry);
            return Ok(());
        }
        let arrival = counted::arrive(self.processes.current_mut()?.0, reason, &entry.event())?;
        self.complete(&entry, arrival).map_err(|error| self.locate(error))
    }

    /// A goal for [`Self::run_counted`], at which a re-run of the current thread is as it is now.
    pub fn search_for_present(&mut self) -> Result<Search> {
        let (thread, space) = self.processes.current_mut()?;
        thread.registers.rip = space.patches().origin(thread.registers.ip()).0;
        let host = space.host_to_read();
        host.load(thread)?;
        Ok(points::search_for_present(&host.stopped(), host.memory())?)
    }

    /// Gives the current address space a task that no checkpoint shares, and returns it.
    pub fn unshare_current_space(&mut self) -> Result<&AddressSpace> {
        let (_, space) = self.processes.current_mut()?;
        space.host_to_change()?;
        Ok(space)
    }

    /// Makes a thread the current one, and lends it to be changed. That takes the replay off its
    /// trace, so no event may be played until a checkpoint has been restored.
    pub fn divert(&mut self, thread: ThreadId) -> Result<(&mut ReplayedThread, &mut AddressSpace)> {
        self.processes.switch_to(thread);
        self.processes.current_mut()
    }

    /// Runs the thread that was [diverted](Self::divert) last, under the executor.
    pub fn run_diverted(&mut self, request: Request) -> Result<Outcome> {
        let entry = self.peek().ok().flatten();
        let (thread, space) = self.processes.current_mut()?;
        counted::run(thread, space, entry.as_ref().map(Entry::event).as_ref(), request, None)
    }

    /// This and the next three note what a debugger has learned, on which no event depends.
    pub fn rename_tid(&mut self, tid: i32, name: &[u8]) {
        self.processes.rename_tid(tid, name);
    }

    pub fn set_naming(&mut self, naming: Option<ThreadNaming>) {
        self.processes.set_naming(naming);
    }

    pub fn set_restarted_call(&mut self, number: Option<u32>) -> Result<()> {
        let (thread, _) = self.processes.current_mut()?;
        thread.restarted_call = number.map(|number| (number, thread.last_stop));
        Ok(())
    }

    pub fn set_ignored(&mut self, process: ProcessId, signal: Signal, is_ignored: bool) {
        self.processes.set_ignored(process, signal, is_ignored);
    }

    pub fn checkpoint(&self) -> Result<Checkpoint> {
        Ok(Checkpoint {
            position: self.position.clone(),
            processes: self.processes.clone(),
            objects: self.objects.clone(),
            points: self.points.clone(),
            contents: self.objects.save()?,
        })
    }

    pub fn restore(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        self.position = checkpoint.position.clone();
        self.processes = checkpoint.processes.clone();
        self.objects = checkpoint.objects.clone();
        self.points = checkpoint.points.clone();
        self.objects.restore(&self.trace, &checkpoint.contents)
    }

    /// Makes later checkpoints of large heaps cheaper.
    pub fn use_huge_pages(&mut self) {
        self.processes.spaces_mut().for_each(AddressSpace::use_huge_pages);
    }

    /// The bytes that `checkpoints` hold beyond what the present state needs.
    pub fn footprint<'a>(&self, checkpoints: impl Iterator<Item = &'a Checkpoint>) -> u64 {
        checkpoint::footprint(&self.processes, checkpoints)
    }

    /// Turns a [`Mismatch`] into a [`Divergence`] at the next event. An effect counts as part of the
    /// stop before it.
    pub(super) fn locate(&mut self, error: anyhow::Error) -> anyhow::Error {
        let Mismatch { expected, found } = match error.downcast() {
            Ok(mismatch) => mismatch,
            Err(other) => return other,
        };
        let is_stop = matches!(self.peek(), Ok(Some(entry)) if entry.event().is_stop());
        let event = self.position.event_number() + u64::from(is_stop);
        let current = self.processes.current().ok();
        let tid = current.map_or(0, |(thread, _)| thread.tid);
        let backtrace =
            current.map_or(Vec::new(), |it| place::backtrace(it, &self.objects, &self.trace));
        // The recorder may have learned of the cause only later, so this reads the whole trace.
        let warnings = Summary::of(&self.trace).warnings;
        Divergence { event, tid, expected, found, backtrace, warnings }.into()
    }
}
