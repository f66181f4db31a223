//! Snapshots, and the flight recorder. Each `replay -a` here starts from every snapshot, and checks
//! that it then equals the next.

mod debugging;
mod keeping;
mod packing;
mod taking;

use std::time::{Duration, Instant};
use std::{fs, thread};

use crate::deployment::{info, replay};
use crate::harness::{Finished, Run, Running, Sandbox};

/// `guests/rounds.c`, while it is recorded to `trace`.
struct Service {
    sandbox: Sandbox,
    running: Running,
}

impl Service {
    fn start(options: &[&str]) -> Self {
        Self::start_in(Sandbox::new(), "rounds", options)
    }

    /// The same for another guest that prints rounds, and stops in the same way.
    fn start_in(sandbox: Sandbox, guest: &str, options: &[&str]) -> Self {
        sandbox.add_guest(guest, &[]);
        let mut record = sandbox.backspin(&["record", "-o", "trace"]);
        let running = record.args(options).arg(format!("./{guest}")).start();
        running.wait_for("round 1 ");
        Self { sandbox, running }
    }

    /// Waits for this many more snapshots than have been taken so far.
    fn await_snapshots(&self, more: u64) {
        let latest = || numbers(&self.sandbox, "snapshot-").last().copied().unwrap_or(0);
        for _ in 0..more {
            let before = latest();
            wait_until(|| latest() > before);
        }
    }

    /// Waits until the trace has lost its beginning, and the snapshot that it then began with.
    fn await_trimming(&self) {
        let first = || numbers(&self.sandbox, "events-").first().copied();
        for _ in 0..2 {
            wait_until(|| first().is_some());
            let before = first();
            wait_until(|| first() > before);
        }
    }

    fn corrupt(&self) {
        self.sandbox.write("corrupt", "");
        self.running.wait_for("corrupted");
    }

    fn stop(self) -> (Sandbox, Finished) {
        self.sandbox.write("stop", "");
        let recorded = self.running.finish();
        self.sandbox.await_own_processes();
        (self.sandbox, recorded)
    }
}

#[track_caller]
fn wait_until(holds: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline, "out of time");
        thread::sleep(Duration::from_millis(5));
    }
}

/// Those in the names of the trace's files that start so, in order.
fn numbers(sandbox: &Sandbox, prefix: &str) -> Vec<u64> {
    let files = fs::read_dir(sandbox.path("trace")).into_iter().flatten().flatten();
    let number = |file: fs::DirEntry| file.file_name().to_str()?.strip_prefix(prefix)?.parse().ok();
    let mut numbers: Vec<_> = files.filter_map(number).collect();
    numbers.sort_unstable();
    numbers
}

fn figure(sandbox: &Sandbox, trace: &str, name: &str) -> u64 {
    info(sandbox, trace)[name].as_u64().unwrap_or_else(|| panic!("{}", info(sandbox, trace)))
}

/// Checks that a trace prints the end of what was recorded, and not all of it. Returns that end.
#[track_caller]
fn replays_the_end(sandbox: &Sandbox, trace: &str, recorded: &Finished) -> String {
    let replayed = replay(sandbox, trace).succeeds();
    assert!(recorded.stdout.ends_with(&replayed.stdout), "{replayed}\n{recorded}");
    assert!(
        replayed.stdout.len() < recorded.stdout.len() && replayed.stderr.is_empty(),
        "{replayed}"
    );
    replayed.stdout
}
