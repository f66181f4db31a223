//! Goes to the moment at which a process failed, and describes it.
//!
//! That can be well before its end: a runtime turns a fault into a panic, and a panic into an exit.

use anyhow::Result;
use syscalls::Sysno;
use trace_format::{Addr, ProcessId};

use super::case::{self, Ending};
use super::code::{demangle, spell};
use super::fault::{self, Fault};
use super::navigator::{Breakpoint, DEEPEST_STACK, Navigator};
use super::report::{Failure, FailureKind, Hex};
use super::survey::{Called, Mark};
use crate::debugger::Signal;

const STDERR_LINES: usize = 20;
/// Of one write, only this much of the end is read.
const STDERR_BYTES: u64 = 16 << 10;
const MOST_VECTORS: u64 = 1024;

const RUST_PANIC_STATUS: i32 = 101;
const GO_PANIC_STATUS: i32 = 2;
/// What Rust prints when one thread panics only because another has.
const PASSED_ON: [&str; 3] = ["Any { .. }", "PoisonError", "a scoped thread panicked"];

/// Leaves the navigator at the failure.
pub fn examine(nav: &mut Navigator, ending: Ending) -> Result<(Failure, Option<Fault>)> {
    let (mark, mut kind, signal, exit_status) = match ending {
        Ending::Crashed(mark, info) => (mark, FailureKind::Abort, Some(info.signal()), None),
        Ending::Killed(mark, Signal::SIGKILL) => {
            (mark, FailureKind::Hang, Some(Signal::SIGKILL), None)
        }
        Ending::Killed(mark, signal) => (mark, FailureKind::Exit, Some(signal), None),
        Ending::Exited(call, status) => (call.mark, FailureKind::Exit, None, Some(status)),
    };
    let is_raw_fault = matches!(ending, Ending::Crashed(_, info) if info.is_fault());
    let stderr = if is_raw_fault { Vec::new() } else { last_lines_of_stderr(nav, mark)? };
    let own_fault = nav.survey.threads.get(&mark.thread).and_then(|life| life.fault);
    nav.visit(own_fault.filter(|_| is_raw_fault).map_or(mark, |(mark, ..)| mark))?;
    if exit_status.map_or(Ok(false), |status| go_to_panic(nav, status, &stderr))? {
        kind = FailureKind::Panic;
    }
    if kind == FailureKind::Hang {
        nav.thread = nav.debugger.threads()[0].id;
    }
    let is_fault = is_raw_fault
        || !matches!(ending, Ending::Killed(..)) && go_to_handled_fault(nav, mark.process)?;
    let event = nav.debugger.event_number();
    let fault = is_fault.then(|| fault::examine(nav)).transpose()?;

    let description = match (kind, &fault) {
        (_, Some(fault)) => fault.description.clone(),
        (FailureKind::Hang, _) => {
            Some("it was killed from outside the recording, as --timeout does".into())
        }
        (FailureKind::Exit, _) => case::earlier_failure(&nav.census, mark).map(|(pid, status)| {
            format!("process {pid} had exited with status {status}; `-p {pid}` explains that")
        }),
        _ => None,
    };
    let mut site = nav.site()?;
    site.event = event;
    let failure = Failure {
        kind: if is_fault { FailureKind::Fault } else { kind },
        signal: fault.as_ref().map(|fault| fault.signal).or(signal).map(|it| it.to_string()),
        exit_status,
        description,
        instruction: fault.as_ref().and_then(|fault| fault.instruction.as_ref()).map(spell),
        address: fault.as_ref().and_then(|fault| fault.address).map(|address| Hex(address.0)),
        stderr,
        site,
    };
    Ok((failure, fault))
}

/// Goes from an exit to the panic of Rust or Go that it reports. It moves nothing if there is none.
fn go_to_panic(nav: &mut Navigator, status: i32, stderr: &[String]) -> Result<bool> {
    let is_panic = |symbol: &str| match status {
        RUST_PANIC_STATUS => {
            symbol.ends_with("rust_panic")
                && demangle(symbol).rsplit("::").next() == Some("rust_panic")
        }
        GO_PANIC_STATUS => matches!(symbol, "runtime.fatalpanic" | "runtime.fatalthrow"),
        _ => false,
    };
    let space = nav.space();
    let panics: Vec<_> =
        space.functions_named(is_panic).iter().map(|it| Breakpoint::at(it.0)).collect();
    let mut go_back = || {
        let here = nav.spot()?;
        let is_found = !panics.is_empty() && nav.run_back(&panics)?;
        if is_found { Ok(true) } else { nav.return_to(&here).map(|()| false) }
    };
    let is_found = go_back()?;
    if is_found && stderr.iter().any(|line| PASSED_ON.iter().any(|text| line.contains(text))) {
        go_back()?;
    }
    Ok(is_found)
}

/// If the thread is inside the handler of a fault, or a panic that came of one, goes to that fault.
fn go_to_handled_fault(nav: &mut Navigator, process: ProcessId) -> Result<bool> {
    let (space, now) = (nav.space(), nav.debugger.event_index());
    let stack = nav.stack(&space, DEEPEST_STACK)?;
    let faults = nav.survey.threads.values().filter_map(|life| life.fault);
    let open = faults.filter(|(mark, _, registers)| {
        let is_interrupted = stack.windows(2).any(|pair| {
            let is_go_panic = || {
                space
                    .function_name(pair[0].within())
                    .is_some_and(|it| it.starts_with("runtime.sigpanic"))
            };
            // Go leaves no frame for a call of address 0.
            (pair[1].ip == registers.ip() || registers.rip == 0)
                && (!pair[1].follows_call || is_go_panic())
        });
        mark.process == process && mark.index <= now && is_interrupted
    });
    let Some((mark, ..)) = open.max_by_key(|(mark, ..)| mark.index) else { return Ok(false) };
    nav.visit(mark).map(|()| true)
}

/// The bytes are not in the trace, so it goes to each write and reads them from memory.
fn last_lines_of_stderr(nav: &mut Navigator, end: Mark) -> Result<Vec<String>> {
    let program =
        nav.census.processes.get(&end.process).map_or(0, |it| it.program_start(end.index));
    let writes = nav.survey.processes.get(&end.process).into_iter().flat_map(|life| &life.stderr);
    let writes: Vec<Called> =
        writes.filter(|it| (program..=end.index).contains(&it.mark.index)).copied().collect();
    let mut text = Vec::new();
    for call in writes {
        nav.visit(call.mark)?;
        let [_, address, count, ..] = call.args;
        let mut pieces = vec![(address, count)];
        if call.sysno() == Some(Sysno::writev) {
            let vectors = nav.read_bytes(Addr(address), 16 * count.min(MOST_VECTORS) as usize);
            let vectors = vectors.as_chunks().0.iter().map(|it| u128::from_le_bytes(*it));
            pieces = vectors.map(|vector| (vector as u64, (vector >> 64) as u64)).collect();
        }
        for (start, length) in pieces {
            let skipped = length.saturating_sub(STDERR_BYTES);
            text.extend(nav.read_bytes(Addr(start) + skipped, (length - skipped) as usize));
        }
    }
    let text = String::from_utf8_lossy(&text);
    let lines: Vec<_> = text.lines().filter(|line| !line.is_empty()).collect();
    Ok(lines[lines.len().saturating_sub(STDERR_LINES)..]
        .iter()
        .map(|line| (*line).into())
        .collect())
}
