//! A trace's totals and its ending, found by reading it through in little memory.

use std::collections::BTreeSet;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use anyhow::Result;
use trace_format::{Event, ProcessId, ThreadId};

use super::Trace;
use crate::progress::Progress;

/// No replay has more at once. It bounds the memory that a forged trace can make this take.
const MAX_THREADS: usize = 1 << 16;
/// The same for warnings, and for the characters of each.
const MAX_WARNINGS: usize = 1000;
const MAX_WARNING_LENGTH: usize = 8192;

#[derive(Default)]
pub struct Summary {
    /// The number of the last stop.
    pub events: u64,
    pub nanoseconds: u64,
    pub processes: u32,
    pub threads: u32,
    /// How the first process ended, if it did.
    pub status: Option<ExitStatus>,
    pub ended_early: Option<String>,
    /// What the recorder warned of, in order.
    pub warnings: Vec<String>,
    pub chaos_seed: Option<u64>,
    pub has_survived_signal: bool,
    /// What kept the rest of the trace from being read.
    pub damage: Option<anyhow::Error>,
}

impl Summary {
    pub fn of(trace: &Trace) -> Self {
        let mut summary = Self { events: trace.stops_before(), ..Self::default() };
        summary.damage = summary.count(trace).err().or(trace.lost_snapshot().map(Into::into));
        summary
    }

    fn count(&mut self, trace: &Trace) -> Result<()> {
        const FIRST: ProcessId = ProcessId(1);
        let (progress, mut cursor) = (Progress::new("reading"), trace.cursor());
        let (mut current, mut of_first) = (ThreadId(1), BTreeSet::new());
        while let Some(entry) = cursor.read()? {
            let event = entry.event();
            self.events += u64::from(event.is_stop());
            let born = match event {
                Event::Exec(ref exec) => Some((current, exec.process)),
                Event::Spawn(spawn) => Some((spawn.thread, spawn.process)),
                _ => None,
            };
            // Ids count up from 1.
            if let Some((thread, process)) = born {
                self.threads = self.threads.max(thread.0);
                self.processes = self.processes.max(process.0);
                if process == FIRST && of_first.len() < MAX_THREADS {
                    of_first.insert(thread);
                }
            }
            match event {
                Event::Switch(thread) => current = thread,
                Event::Clock(nanoseconds) => {
                    self.nanoseconds = self.nanoseconds.max(nanoseconds);
                    cursor.report_to(&progress);
                }
                Event::Warning(text) if self.warnings.len() < MAX_WARNINGS => {
                    self.warnings.push(text.chars().take(MAX_WARNING_LENGTH).collect());
                }
                Event::Chaos { seed } => self.chaos_seed = Some(seed),
                Event::Signal { fatal: false, .. } => self.has_survived_signal = true,
                Event::Exit { status } if of_first.remove(&current) && of_first.is_empty() => {
                    self.status = Some(ExitStatus::from_raw(status));
                }
                Event::End { early } => self.ended_early = early.map(Into::into),
                _ => {}
            }
        }
        Ok(())
    }
}
