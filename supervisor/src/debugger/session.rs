//! The [`Debugger`]: what a client can ask, and which part answers.
//!
//! It holds the replayer, and four owners: the [`Timeline`] of checkpoints behind the present, the
//! [`StartingPoints`] from which a timeline begins, the client's [`Traps`], and a [`Diversion`] while
//! there is one. A request that moves the process lends the first to a [`Run`].

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rrpage::layout::RESERVED;
use trace_format::{Addr, ObjectId, Registers, Span, ThreadId};

use super::alarm::{Alarm, Interrupted};
use super::backward::backward;
use super::diversion::Diversion;
use super::forward::forward;
use super::inspect::{self, Mapping, ThreadInfo};
use super::jumps::StartingPoints;
use super::options::{self, Options};
use super::run::Run;
use super::stop::{Direction, Motion, Stop, StopReason};
use super::timeline::{Moment, Timeline};
use super::traps::Traps;
use super::travel;
use crate::executor::{Condition, Watchpoint};
use crate::replay::{AddressSpace, Divergence, ReplayedThread, Replayer};
use crate::trace::census::Census;
use crate::trace::{Damaged, Trace};
use crate::tracee::ExtendedState;

/// After a step that took less than this, measuring the checkpoints' memory would cost more than the
/// step did.
const SHORT_STEP: Duration = Duration::from_millis(20);

pub struct Debugger {
    trace: Trace,
    replayer: Replayer,
    timeline: Timeline,
    starts: StartingPoints,
    traps: Traps,
    diversion: Option<Diversion>,
    /// Whether the last stop was for the signal that is the next event.
    is_at_signal: bool,
    /// Whether going forward repeats the output, which it does not on the way to the first stop.
    echoes: bool,
}

/// A moment that the user can return to, from anywhere and any number of times.
pub struct Bookmark {
    timeline: Timeline,
    is_at_signal: bool,
}

impl Debugger {
    /// Stops where the options say: by default, at the first instruction of the first process.
    pub fn new(trace: &Trace, options: &Options) -> Result<Self> {
        let (origin, census) = options.origin(trace)?;
        let mut replayer = Replayer::new(trace, options.output)?;
        let _pinned = replayer.pin();
        let starts = StartingPoints::reach(&mut replayer, origin)?;
        let mut debugger = Self {
            trace: trace.clone(),
            timeline: Timeline::new(&replayer, options.checkpoint_memory)?,
            replayer,
            starts,
            traps: Traps::default(),
            diversion: None,
            is_at_signal: false,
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
        let _pinned = self.replayer.pin();
        let (began, is_at_signal) = (Instant::now(), std::mem::take(&mut self.is_at_signal));
        self.replayer.output().set_echo(self.echoes && direction == Direction::Forward);
        let (process, alarm) = (self.starts.process(), Alarm::new(interrupted)?);
        let mut run = Run::new(&mut self.replayer, &mut self.timeline, process, alarm);
        let result = match direction {
            Direction::Forward => forward(&mut run, &self.traps, motion, is_at_signal),
            Direction::Backward => backward(&mut run, &self.traps, motion),
        };

        run.begin_tidying_up();
        let mut stop = match result {
            Ok(stop) => stop,
            Err(error) if error.is::<Interrupted>() => run.stop(StopReason::Interrupted),
            Err(error) if error.is::<Divergence>() => {
                let last_good = Moment::at(run.replayer().position().index());
                let _ = travel::go_to(&mut run, last_good);
                return Err(error);
            }
            Err(error) => return Err(error),
        };
        travel::leave_rrpage(&mut run)?;
        drop(run);
        if motion == Motion::Continue || began.elapsed() > SHORT_STEP {
            self.timeline.tidy(&mut self.replayer);
        }
        if !self.all_threads().any(|(id, _)| id == stop.thread) {
            stop.thread = self.oldest_thread().0;
        }
        match stop.reason {
            StopReason::Exec => self.traps = Traps::default(),
            StopReason::Signal(_) => self.is_at_signal = true,
            _ => {}
        }
        Ok(stop)
    }

    pub fn bookmark(&self) -> Result<Bookmark> {
        let timeline = self.timeline.excerpt(&self.replayer)?;
        Ok(Bookmark { timeline, is_at_signal: self.is_at_signal })
    }

    pub fn go_to_bookmark(&mut self, bookmark: &Bookmark) -> Result<()> {
        self.timeline = bookmark.timeline.clone();
        self.is_at_signal = bookmark.is_at_signal;
        self.timeline.rewind(&mut self.replayer, bookmark.timeline.now())
    }

    /// Goes back to the first instruction that is debugged.
    pub fn restart(&mut self) -> Result<()> {
        self.is_at_signal = false;
        self.starts.restart(&mut self.replayer, &mut self.timeline)
    }

    /// Goes to just after an event, or to the process's start if that is later. Nothing moves if
    /// there is no such event in the process's life. After [`Interrupted`], the process is somewhere
    /// on the way, and another call goes on from there.
    pub fn go_to_event(&mut self, event: u64, interrupted: &mut dyn FnMut() -> bool) -> Result<()> {
        let alarm = Alarm::new(interrupted)?;
        let mut census = Census::take_until(&self.trace, Some(event), &|| alarm.is_interrupted());
        ensure!(!alarm.is_interrupted(), Interrupted);
        options::locate(&mut census, event)?;
        options::check_alive(&census, self.starts.process())?;
        drop(alarm);
        self.go_to_position(&census, interrupted)
    }

    fn go_to_position(
        &mut self,
        census: &Census,
        interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<()> {
        self.is_at_signal = false;
        self.starts.go_to_position(&mut self.replayer, &mut self.timeline, census, interrupted)
    }

    /// Damage in the trace counts as its end. Going forward from there reports the damage.
    fn go_to_end(&mut self) -> Result<()> {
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

    pub fn registers(&mut self, thread: ThreadId) -> Result<Registers> {
        self.replayer.processes().registers(thread).context("no such thread")
    }

    /// The thread's `xsave` area, in this machine's layout.
    pub fn extended_state(&mut self, thread: ThreadId) -> Result<ExtendedState> {
        let thread = self.replayer.processes().thread(thread).context("no such thread")?;
        Ok((*thread.extended).clone())
    }

    /// Fills as much of `buffer` as is mapped, whatever its protection, and says how much that was.
    pub fn read_memory(&mut self, address: Addr, buffer: &mut [u8]) -> usize {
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
        self.traps.insert_breakpoint(address, conditions);
    }

    pub fn remove_breakpoint(&mut self, address: Addr) {
        self.traps.remove_breakpoint(address);
    }

    /// Returns false, and does nothing, for memory that no program could have.
    pub fn insert_watchpoint(&mut self, watchpoint: Watchpoint) -> bool {
        self.traps.insert_watchpoint(watchpoint)
    }

    pub fn remove_watchpoint(&mut self, watchpoint: Watchpoint) {
        self.traps.remove_watchpoint(watchpoint);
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

    /// In the copy, runs the calling thread, or steps any thread. Watchpoints do not apply.
    pub fn resume_copy(
        &mut self,
        motion: Motion,
        interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<Stop> {
        let _pinned = self.replayer.pin();
        let (thread, budget) = match motion {
            Motion::Step(thread) => (thread, Some(1)),
            Motion::Continue => (self.calling_thread().context("no call is under way")?, None),
        };
        let breakpoints = self.traps.breakpoints().to_vec();
        let (diversion, replayer) = self.divert()?;
        diversion.run(replayer, thread, budget, &breakpoints, interrupted)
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
