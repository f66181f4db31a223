//! Makes a real call through `prepare` and `finish`, in place and through scratch space, and
//! compares what the kernel did to poisoned memory with what the table says.

use std::cell::{Cell, RefCell};
use std::os::fd::{AsRawFd, OwnedFd};

use backspin_trace_format::syscalls::{
    Args, Fault, Memory, Plan, Syscall, Unprepared, describe, finish, prepare,
};
use backspin_trace_format::{Addr, Span};
use syscalls::Sysno;
use zerocopy::{Immutable, IntoBytes};

use crate::raw::{self, Own, Region, padded, syscall};

const POISON: u8 = 0xa5;
const STALE: u8 = 0xdb;

/// The memory and descriptors of a pretended program.
pub struct Program {
    pub memory: Region,
    used: Cell<u64>,
    descriptors: RefCell<Vec<OwnedFd>>,
}

impl Program {
    pub fn new() -> Self {
        // A call that blocks for good ends the tests.
        syscall(Sysno::alarm, &[120]);
        let program =
            Self { memory: Region::new(128 << 10), used: 0.into(), descriptors: vec![].into() };
        program.reset();
        program
    }

    fn reset(&self) {
        self.memory.fill(POISON);
        self.used.set(0);
        self.descriptors.take();
    }

    /// Poisoned memory, with enough after it to show an overrun.
    pub fn room(&self, length: u64) -> u64 {
        let offset = self.used.replace(self.used.get() + length.next_multiple_of(8) + 512);
        self.memory.0.start.0 + offset
    }

    pub fn out(&self) -> u64 {
        self.room(1024)
    }

    pub fn put(&self, value: &(impl IntoBytes + Immutable + ?Sized)) -> u64 {
        let at = self.room(size_of_val(value) as u64);
        Own.write(Addr(at), value.as_bytes()).unwrap();
        at
    }

    pub fn text(&self, text: impl AsRef<[u8]>) -> u64 {
        self.put(&[text.as_ref(), &[0]].concat()[..])
    }

    /// The address at which writable memory ends and a read-only page begins.
    pub fn edge(&self) -> u64 {
        self.memory.0.end().0
    }

    pub fn keep(&self, fd: impl Into<OwnedFd>) -> u64 {
        let fd = fd.into();
        let number = fd.as_raw_fd() as u64;
        self.descriptors.borrow_mut().push(fd);
        number
    }

    /// Makes a call that returns a descriptor.
    pub fn open(&self, number: Sysno, args: &[u64]) -> u64 {
        self.keep(raw::own(syscall(number, args)))
    }

    pub fn file(&self, contents: &[u8]) -> u64 {
        let file = tempfile::tempfile().unwrap();
        std::os::unix::fs::FileExt::write_all_at(&file, contents, 0).unwrap();
        self.keep(file)
    }

    /// The reading and writing ends of a pipe that holds `contents`.
    pub fn pipe(&self, contents: &[u8]) -> [u64; 2] {
        let (reader, mut writer) = std::io::pipe().unwrap();
        std::io::Write::write_all(&mut writer, contents).unwrap();
        [self.keep(reader), self.keep(writer)]
    }

    /// An array of `iovec`s for new buffers of these lengths.
    pub fn vectors(&self, lengths: &[u64]) -> u64 {
        let vectors: Vec<_> = lengths.iter().map(|&length| [self.room(length), length]).collect();
        self.put(&vectors[..])
    }
}

/// A prepared call.
pub struct Call {
    number: Sysno,
    row: &'static Syscall,
    args: Args,
    given: Args,
    plan: Plan,
    scratch: Option<Region>,
}

impl Call {
    pub fn in_place(number: Sysno, args: &[u64]) -> Self {
        let (args, mut plan) = (padded(args), Plan::default());
        let row = describe(number.id() as u32, &args);
        assert_eq!(prepare(row, &args, None, &mut Own, &mut plan), Ok(args));
        Self { number, row, args, given: args, plan, scratch: None }
    }

    /// Gives the call just the scratch space that it asks for, ending where writable memory does.
    pub fn through_scratch(number: Sysno, args: &[u64]) -> Self {
        let mut call = Self::in_place(number, args);
        let mut attempt =
            |span| prepare(call.row, &call.args, Some(span), &mut Own, &mut call.plan);
        let length = match attempt(Span { start: Addr::NULL, length: 0 }) {
            Err(Unprepared::NeedsScratch(length)) => length,
            other => other.map(|_| 0).unwrap(),
        };
        let scratch = Region::new(length.next_multiple_of(4096) + 4096);
        scratch.fill(STALE);
        call.given = attempt(Span { start: scratch.0.end() - length, length }).unwrap();
        Self { scratch: Some(scratch), ..call }
    }

    pub fn make(&self) -> i64 {
        syscall(self.number, &self.given)
    }

    pub fn finish(&self, result: i64) -> Result<Vec<Span>, Fault> {
        let mut spans = vec![];
        finish(self.row, &self.args, &self.plan, result, &mut Own, &mut |span| spans.push(span))?;
        Ok(spans)
    }

    /// Checks that wherever `finish` is cut short, running it again gives the same.
    fn finish_despite_interruptions(&self, result: i64, program: &Program) -> Vec<Span> {
        let scratch = self.scratch.as_ref().unwrap();
        let before = (program.memory.snapshot(), scratch.snapshot());
        let spans = self.finish(result).unwrap();
        let after = program.memory.snapshot();
        for accesses in 0.. {
            program.memory.restore(&before.0);
            scratch.restore(&before.1);
            let mut memory = CutShort(accesses);
            let _ = finish(self.row, &self.args, &self.plan, result, &mut memory, &mut |_| ());
            assert_eq!(self.finish(result).unwrap(), spans, "{}", self.number);
            assert!(program.memory.snapshot() == after, "{} is not idempotent", self.number);
            if memory.0 > 0 {
                break;
            }
        }
        spans
    }
}

/// Memory that stops working after so many accesses.
struct CutShort(u32);

impl CutShort {
    fn spend(&mut self) -> Result<Own, Fault> {
        self.0 = self.0.checked_sub(1).ok_or(Fault)?;
        Ok(Own)
    }
}

impl Memory for CutShort {
    fn read(&mut self, at: Addr, into: &mut [u8]) -> Result<(), Fault> {
        self.spend()?.read(at, into)
    }

    fn write(&mut self, at: Addr, bytes: &[u8]) -> Result<(), Fault> {
        self.spend()?.write(at, bytes)
    }

    fn copy(&mut self, to: Addr, from: Addr, length: u64) -> Result<(), Fault> {
        self.spend()?.copy(to, from, length)
    }
}

pub struct Run {
    pub result: i64,
    pub memory: Vec<u8>,
    pub changed: usize,
}

fn run(program: &Program, call: &Call) -> Run {
    let name = format!("{}{:x?}", call.number, call.args);
    let before = program.memory.snapshot();
    let result = call.make();
    let spans = if call.scratch.is_some() {
        assert!(program.memory.snapshot() == before, "{name} wrote in place");
        call.finish_despite_interruptions(result, program)
    } else {
        call.finish(result).unwrap()
    };
    let memory = program.memory.snapshot();
    let whole = program.memory.0;
    for span in &spans {
        assert!(whole.contains(span.start) && span.end() <= whole.end(), "{name}: {span:?}");
    }
    let changed: Vec<_> = (0..memory.len()).filter(|&at| memory[at] != before[at]).collect();
    for address in changed.iter().map(|&at| whole.start + at as u64) {
        assert!(spans.iter().any(|span| span.contains(address)), "{name} hid a write to {address}");
    }
    let stale = changed.iter().any(|&at| memory[at..].starts_with(&[STALE; 4]));
    assert!(!stale, "{name} copied stale scratch space");
    Run { result, memory, changed: changed.len() }
}

/// Checks a call that `set_up` gives arguments for, without scratch space.
pub fn in_place<const N: usize>(number: Sysno, set_up: impl Fn(&Program) -> [u64; N]) -> Run {
    let program = Program::new();
    run(&program, &Call::in_place(number, &set_up(&program)))
}

/// Checks the call in both ways, each after its own `set_up`.
pub fn both<const N: usize>(number: Sysno, set_up: impl Fn(&Program) -> [u64; N]) -> [Run; 2] {
    let program = Program::new();
    [Call::in_place, Call::through_scratch].map(|prepare| {
        program.reset();
        run(&program, &prepare(number, &set_up(&program)))
    })
}

/// Checks a call that must succeed and write something, which may differ from run to run.
#[track_caller]
pub fn varying<const N: usize>(number: Sysno, set_up: impl Fn(&Program) -> [u64; N]) {
    for Run { result, changed, .. } in both(number, set_up) {
        assert!(result >= 0 && changed > 0, "{number} gave {result} and changed {changed} bytes");
    }
}

/// Checks a call that must give the same result and memory in both ways, and returns that result.
#[track_caller]
pub fn alike<const N: usize>(number: Sysno, set_up: impl Fn(&Program) -> [u64; N]) -> Run {
    let [in_place, moved] = both(number, set_up);
    assert_eq!(in_place.result, moved.result, "{number}");
    assert!(in_place.memory == moved.memory, "{number} left other memory through scratch space");
    moved
}

/// Checks a call that must succeed, and write the same in both ways.
#[track_caller]
pub fn steady<const N: usize>(number: Sysno, set_up: impl Fn(&Program) -> [u64; N]) {
    let Run { result, changed, .. } = alike(number, set_up);
    assert!(result >= 0 && changed > 0, "{number} gave {result} and changed {changed} bytes");
}

/// Like [`varying`], for a call that some kernels, file systems and containers turn down.
#[track_caller]
pub fn optional<const N: usize>(number: Sysno, set_up: impl Fn(&Program) -> [u64; N]) {
    let lacking = [libc::ENOSYS, libc::EPERM, libc::EOPNOTSUPP, libc::ENOTTY, libc::EINVAL];
    for Run { result, changed, .. } in both(number, set_up) {
        if lacking.contains(&(-result as i32)) {
            skip_part!("{number} is unavailable here: {result}");
        } else {
            assert!(result >= 0 && changed > 0, "{number} gave {result}, changed {changed} bytes");
        }
    }
}
