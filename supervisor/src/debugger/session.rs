//! The [`Debugger`]: what a client can ask, and which part answers.
//!
//! It holds the replayer, and these owners: the [`Timeline`] of checkpoints behind the present, the
//! [`StartingPoints`] from which a timeline begins, the client's [`Traps`], the [`History`], and a
//! [`Diversion`] or a [`Partway`] while there is one. A [`Request`] moves the process through a
//! [`Run`], which borrows the replayer and the timeline.

mod excursions;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use rrpage::layout::RESERVED;
use trace_format::{Addr, ObjectId, Registers, Span, ThreadId};

use super::alarm::{Alarm, Interrupted};
use super::catches::Catches;
use super::diversion::Diversion;
use super::history::History;
use super::inspect::{self, Mapping, ProcessInfo, ThreadInfo};
use super::jumps::{StartingPoints, Subject};
use super::options::{self, Options};
use super::partway::Partway;
use super::request::Request;
use super::run::Run;
use super::stop::{Direction, Motion, Stop, StopReason};
use super::timeline::{Moment, Timeline};
use super::traps::Traps;
use super::travel;
use crate::executor::{Condition, Watchpoint};
use crate::replay::{AddressSpace, Divergence, ReplayedThread, Replayer};
use crate::trace::census::Census;
use crate::trace::{Damaged, ProcessFacts, Trace};
use crate::tracee::{ExtendedState, SignalInfo};

/// After a step that took less than this, measuring the checkpoints' memory would cost more than the
/// step did.
const SHORT_STEP: Duration = Duration::from_millis(20);

const READS_ITS_CODE: &str = "the search went astray, probably since the program reads code that held a \
    breakpoint. From now on breakpoints change no memory. The replay stands where the search had got to";

pub struct Debugger {
    trace: Trace,
    replayer: Replayer,
    timeline: Timeline,
    starts: StartingPoints,
    traps: Traps,
    diversion: Option<Diversion>,
    /// The copy that the client is shown, if it has stopped inside an instruction.
    partway: Option<Partway>,
    history: History,
    /// The stop at the present moment, unless a jump led here.
    last_stop: Option<Stop>,
    /// The latest signal that a run has stopped for, with its thread.
    last_signal: Option<(ThreadId, SignalInfo)>,
    /// Whether going forward repeats the output, which it does not on the way to the first stop.
    echoes: bool,
}

/// A moment that the user can return to, from anywhere and any number of times.
pub struct Bookmark {
    timeline: Timeline,
    subject: Subject,
    /// How many repetitions of the next instruction were shown as done.
    repetitions: Option<u64>,
    last_stop: Option<Stop>,
}

impl Debugger {
    /// Stops where the options say: by default, at the first instruction of the first process.
    pub fn new(trace: &Trace, options: &Options) -> Result<Self> {
        let (origin, census) = options.origin(trace)?;
        let mut replayer = Replayer::new(trace, options.output)?;
        let _pinned = replayer.pin();
        let starts =
            match (StartingPoints::reach(&mut replayer, origin), trace.without_first_segment()) {
                (Err(error), Some(rest)) if error.is::<Damaged>() => {
                    let event = rest.stops_before() + 1;
                    eprintln!("backspin: warning: doing without all before event {event}: {error}");
                    drop((replayer, _pinned));
                    return Self::new(&rest, options);
                }
                (reached, _) => reached?,
            };
        let mut debugger = Self {
            trace: trace.clone(),
            timeline: Timeline::new(&replayer, options.checkpoint_memory)?,
            replayer,
            starts,
            traps: Traps::default(),
            diversion: None,
            partway: None,
            history: History::new(trace),
            last_stop: None,
            last_signal: None,
            echoes: false,
        };
        if let Some(census) = census {
            debugger.go_to_position(&census, &mut || false)?;
        } else if options.end {
            debugger.go_to_end()?;
        }
        Ok(Self { echoes: true, ..debugger })
    }

    /// Moves the process until something stops it.
    ///
    /// It polls `interrupted` every few tens of milliseconds. After an error, such as damage or a
    /// divergence, the process is still at some moment that can be inspected and left.
    pub fn resume(
        &mut self,
        direction: Direction,
        motion: Motion,
        interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<Stop> {
        let (_pinned, began) = (self.replayer.pin(), Instant::now());
        let mut outcome = self.travel(direction, motion, interrupted);
        // A program that reads its own code sees an `int3` there. That part is played again with none.
        if let Err(error) = &outcome
            && error.is::<Divergence>()
            && self.timeline.may_have_seen_int3
        {
            self.traps.forbids_int3 = true;
            self.replay_without_int3(interrupted)?;
            outcome = match direction {
                Direction::Forward => self.travel(direction, motion, interrupted),
                Direction::Backward => Err(anyhow!(READS_ITS_CODE)),
            };
        }
        let mut stop = outcome?;
        if self.partway.is_none() && (motion == Motion::Continue || began.elapsed() > SHORT_STEP) {
            self.timeline.tidy(&mut self.replayer);
        }
        match stop.reason {
            StopReason::Exec => {
                self.traps.clear();
                self.starts.subject.note_new_timeline();
            }
            StopReason::Signal(info) => self.last_signal = Some((stop.thread, info)),
            _ => {}
        }
        self.last_stop = Some(stop);
        stop.thread = self.fatal_signal().map_or(stop.thread, |(thread, _)| thread);
        if !self.all_threads().any(|(id, _)| id == stop.thread) {
            stop.thread = self.oldest_thread().0;
        }
        Ok(*self.last_stop.insert(stop))
    }

    fn travel(
        &mut self,
        direction: Direction,
        motion: Motion,
        interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<Stop> {
        let last = self.last_stop.take().map(|stop| stop.reason);
        let repetitions = self.leave_partway()?;
        let (process, alarm) = (self.starts.process(), Alarm::new(interrupted)?);
        self.replayer.output().set_echo(false);
        if direction == Direction::Backward && !self.starts.subject.has_timeline() {
            let (program, thread) = (self.facts().start, self.current_thread());
            match self.starts.move_timeline(&mut self.replayer, &mut self.timeline, program, &alarm)
            {
                Ok(true) => {}
                Ok(false) => return Ok(Stop { thread, reason: StopReason::Start }),
                Err(error) if error.is::<Interrupted>() => {
                    return Ok(Stop { thread, reason: StopReason::Interrupted });
                }
                Err(error) => return Err(error),
            }
        }
        self.starts.subject.note_motion();
        self.replayer.output().set_echo(self.echoes && direction == Direction::Forward);
        let request = Request { direction, motion, traps: &self.traps, last, repetitions };
        let mut run = Run::new(&mut self.replayer, &mut self.timeline, process, alarm);
        let (stop, repetitions) = request.carry_out(&mut run)?;
        drop(run);
        self.enter_partway(repetitions).map(|()| stop)
    }

    /// Goes from the start of the timeline, or from a snapshot, to the present event, with no trap.
    fn replay_without_int3(&mut self, interrupted: &mut dyn FnMut() -> bool) -> Result<()> {
        let (index, alarm) = (self.replayer.position().index(), Alarm::new(interrupted)?);
        self.timeline.may_have_seen_int3 = false;
        let mut run =
            Run::new(&mut self.replayer, &mut self.timeline, self.starts.process(), alarm);
        run.begin_tidying_up();
        run.rewind(run.timeline().start())?;
        run.rewind(Moment::at(index))?;
        travel::run_to_event(&mut run, index)
    }

    fn enter_partway(&mut self, repetitions: Option<u64>) -> Result<()> {
        let entered = repetitions.map(|done| Partway::enter(&mut self.replayer, done));
        self.partway = entered.transpose()?.flatten();
        Ok(())
    }

    fn leave_partway(&mut self) -> Result<Option<u64>> {
        self.partway.take().map(|partway| partway.leave(&mut self.replayer)).transpose()
    }

    /// The stop at the present moment, unless a jump led here.
    pub fn last_stop(&self) -> Option<Stop> {
        self.last_stop
    }

    /// At the end of a process that a signal killed, that signal and the thread that got it.
    pub fn fatal_signal(&self) -> Option<(ThreadId, SignalInfo)> {
        let StopReason::End { status: Some(status) } = self.last_stop?.reason else { return None };
        self.last_signal.filter(|(thread, info)| {
            i32::from(info.signal().0) == status & 0x7f
                && self.all_threads().any(|it| it.0 == *thread)
        })
    }

    pub fn bookmark(&mut self) -> Result<Bookmark> {
        let repetitions = self.leave_partway()?;
        let timeline = self.timeline.excerpt(&self.replayer)?;
        self.enter_partway(repetitions)?;
        Ok(Bookmark {
            timeline,
            subject: self.starts.subject,
            repetitions,
            last_stop: self.last_stop,
        })
    }

    /// The process that was debugged then becomes the debugged one again.
    pub fn go_to_bookmark(&mut self, bookmark: &Bookmark) -> Result<()> {
        (self.timeline, self.starts.subject) = (bookmark.timeline.clone(), bookmark.subject);
        self.last_stop = bookmark.last_stop;
        self.timeline.rewind(&mut self.replayer, bookmark.timeline.now())?;
        self.enter_partway(bookmark.repetitions)
    }

    /// Goes back to the first instruction that was debugged, in the process that it belongs to.
    pub fn restart(&mut self) -> Result<()> {
        (self.last_stop, self.partway) = (None, None);
        self.starts.restart(&mut self.replayer, &mut self.timeline)
    }

    /// The processes that are alive at this moment, oldest first.
    pub fn processes(&self) -> Vec<ProcessInfo> {
        let processes = self.replayer.processes().leaders().map(|thread| &thread.process);
        processes.map(|it| ProcessInfo { pid: it.pid, path: it.path.to_vec() }).collect()
    }

    /// The id of the process that runs at this moment, which need not be the debugged one.
    pub fn running_pid(&self) -> Option<i32> {
        self.replayer.processes().current().ok().map(|(thread, _)| thread.process.pid)
    }

    /// How a process ends, as `wait` gives it. It reads the whole trace.
    pub fn exit_status_of(&self, pid: i32) -> Option<i32> {
        let mut processes = Census::take(&self.trace, None).processes.into_values();
        Some(processes.find(|process| process.pid == pid)?.end?.status)
    }

    /// Debugs another process, from the same moment. Breakpoints and watchpoints are removed.
    pub fn switch_to(&mut self, pid: i32) -> Result<()> {
        let mut leaders = self.replayer.processes().leaders();
        let process = leaders.find(|thread| thread.process.pid == pid).map(|it| it.process.id);
        drop(leaders);
        let process =
            process.with_context(|| format!("process {pid} is not alive at this moment"))?;
        if process != self.starts.process() {
            self.discard_copy()?;
            self.leave_partway()?;
            self.traps.clear();
            self.starts.subject.process = process;
        }
        Ok(())
    }

    /// What the kernel knew of the process at this moment. It reads the trace up to here.
    pub fn facts(&mut self) -> ProcessFacts {
        self.history.at(self.replayer.position().index()).process(self.starts.process())
    }

    /// The wall-clock time of this moment, in nanoseconds since 1970. It reads the trace up to here.
    pub fn time(&mut self) -> u64 {
        self.history.at(self.replayer.position().index()).time()
    }

    pub fn trace(&self) -> &Trace {
        &self.trace
    }

    /// Goes to just after an event, or to the process's start if that is later. Nothing moves if
    /// there is no such event in the process's life. After [`Interrupted`], the process is somewhere
    /// on the way, and another call goes on from there.
    pub fn go_to_event(&mut self, event: u64, interrupted: &mut dyn FnMut() -> bool) -> Result<()> {
        let alarm = Alarm::new(interrupted)?;
        let is_interrupted = || alarm.is_interrupted();
        let mut census = Census::around(&self.trace, event, &is_interrupted);
        if !census.processes.contains_key(&self.starts.process()) {
            census = Census::take_until(&self.trace, Some(event), &is_interrupted);
        }
        ensure!(!alarm.is_interrupted(), Interrupted);
        options::locate(&self.trace, &mut census, event)?;
        options::check_alive(&census, self.starts.process())?;
        drop(alarm);
        self.go_to_position(&census, interrupted)
    }

    fn go_to_position(
        &mut self,
        census: &Census,
        interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<()> {
        self.leave_partway()?;
        self.last_stop = None;
        self.starts.go_to_position(&mut self.replayer, &mut self.timeline, census, interrupted)
    }

    /// Damage in the trace counts as its end. Going forward from there reports the damage.
    fn go_to_end(&mut self) -> Result<()> {
        let is_ahead = |it: &Census| it.end > self.replayer.position().index();
        let last =
            Census::of_last_snapshot_with(&self.trace, self.starts.process()).filter(is_ahead);
        last.map_or(Ok(()), |census| self.go_to_position(&census, &mut || false))?;
        loop {
            match self.resume(Direction::Forward, Motion::Continue, &mut || false) {
                Ok(stop) if !matches!(stop.reason, StopReason::End { .. }) => {}
                Err(error) if !error.is::<Damaged>() => return Err(error),
                _ => return Ok(()),
            }
        }
    }

    /// The number of the latest stop event that was reached.
    pub fn event_number(&self) -> u64 {
        self.replayer.position().event_number()
    }

    /// How many automatic checkpoints there are, and the bytes that they hold.
    pub fn checkpoint_memory(&self) -> (usize, u64) {
        (self.timeline.checkpoint_count(), self.timeline.footprint(&self.replayer))
    }

    /// The thread that is running, or the oldest while another process is.
    pub fn current_thread(&self) -> ThreadId {
        let running =
            self.all_threads().find(|(id, _)| *id == self.replayer.processes().current_id());
        running.unwrap_or(self.oldest_thread()).0
    }

    /// The id that the process had in the recording.
    pub fn pid(&self) -> i32 {
        self.oldest_thread().1.process.pid
    }

    /// The process's threads, oldest first. There is always at least one.
    pub fn threads(&self) -> Vec<ThreadInfo> {
        let describe =
            |(id, it): (_, &ReplayedThread)| ThreadInfo { id, tid: it.tid, name: it.name.to_vec() };
        self.all_threads().map(describe).collect()
    }

    pub fn registers(&self, thread: ThreadId) -> Result<Registers> {
        self.replayer.processes().registers(thread).context("no such thread")
    }

    /// The thread's `xsave` area, in this machine's layout.
    pub fn extended_state(&self, thread: ThreadId) -> Result<ExtendedState> {
        let thread = self.replayer.processes().thread(thread).context("no such thread")?;
        Ok((*thread.extended).clone())
    }

    /// Fills as much of `buffer` as is mapped, whatever its protection, and says how much that was.
    pub fn read_memory(&self, address: Addr, buffer: &mut [u8]) -> usize {
        inspect::read_memory(self.space(), address, buffer)
    }

    pub fn auxv(&self) -> Vec<u8> {
        self.oldest_thread().1.process.auxv.to_vec()
    }

    /// The present program, and its recorded path.
    pub fn executable(&self) -> (ObjectId, Vec<u8>) {
        let process = &self.oldest_thread().1.process;
        (process.executable, process.path.to_vec())
    }

    /// The program's mappings, in order of address.
    pub fn mappings(&self) -> Vec<Mapping> {
        inspect::mappings(self.space(), self.replayer.objects())
    }

    /// The address need not be mapped now, nor at every moment that a run passes. Inserting and
    /// removing are cheap: a client may do both for every breakpoint at every stop.
    ///
    /// With `conditions`, which replace any earlier ones, it is hit only where one of them holds.
    pub fn insert_breakpoint(&mut self, address: Addr, conditions: Vec<Condition>) {
        let space = self.space().clone();
        self.traps.insert_breakpoint(address, conditions, &space);
    }

    pub fn remove_breakpoint(&mut self, address: Addr) {
        self.traps.remove_breakpoint(address);
    }

    /// Returns false, and does nothing, for memory that no program could have.
    pub fn insert_watchpoint(&mut self, watchpoint: Watchpoint) -> bool {
        self.traps.insert_watchpoint(watchpoint, self.space().host_to_read().task())
    }

    pub fn remove_watchpoint(&mut self, watchpoint: Watchpoint) {
        self.traps.remove_watchpoint(watchpoint);
    }

    /// They stay when the process starts another program, or another process is debugged.
    pub fn set_catches(&mut self, catches: Catches) {
        self.traps.catches = catches;
    }

    /// Whether a throwaway copy of the process stands in for the replay.
    pub fn is_in_copy(&self) -> bool {
        self.diversion.is_some()
    }

    /// The thread of the copy that is inside a function which the client has called.
    pub fn calling_thread(&self) -> Option<ThreadId> {
        self.diversion.as_ref()?.calling_thread(&self.replayer)
    }

    pub fn discard_copy(&mut self) -> Result<()> {
        self.diversion.take().map_or(Ok(()), |diversion| diversion.discard(&mut self.replayer))
    }

    /// Changes a thread of the copy, which is made if there is none.
    pub fn set_registers(
        &mut self,
        thread: ThreadId,
        general: Registers,
        extended: ExtendedState,
    ) -> Result<()> {
        let (diversion, replayer) = self.divert()?;
        diversion.set_registers(replayer, thread, general, extended)
    }

    /// Changes the memory of the copy, which is made if there is none.
    pub fn write_memory(&mut self, start: Addr, bytes: &[u8]) -> Result<()> {
        let (span, thread) = (Span { start, length: bytes.len() as u64 }, self.current_thread());
        ensure!(!span.overlaps(RESERVED), "that memory is not the program's");
        let (diversion, replayer) = self.divert()?;
        diversion.write_memory(replayer, thread, start, bytes)
    }

    /// Gives the copy, which is made if there is none, memory that the program does not have.
    pub fn map_in_copy(&mut self, span: Span) -> Result<()> {
        let thread = self.current_thread();
        let (diversion, replayer) = self.divert()?;
        diversion.map(replayer, thread, span)
    }

    /// Runs one thread of the copy, or steps it. Watchpoints do not apply.
    pub fn resume_copy(
        &mut self,
        thread: ThreadId,
        is_step: bool,
        interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<Stop> {
        let _pinned = self.replayer.pin();
        self.divert()?;
        let Self { diversion, replayer, traps, history, .. } = self;
        let (diversion, budget) =
            (diversion.as_ref().expect("it was just made"), is_step.then_some(1));
        diversion.run(replayer, thread, budget, traps.breakpoints(), history, interrupted)
    }

    fn divert(&mut self) -> Result<(&Diversion, &mut Replayer)> {
        let diversion = match self.diversion.take() {
            Some(diversion) => diversion,
            None => Diversion::begin(&self.replayer, self.starts.process())?,
        };
        Ok((self.diversion.insert(diversion), &mut self.replayer))
    }

    fn all_threads(&self) -> impl Iterator<Item = (ThreadId, &ReplayedThread)> {
        self.replayer.processes().threads_of(self.starts.process())
    }

    fn oldest_thread(&self) -> (ThreadId, &ReplayedThread) {
        self.all_threads().next().expect("no run passes the end of the process")
    }

    fn space(&self) -> &AddressSpace {
        self.replayer.processes().space_of(self.oldest_thread().1)
    }
}
