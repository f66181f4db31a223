//! Runs commands under a time limit, and leaves none of their processes behind.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, WaitIdStatus, kill_process_group, waitid,
};

/// Only a hang takes this long, even on a busy machine.
const TIME_LIMIT: Duration = Duration::from_secs(120);

pub trait Run {
    fn start(&mut self) -> Running;

    fn run(&mut self) -> Finished {
        self.start().finish()
    }
}

impl Run for Command {
    fn start(&mut self) -> Running {
        let [stdout, stderr] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        self.stdout(stdout.try_clone().unwrap()).stderr(stderr.try_clone().unwrap());
        let command = format!("{:?} {:?}", self.get_program(), self.get_args().collect::<Vec<_>>());
        let child = self.process_group(0).spawn();
        let child = child.unwrap_or_else(|error| panic!("cannot start {command}: {error}"));
        Running { command, child, stdout, stderr, deadline: Instant::now() + TIME_LIMIT }
    }
}

/// A command that leads its own process group. Dropping it kills the group.
pub struct Running {
    command: String,
    child: Child,
    stdout: File,
    stderr: File,
    deadline: Instant,
}

impl Running {
    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    /// Waits until stdout or stderr holds `text`, and returns all of that stream so far.
    pub fn wait_for(&self, text: &str) -> String {
        self.poll(|| {
            let ended = self.status().is_some();
            let mut streams = [&self.stdout, &self.stderr].into_iter().map(contents);
            let found = streams.find(|stream| stream.contains(text));
            assert!(found.is_some() || !ended, "{text:?} never came: {}", self.so_far());
            found
        })
    }

    pub fn finish(self) -> Finished {
        self.poll(|| self.status());
        self.so_far()
    }

    fn poll<T>(&self, attempt: impl Fn() -> Option<T>) -> T {
        loop {
            if let Some(result) = attempt() {
                return result;
            }
            assert!(Instant::now() < self.deadline, "out of time: {}", self.so_far());
            thread::sleep(Duration::from_millis(5));
        }
    }

    /// Leaves the leader unreaped, so that its group's id cannot pass to a stranger.
    fn end(&self) -> Option<WaitIdStatus> {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(self.pid()), options).unwrap()
    }

    fn status(&self) -> Option<i32> {
        let status = self.end()?;
        status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal))
    }

    fn so_far(&self) -> Finished {
        Finished {
            command: self.command.clone(),
            status: self.status().unwrap_or(-1),
            signal: self.end().and_then(|end| end.terminating_signal()),
            stdout: contents(&self.stdout),
            stderr: contents(&self.stderr),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = kill_process_group(self.pid(), Signal::KILL);
        let _ = self.child.wait();
    }
}

/// Bytes that are not UTF-8 are escaped, so that different outputs stay different.
fn contents(file: &File) -> String {
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    let text =
        |chunk: std::str::Utf8Chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii());
    bytes.utf8_chunks().map(text).collect()
}

pub struct Finished {
    command: String,
    /// As a shell gives it: 128 + N for death by signal N.
    pub status: i32,
    /// The one that killed it.
    pub signal: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    #[track_caller]
    pub fn succeeds(self) -> Self {
        self.exits_with(0)
    }

    #[track_caller]
    pub fn exits_with(self, status: i32) -> Self {
        assert!(self.status == status, "expected status {status}: {self}");
        self
    }

    #[track_caller]
    pub fn dies_of(self, signal: Signal) -> Self {
        assert!(self.signal == Some(signal.as_raw()), "expected death by {signal:?}: {self}");
        self
    }

    /// Checks that stderr holds each of these.
    #[track_caller]
    pub fn complains_of(self, words: &[&str]) -> Self {
        for word in words {
            assert!(self.stderr.contains(word), "expected {word:?} on stderr: {self}");
        }
        self
    }

    #[track_caller]
    pub fn prints_the_same_as(self, other: &Self) -> Self {
        let same = self.stdout == other.stdout && self.stderr == other.stderr;
        assert!(same, "the outputs differ: {self}\n{other}");
        self
    }

    /// A figure that `record --stats` printed.
    #[track_caller]
    pub fn statistic(&self, name: &str) -> u64 {
        let value = |line: &str| line.strip_prefix(name)?.strip_prefix(": ")?.parse().ok();
        let value = self.stderr.lines().rev().find_map(value);
        value.unwrap_or_else(|| panic!("expected a figure for {name:?}: {self}"))
    }
}

impl fmt::Display for Finished {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} has status {}", self.command, self.status)?;
        write!(f, "--- stdout\n{:.4000}\n--- stderr\n{:.4000}", self.stdout, self.stderr)
    }
}
