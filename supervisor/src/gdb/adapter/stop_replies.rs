//! Words a stop for the client.
//!
//! `gdbstub` has no words for an `exec` or a new thread, and gives a forked child its parent's pid.
//! Nor can it give the start of the trace as signal 0, which tools written for rr expect.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use gdbstub::common::Signal;
use gdbstub::stub::MultiThreadStopReason as Reason;
use gdbstub::target::ext::base::reverse_exec::ReplayLogPosition;
use gdbstub::target::ext::breakpoints::WatchKind;
use gdbstub::target::ext::catch_syscalls::CatchSyscallPosition;
use trace_format::ThreadId;

use crate::debugger::{self, Access, StopReason};
use crate::gdb::plan::Report;
use crate::gdb::registers::{RBP, RIP, RSP, RegisterNumber};
use crate::gdb::session::Session;
use crate::gdb::signals;

pub enum Wording {
    ByStub(Reason<u64>),
    /// The body of the reply.
    Own(String),
}

pub fn word(session: &Session, report: Report) -> Wording {
    let (thread, tid) = (report.thread(), session.protocol_id(report.thread()));
    let signal = |signal| Reason::SignalWithThread { tid, signal };
    let syscall = |number: u32, position| Reason::CatchSyscall {
        tid: Some(tid),
        number: number.into(),
        position,
    };
    let reason = match report {
        Report::Stop(stop) => stop.reason,
        Report::Halt(_) => return Wording::ByStub(signal(Signal::SIGZERO)),
        Report::Libraries(_) => return Wording::ByStub(Reason::Library(tid)),
        Report::VforkDone(_) => return Wording::ByStub(Reason::VForkDone(tid)),
        Report::NoFuture(_) => {
            let (tid, pos) = (Some(tid), ReplayLogPosition::End);
            return Wording::ByStub(Reason::ReplayLog { tid, pos });
        }
        Report::NewThread(_) => {
            return Wording::Own(reply(session, thread, Signal::SIGTRAP, "create:;"));
        }
        Report::IgnoredSignal(_) => return Wording::ByStub(signal(Signal::SIGPRIO)),
    };
    Wording::ByStub(match reason {
        StopReason::Breakpoint if session.is_at_software_breakpoint(thread) => Reason::SwBreak(tid),
        StopReason::Breakpoint => Reason::HwBreak(tid),
        StopReason::Watchpoint(watchpoint) => {
            let kind = match watchpoint.access {
                Access::Write => WatchKind::Write,
                Access::Read => WatchKind::Read,
                Access::ReadOrWrite => WatchKind::ReadWrite,
            };
            Reason::Watch { tid, kind, addr: watchpoint.range.start.0 }
        }
        StopReason::SyscallEntry(number) => syscall(number, CatchSyscallPosition::Entry),
        StopReason::SyscallReturn(number) => syscall(number, CatchSyscallPosition::Return),
        StopReason::Fork { pid, shares_memory } => {
            let kind = if shares_memory { "vfork" } else { "fork" };
            let fields = format!("{kind}:{};", session.spell(pid, pid));
            return Wording::Own(reply(session, thread, Signal::SIGTRAP, &fields));
        }
        StopReason::Exec => {
            let fields = format!("exec:{};", hex::encode(session.executable_name()));
            return Wording::Own(reply(session, thread, Signal::SIGTRAP, &fields));
        }
        StopReason::Start => {
            return Wording::Own(reply(session, thread, Signal::SIGZERO, "replaylog:begin;"));
        }
        _ => signal(signal_of(reason)),
    })
}

/// The reply to a client that asks where the replay stands.
pub fn latest(session: &Session) -> String {
    match session.is_alive {
        true => reply(session, session.stop.thread, signal_of(session.stop.reason), ""),
        false => "W00".into(),
    }
}

/// The reply to a request to run a process that has ended while another was debugged.
pub fn exit(session: &Session, pid: i32) -> String {
    let status = ExitStatus::from_raw(session.debugger.exit_status_of(pid).unwrap_or(0));
    match status.signal() {
        Some(signal) => {
            format!("X{:02x};process:{pid:x}", signals::to_gdb(debugger::Signal(signal as u8)).0)
        }
        None => format!("W{:02x};process:{pid:x}", status.code().unwrap_or(0)),
    }
}

/// The registers that a stop reply carries. With these, gdb can often tell where a step ended
/// without asking for the rest.
pub fn expedited(session: &Session, thread: ThreadId) -> Vec<(RegisterNumber, [u8; 8])> {
    let registers = session.debugger.registers(thread).into_iter();
    let values = registers.flat_map(|it| [(RBP, it.rbp), (RSP, it.rsp), (RIP, it.rip)]);
    values.map(|(number, value)| (RegisterNumber(number), value.to_le_bytes())).collect()
}

fn signal_of(reason: StopReason) -> Signal {
    match reason {
        StopReason::Signal(info) => signals::to_gdb(info.signal()),
        StopReason::Interrupted => Signal::SIGINT,
        StopReason::End { .. } => Signal::SIGKILL,
        _ => Signal::SIGTRAP,
    }
}

fn reply(session: &Session, thread: ThreadId, Signal(signal): Signal, fields: &str) -> String {
    let name = session.protocol_name(thread);
    let registers = expedited(session, thread).into_iter();
    let registers = registers.map(|(it, value)| format!("{:02x}:{};", it.0, hex::encode(value)));
    format!("T{signal:02x}thread:{name};{fields}{}", registers.collect::<String>())
}
