//! The events of a trace: one sequence for the whole recording, each encoded by `postcard`.
//!
//! Every event belongs to the thread that the latest [`Event::Switch`] named. There are two sorts:
//!
//! - A *stop* ([`Event::is_stop`]) says "the thread ran its own code up to here". Nothing else makes
//!   a thread run, so the order of the stops is the schedule.
//! - Every other event is an *effect*: something that the kernel did while the thread stood still.
//!
//! Variants and fields are encoded by position. Add new variants at the end and change no old one.

use serde::{Deserialize, Serialize, Serializer};

use crate::{Addr, Instruction, ObjectId, ProcessId, Registers, ThreadId};

/// The most payload that one event carries. Longer data is split over several events.
pub const MAX_PAYLOAD: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Event<'a> {
    /// The events that follow belong to this thread.
    Switch(ThreadId),
    /// Stop: the thread executed a `syscall` instruction. It now stands just after it, with the
    /// number in `rax`, `rip` in `rcx` and its flags in `r11`. A call that was restarted or that
    /// never returns has no `Return`.
    Enter(Call),
    /// The syscall's result, for `rax`.
    Return(i64),
    /// The kernel wrote to memory that the program itself could have written.
    Write {
        address: Addr,
        bytes: Bytes<'a>,
    },
    /// Memory that the program sent to the recorder's stdout or stderr.
    Output {
        stream: Stream,
        address: Addr,
        length: u64,
        digest: u32,
    },
    /// New zeroed private memory, or a view of an object. It replaces whatever was there.
    Map {
        range: Span,
        protection: u32,
        backing: Backing,
    },
    Unmap(Span),
    Protect {
        range: Span,
        protection: u32,
    },
    /// `madvise` with advice that changes what the program sees, such as `MADV_DONTNEED`.
    /// `MADV_POPULATE_WRITE` parts the pages of a private view from their object.
    Advise {
        range: Span,
        advice: u32,
    },
    /// `mremap`. With `keep_source`, the old range stays mapped (`MREMAP_DONTUNMAP`).
    Remap {
        from: Span,
        to: Span,
        keep_source: bool,
    },
    /// A write to private memory, whatever its protection.
    Poke {
        address: Addr,
        bytes: Bytes<'a>,
    },
    /// The recorder rerouted a syscall site through `rrpage`.
    Detour(#[serde(borrow)] Detour<'a>),
    /// Output that never passed through the program's memory, as with `sendfile`.
    OutputCopy {
        stream: Stream,
        bytes: Bytes<'a>,
    },

    /// Introduces an object. With `stored`, the trace holds its first contents; else they are zeros.
    Object {
        id: ObjectId,
        size: u64,
        stored: bool,
        path: Bytes<'a>,
    },
    /// The object changed other than by a replayed store through a mapping.
    ObjectWrite {
        id: ObjectId,
        offset: u64,
        bytes: Bytes<'a>,
    },
    ObjectResize {
        id: ObjectId,
        size: u64,
    },
    /// Nothing maps the object, and no later event names it.
    ObjectRetire(ObjectId),

    /// Stop: the thread reached an instruction whose result the recorder supplied. The values are
    /// the whole of `rax`, `rbx`, `rcx` and `rdx` afterwards.
    Instruction {
        kind: Instruction,
        address: Addr,
        values: [u64; 4],
    },
    /// Stop: the thread's own instruction raised this signal, leaving these (normalized) registers.
    Fault {
        signal: u8,
        registers: Registers,
    },
    /// Hashes for the next `Point` or `Checksum`, as [`Pairs`] of page address and hash. Where an
    /// address has low bits, they count further pages in a run, and the hash is the `page_hash` of
    /// those pages' own pairs.
    PageHashes(#[serde(borrow)] Pairs<'a>),
    /// Stop: the thread was interrupted between syscalls, in this state.
    Point(#[serde(borrow)] Point<'a>),
    /// The address space's memory has the hashes just given.
    Checksum,
    /// The thread receives a signal. If it is handled, the frame and the handler's registers follow.
    Signal {
        signal: u8,
        fatal: bool,
        info: Bytes<'a>,
    },
    /// Replaces the thread's registers. `extended` is an `xsave` area in the standard layout, less
    /// its trailing zeros; where it is empty, that state stays as it is.
    SetRegisters {
        registers: Registers,
        extended: Bytes<'a>,
    },

    /// The thread, which is in a syscall, made another.
    Spawn(Spawn),
    /// The thread's process has a new, empty address space; maps, writes and registers follow. It
    /// is also how the first thread and process come to be. The thread's tid is now `pid`.
    Exec(#[serde(borrow)] Exec<'a>),
    /// The thread is gone. `status` is as `wait` gives it. A process ends with its last thread.
    Exit {
        status: i32,
    },
    /// Nanoseconds since the recording began, to within 4 ms, as of the thread's next event.
    Clock(u64),
    /// The thread's name, as `prctl` sets it.
    ThreadName(#[serde(borrow)] Bytes<'a>),
    /// The last event of a whole trace. `early` is why recording stopped before the program did.
    End {
        early: Option<&'a str>,
    },
    /// The address space may hold generated code, whose `cpuid` the CPU could not trap. From here on
    /// it ran only on this core, whose answers to `cpuid` had this digest.
    BindToCore {
        core: u32,
        identity: u32,
    },
    /// The recorder varied the schedule, starting from this seed.
    Chaos {
        seed: u64,
    },
    /// The next `Point` is the moment at its address at which the thread has completed this many
    /// conditional branches (`jcc`, `loop` and `jrcxz`) since its last stop. It needs no hashes.
    Branches(u64),
    /// The recorder's chaos kept the thread from running for at least this many nanoseconds.
    Delay(u64),
    /// The program was given something that the trace lacks, for this reason. Replay stops here.
    Unrecorded(&'a str),
    /// This part of the object's file had this digest. If the replayed object has another, something
    /// outside the recording changed the file while it was mapped.
    ObjectCheck {
        id: ObjectId,
        offset: u64,
        length: u32,
        digest: u32,
    },
    /// Memory that the thread's present call hands to the kernel, with its [`crate::digest_wide`].
    Input {
        address: Addr,
        length: u32,
        #[serde(with = "postcard::fixint::le")]
        digest: u32,
    },
    /// The same for some of the address space's memory, whether or not the program uses it.
    Sample {
        address: Addr,
        length: u32,
        #[serde(with = "postcard::fixint::le")]
        digest: u32,
    },
    /// What the recorder warned its user of. It belongs to no thread.
    Warning(&'a str),
    /// The next `Point` lacks the hashes of some pages, so a moment that matches may not be the one meant.
    HashesLost,
    /// In a snapshot: what the thread did before it.
    ThreadPast(ThreadPast),
    /// In a snapshot: what the thread's process did before it.
    ProcessPast(#[serde(borrow)] ProcessPast<'a>),
    /// In a snapshot: pages of the thread's private memory, or of an object.
    Pages(#[serde(borrow)] Pages<'a>),
    /// In a snapshot: this part of the object holds zeros, but for the `Pages` that follow.
    ObjectClear {
        id: ObjectId,
        offset: u64,
        length: u64,
    },
    /// A request of asynchronous I/O has completed. What it wrote or sent comes just before.
    Completion(#[serde(borrow)] Completion<'a>),
    /// The next `Point` is at the instruction at `site`, which the thread has run `count` times since
    /// its last stop.
    Laps {
        site: Addr,
        count: u64,
    },
}

impl Event<'_> {
    /// Whether a thread runs to reach this event. Stops are what event numbers count, from 1.
    pub fn is_stop(&self) -> bool {
        matches!(
            self,
            Self::Enter(_) | Self::Instruction { .. } | Self::Fault { .. } | Self::Point(_)
        )
    }
}

/// A syscall as the program made it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Call {
    /// The low half of `rax`, which is all that the kernel reads.
    pub number: u32,
    /// As many arguments as the call takes.
    pub args: heapless::Vec<u64, 6>,
    /// The address just after the program's `syscall` instruction.
    pub resume: Addr,
    /// [`Registers::digest_at_syscall`].
    #[serde(with = "postcard::fixint::le")]
    pub digest: u32,
}

impl Call {
    /// The call of a thread whose `rip` is just after its `syscall` instruction.
    #[inline]
    pub fn new(number: u32, arity: usize, registers: &Registers) -> Self {
        let mut args = heapless::Vec::from_array(registers.syscall_args());
        args.truncate(arity);
        Self { number, args, resume: registers.ip(), digest: registers.digest_at_syscall() }
    }
}

/// A request as the syscall that would have done the same. A transfer has one of these for each of its
/// buffers, with as many bytes as went through that.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Completion<'a> {
    pub number: u32,
    pub args: [u64; 4],
    pub result: i64,
    /// The path or the socket address that it named, which the program need not have kept.
    #[serde(borrow)]
    pub name: Bytes<'a>,
}

impl Completion<'_> {
    pub fn syscall_args(&self) -> [u64; 6] {
        let [first, second, third, fourth] = self.args;
        [first, second, third, fourth, 0, 0]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    pub start: Addr,
    pub length: u64,
}

impl Span {
    pub const fn between(start: Addr, end: Addr) -> Self {
        Self { start, length: end.0.saturating_sub(start.0) }
    }

    /// The whole pages that an address-space call on `length` bytes at `start` affects.
    pub const fn pages(start: Addr, length: u64) -> Self {
        Self { start, length: Addr(length).page_up().0 }
    }

    pub const fn end(self) -> Addr {
        Addr(self.start.0.saturating_add(self.length))
    }

    pub const fn contains(self, address: Addr) -> bool {
        self.start.0 <= address.0 && address.0 < self.end().0
    }

    /// `None` if they have no byte in common.
    pub fn intersection(self, other: Self) -> Option<Self> {
        let common = Self::between(self.start.max(other.start), self.end().min(other.end()));
        (common.length != 0).then_some(common)
    }

    pub const fn overlaps(self, other: Self) -> bool {
        self.start.0 < other.end().0 && other.start.0 < self.end().0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Backing {
    Zeros,
    Private { object: ObjectId, offset: u64 },
    Shared { object: ObjectId, offset: u64 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
}

/// A jump from shortly before a `syscall` to a stub that repeats the instructions in between and
/// enters `rrpage`. It changes nothing that the program computes: running the original instructions
/// in its place reaches the same state.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Detour<'a> {
    /// Where `jump` replaces `original`, which is as long.
    pub address: Addr,
    #[serde(borrow)]
    pub original: Bytes<'a>,
    pub jump: Bytes<'a>,
    pub stub: Addr,
    pub code: Bytes<'a>,
    /// For each instruction in the stub at which the thread's state is that of an original
    /// instruction about to run: its address, and the original's.
    pub origins: Pairs<'a>,
}

/// A moment between syscalls, named by the state of the thread and its memory, or by
/// [`Event::Branches`] or [`Event::Laps`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Point<'a> {
    pub registers: Registers,
    /// As in [`Event::SetRegisters`].
    #[serde(borrow)]
    pub extended: Bytes<'a>,
    /// Addresses and values of a few words that tell laps of a loop apart.
    pub witnesses: Pairs<'a>,
    /// No less than the CPU time that the thread used since its last stop. It bounds the search.
    pub cpu_nanoseconds: u64,
}

/// A new thread. It starts with its parent's registers, but for `rax` (zero) and those given here.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spawn {
    pub thread: ThreadId,
    pub tid: i32,
    /// The parent's own process, or a new one.
    pub process: ProcessId,
    pub pid: i32,
    /// Whether it runs in its parent's address space or in a copy.
    pub shares_memory: bool,
    pub rsp: u64,
    pub fs_base: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Exec<'a> {
    pub process: ProcessId,
    pub pid: i32,
    pub executable: ObjectId,
    /// Each argument, followed by a zero byte; cut at [`MAX_PAYLOAD`].
    #[serde(borrow)]
    pub arguments: Bytes<'a>,
    pub auxv: Bytes<'a>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ThreadPast {
    pub tid: i32,
    /// The index and the number of its latest stop in its present program. An index counts all the
    /// events that were recorded before.
    pub last_stop: Option<(u64, u64)>,
    /// The call that it entered at that stop, unless that has returned.
    pub call: Option<Call>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ProcessPast<'a> {
    pub parent_pid: Option<i32>,
    /// The indices of the events with which the process and its present program began.
    pub birth: u64,
    pub start: u64,
    /// Whether the latter was an `exec` which a recorded program made.
    pub began_with_exec: bool,
    /// A mask of the signals that have no effect on it.
    pub ignored_signals: u64,
    /// What `brk` has given it.
    pub heap: Option<Span>,
    /// The start and the length of each range that it wants left out of a core file.
    #[serde(borrow)]
    pub undumped: Pairs<'a>,
    /// The number of each call that asks for one of its ids, and the latest answer.
    pub ids: Pairs<'a>,
}

/// Pages from one chunk of a store.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pages<'a> {
    pub object: Option<ObjectId>,
    pub store: u32,
    /// The chunk's offset in the store.
    pub chunk: u64,
    /// The address or the offset of each run of pages. The low half of its value is the place of its
    /// first page in the chunk, and the high half is the number of pages.
    #[serde(borrow)]
    pub runs: Pairs<'a>,
}

/// Bytes that are encoded in one copy rather than one by one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub struct Bytes<'a>(pub &'a [u8]);

impl Serialize for Bytes<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0)
    }
}

/// A list of (address, value), each half a little-endian 64-bit word.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pairs<'a>(#[serde(borrow)] Bytes<'a>);

impl<'a> Pairs<'a> {
    pub fn new(pairs: &'a [[u64; 2]]) -> Self {
        Self(Bytes(zerocopy::IntoBytes::as_bytes(pairs)))
    }

    pub fn iter(self) -> impl ExactSizeIterator<Item = (Addr, u64)> + 'a {
        self.0.0.as_chunks::<16>().0.iter().map(|pair| {
            let pair = u128::from_le_bytes(*pair);
            (Addr(pair as u64), (pair >> 64) as u64)
        })
    }
}
