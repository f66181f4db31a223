//! The processes of a trace, found by reading it through.

use std::collections::BTreeMap;

use anyhow::Result;
use trace_format::{Event, ProcessId, ProcessPast, ThreadId};

use super::Trace;
use super::snapshots::Snapshot;
use crate::progress::Progress;

/// As much of a command line as is kept.
const LONGEST_COMMAND: usize = 4096;

/// Places in the trace are given as indices, which count all events and not just the stops.
pub struct Process {
    pub id: ProcessId,
    pub pid: i32,
    pub parent_pid: Option<i32>,
    /// Its `Spawn`, or the first process's `Exec`.
    pub birth: u64,
    pub programs: Vec<Program>,
    pub end: Option<End>,
    threads: u32,
}

pub struct Program {
    /// Its `Exec`.
    pub index: u64,
    /// A zero byte follows each argument.
    pub command: Vec<u8>,
}

#[derive(Clone, Copy)]
pub struct End {
    /// The last thread's `Exit`.
    pub index: u64,
    /// The number of the latest stop by then.
    pub event: u64,
    /// As `wait` gives it.
    pub status: i32,
}

/// Just after a stop, and after the results that its thread got at once.
#[derive(Clone, Copy)]
pub struct Position {
    pub index: u64,
    pub process: ProcessId,
}

#[derive(Default)]
pub struct Census {
    pub processes: BTreeMap<ProcessId, Process>,
    /// The number of the last stop.
    pub events: u64,
    /// The index of the first event that was not read.
    pub end: u64,
    /// Of the stop that was asked for.
    pub position: Option<Position>,
    /// What kept the rest of the trace from being read.
    pub damage: Option<anyhow::Error>,
    owners: BTreeMap<ThreadId, ProcessId>,
}

impl Process {
    /// Where it began to run the program that it runs at `index`.
    pub fn program_start(&self, index: u64) -> u64 {
        let mut starts = self.programs.iter().map(|program| program.index);
        starts.rfind(|start| *start < index).unwrap_or(self.birth)
    }
}

impl Census {
    /// Of no more than it takes to find the stop with this number: from the snapshot before it, and a
    /// little past it. It may also end once `is_enough`.
    pub fn around(trace: &Trace, event: u64, is_enough: &dyn Fn() -> bool) -> Self {
        let rest = trace.starting_at(|snapshot| snapshot.stops() < event);
        let mut census = Self { events: rest.stops_before(), ..Self::default() };
        census.damage = census
            .read(&rest, (Some(event), u64::MAX), &|it| it.events > event || is_enough())
            .err();
        census
    }

    /// Of the latest snapshot that has this process, which is then its position.
    pub fn of_last_snapshot_with(trace: &Trace, process: ProcessId) -> Option<Self> {
        trace.snapshots().iter().rev().find_map(|&Snapshot { index, .. }| {
            let mut census =
                Self { position: Some(Position { index, process }), ..Self::default() };
            census
                .read(&trace.starting_at(|it| it.index <= index), (None, index), &|_| false)
                .ok()?;
            census.processes.contains_key(&process).then_some(census)
        })
    }

    /// Also looks for the stop with the number `sought`.
    pub fn take(trace: &Trace, sought: Option<u64>) -> Self {
        Self::take_until(trace, sought, &|| false)
    }

    /// The same, but only of as much as is read before `is_enough`.
    pub fn take_until(trace: &Trace, sought: Option<u64>, is_enough: &dyn Fn() -> bool) -> Self {
        let mut census = Self { events: trace.stops_before(), ..Self::default() };
        census.damage = census.read(trace, (sought, u64::MAX), &|_| is_enough()).err();
        census
    }

    fn read(
        &mut self,
        trace: &Trace,
        (sought, last): (Option<u64>, u64),
        is_enough: &dyn Fn(&Self) -> bool,
    ) -> Result<()> {
        let (progress, mut cursor) = (Progress::new("reading"), trace.cursor());
        let (mut current, mut index, mut is_at_sought) = (ThreadId(1), trace.first_index(), false);
        while let Some(entry) = cursor.read()? {
            let event = entry.event();
            match event {
                Event::Switch(thread) => current = thread,
                Event::ProcessPast(ref past) => self.resume(trace, past, current),
                _ => self.note(&event, current, index),
            }
            index += 1;
            self.end = index;
            self.events += u64::from(event.is_stop());
            is_at_sought = match event {
                _ if event.is_stop() => Some(self.events) == sought,
                Event::Switch(_) | Event::Signal { .. } | Event::Exec(_) => false,
                Event::Exit { .. } | Event::End { .. } => false,
                _ => is_at_sought,
            };
            if is_at_sought {
                self.position =
                    self.owners.get(&current).map(|&process| Position { index, process });
            }
            cursor.report_to(&progress);
            if index == last || index % 4096 == 0 && is_enough(self) {
                break;
            }
        }
        Ok(())
    }

    fn note(&mut self, event: &Event, current: ThreadId, index: u64) {
        match event {
            Event::Spawn(spawn) => {
                let parent = self.owners.get(&current).and_then(|id| self.processes.get(id));
                let parent_pid = parent.map(|parent| parent.pid);
                self.join(spawn.thread, spawn.process, spawn.pid, parent_pid, index);
            }
            Event::Exec(exec) => {
                let command = exec.arguments.0.iter().take(LONGEST_COMMAND).copied().collect();
                let process = self.join(current, exec.process, exec.pid, None, index);
                process.programs.push(Program { index, command });
            }
            &Event::Exit { status } => {
                let owner = self.owners.remove(&current);
                if let Some(process) = owner.and_then(|id| self.processes.get_mut(&id)) {
                    process.threads = process.threads.saturating_sub(1);
                    let end = End { index, event: self.events, status };
                    process.end = (process.threads == 0).then_some(end);
                }
            }
            _ => {}
        }
    }

    /// For a process that a snapshot has brought in. It began before that.
    fn resume(&mut self, trace: &Trace, past: &ProcessPast, current: ThreadId) {
        if let Some(process) = self.owners.get(&current).and_then(|id| self.processes.get_mut(id)) {
            (process.parent_pid, process.birth) =
                (past.parent_pid, trace.index_of_start(past.birth));
            process.programs.iter_mut().for_each(|it| it.index = trace.index_of_start(past.start));
        }
    }

    /// Counts a thread as part of a process, either of which may be new.
    fn join(
        &mut self,
        thread: ThreadId,
        id: ProcessId,
        pid: i32,
        parent_pid: Option<i32>,
        birth: u64,
    ) -> &mut Process {
        let new = Process { id, pid, parent_pid, birth, programs: vec![], end: None, threads: 0 };
        let process = self.processes.entry(id).or_insert(new);
        process.threads += u32::from(self.owners.insert(thread, id).is_none());
        process
    }
}
