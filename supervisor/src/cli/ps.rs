//! `backspin ps`.

use std::fmt::Write;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use anyhow::Result;

use super::text;
use crate::trace::Trace;
use crate::trace::census::{Census, Process};

/// A damaged trace is listed as far as it goes, and is an error afterwards.
pub fn run(trace: &Trace) -> Result<u8> {
    let census = Census::take(trace, None);
    let mut listing = String::from("PID\tPPID\tEXIT\tCMD\n");
    for process in census.processes.values() {
        let parent = process.parent_pid.map_or("--".into(), |pid| pid.to_string());
        writeln!(listing, "{}\t{parent}\t{}\t{}", process.pid, exit(process), command(process))?;
    }
    super::print(&listing)?;
    census.damage.map_or(Ok(0), Err)
}

fn exit(process: &Process) -> String {
    let status = process.end.map(|end| ExitStatus::from_raw(end.status));
    let code = status.and_then(|it| it.code().or(it.signal().map(|signal| -signal)));
    code.map_or("none".into(), |code| code.to_string())
}

fn command(process: &Process) -> String {
    let Some(program) = process.programs.first() else { return "(forked without exec)".into() };
    let words = program.command.strip_suffix(&[0]).unwrap_or(&program.command);
    words.split(|byte| *byte == 0).map(text::plain).collect::<Vec<_>>().join(" ")
}
