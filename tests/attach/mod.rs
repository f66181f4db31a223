//! `record --pid`. Each test attaches only to processes that it has started.

mod containers;
mod ending;
mod harmless;
mod refusals;
mod runtimes;
mod soak;

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::thread::{SecureComputingMode, secure_computing_mode};

use crate::harness::{Finished, Run, Running, Sandbox};

/// A program that has said "ready", and that ends once the file `stop` exists.
struct Target<'a> {
    sandbox: &'a Sandbox,
    running: Running,
    pid: String,
}

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.add_guest("running", &["-lm"]);
    sandbox
}

/// For a target that does not name Backspin as its tracer.
fn needs_right_to_trace() {
    if fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").is_ok_and(|it| it.trim() != "0") {
        skip!("Yama lets users trace only their descendants");
    }
}

fn is_filtered() -> bool {
    !matches!(secure_computing_mode(), Ok(SecureComputingMode::Disabled))
}

impl<'a> Target<'a> {
    /// Starts one of the programs of `guests/running.c`.
    fn start(sandbox: &'a Sandbox, kind: &str) -> Self {
        Self::of(sandbox, sandbox.command("./running").arg(kind))
    }

    fn of(sandbox: &'a Sandbox, command: &mut Command) -> Self {
        let running = command.start();
        running.wait_for("ready");
        Self { sandbox, pid: running.pid().as_raw_pid().to_string(), running }
    }

    /// `record` or `doctor`, aimed at it. A filter that the tests run under is the target's too.
    fn command(&self, name: &str, options: &[&str]) -> Command {
        let mut command = self.sandbox.backspin(&[name, "--pid", &self.pid]);
        let must_trust = is_filtered() && !options.contains(&"--trust-filters");
        command.args(must_trust.then_some("--trust-filters")).args(options);
        command
    }

    /// Attaches, and expects nothing but the one line that says what was kept.
    #[track_caller]
    fn record(&self, options: &[&str]) -> Finished {
        let recorded =
            self.command("record", options).run().succeeds().complains_of(&["backspin replay"]);
        assert_eq!(recorded.stderr.lines().count(), 1, "{recorded}");
        recorded
    }

    /// Attaches, and returns once the program runs under the recorder.
    fn start_recording(&self, options: &[&str]) -> Running {
        let recording = self.command("record", options).start();
        let has_arena = || self.read("maps").contains("memfd:backspin");
        self.wait_until(|| has_arena() && self.status("State") != "t");
        recording
    }

    #[track_caller]
    fn wait_until(&self, holds: impl Fn() -> bool) {
        let deadline = Instant::now() + Duration::from_secs(60);
        while !holds() {
            assert!(Instant::now() < deadline, "it never came to that: {}", self.read("status"));
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    fn read(&self, file: &str) -> String {
        fs::read_to_string(format!("/proc/{}/{file}", self.pid)).unwrap_or_default()
    }

    fn status(&self, name: &str) -> String {
        let value = |line: &str| {
            Some(line.strip_prefix(name)?.strip_prefix(':')?.split_whitespace().next()?.into())
        };
        self.read("status").lines().find_map(value).unwrap_or_default()
    }

    /// Lets it end, and expects its own checks to have passed.
    #[track_caller]
    fn finish(self) -> Finished {
        self.sandbox.write("stop", "");
        let finished = self.running.finish().succeeds();
        fs::remove_file(self.sandbox.path("stop")).unwrap();
        finished
    }
}

/// What the replays have printed must be stretches of what the program did.
#[track_caller]
fn check_outputs(replays: &[Finished], program: &Finished) {
    for replay in replays {
        assert!(program.stdout.contains(&replay.stdout), "{replay}\n{program}");
    }
}
