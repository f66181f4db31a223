//! `backspin traceinfo`: a trace summed up in JSON.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use anyhow::Result;
use serde::Serialize;
use trace_format::framing::VERSION;
use trace_format::{Event, ProcessId, ThreadId};

use super::record::shell_status;
use crate::cpu;
use crate::progress::Progress;
use crate::trace::Trace;

#[derive(Serialize)]
struct Info<'a> {
    path: String,
    packed: bool,
    bytes: u64,
    format: u32,
    recorder: &'a str,
    command: Vec<String>,
    /// In seconds since 1970.
    started: u64,
    cpu: Cpu<'a>,
    #[serde(flatten)]
    totals: Totals,
    damage: Option<String>,
}

#[derive(Serialize)]
struct Cpu<'a> {
    vendor: String,
    level: Option<&'a str>,
    needs: Vec<&'static str>,
    lacking_here: Vec<&'static str>,
}

#[derive(Default, Serialize)]
struct Totals {
    events: u64,
    seconds: f64,
    processes: u32,
    threads: u32,
    /// Of the first process, as a shell gives it.
    status: Option<u8>,
    ended_early: Option<String>,
    chaos_seed: Option<u64>,
}

impl Totals {
    /// Counts up to the trace's end, or to any damage.
    fn count(&mut self, trace: &Trace) -> Result<()> {
        const FIRST: ProcessId = ProcessId(1);
        let (progress, mut cursor) = (Progress::new("reading"), trace.cursor());
        let (mut current, mut of_first) = (ThreadId(1), std::collections::BTreeSet::new());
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
                if process == FIRST && of_first.len() < crate::replay::MAX_THREADS {
                    of_first.insert(thread);
                }
            }
            match event {
                Event::Switch(thread) => current = thread,
                Event::Clock(nanoseconds) => {
                    self.seconds = self.seconds.max((nanoseconds / 1_000_000) as f64 / 1e3);
                }
                Event::Chaos { seed } => self.chaos_seed = Some(seed),
                Event::Exit { status } if of_first.remove(&current) && of_first.is_empty() => {
                    self.status = Some(shell_status(ExitStatus::from_raw(status)));
                }
                Event::End { early } => self.ended_early = early.map(Into::into),
                _ => {}
            }
            cursor.report_to(&progress);
        }
        Ok(())
    }
}

/// A damaged trace is described too, and is an error afterwards.
pub fn run(trace: &Trace) -> Result<u8> {
    let (header, mut totals) = (trace.header(), Totals::default());
    let counted = totals.count(trace);
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let command = header.command.0.strip_suffix(&[0]).unwrap_or(header.command.0);
    let info = Info {
        path: trace.path().to_string_lossy().into(),
        packed: trace.is_packed(),
        bytes: trace.size()?,
        format: VERSION,
        recorder: header.recorder,
        command: command.split(|byte| *byte == 0).map(text).collect(),
        started: header.started / 1_000_000_000,
        cpu: Cpu {
            vendor: text(&header.cpu.vendor),
            level: header.level,
            needs: cpu::names(&header.needs),
            lacking_here: cpu::lacking_here(&header.needs),
        },
        totals,
        damage: counted.as_ref().err().map(|error| format!("{error:#}")),
    };
    super::print(&(ascii(&serde_json::to_string_pretty(&info)?) + "\n"))?;
    counted.map(|()| 0)
}

/// JSON may hold control characters above ASCII's own, which a terminal would obey.
fn ascii(json: &str) -> String {
    let escaped = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ ..0x7f) => char::from(byte).into(),
        _ => format!("\\u{unit:04x}"),
    };
    json.encode_utf16().map(escaped).collect()
}
