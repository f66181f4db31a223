//! Replays made-up traces of a few instructions, for what no recorder would write.

use std::io::Write;

use linux_raw_sys::general::{MADV_DONTFORK, PROT_EXEC, PROT_READ, PROT_WRITE};
use rrpage::layout::{ENTRY, PRIVATE};
use trace_format::{
    Addr, Backing, Bytes, Call, Event, Exec, ObjectId, ProcessId, Registers, Span, Spawn, ThreadId,
};

use super::{Divergence, OutputOptions, Replayer, Unobserved, run};
use crate::trace::{Damaged, Trace, TraceWriter};

const CODE: Addr = Addr(0x10_0000);
const DATA: Span = Span { start: Addr(0x20_0000), length: 4096 };
const PROGRAM: ObjectId = ObjectId(1);
const SHARED: ObjectId = ObjectId(2);
const NUMBER: u32 = 39;

/// A loop that adds each call's result to `xmm0`, and passes that and `fs:[0]` to the next call.
fn program(detoured: bool) -> Vec<u8> {
    let mut code = vec![
        0x66,
        0x48,
        0x0f,
        0x6e,
        0xc8, // movq xmm1, rax
        0x66,
        0x0f,
        0xd4,
        0xc1, // paddq xmm0, xmm1
        0x66,
        0x48,
        0x0f,
        0x7e,
        0xc7, // movq rdi, xmm0
        0x64,
        0x48,
        0x8b,
        0x34,
        0x25,
        0,
        0,
        0,
        0, // mov rsi, fs:[0]
        0xb8,
        NUMBER as u8,
        0,
        0,
        0, // mov eax, NUMBER
    ];
    if detoured {
        code.extend([0x48, 0x8d, 0x0d, 13, 0, 0, 0]); // lea rcx, [after the jump]
        code.extend([0x49, 0xbb].into_iter().chain(ENTRY.0.to_le_bytes())); // mov r11, ENTRY
        code.extend([0x41, 0xff, 0xe3]); // jmp r11
    } else {
        code.extend([0x0f, 0x05]); // syscall
    }
    code.extend([0xeb, (-2 - code.len() as i8) as u8]); // jmp to the start
    code
}

fn enter(code: &[u8], sum: u64, local: u64) -> Event<'static> {
    let rip = CODE.0 + code.len() as u64 - 2;
    let registers = Registers { rdi: sum, rsi: local, rip, ..Registers::default() };
    Event::Enter(Call::new(NUMBER, 2, &registers))
}

fn map(range: Span, backing: Backing) -> Event<'static> {
    Event::Map { range, protection: PROT_READ | PROT_WRITE | PROT_EXEC, backing }
}

fn write(address: Addr, bytes: &[u8]) -> Event<'_> {
    Event::Write { address, bytes: Bytes(bytes) }
}

fn spawn(shares_memory: bool, fs_base: Addr) -> Event<'static> {
    let (thread, process) = (ThreadId(2), ProcessId(if shares_memory { 1 } else { 2 }));
    let fs_base = fs_base.0;
    Event::Spawn(Spawn { thread, tid: 8, process, pid: 8, shares_memory, rsp: 0, fs_base })
}

/// A trace that starts `code`, with its first call made, and goes on with `events`.
fn trace(code: &[u8], events: &[Event]) -> (Trace, tempfile::TempDir) {
    let directory = tempfile::tempdir().unwrap();
    let mut writer = TraceWriter::create(directory.path(), &[], Default::default()).unwrap();
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(code).unwrap();
    let (size, none) = (code.len() as u64, Bytes(&[]));
    writer.store(PROGRAM, file, size, 0..size);
    let registers =
        Registers { rip: CODE.0, cs: 0x33, ss: 0x2b, fs_base: DATA.start.0, ..Default::default() };
    let process = ProcessId(1);
    let start = [
        Event::Switch(ThreadId(1)),
        Event::Object { id: PROGRAM, size, stored: true, path: none },
        Event::Exec(Exec { process, pid: 7, executable: PROGRAM, arguments: none, auxv: none }),
        map(Span::pages(CODE, size), Backing::Private { object: PROGRAM, offset: 0 }),
        map(DATA, Backing::Zeros),
        Event::SetRegisters { registers, extended: none },
        enter(code, 0, 0),
    ];
    start.iter().chain(events).for_each(|event| writer.append(event));
    writer.append(&Event::End { early: None });
    writer.finish().unwrap();
    (Trace::open(directory.path()).unwrap(), directory)
}

fn replay(code: &[u8], events: &[Event]) -> anyhow::Result<()> {
    run(&trace(code, events).0, OutputOptions::default(), false)
}

#[test]
fn threads_keep_their_own_registers_and_bases() {
    for code in [program(true), program(false)] {
        let mut events = vec![spawn(true, DATA.start + 8), write(DATA.start + 8, &[5])];
        let mut sums = [0, 0];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..3000 {
            let (thread, result) = (random.usize(..2), random.u64(..1000));
            sums[thread] += result;
            events.push(Event::Switch(ThreadId(thread as u32 + 1)));
            events.push(Event::Return(result as i64));
            events.push(enter(&code, sums[thread], 5 * thread as u64));
        }
        replay(&code, &events).unwrap();
    }
}

#[test]
fn a_forked_space_is_a_copy() {
    let code = program(true);
    let events = [
        write(DATA.start, &[1]),
        spawn(false, DATA.start),
        write(DATA.start, &[2]),
        Event::Return(8),
        enter(&code, 8, 2),
        Event::Exit { status: 0 },
        Event::Switch(ThreadId(2)),
        enter(&code, 0, 1),
    ];
    replay(&code, &events).unwrap();
}

#[test]
fn a_wrong_argument_is_a_divergence() {
    for code in [program(true), program(false)] {
        let events = [Event::Return(3), enter(&code, 3, 0), Event::Return(1), enter(&code, 9, 0)];
        let divergence = replay(&code, &events).unwrap_err().downcast::<Divergence>().unwrap();
        assert_eq!((divergence.event, divergence.tid), (3, 7));
        assert!(divergence.expected.starts_with("getpid(0x9, 0x0)"), "{divergence}");
        assert!(divergence.found.starts_with("getpid(0x4, 0x0)"), "{divergence}");
    }
}

#[test]
fn an_unrecorded_fault_is_a_divergence() {
    let code = program(true);
    let error = replay(&code, &[Event::Unmap(DATA), enter(&code, 0, 0)]).unwrap_err();
    assert!(error.downcast::<Divergence>().unwrap().found.starts_with("SIGSEGV"));
}

#[test]
fn a_thread_that_never_reaches_its_stop_is_a_divergence() {
    let code = program(true);
    let jump_to_itself = write(CODE, &[0xeb, 0xfe]);
    let error = replay(&code, &[jump_to_itself, enter(&code, 0, 0), Event::Clock(1)]).unwrap_err();
    assert!(error.downcast::<Divergence>().unwrap().found.contains("still running"));
}

#[test]
fn impossible_events_are_damage() {
    let code = program(true);
    let bad_registers = Registers { cs: 1, ..Registers::default() };
    for event in [
        write(PRIVATE.start, &[0]),
        write(Addr(0x30_0000), &[0]),
        Event::Unmap(Span { start: Addr::NULL, length: 1 << 47 }),
        Event::Unmap(Span { start: Addr(1), length: 1 }),
        Event::Advise { range: DATA, advice: MADV_DONTFORK },
        map(DATA, Backing::Shared { object: SHARED, offset: 0 }),
        Event::Object { id: SHARED, size: u64::MAX, stored: false, path: Bytes(&[]) },
        Event::SetRegisters { registers: bad_registers, extended: Bytes(&[]) },
        Event::Switch(ThreadId(9)),
    ] {
        let error = replay(&code, &[event.clone(), Event::Return(0)]).unwrap_err();
        assert!(error.is::<Damaged>(), "{event:?}: {error}");
    }
}

#[test]
fn a_checkpoint_restores_shared_memory() {
    let code = program(true);
    let backing = Backing::Shared { object: SHARED, offset: 1 << 39 };
    let events = [
        Event::Object { id: SHARED, size: 1 << 40, stored: false, path: Bytes(&[]) },
        Event::Map { range: DATA, protection: PROT_READ, backing },
        Event::Return(0),
        enter(&code, 0, 0),
        Event::Protect { range: DATA, protection: PROT_READ | PROT_WRITE },
        write(DATA.start, &[1]),
        Event::ThreadName(Bytes(b"ends a batch")),
        Event::Return(0),
        enter(&code, 0, 1),
        Event::ObjectWrite { id: SHARED, offset: 1 << 39, bytes: Bytes(&[2]) },
        Event::Return(0),
        enter(&code, 0, 2),
    ];
    let (trace, _directory) = trace(&code, &events);
    let mut replayer = Replayer::new(&trace, OutputOptions::default()).unwrap();
    let mut checkpoints = Vec::new();
    while replayer.peek().unwrap().is_some() {
        checkpoints.push(replayer.checkpoint().unwrap());
        replayer.play(&mut Unobserved).unwrap();
    }
    for checkpoint in checkpoints.iter().rev() {
        replayer.restore(checkpoint).unwrap();
        while replayer.peek().unwrap().is_some() {
            replayer.play(&mut Unobserved).unwrap();
        }
        assert_eq!(replayer.position().event_number(), 4);
    }
}
