//! What a report says. These types are the schema of `--json`, which `docs/explain.md` describes.

use std::fmt;

use serde::{Serialize, Serializer};

/// An address or a value. JSON has it as a string, since many readers round large numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hex(pub u64);

impl fmt::Display for Hex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

impl Serialize for Hex {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Frame {
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// The next instruction: in all but the innermost function, a return address.
    pub address: Hex,
    pub module: Option<String>,
    /// From the start of the function, or from the module's own address 0 if that has no name.
    pub offset: Option<u64>,
    /// Whether it was inlined into the next frame.
    pub inlined: bool,
    /// Whether it belongs to the C library or to a language's runtime.
    pub runtime: bool,
    pub source: Option<String>,
}

/// Where and when a thread did something.
#[derive(Clone, Debug, Serialize)]
pub struct Site {
    pub event: u64,
    pub pid: i32,
    pub thread: i32,
    pub thread_name: String,
    pub backtrace: Vec<Frame>,
}

impl Site {
    /// The position of the innermost frame that is the program's own, or else of the innermost.
    pub fn own_depth(&self) -> usize {
        self.backtrace.iter().position(|frame| !frame.runtime).unwrap_or(0)
    }

    pub fn own_frame(&self) -> Option<&Frame> {
        self.backtrace.get(self.own_depth())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FailureKind {
    Fault,
    Abort,
    Panic,
    Hang,
    Exit,
}

#[derive(Clone, Debug, Serialize)]
pub struct Failure {
    pub kind: FailureKind,
    pub signal: Option<String>,
    pub exit_status: Option<i32>,
    /// What went wrong, in a few words.
    pub description: Option<String>,
    pub instruction: Option<String>,
    /// The memory that the instruction could not reach.
    pub address: Option<Hex>,
    pub stderr: Vec<String>,
    #[serde(flatten)]
    pub site: Site,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Pointer,
    Index,
    JumpTarget,
    Divisor,
    /// The last test before an abort or a panic looked at it.
    Tested,
    /// It was given to the allocator, which aborted.
    Freed,
    /// The user asked for it.
    Asked,
}

/// The value that the chain starts from.
#[derive(Clone, Debug, Serialize)]
pub struct BadValue {
    pub role: Role,
    pub place: String,
    /// The outcome of a test has none.
    pub value: Option<Hex>,
    /// Where it was used, if that is not where the failure showed.
    pub used: Option<Frame>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum LinkKind {
    Copied,
    Adjusted,
    /// A constant that was set after a test.
    Chosen,
    // Each of the rest ends a chain.
    Constant,
    Input,
    Computed,
    Allocated,
    Initial,
    Lost,
}

#[derive(Clone, Debug, Serialize)]
pub struct Link {
    pub kind: LinkKind,
    /// The memory that it wrote, if any.
    pub address: Option<Hex>,
    /// The global variable at that address.
    pub symbol: Option<String>,
    pub size: usize,
    pub value: Hex,
    pub instruction: Option<String>,
    pub detail: Option<String>,
    pub input: Option<Input>,
    pub sources: Vec<Source>,
    #[serde(flatten)]
    pub site: Site,
}

#[derive(Clone, Debug, Serialize)]
pub struct Input {
    pub syscall: String,
    pub descriptor: Option<i32>,
    pub source: Option<String>,
}

/// One of the values that a computation took, with its own chain.
#[derive(Clone, Debug, Serialize)]
pub struct Source {
    pub place: String,
    pub value: Hex,
    pub origin: Vec<Link>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Problem {
    UseAfterFree,
    DoubleFree,
    Overflow,
    Uninitialized,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum BlockEventKind {
    Allocated,
    Freed,
    AllocatedAgain,
    /// The block into which an overflow reached.
    NeighbourAllocated,
}

#[derive(Clone, Debug, Serialize)]
pub struct BlockEvent {
    pub kind: BlockEventKind,
    pub start: Hex,
    pub size: u64,
    #[serde(flatten)]
    pub site: Site,
}

#[derive(Clone, Debug, Serialize)]
pub struct Block {
    /// The address at which the chain passes through the heap.
    pub address: Hex,
    pub start: Hex,
    pub size: u64,
    pub problem: Option<Problem>,
    pub history: Vec<BlockEvent>,
    /// The access that has the problem.
    pub access: Option<Site>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum WaitKind {
    Mutex,
    Rwlock,
    Condition,
    Join,
    Futex,
    Syscall,
    Spinning,
    Runnable,
}

#[derive(Clone, Debug, Serialize)]
pub struct Wait {
    pub waits_for: WaitKind,
    pub address: Option<Hex>,
    pub symbol: Option<String>,
    pub input: Option<Input>,
    /// The thread that must act first: the lock's holder, or the thread that is being joined.
    pub blocked_by: Option<i32>,
    /// Where the holder took the lock.
    pub holder: Option<Site>,
    pub holder_has_exited: bool,
    #[serde(rename = "loop")]
    pub lap: Vec<Frame>,
    #[serde(flatten)]
    pub site: Site,
}

/// A part of a report, handed over as soon as it is known.
pub enum Finding {
    Failure(Failure),
    BadValue(BadValue),
    Link(Link),
    Block(Block),
    Wait(Wait),
    /// Threads that each wait for the next, and the last for the first.
    Cycle(Vec<i32>),
    /// Why the report is not whole.
    Unfinished(String),
}

#[derive(Default, Serialize)]
pub struct Report {
    pub failure: Option<Failure>,
    pub backtrace: Vec<Frame>,
    pub bad_value: Option<BadValue>,
    pub origin: Vec<Link>,
    pub heap: Vec<Block>,
    pub locks: Vec<Wait>,
    pub cycles: Vec<Vec<i32>>,
    pub unfinished: Option<String>,
}

impl Report {
    pub fn add(&mut self, finding: Finding) {
        match finding {
            Finding::Failure(failure) => {
                self.backtrace = failure.site.backtrace.clone();
                self.failure = Some(failure);
            }
            Finding::BadValue(value) => self.bad_value = Some(value),
            Finding::Link(link) => self.origin.push(link),
            Finding::Block(block) => self.heap.push(block),
            Finding::Wait(wait) => self.locks.push(wait),
            Finding::Cycle(threads) => self.cycles.push(threads),
            Finding::Unfinished(why) => self.unfinished = Some(why),
        }
    }
}
