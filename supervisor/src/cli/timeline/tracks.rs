//! Turns events into a track for each thread, of what it did when.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use trace_format::syscalls::{self, Syscall, Wait};
use trace_format::{Call, Event, ProcessId, ThreadId};

use crate::progress::Progress;
use crate::trace::Trace;
use crate::tracee::Signal;

/// The trace's clock is this coarse, in nanoseconds.
const TICK: u64 = 4_000_000;
/// What a change of state is taken to last where the clock says nothing.
const USUAL_STEP: u64 = 20_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activity {
    Running,
    Blocked(&'static str),
    Delayed,
    Signal(Signal),
    Preempted,
}

impl Activity {
    pub fn name(self) -> String {
        match self {
            Self::Running => "running".into(),
            Self::Blocked(call) => call.into(),
            Self::Delayed => "delayed by chaos".into(),
            Self::Signal(signal) => signal.to_string(),
            Self::Preempted => "preempted".into(),
        }
    }

    pub fn category(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Blocked(_) | Self::Delayed => "blocked",
            Self::Signal(_) => "signal",
            Self::Preempted => "preemption",
        }
    }
}

/// Times are in nanoseconds. Signals and preemptions take none.
pub struct Slice {
    pub activity: Activity,
    pub start: u64,
    pub end: u64,
    /// The number that `replay -g` takes.
    pub event: u64,
}

pub struct Track {
    pub pid: i32,
    pub tid: i32,
    pub process_name: String,
    pub name: String,
    /// In order of their starts.
    pub slices: Vec<Slice>,
}

/// A thread's track while it is being read. Its slices hold indices into its process's `marks` in place of times.
struct OpenTrack {
    track: Track,
    process: ProcessId,
    /// The mark and event at which its stretch began.
    running_since: Option<(u64, u64)>,
    call: Option<Entered>,
    delay: Option<Delay>,
}

struct Delay {
    mark: u64,
    until: u64,
    event: u64,
}

struct Entered {
    row: &'static Syscall,
    wait: Wait,
    time: u64,
    event: u64,
    /// Once it is known to have blocked.
    mark: Option<u64>,
}

#[derive(Default)]
struct Process {
    /// The times of its last event and of its next.
    now: u64,
    next: u64,
    /// The coarse time of each change of state, in order.
    marks: Vec<u64>,
    running: Option<ThreadId>,
}

#[derive(Default)]
struct Reader {
    threads: BTreeMap<ThreadId, OpenTrack>,
    processes: HashMap<ProcessId, Process>,
    stops: u64,
    /// The time of the snapshot that the trace starts with, if it does.
    began: u64,
}

/// Gives all that comes before any damage, and then the damage.
pub fn read(trace: &Trace) -> (Vec<Track>, Result<()>) {
    let (progress, mut cursor) = (Progress::new("reading"), trace.cursor());
    let (mut reader, mut current) =
        (Reader { stops: trace.stops_before(), ..Reader::default() }, ThreadId(1));
    let outcome = loop {
        match cursor.read() {
            Ok(Some(entry)) => match entry.event() {
                Event::Switch(thread) => current = thread,
                event => reader.add(current, &event),
            },
            last => break last.map(drop),
        }
        cursor.report_to(&progress);
    };
    (reader.finish(), outcome)
}

impl Reader {
    fn add(&mut self, id: ThreadId, event: &Event) {
        self.stops += u64::from(event.is_stop());
        self.note_births(id, event);
        if let Event::Clock(time) = event
            && self.threads.is_empty()
        {
            self.began = *time;
        }
        let Some(process) = self.threads.get(&id).map(|thread| thread.process) else { return };
        let clock = self.processes.entry(process).or_default();
        clock.now = clock.now.max(self.began);
        if let Event::Clock(time) = event {
            clock.next = clock.next.max(*time);
            return;
        }
        let now = clock.now.max(clock.next);
        let takes_over = event.is_stop() || matches!(event, Event::Return(_));
        if takes_over && let Some(other) = clock.running.replace(id).filter(|other| *other != id) {
            self.pause(other);
        }
        // A thread that reaches a stop has been running since whatever happened before.
        if event.is_stop() {
            self.run(id);
        }
        self.parts(id).1.now = now;
        match event {
            Event::Return(_) | Event::SetRegisters { .. } => {
                self.end_call(id, now);
                self.run(id);
            }
            Event::Enter(call) => self.enter(id, call, now),
            Event::ThreadPast(past) => {
                self.parts(id).0.track.tid = past.tid;
                past.call.iter().for_each(|call| self.enter(id, call, now));
            }
            Event::Delay(length) => self.begin_delay(id, now.saturating_add(*length)),
            Event::Point(_) => self.instant(id, Activity::Preempted),
            Event::Signal { signal, .. } => self.instant(id, Activity::Signal(Signal(*signal))),
            Event::Exit { .. } => self.end(id, now),
            _ => {}
        }
    }

    fn note_births(&mut self, id: ThreadId, event: &Event) {
        let text =
            |bytes: &[u8]| String::from_utf8_lossy(&bytes[..bytes.len().min(200)]).into_owned();
        let new = |process, pid, tid, process_name, name| {
            let track = Track { pid, tid, process_name, name, slices: Vec::new() };
            OpenTrack { track, process, running_since: None, call: None, delay: None }
        };
        match event {
            Event::Exec(exec) => {
                let thread = self.threads.entry(id).or_insert_with(|| {
                    new(exec.process, exec.pid, exec.pid, String::new(), String::new())
                });
                let command = text(exec.arguments.0);
                let program = command.split('\0').next().unwrap_or_default();
                thread.track.name = program.rsplit('/').next().unwrap_or_default().into();
                thread.track.process_name = command.trim_end_matches('\0').replace('\0', " ");
            }
            Event::Spawn(spawn) => {
                let Some(OpenTrack { track, process, .. }) = self.threads.get(&id) else { return };
                let now = self.processes.get(process).map_or(0, |process| process.now);
                self.processes
                    .entry(spawn.process)
                    .or_insert_with(|| Process { now, ..Process::default() });
                let child = new(
                    spawn.process,
                    spawn.pid,
                    spawn.tid,
                    track.process_name.clone(),
                    track.name.clone(),
                );
                self.threads.entry(spawn.thread).or_insert(child);
            }
            Event::ThreadName(name) => {
                self.threads.entry(id).and_modify(|thread| thread.track.name = text(name.0));
            }
            _ => {}
        }
    }

    fn parts(&mut self, id: ThreadId) -> (&mut OpenTrack, &mut Process) {
        let thread = self.threads.get_mut(&id).expect("only known threads get this far");
        let process = self.processes.entry(thread.process).or_default();
        (thread, process)
    }

    fn run(&mut self, id: ThreadId) {
        self.end_delay(id);
        let event = self.stops.max(1);
        let (thread, process) = self.parts(id);
        if thread.running_since.is_none() {
            thread.running_since = Some((process.mark(process.now), event));
        }
    }

    fn enter(&mut self, id: ThreadId, call: &Call, time: u64) {
        let mut args = [0; 6];
        args[..call.args.len()].copy_from_slice(&call.args);
        let (row, event) = (syscalls::describe(call.number, &args), self.stops);
        self.parts(id).0.call =
            Some(Entered { row, wait: row.wait(&args), time, event, mark: None });
    }

    /// Ends the thread's stretch, at its call if it is in one.
    fn pause(&mut self, id: ThreadId) {
        let (thread, process) = self.parts(id);
        if let Some((start, event)) = thread.running_since.take() {
            let end = process.mark(thread.call.as_ref().map_or(process.now, |call| call.time));
            thread.track.slices.push(Slice { activity: Activity::Running, start, end, event });
            thread.call.iter_mut().for_each(|call| call.mark = Some(end));
        }
    }

    fn end_call(&mut self, id: ThreadId, now: u64) {
        // One tick can fall within any call, however short.
        let waited = |call: &Entered| match call.wait {
            Wait::Always => true,
            Wait::Never => false,
            _ => now - call.time > 2 * TICK,
        };
        if self.parts(id).0.call.as_ref().is_some_and(waited) {
            self.pause(id);
        }
        let (thread, process) = self.parts(id);
        if let Some(Entered { row, event, mark: Some(start), .. }) = thread.call.take() {
            let (activity, end) = (Activity::Blocked(row.name()), process.mark(now));
            thread.track.slices.push(Slice { activity, start, end, event });
        }
    }

    fn begin_delay(&mut self, id: ThreadId, until: u64) {
        self.pause(id);
        let event = self.stops;
        let (thread, process) = self.parts(id);
        thread.delay = Some(Delay { mark: process.mark(process.now), until, event });
    }

    fn end_delay(&mut self, id: ThreadId) {
        let (thread, process) = self.parts(id);
        if let Some(Delay { mark: start, until, event }) = thread.delay.take() {
            // Death may cut it short.
            process.now = process.now.max(until.min(process.next));
            let end = process.mark(process.now);
            thread.track.slices.push(Slice { activity: Activity::Delayed, start, end, event });
        }
    }

    fn instant(&mut self, id: ThreadId, activity: Activity) {
        let event = self.stops;
        let (thread, process) = self.parts(id);
        let mark = process.mark(process.now);
        thread.track.slices.push(Slice { activity, start: mark, end: mark, event });
    }

    fn end(&mut self, id: ThreadId, now: u64) {
        self.end_delay(id);
        self.end_call(id, now);
        self.pause(id);
    }

    fn finish(mut self) -> Vec<Track> {
        let last = self.processes.values().map(|process| process.now).max().unwrap_or(0);
        for id in self.threads.keys().copied().collect::<Vec<_>>() {
            self.end(id, last);
        }
        self.processes.values_mut().for_each(Process::spread_marks);
        let tracks = self.threads.into_values().map(|OpenTrack { mut track, process, .. }| {
            let times = &self.processes[&process].marks;
            for slice in &mut track.slices {
                (slice.start, slice.end) = (times[slice.start as usize], times[slice.end as usize]);
            }
            track.slices.sort_by_key(|slice| slice.start);
            track
        });
        tracks.collect()
    }
}

impl Process {
    fn mark(&mut self, time: u64) -> u64 {
        self.marks.push(time.max(self.marks.last().copied().unwrap_or(0)));
        self.marks.len() as u64 - 1
    }

    /// Sets apart, in their true order, the marks that fall within one tick.
    fn spread_marks(&mut self) {
        let mut next = u64::MAX;
        for run in self.marks.chunk_by_mut(|a, b| a == b).rev() {
            let (time, count) = (run[0], run.len() as u64);
            let room = (next - time).min(TICK).min(count * USUAL_STEP);
            (0..)
                .zip(run)
                .for_each(|(index, mark)| *mark = time.saturating_add(room * index / count));
            next = time;
        }
    }
}
