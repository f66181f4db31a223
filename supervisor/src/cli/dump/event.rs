//! Says in a line what an event is.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use linux_raw_sys::general::{__NR_madvise, PROT_EXEC, PROT_READ, PROT_WRITE};
use trace_format::syscalls::command_name;
use trace_format::{Backing, Event, Instruction, Span, Spawn, Stream, ThreadPast};

use super::syscall;
use super::text::{name, preview, words};
use crate::tracee::Signal;

pub fn describe(event: &Event) -> String {
    match event {
        Event::Switch(thread) => format!("switch to thread {}", thread.0),
        Event::Enter(call) => syscall::call(call),
        Event::Return(result) => format!("= {}", syscall::result(*result, false)),
        Event::Completion(completion) => syscall::completion(completion),
        Event::Write { address, bytes } => format!("wrote {address}: {}", preview(bytes.0)),
        Event::Poke { address, bytes } => format!("poke {address}: {}", preview(bytes.0)),
        Event::Output { stream, address, length, .. } => {
            format!("{}: {length} bytes from {address}", stream_name(*stream))
        }
        Event::OutputCopy { stream, bytes } => {
            format!("{}: {}", stream_name(*stream), preview(bytes.0))
        }

        Event::Map { range, protection, backing } => {
            format!("map {} {} {}", span(*range), access(*protection), source(*backing))
        }
        Event::Unmap(range) => format!("unmap {}", span(*range)),
        Event::Protect { range, protection } => {
            format!("protect {} {}", span(*range), access(*protection))
        }
        Event::Advise { range, advice } => {
            let known = command_name(__NR_madvise, &[0, 0, u64::from(*advice), 0, 0, 0]);
            format!("advise {} {}", span(*range), known.map_or(advice.to_string(), String::from))
        }
        Event::Remap { from, to, keep_source } => {
            let kept = if *keep_source { ", keeping the source" } else { "" };
            format!("remap {} to {}{kept}", span(*from), span(*to))
        }
        Event::Detour(detour) => format!("detour {} through {}", detour.address, detour.stub),

        Event::Object { id, size, stored, path } => {
            let contents = if *stored { "stored" } else { "zeros" };
            format!("object {} is {}: {size} bytes, {contents}", id.0, name(path.0))
        }
        Event::ObjectWrite { id, offset, bytes } => {
            format!("object {} changed at {offset:#x}: {}", id.0, preview(bytes.0))
        }
        Event::ObjectResize { id, size } => format!("object {} resized to {size} bytes", id.0),
        Event::ObjectCheck { id, offset, length, .. } => {
            format!("object {} checked at {offset:#x}, {length} bytes", id.0)
        }
        Event::Unrecorded(why) => format!("unrecorded: {}", name(why.as_bytes())),
        Event::ObjectRetire(id) => format!("object {} retired", id.0),

        Event::Instruction { kind, address, values: [rax, rbx, rcx, rdx] } => match kind {
            Instruction::Rdtsc => format!("rdtsc at {address} = {}", rdx << 32 | rax),
            Instruction::Rdtscp => format!("rdtscp at {address} = {}, {rcx:#x}", rdx << 32 | rax),
            Instruction::Xgetbv => format!("xgetbv at {address} = {:#x}", rdx << 32 | rax),
            Instruction::Spin(_) => format!("spin at {address}"),
            Instruction::Other => format!("trapped instruction at {address}"),
            Instruction::Cpuid => {
                format!("cpuid at {address} = {rax:#x}, {rbx:#x}, {rcx:#x}, {rdx:#x}")
            }
        },
        Event::Fault { signal, registers } => {
            format!("fault {} at {}", Signal(*signal), registers.ip())
        }
        Event::PageHashes(hashes) => format!("hashes of {} pages", hashes.iter().len()),
        Event::HashesLost => "the next point lacks some hashes".into(),
        Event::Laps { site, count } => format!("{count} laps past {site}"),
        Event::Branches(count) => format!("{count} conditional branches"),
        Event::Point(point) => format!("interrupted at {}", point.registers.ip()),
        Event::Input { address, length, .. } => format!("input: {length} bytes from {address}"),
        Event::Sample { address, length, .. } => format!("sample of {length} bytes at {address}"),
        Event::Warning(text) => format!("warning: {}", name(text.as_bytes())),
        Event::Checksum => "checksum".into(),
        Event::Signal { signal, fatal, .. } => {
            format!("signal {}{}", Signal(*signal), if *fatal { ", fatal" } else { "" })
        }
        Event::SetRegisters { registers, .. } => {
            format!("registers set: rip {:#x}, rsp {:#x}", registers.rip, registers.rsp)
        }

        Event::Spawn(Spawn { tid, pid, .. }) if tid != pid => format!("new thread {tid}"),
        Event::Spawn(Spawn { pid, shares_memory, .. }) => {
            format!("new process {pid}{}", if *shares_memory { ", sharing memory" } else { "" })
        }
        Event::Exec(exec) => {
            format!("exec object {} with {}", exec.executable.0, words(exec.arguments.0))
        }
        Event::Exit { status } => match ExitStatus::from_raw(*status).signal() {
            Some(signal) => format!("killed by {}", Signal(signal as u8)),
            None => format!("exited with status {}", (status >> 8) as u8),
        },
        Event::Clock(nanoseconds) => {
            format!("time {:.6} s", Duration::from_nanos(*nanoseconds).as_secs_f64())
        }
        Event::Delay(nanoseconds) => {
            format!("delayed for {:.6} s", Duration::from_nanos(*nanoseconds).as_secs_f64())
        }
        Event::Chaos { seed } => format!("chaos with seed {seed}"),
        Event::ThreadName(bytes) => format!("named {}", name(bytes.0)),
        Event::BindToCore { core, .. } => format!("bound to core {core}"),
        Event::ThreadPast(ThreadPast { call: Some(call), last_stop: Some((_, event)), .. }) => {
            format!("in {} since event {event}", syscall::call(call))
        }
        Event::ThreadPast(_) => "between syscalls".into(),
        Event::ProcessPast(past) => match past.parent_pid {
            Some(parent) => format!("a process from before the snapshot, a child of {parent}"),
            None => "a process from before the snapshot".into(),
        },
        Event::Pages(pages) => {
            let count: u64 = pages.runs.iter().map(|(_, run)| run >> 32).sum();
            let owner = pages.object.map_or("memory".into(), |id| format!("object {}", id.0));
            format!("{count} pages of {owner} from the snapshot")
        }
        Event::ObjectClear { id, offset, length } => {
            format!("object {} cleared at {offset:#x}, {length} bytes", id.0)
        }
        Event::End { early: None } => "end of the recording".into(),
        Event::End { early: Some(reason) } => {
            format!("the recording ended early: {}", name(reason.as_bytes()))
        }
    }
}

fn span(span: Span) -> String {
    format!("{}-{}", span.start, span.end())
}

fn access(protection: u32) -> String {
    let letters = [(PROT_READ, 'r'), (PROT_WRITE, 'w'), (PROT_EXEC, 'x')];
    letters.iter().map(|(bit, letter)| if protection & bit == 0 { '-' } else { *letter }).collect()
}

fn source(backing: Backing) -> String {
    match backing {
        Backing::Zeros => "zeros".into(),
        Backing::Private { object, offset } => format!("object {} at {offset:#x}", object.0),
        Backing::Shared { object, offset } => format!("object {} at {offset:#x}, shared", object.0),
    }
}

fn stream_name(stream: Stream) -> &'static str {
    match stream {
        Stream::Stdout => "stdout",
        Stream::Stderr => "stderr",
    }
}
