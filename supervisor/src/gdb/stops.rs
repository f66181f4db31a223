//! Stop replies. `gdbstub` can express neither an `exec` nor the start of a trace as signal 0.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use gdbstub::common::Signal as Gdb;
use trace_format::Addr;

use super::link::hex;
use super::registers::{RBP, RIP, RSP};
use super::running::Report;
use super::signals;
use super::target::Inferior;
use crate::debugger::{Access, Stop, StopReason};
use crate::tracee::Signal;

pub fn reply(inferior: &mut Inferior, report: Report) -> String {
    let thread = report.thread();
    let registers = inferior.debugger.registers(thread).ok();
    let (Gdb(signal), mut fields) = match report {
        Report::Stop(stop) => describe(inferior, stop.reason, registers.unwrap_or_default().ip()),
        Report::Halt(_) => (Gdb::SIGZERO, String::new()),
        Report::Distraction(_) => (Gdb::SIGPRIO, String::new()),
    };
    // With these, gdb can often tell where a step ended without asking for the rest.
    for (number, value) in
        registers.iter().flat_map(|it| [(RBP, it.rbp), (RSP, it.rsp), (RIP, it.rip)])
    {
        fields += &format!("{number:02x}:{};", hex(&value.to_le_bytes()));
    }
    let name = inferior.thread_name(inferior.tid_of(thread).unwrap_or(inferior.debugger.pid()));
    format!("T{signal:02x}thread:{name};{fields}")
}

fn describe(inferior: &mut Inferior, reason: StopReason, position: Addr) -> (Gdb, String) {
    let trap = |fields| (Gdb::SIGTRAP, fields);
    match reason {
        StopReason::Step => trap(String::new()),
        StopReason::Breakpoint if inferior.inserted.is_software(position) => {
            trap("swbreak:;".into())
        }
        StopReason::Breakpoint => trap("hwbreak:;".into()),
        StopReason::Watchpoint(watchpoint) => {
            let kind = match watchpoint.access {
                Access::Write => "watch",
                Access::Read => "rwatch",
                Access::ReadOrWrite => "awatch",
            };
            trap(format!("{kind}:{:x};", watchpoint.range.start.0))
        }
        StopReason::Exec => {
            trap(format!("exec:{};", hex(&inferior.files.announce_executable(&inferior.debugger))))
        }
        StopReason::Signal(info) => (signals::to_gdb(info.signal()), String::new()),
        StopReason::Interrupted => (Gdb::SIGINT, String::new()),
        StopReason::Start => (Gdb::SIGZERO, "replaylog:begin;".into()),
        StopReason::End { .. } => (Gdb::SIGKILL, String::new()),
    }
}

/// What the user should know about a stop, beyond what the debugger will say.
pub fn remark(inferior: &mut Inferior, report: Report) -> Option<String> {
    let Report::Stop(Stop { reason, .. }) = report else { return None };
    match reason {
        StopReason::End { status } => {
            let status = status.map(ExitStatus::from_raw);
            Some(match (status.and_then(|it| it.code()), status.and_then(|it| it.signal())) {
                (Some(code), _) => format!("End of the recording: the program exited with {code}."),
                (_, Some(signal)) => {
                    format!("End of the recording: {} killed the program.", Signal(signal as u8))
                }
                _ => "End of the recording, which stopped before the program did.".into(),
            })
        }
        StopReason::Exec if !inferior.files.loader_is_unchanged(&mut inferior.debugger) => Some(
            "This program's loader is not this machine's. Unless `show sysroot` says \"target:\", \
             give `set sysroot target:` and `run`."
                .into(),
        ),
        _ => None,
    }
}
