//! Repeats what the program wrote to stdout and stderr.
//!
//! For most output the trace holds only a digest, and the bytes come from the replayed memory. They
//! are always checked, and never shown if they differ. They are shown only while echo is on, which a
//! debugger turns off to go backward or to jump. A failure to write them is ignored, since whether
//! anyone reads the output has no bearing on the replay.

use std::io::{self, Write};

use anyhow::{Result, ensure};
use trace_format::{Span, Stream, digest_bytes};

use super::error::{damaged, mismatch};
use super::tap::Tap;
use super::thread::ReplayedThread;
use crate::tracee::Task;

/// The most that the kernel transfers in one call.
const MAX_TRANSFER: u64 = 0x7fff_f000;

#[derive(clap::Args, Clone, Copy, Default)]
pub struct OutputOptions {
    /// Do not repeat the program's output
    #[arg(short = 'q', long = "no-redirect-output")]
    is_quiet: bool,
    /// Put `[backspin PID EVENT]` before each piece of the program's output
    #[arg(short = 'M', long = "mark-stdio")]
    is_marked: bool,
}

/// Is asked before each piece of output whether to show it. It may wait first.
pub type Gate = Box<dyn Fn(Stream, &[u8]) -> bool>;

/// Who wrote a piece of output, as `--mark-stdio` shows it.
#[derive(Clone, Copy, Default)]
pub struct Author {
    pub pid: i32,
    pub event: u64,
}

impl Author {
    /// The thread, at its latest stop.
    pub fn of(thread: &ReplayedThread) -> Self {
        Self { pid: thread.process.pid, event: thread.last_event }
    }
}

pub struct Output {
    options: OutputOptions,
    echoes: bool,
    gate: Option<Gate>,
    /// Copies what goes to or comes from any descriptor, for `backspin grep`.
    pub tap: Option<Tap>,
}

impl Output {
    /// Echo is off at first.
    pub fn new(options: OutputOptions) -> Self {
        Self { options, echoes: false, gate: None, tap: None }
    }

    pub fn set_echo(&mut self, echoes: bool) {
        self.echoes = echoes;
    }

    pub fn set_gate(&mut self, gate: Gate) {
        self.gate = Some(gate);
    }

    pub fn is_shown(&self) -> bool {
        self.echoes && !self.options.is_quiet
    }

    /// Whether the output of different events has to be repeated apart.
    pub fn is_marked(&self) -> bool {
        self.options.is_marked
    }

    pub fn repeat(&self, Author { pid, event }: Author, stream: Stream, bytes: &[u8]) {
        if self.is_marked() {
            self.show(stream, format!("[backspin {pid} {event}]").as_bytes());
        }
        self.show(stream, bytes);
    }

    fn show(&self, stream: Stream, bytes: &[u8]) {
        if self.is_shown() && self.gate.as_ref().is_none_or(|gate| gate(stream, bytes)) {
            write(stream, bytes);
        }
    }
}

pub fn write(stream: Stream, bytes: &[u8]) {
    let _ = match stream {
        Stream::Stdout => io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()),
        Stream::Stderr => io::stderr().write_all(bytes),
    };
}

/// Reads what the program sent from `source`, and checks it against the recorded digest.
pub fn read_checked(task: Task, source: Span, digest: u32) -> Result<Vec<u8>> {
    let Span { start, length } = source;
    ensure!(length <= MAX_TRANSFER, damaged(format_args!("an output of {length} bytes")));
    let mut bytes = vec![0; length as usize];
    let found = match task.read(start, &mut bytes) {
        Ok(()) if digest_bytes(&bytes) == digest => return Ok(bytes),
        Ok(()) => format!("bytes with digest {:#010x}", digest_bytes(&bytes)),
        Err(_) => "unreadable memory".into(),
    };
    Err(mismatch(format!("{length} bytes of output at {start} with digest {digest:#010x}"), found))
}
