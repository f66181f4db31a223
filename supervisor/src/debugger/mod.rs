//! Runs one process of a trace in both directions.
//!
//! The process is always stopped at a moment of the recording, and shows only the program's own
//! state: no breakpoint byte, no detour, and no register that points into a stub or `rrpage`.

mod alarm;
mod backward;
mod forward;
mod jumps;
mod options;
mod run;
mod scratch;
mod start;
mod timeline;
mod traps;
mod travel;

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rrpage::layout::RESERVED;
use trace_format::{Addr, ObjectId, Registers, Span, ThreadId};

use self::alarm::Alarm;
pub use self::alarm::Interrupted;
pub use self::jumps::Bookmark;
pub use self::options::Options;
use self::run::Run;
use self::scratch::Original;
use self::start::Origin;
use self::timeline::{Moment, Timeline};
use self::traps::Traps;
pub use crate::executor::{Access, Binary, Condition, Operation, Sign, Unary, Watchpoint};
pub use crate::replay::Divergence;
use crate::replay::{Replayer, Snapshot, Space, Thread};
use crate::trace::Trace;
use crate::tracee::maps;
pub use crate::tracee::{ExtendedState, Gpr, Signal, SignalInfo};

/// After a shorter one, measuring the checkpoints' memory would cost more than the step did.
const SHORT_STEP: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Forward,
    Backward,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Motion {
    Continue,
    /// Until this thread has done, or undone, one instruction. Other threads run as recorded
    /// meanwhile, and may stop first.
    Step(ThreadId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stop {
    /// Always one of [`Debugger::threads`].
    pub thread: ThreadId,
    pub reason: StopReason,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopReason {
    Step,
    /// The thread is about to run the instruction at a breakpoint. Resuming from a moment does not
    /// report a breakpoint at that same moment, in either direction.
    Breakpoint,
    /// Going forward, the thread is just after the access; going backward, just before it. It
    /// outranks `Step` and `Breakpoint`.
    Watchpoint(Watchpoint),
    /// The thread is about to receive this signal. Going backward from here, or from the end of a
    /// process that the signal killed, does not report it again.
    Signal(SignalInfo),
    /// The process is at the first instruction of a new program, with no breakpoints or watchpoints.
    Exec,
    Interrupted,
    /// Going backward, the process reached the first instruction of its present program.
    Start,
    /// The process is about to end, with its last threads and its memory still there. Going forward
    /// again gives this stop again. `status` is as `wait` gives it, unless recording ended early.
    End {
        status: Option<i32>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ThreadInfo {
    pub id: ThreadId,
    /// As recorded.
    pub tid: i32,
    pub name: Vec<u8>,
}

/// A piece of the program's address space.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub range: Span,
    /// `PROT_*` bits.
    pub protection: u32,
    pub offset: u64,
    /// For a view of a stored object, whose first contents the trace holds.
    pub object: Option<ObjectId>,
    /// That object's recorded path, or nothing.
    pub path: Vec<u8>,
}

pub struct Debugger {
    trace: Trace,
    replayer: Replayer,
    timeline: Timeline,
    /// Before the first event.
    trace_start: Snapshot,
    /// The first instruction after the origin. The timeline starts again at each later `exec`.
    beginning: Snapshot,
    origin: Origin,
    traps: Traps,
    /// The replay, while a throwaway copy is in its place.
    original: Option<Original>,
    /// Whether the last stop was for the signal that is the next event.
    is_at_signal: bool,
    /// Whether going forward repeats the output, which it does not on the way to the first stop.
    echoes: bool,
}

impl Debugger {
    /// Stops where the options say: by default, at the first instruction of the first process.
    pub fn new(trace: &Trace, options: &Options) -> Result<Self> {
        let (origin, census) = options.origin(trace)?;
        let mut replayer = Replayer::new(trace)?;
        replayer.output_options = options.output;
        let _pinned = replayer.pin();
        let trace_start = replayer.snapshot()?;
        start::play_to(&mut replayer, origin, &Alarm::new(&mut || false)?)?;
        let mut debugger = Self {
            trace: trace.clone(),
            timeline: Timeline::new(&replayer, options.checkpoint_memory)?,
            trace_start,
            beginning: replayer.snapshot()?,
            replayer,
            origin,
            traps: Traps::default(),
            is_at_signal: false,
            original: None,
            echoes: false,
        };
        if let Some(census) = census {
            debugger.go_to_position(&census, &mut || false)?;
        } else if options.end {
            debugger.go_to_end()?;
        }
        Ok(Self { echoes: true, ..debugger })
    }

    /// Polls `interrupted` every few tens of milliseconds; each poll costs a syscall. After an error
    /// (damage, a divergence) the process is still at some moment that can be inspected and left.
    pub fn resume(
        &mut self,
        direction: Direction,
        motion: Motion,
        interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<Stop> {
        let _pinned = self.replayer.pin();
        let (began, is_at_signal) = (Instant::now(), std::mem::take(&mut self.is_at_signal));
        self.replayer.echo = self.echoes && direction == Direction::Forward;
        let (replayer, timeline) = (&mut self.replayer, &mut self.timeline);
        let (process, alarm) = (self.origin.process, Alarm::new(interrupted)?);
        let mut run = Run { replayer, timeline, process, alarm, takes_checkpoints: true };
        let result = match direction {
            Direction::Forward => run.forward(&self.traps, motion, is_at_signal),
            Direction::Backward => run.backward(&self.traps, motion),
        };

        // What remains is tidying up, which is neither shown nor interrupted.
        run.replayer.echo = false;
        run.alarm.ignore_user();
        let mut stop = match result {
            Ok(stop) => stop,
            Err(error) if error.is::<Interrupted>() => run.stop(StopReason::Interrupted),
            Err(error) if error.is::<Divergence>() => {
                let _ = run.go_to(Moment::at(run.replayer.state.index));
                return Err(error);
            }
            Err(error) => return Err(error),
        };
        run.leave_rrpage()?;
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

    /// The number of the latest stop event that was reached.
    pub fn event_number(&self) -> u64 {
        self.replayer.state.stops
    }

    /// How many automatic checkpoints there are, and the bytes that they hold.
    pub fn checkpoint_memory(&self) -> (usize, u64) {
        (self.timeline.checkpoint_count(), self.timeline.footprint(&self.replayer))
    }

    /// The thread that is running, or the oldest while another process is.
    pub fn current_thread(&self) -> ThreadId {
        let running = self.all_threads().find(|(id, _)| *id == self.replayer.state.current);
        running.unwrap_or(self.oldest_thread()).0
    }

    /// As recorded.
    pub fn pid(&self) -> i32 {
        self.oldest_thread().1.process.pid
    }

    /// Oldest first, and never empty.
    pub fn threads(&self) -> Vec<ThreadInfo> {
        let describe =
            |(id, it): (_, &Thread)| ThreadInfo { id, tid: it.tid, name: it.name.to_vec() };
        self.all_threads().map(describe).collect()
    }

    pub fn registers(&mut self, thread: ThreadId) -> Result<Registers> {
        self.replayer.state.registers(thread).context("no such thread")
    }

    /// In this machine's layout.
    pub fn extended_state(&mut self, thread: ThreadId) -> Result<ExtendedState> {
        let thread = self.replayer.state.threads.get(&thread).context("no such thread")?;
        Ok((*thread.extended).clone())
    }

    /// Fills as much of `buffer` as is mapped, whatever its protection, and says how much that was.
    pub fn read_memory(&mut self, address: Addr, buffer: &mut [u8]) -> usize {
        if RESERVED.contains(address) {
            return 0;
        }
        let length = buffer.len().min((RESERVED.start - address) as usize);
        let length = self.space().view().memory.peek(address, &mut buffer[..length]);
        self.space().patches.hide_all(address, &mut buffer[..length]);
        length
    }

    pub fn auxv(&self) -> Vec<u8> {
        self.oldest_thread().1.process.auxv.to_vec()
    }

    /// The present program, and its recorded path.
    pub fn executable(&self) -> (ObjectId, Vec<u8>) {
        let process = &self.oldest_thread().1.process;
        (process.executable, process.path.to_vec())
    }

    /// In order of address.
    pub fn mappings(&self) -> Vec<Mapping> {
        let objects = &self.replayer.state.objects;
        let describe = |maps::Mapping { range, protection, offset, name, .. }| {
            let object = objects.stored_as(&name);
            let path = object.and_then(|object| objects.path(object)).unwrap_or_default().to_vec();
            Mapping { range, protection, offset, object, path }
        };
        let all = maps::read(self.space().view().task()).into_iter().flatten();
        all.filter(|mapping| !mapping.range.overlaps(RESERVED)).map(describe).collect()
    }

    /// The address need not be mapped now, nor at every moment that a run passes. Inserting and
    /// removing are cheap: gdb does both for every breakpoint at every stop.
    ///
    /// With `conditions`, which replace any earlier ones, it is hit only where one of them holds.
    pub fn insert_breakpoint(&mut self, address: Addr, conditions: Vec<Condition>) {
        self.traps.conditions.retain(|other| other.address() != address);
        self.traps.conditions.extend(conditions);
        if let Err(place) = self.traps.breakpoints.binary_search(&address)
            && !RESERVED.contains(address)
        {
            self.traps.breakpoints.insert(place, address);
        }
    }

    pub fn remove_breakpoint(&mut self, address: Addr) {
        self.traps.breakpoints.retain(|other| *other != address);
        self.traps.conditions.retain(|other| other.address() != address);
    }

    /// Says whether it can be watched, as any of the program's memory can.
    pub fn insert_watchpoint(&mut self, watchpoint: Watchpoint) -> bool {
        self.traps.add_watchpoint(watchpoint)
    }

    pub fn remove_watchpoint(&mut self, watchpoint: Watchpoint) {
        if let Some(place) = self.traps.watchpoints.iter().position(|other| *other == watchpoint) {
            self.traps.watchpoints.remove(place);
        }
    }

    fn all_threads(&self) -> impl Iterator<Item = (ThreadId, &Thread)> {
        self.replayer.state.threads_of(self.origin.process)
    }

    fn oldest_thread(&self) -> (ThreadId, &Thread) {
        self.all_threads().next().expect("no run passes the end of the process")
    }

    fn space(&self) -> &Space {
        &self.replayer.state.spaces[&self.oldest_thread().1.space]
    }
}
