//! The main loop: waits for stops, and passes each to the code for its cause.

use std::collections::{HashMap, HashSet, VecDeque};
use std::ffi::OsString;
use std::path::Path;
use std::rc::Rc;
use std::time::Instant;

use anyhow::{Context, Result};
use linux_raw_sys::errno::ECHILD;
use trace_format::{Event, ProcessId, ThreadId};

use super::chaos::Chaos;
use super::journal::Journal;
use super::lifecycle::launch;
use super::mapping::objects::Objects;
use super::model::{Group, Slots, Thread};
use super::polling::Polling;
use super::schedule::Clock;
use super::signal::Relay;
use super::syscall::Streams;
use super::{Options, Recorded, Stats};
use crate::trace::TraceWriter;
use crate::tracee::{OldStop as Stop, Signal, Task};

pub struct Recorder {
    pub options: Options,
    pub slots: Slots,
    pub journal: Journal,
    pub objects: Objects,
    pub streams: Streams,
    pub relay: Relay,
    pub clock: Clock,
    pub chaos: Option<Chaos>,
    /// When the run's time limit was reached.
    pub timed_out: Option<Instant>,
    pub stats: Stats,
    /// Every thread but the one being dealt with.
    pub threads: HashMap<Task, Box<Thread>>,
    pub groups: Vec<Rc<Group>>,
    /// Threads that are held in a stop until they get the baton or an output lock.
    pub held: Vec<Task>,
    /// Stops that have been collected and not yet dealt with.
    pub backlog: VecDeque<(Task, Stop)>,
    /// The first stops of tasks whose parents have not reported them yet.
    pub newborn: HashMap<Task, Stop>,
    /// Tasks that run unrecorded.
    pub untracked: HashSet<Task>,
    /// Some of those have stubs, and may share memory with recorded threads. They need no baton, so
    /// no more code is patched, and `rrpage` is closed in their address spaces.
    pub has_strays: bool,
    pub root: Task,
    /// The recorder is the first process of a pid namespace, in the place of the program.
    is_init: bool,
    root_status: Option<i32>,
    last_thread: u32,
    last_process: u32,
}

/// Whether a thread still exists after it has been dealt with.
pub enum Fate {
    Lives,
    Gone { status: i32 },
}

impl Recorder {
    pub fn start(command: &[OsString], directory: &Path, options: &Options) -> Result<Self> {
        let streams = Streams::inherited();
        // First, so that a limit on file size is an error and not a fatal signal.
        let (relay, inherited) = Relay::install()?;
        let slots = Slots::new()?;
        streams.watch(slots.arena);
        let root = launch::launch(command, inherited)?;
        let mut recorder = Self {
            options: options.clone(),
            objects: Objects::new(slots.arena),
            slots,
            journal: Journal::new(TraceWriter::create(
                directory,
                command,
                options.trace_settings(),
            )?),
            streams,
            relay,
            clock: Clock::new(),
            chaos: None,
            timed_out: None,
            stats: Stats::default(),
            threads: HashMap::new(),
            groups: Vec::new(),
            held: Vec::new(),
            backlog: VecDeque::new(),
            newborn: HashMap::new(),
            untracked: HashSet::new(),
            has_strays: false,
            root,
            is_init: std::process::id() == 1,
            root_status: None,
            last_thread: 0,
            last_process: 0,
        };
        if let Some(seed) = options.chaos_seed() {
            recorder.chaos = Some(Chaos::new(seed));
            recorder.journal.append(&Event::Chaos { seed });
        }
        recorder.adopt_root().context("cannot prepare the program for recording")?;
        Ok(recorder)
    }

    pub fn run(mut self) -> Result<Recorded> {
        if let Err(error) = self.trace_to_the_end() {
            self.stop_recording("the recorder failed");
            self.journal.finish();
            return Err(error);
        }
        self.stats.stops = Task::stops_seen();
        self.stats.trace_bytes = self.journal.finish();
        // Only death by `SIGKILL` can go unseen, while code is being injected.
        let status = self.root_status.filter(|_| self.timed_out.is_none());
        let status = status.unwrap_or(Signal::SIGKILL.0.into());
        Ok(Recorded { status, stats: self.stats })
    }

    fn trace_to_the_end(&mut self) -> Result<()> {
        let mut polling = Polling::default();
        while self.collect_stops()? {
            let has_stops = !self.backlog.is_empty();
            if !has_stops && !polling.goes_on(Instant::now()) {
                self.wait_for_news()?;
            }
            while let Some((task, stop)) = self.backlog.pop_front() {
                self.dispatch(task, stop)?;
            }
            if self.is_init && self.root_status.is_some() && !self.end_the_rest() {
                break;
            }
            self.keep_time(Instant::now())?;
            self.release_held_threads()?;
            if has_stops {
                polling.expect_more(Instant::now());
            }
        }
        Ok(())
    }

    /// A container ends with its first process. Returns whether any thread has yet to die.
    fn end_the_rest(&self) -> bool {
        let mut rest = self.threads.keys().chain(&self.untracked).peekable();
        let any = rest.peek().is_some();
        rest.for_each(|task| drop(task.send(Signal::SIGKILL)));
        any
    }

    /// Takes every stop there is, so that no task starves. Returns false once no task is left.
    pub fn collect_stops(&mut self) -> Result<bool> {
        loop {
            match Task::old_poll_any() {
                // Ahead of any call that would change the signal's action.
                Ok(Some(stop @ (_, Stop::Signal(_)))) => self.backlog.push_front(stop),
                Ok(Some(stop)) => self.backlog.push_back(stop),
                Ok(None) => return Ok(true),
                Err(error) if error.raw_os_error() == Some(ECHILD as i32) => {
                    return Ok(!self.backlog.is_empty());
                }
                Err(error) => return Err(error.into()),
            }
        }
    }

    fn dispatch(&mut self, task: Task, stop: Stop) -> Result<()> {
        if let (Stop::Dead(status), true) = (stop, task == self.root) {
            self.root_status.get_or_insert(status);
        }
        self.take_over_leader(task, stop)?;
        if self.untracked.contains(&task) {
            return self.pass_through(task, stop);
        }
        if !self.threads.contains_key(&task) {
            self.newborn.remove(&task);
            match stop {
                Stop::Dead(_) => {}
                // Its parent may have been killed too, and then will never report it.
                Stop::Exiting => drop(task.let_die()),
                _ => drop(self.newborn.insert(task, stop)),
            }
            return Ok(());
        }
        self.with_thread(task, |recorder, thread| recorder.on_stop(thread, stop))
    }

    fn on_stop(&mut self, thread: &mut Thread, stop: Stop) -> Result<Fate> {
        let is_pause = matches!(stop, Stop::Interrupted | Stop::GroupStop(_));
        let string_end = if is_pause { None } else { thread.remove_string_trap() };
        let parting_writes = std::mem::take(&mut thread.parting_writes);
        if matches!(stop, Stop::Exec | Stop::Dead(_)) {
            self.log_parting_writes(thread, &parting_writes);
        }
        match stop {
            Stop::Seccomp => self.on_syscall(thread)?,
            Stop::SyscallExit if Task::stop_at_every_syscall() => {
                self.on_any_syscall_stop(thread)?
            }
            Stop::SyscallExit => self.on_syscall_exit(thread)?,
            Stop::Signal(Signal::SIGSYS) if thread.was_dispatched()? => {
                self.on_dispatched_syscall(thread)?
            }
            Stop::Signal(_) => self.on_signal(thread, string_end)?,
            Stop::Spawned => self.on_spawn(thread)?,
            Stop::Exec => return self.on_exec(thread),
            Stop::Interrupted => self.on_pause(thread, false)?,
            Stop::GroupStop(_) => self.on_pause(thread, true)?,
            Stop::Exiting => return self.on_exiting(thread),
            Stop::Dead(status) => return Ok(thread.fate_on_death(status)),
        }
        Ok(Fate::Lives)
    }

    /// Lends a thread to `deal`. The thread may be killed at any point, which is no failure.
    pub fn with_thread(
        &mut self,
        task: Task,
        deal: impl FnOnce(&mut Self, &mut Thread) -> Result<Fate>,
    ) -> Result<()> {
        let Some(mut thread) = self.threads.remove(&task) else { return Ok(()) };
        let fate = deal(self, &mut thread).or_else(|error| match task.old_poll() {
            Ok(Some(stop)) => {
                self.backlog.push_back((task, stop));
                Ok(Fate::Lives)
            }
            Ok(None) if self.will_report_death(task, &thread) => Ok(Fate::Lives),
            Ok(None) => Err(error.context(format!("cannot record thread {}", task.0))),
            Err(_) if self.has_stop_in_backlog(task) => Ok(Fate::Lives),
            Err(_) => Ok(Fate::Gone { status: Signal::SIGKILL.0.into() }),
        })?;
        match fate {
            Fate::Lives => drop(self.threads.insert(task, thread)),
            Fate::Gone { status } => self.bury(thread, status),
        }
        Ok(())
    }

    pub fn is_being_killed(&self, task: Task) -> bool {
        self.has_stop_in_backlog(task) || task.is_exiting()
    }

    fn will_report_death(&self, task: Task, thread: &Thread) -> bool {
        self.is_being_killed(task) && !thread.is_held_at_exit()
    }

    pub fn has_stop_in_backlog(&self, task: Task) -> bool {
        self.backlog.iter().any(|(other, _)| *other == task)
    }

    pub fn drain_all(&mut self) {
        self.groups.iter().for_each(|group| self.journal.drain(group));
    }

    /// Ends the trace here. The program runs on under the same machinery.
    pub fn stop_recording(&mut self, why: impl std::fmt::Display) {
        self.drain_all();
        self.journal.end_early(why);
    }

    /// For work that only the trace needs, and that leaves the thread as it was if it fails. Such a
    /// failure ends the trace and spares the program.
    pub fn for_the_trace<T, E: Into<anyhow::Error>>(
        &mut self,
        thread: &Thread,
        outcome: Result<T, E>,
    ) -> Result<Option<T>> {
        match outcome.map_err(Into::into) {
            Ok(value) => Ok(Some(value)),
            Err(error) if self.will_report_death(thread.task, thread) => Err(error),
            Err(error) => {
                let tid = thread.task.0;
                self.stop_recording(format_args!("cannot record thread {tid}: {error:#}"));
                Ok(None)
            }
        }
    }

    pub fn new_thread_id(&mut self) -> ThreadId {
        self.last_thread += 1;
        ThreadId(self.last_thread)
    }

    pub fn new_process_id(&mut self) -> ProcessId {
        self.last_process += 1;
        ProcessId(self.last_process)
    }
}
