//! A trace costs what the program maps and reads, and a slow disk holds the program up as little as it can.

use rustix::process::{Signal, kill_process};

use crate::harness::{Finished, Run, Running, Sandbox, Scenario};

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.add_guest("storage", &[]);
    sandbox
}

/// Checks the replay, and returns by how many MiB the trace is larger than that of no work.
fn cost(sandbox: &Sandbox, kind: &str, amount: &str) -> u64 {
    let record = |kind, amount| {
        sandbox.record(&["--stats", "--snapshot-every=0"], &["./storage", kind, amount]).succeeds()
    };
    let (idle, recorded) = (record("windows", "0"), record(kind, amount));
    assert_eq!(sandbox.replay().succeeds().stdout, recorded.stdout);
    recorded.statistic("trace bytes").saturating_sub(idle.statistic("trace bytes")) >> 20
}

#[test]
fn a_file_is_mapped_part_by_part() {
    Scenario::guest("file_parts").matches_native();
}

#[test]
fn only_what_is_mapped_is_stored() {
    let sandbox = sandbox();
    for (kind, amount) in
        [("one_page", "8"), ("windows", "8"), ("pages", "150"), ("mappings", "300")]
    {
        assert_eq!(cost(&sandbox, kind, amount), 0, "{kind}");
    }
}

#[test]
fn a_killed_process_does_not_log_all_the_memory_that_it_shares() {
    // A few places have no name, and a kill there does log the 8 MiB.
    assert!(cost(&sandbox(), "killed", "8") < 32);
}

#[test]
fn a_large_read_does_not_double_memory() {
    assert!(cost(&sandbox(), "large_reads", "66") < 8);
}

#[test]
fn a_deleted_file_leaves_the_disk_and_the_replay_with_its_last_view() {
    let sandbox = sandbox();
    let script = "mkdir disk; mount -t tmpfs -o size=4m small disk
        FOLDER=disk backspin record ./storage files 6";
    let recorded = sandbox.command("unshare").args(["-Urm", "sh", "-ec", script]).run().succeeds();
    sandbox.replay().succeeds().prints_the_same_as(&recorded);
    let (dump, mut held) = (sandbox.shell("backspin dump").stdout, 0);
    for line in dump.lines().skip_while(|line| !line.contains("(deleted)")) {
        held += i32::from(line.contains("(deleted)")) - i32::from(line.contains("retired"));
        assert!(held <= 1, "{line}");
    }
    assert_eq!(dump.matches("(deleted)").count(), 6);
}

/// A recording whose disk has stalled.
struct Stalled {
    recording: Running,
    stall: Running,
}

impl Stalled {
    /// `script` ends by running the recorder, in a mount namespace of its own.
    fn start(sandbox: &Sandbox, script: &str) -> Self {
        sandbox.add_guest("stall_disk", &[]);
        sandbox.shell("mkfifo go");
        let recording = sandbox.command("unshare").args(["-Urm", "sh", "-ec", script]).start();
        recording.wait_for("ready");
        let stall =
            sandbox.command("./stall_disk").arg(recording.pid().as_raw_pid().to_string()).start();
        let is_stalled = stall.wait_for("seized").contains("seized the");
        sandbox.shell(": > go");
        if !is_stalled {
            recording.finish();
            skip!("only a process's ancestors may trace it here");
        }
        Self { recording, stall }
    }

    fn finish(self) -> Finished {
        kill_process(self.stall.pid(), Signal::KILL).unwrap();
        self.stall.finish();
        self.recording.finish().succeeds()
    }
}

#[test]
fn the_program_runs_on_while_the_disk_stalls() {
    let sandbox = sandbox();
    let stalled = Stalled::start(&sandbox, "exec backspin record ./storage flood 20");
    stalled.recording.wait_for("done");
    let recorded = stalled.finish();
    sandbox.replay().succeeds().prints_the_same_as(&recorded);
}

#[test]
fn a_thread_waits_alone_for_the_copy_of_a_file() {
    let sandbox = sandbox();
    let stalled = Stalled::start(&sandbox, "exec backspin record ./storage mapper 2");
    assert!(!stalled.recording.wait_for("went on").contains("done"));
    let recorded = stalled.finish();
    sandbox.replay().succeeds().prints_the_same_as(&recorded);
}

#[test]
fn a_full_queue_makes_the_program_wait_and_loses_nothing() {
    let sandbox = sandbox();
    let stalled = Stalled::start(&sandbox, "exec backspin record ./storage flood 140 2>&1");
    assert!(!stalled.recording.wait_for("slower than the program").contains("done"));
    let (recorded, replayed) = (stalled.finish().stdout, sandbox.replay().succeeds().stdout);
    let lines = recorded.lines().partition::<Vec<_>, _>(|line| line.starts_with("backspin:"));
    assert_eq!((lines.0.len(), lines.1), (1, replayed.lines().collect()));
}

#[test]
fn a_full_queue_ends_the_trace_under_max_pause() {
    let sandbox = sandbox();
    let stalled =
        Stalled::start(&sandbox, "exec backspin record --max-pause 1h ./storage flood 140");
    stalled.recording.wait_for("done");
    stalled.finish().complains_of(&["has stopped", "slower than the program"]);
    sandbox.replay().succeeds().complains_of(&["ends here", "slower than the program"]);
}

const SET_MEMORY: &str = "printf 'MemTotal: 9000000 kB\\nMemAvailable: %07d kB\\n'";

#[test]
fn a_queue_takes_only_memory_that_is_spare() {
    let sandbox = sandbox();
    let script = format!(
        "{SET_MEMORY} 60000 >meminfo; mount --bind meminfo /proc/meminfo
         exec backspin record ./storage flood 20 2>&1"
    );
    let stalled = Stalled::start(&sandbox, &script);
    assert!(!stalled.recording.wait_for("slower than the program").contains("done"));
    stalled.finish();
    assert!(sandbox.replay().succeeds().stdout.contains("done"));
}

#[test]
fn a_queue_makes_way_when_memory_runs_short() {
    let sandbox = sandbox();
    let script = format!(
        "{SET_MEMORY} 8000000 >meminfo; mount --bind meminfo /proc/meminfo
         exec backspin record sh -c './storage flood 20; : <go'"
    );
    let stalled = Stalled::start(&sandbox, &script);
    stalled.recording.wait_for("done");
    sandbox.shell(&format!("{SET_MEMORY} 9000 1<>meminfo"));
    stalled.recording.wait_for("memory is too short");
    sandbox.shell(": >go");
    stalled.finish();
    sandbox.replay().succeeds().complains_of(&["ends here", "memory is too short"]);
}
