//! `backspin traceinfo`: a trace summed up in JSON.

use anyhow::Result;
use serde::Serialize;
use serde_json_fmt::JsonFormat;

use super::record::shell_status;
use crate::cpu;
use crate::trace::{Summary, Trace};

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
    /// The numbers of the first and the last stop that it has.
    first_event: u64,
    events: u64,
    snapshots: usize,
    seconds: f64,
    processes: u32,
    threads: u32,
    /// Of the first process, as a shell gives it.
    status: Option<u8>,
    ended_early: Option<String>,
    warnings: Vec<String>,
    chaos_seed: Option<u64>,
    damage: Option<String>,
}

#[derive(Serialize)]
struct Cpu<'a> {
    vendor: String,
    level: Option<&'a str>,
    needs: Vec<&'static str>,
    lacking_here: Vec<&'static str>,
}

/// A damaged trace is described too, and is an error afterwards.
pub fn run(trace: &Trace) -> Result<u8> {
    let (header, summary) = (trace.header(), Summary::of(trace));
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let command = header.command.0.strip_suffix(&[0]).unwrap_or(header.command.0);
    let info = Info {
        path: trace.path().to_string_lossy().into(),
        packed: trace.is_packed(),
        bytes: trace.size()?,
        format: trace.version()?,
        recorder: header.recorder,
        command: command.split(|byte| *byte == 0).map(text).collect(),
        started: header.started / 1_000_000_000,
        cpu: Cpu {
            vendor: text(&header.cpu.vendor),
            level: header.level,
            needs: cpu::names(&header.needs),
            lacking_here: cpu::lacking_here(&header.needs),
        },
        first_event: trace.stops_before() + 1,
        events: summary.events,
        snapshots: trace.snapshots().len(),
        seconds: (summary.nanoseconds / 1_000_000) as f64 / 1e3,
        processes: summary.processes,
        threads: summary.threads,
        status: summary.status.map(shell_status),
        ended_early: summary.ended_early,
        warnings: summary.warnings,
        chaos_seed: summary.chaos_seed,
        damage: summary.damage.as_ref().map(|error| format!("{error:#}")),
    };
    // Plain JSON may hold control characters beyond ASCII's own, which a terminal would obey.
    super::print(&(JsonFormat::pretty().ascii(true).format_to_string(&info)? + "\n"))?;
    summary.damage.map_or(Ok(0), Err)
}
