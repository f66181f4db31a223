//! Tries a counter on a child that runs a known loop.

use std::io;

use rrpage::layout::{IMAGE, RESERVED};
use rustix::process::{self as own, set_parent_process_death_signal};
use trace_format::{Addr, PAGE_SIZE, Registers, Span};

use super::interface::{ALARM, Counter, Unusable};
use crate::sys::perf::Event;
use crate::sys::{blank, process};
use crate::tracee::{Child, Resume, Signal, Stop, Stopped, Task};

/// The loop stores here before each conditional branch, for the software counter's sake.
pub const TALLY: Addr = RESERVED.end();
const BRANCHES_PER_LAP: u64 = 3;

/// Runs `rbx` laps and traps. Each has one conditional branch of each kind, and some of the
/// instructions that a wrong event would count too.
fn code() -> Vec<u8> {
    let branch = |bytes: [u8; 2]| [&[0xa2][..], &TALLY.0.to_le_bytes(), &bytes].concat();
    let mut code = vec![0xe8, 2, 0, 0, 0, 0xeb, 1, 0xc3]; // call 1f; jmp 2f; 1: ret; 2:
    code.extend([0xf0, 0xff, 0x04, 0x24]); // lock inc dword [rsp]
    code.extend([0x48, 0x89, 0xe7, 0x6a, 3, 0x59]); // mov rdi, rsp; push 3; pop rcx
    code.extend([0xf3, 0xaa]); // rep stosb
    code.extend(branch([0xe3, 0])); // jrcxz
    code.extend(branch([0xe2, 0])); // loop
    code.extend([0x48, 0xff, 0xcb]); // dec rbx
    let back = (code.len() as u8 + 11).wrapping_neg();
    code.extend(branch([0x75, back])); // jnz
    code.push(0xcc);
    code
}

pub fn run(counter: &dyn Counter) -> Result<(), Unusable> {
    let ((_child, mut task), skid) = (child_with_loop()?, counter.max_skid());
    let (laps, alarm) = (skid, skid / 2);
    task.set_registers(
        &Registers { rip: IMAGE.start.0, rbx: laps, ..task.registers()? }.normalized(),
    )?;
    let count = counter.start(&task, Some(alarm))?;
    // The recorder needs this to work too.
    let _notes = count.note_at(Event::Execution(IMAGE.start - 1), task.task().0)?;
    let (start, mut rang_at) = (counter.read(&task, &count)?, None);
    let counted = loop {
        let stop = task.run(Resume::Continue)?;
        let counted = counter.read(&task, &count)?.wrapping_sub(start);
        match stop {
            Stop::Signal(ALARM) => rang_at = rang_at.or(Some(counted)),
            Stop::Signal(_) if task.signal_info()?.is_fault() => break counted,
            _ => {}
        }
    };

    let expected = laps * BRANCHES_PER_LAP;
    let flaw = match rang_at {
        _ if counted != expected => format!("it counted {counted} of {expected} branches"),
        Some(at) if at <= alarm + skid => return Ok(()),
        Some(at) => format!("its interrupt came after {at} branches instead of {alarm}"),
        None => "its interrupt never came".into(),
    };
    Err(Unusable {
        cause: format!("it is inexact: in a test, {flaw}"),
        remedy: "use bare metal or another hypervisor",
    })
}

/// Starts a child that has the loop in its memory, and stops it.
fn child_with_loop() -> io::Result<(Child, Stopped)> {
    let (code, (ready, announce), parent) = (code(), rustix::pipe::pipe()?, own::getpid());
    let child = Child(Task(process::fork(|| {
        let prepare = || {
            set_parent_process_death_signal(Some(own::Signal::KILL))?;
            process::set_signal_mask(!(Signal::FAULTS | ALARM.bit()))?;
            blank::map_code(IMAGE, &code)?;
            blank::map_data(Span { start: TALLY, length: PAGE_SIZE })?;
            rustix::io::write(&announce, &[0])?;
            io::Result::Ok(())
        };
        if prepare().is_ok() && own::getppid() == Some(parent) {
            rustix::event::pause();
        }
        1
    })?));
    drop(announce);
    rustix::io::read(&ready, &mut [0])?;
    let task = Task::seize(child.0.0, 0)?;
    task.interrupt()?;
    Ok((child, task.wait()?.stopped()?.0))
}
