//! `--chaos`, `--until-fail`, `--keep-failed`, `--explain` and `--timeout`.

use serde_json::Value;
use trace_format::Event;

use crate::harness::{Run, Sandbox, forge};

fn sandbox_with_race(name: &str, flags: &str) -> Sandbox {
    let (sandbox, races) = (Sandbox::new(), concat!(env!("CARGO_MANIFEST_DIR"), "/../bench/races"));
    sandbox.add_file("guest.h");
    for file in ["race.h", &format!("{name}.c")] {
        sandbox.write(file, std::fs::read(format!("{races}/{file}")).unwrap());
    }
    sandbox.shell(&format!("cc -O1 -pthread {flags} {name}.c -o race"));
    sandbox
}

fn info(sandbox: &Sandbox, trace: &[&str]) -> Value {
    serde_json::from_str(&sandbox.backspin(&["traceinfo"]).args(trace).run().succeeds().stdout)
        .unwrap()
}

#[test]
fn chaos_finds_a_window_two_instructions_wide() {
    let sandbox = sandbox_with_race("torn_pair", "");
    let options = ["--chaos", "--until-fail", "--max-runs=2000", "--jobs=4", "-o", "found"];
    sandbox
        .record(&options, &["./race"])
        .exits_with(99)
        .complains_of(&["low == high", "backspin replay /"]);
    sandbox.backspin(&["replay", "-a", "found"]).run().succeeds().complains_of(&["low == high"]);
    let info = info(&sandbox, &["found"]);
    assert!(info["status"] == 99 && info["chaos_seed"].is_u64(), "{info}");
    assert!(!sandbox.shell("ls -A found").stdout.contains("run-"));
}

#[test]
fn a_correct_program_survives_chaos_and_leaves_no_trace() {
    let sandbox = sandbox_with_race("lost_wakeup", "-DFIXED");
    let options = ["--chaos=1", "--until-fail", "--max-runs=24", "-j4", "-o", "none"];
    sandbox.record(&options, &["./race"]).succeeds().complains_of(&["none of 24 runs"]);
    assert!(!sandbox.path("none").exists());
}

#[test]
fn chaotic_recordings_replay() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("threads", &["-static"]);
    sandbox.add_guest("processes", &[]);
    for seed in 0..6 {
        let (program, status) = [("./threads", 0), ("./processes", 7)][seed % 2];
        let recorded = sandbox.record(&[&format!("--chaos={seed}")], &[program]).exits_with(status);
        assert_eq!(recorded.stderr, "");
        sandbox.replay().succeeds().prints_the_same_as(&recorded);
        assert_eq!(info(&sandbox, &[])["chaos_seed"], seed);
    }
}

#[test]
fn a_hunt_shows_only_the_failing_run() {
    let sandbox = Sandbox::new();
    let third_fails = "echo x >> runs; wc -l < runs; test $(wc -l < runs) -lt 3 || exit 9";
    let hunt = sandbox.record(&["--until-fail"], &["sh", "-c", third_fails]);
    assert_eq!(hunt.exits_with(9).complains_of(&["run 3 failed"]).stdout, "3\n");
    assert_eq!(sandbox.replay().succeeds().stdout, "3\n");
}

#[test]
fn a_hunt_ends_at_its_time_limit_or_if_nothing_starts() {
    let sandbox = Sandbox::new();
    sandbox
        .record(&["--until-fail", "--max-time=300ms"], &["sleep", "1000"])
        .exits_with(124)
        .complains_of(&["no run finished", "--timeout"]);
    sandbox
        .record(&["--until-fail"], &["./missing"])
        .exits_with(127)
        .complains_of(&["no such program"]);
    sandbox
        .record(&["--until-fail", "--max-time=soon"], &["true"])
        .exits_with(125)
        .complains_of(&["500ms"]);
    assert_eq!(sandbox.shell("find $HOME/.local/share/backspin -mindepth 1").stdout, "");
}

#[test]
fn a_hang_fails_and_replays_up_to_where_it_hung() {
    for hang in ["sleep 1000", "while :; do :; done"] {
        let sandbox = Sandbox::new();
        let hunt = sandbox.record(
            &["--until-fail", "--timeout=2"],
            &["sh", "-c", &format!("echo before; {hang}")],
        );
        hunt.exits_with(137).complains_of(&["out of time"]);
        assert_eq!(sandbox.replay().succeeds().stdout, "before\n");
    }
}

#[test]
fn keep_failed_keeps_only_failures() {
    let sandbox = Sandbox::new();
    let failed = sandbox.record(&["--keep-failed", "-o", "failed"], &["false"]);
    failed.exits_with(1).complains_of(&["kept", sandbox.path("failed").to_str().unwrap()]);
    assert_eq!(sandbox.record(&["--keep-failed", "-o", "passed"], &["true"]).succeeds().stderr, "");
    assert!(!sandbox.path("passed").exists());
    assert_eq!(info(&sandbox, &["failed"])["status"], 1);
}

/// The second run begins after the first and outlasts it, as under a parallel test runner.
#[test]
fn the_latest_trace_is_the_failure_after_overlapping_runs_have_passed() {
    let sandbox = Sandbox::new();
    sandbox.record(&["--keep-failed"], &["sh", "-c", "echo failure; exit 1"]).exits_with(1);
    sandbox.shell(
        "mkfifo first second
        backspin record --keep-failed cat first & first=$!; exec 3> first
        backspin record --keep-failed cat second 3>&- & exec 4> second
        exec 3>&-; wait $first; exec 4>&-; wait",
    );
    assert_eq!(sandbox.replay().succeeds().stdout, "failure\n");
}

#[test]
fn a_hunt_outlives_a_signal_that_it_was_told_to_ignore() {
    let sandbox = Sandbox::new();
    sandbox
        .write("hang-up", "exec backspin record --until-fail --max-runs 2 sh -c \"kill -HUP $$\"");
    sandbox.shell("nohup sh hang-up").complains_of(&["none of 2 runs"]);
    sandbox.command("env").args(["--default-signal", "sh", "hang-up"]).run().exits_with(129);
}

#[test]
fn the_printed_command_replays_a_trace_of_any_name() {
    for name in ["it's `here`", "two\nlines\x1b'"] {
        let sandbox = Sandbox::new();
        let hunt = sandbox.record(&["--until-fail", "-o", name], &["sh", "-c", "echo it; exit 1"]);
        let command = format!("{} -a", hunt.stderr.lines().last().unwrap());
        assert_eq!(sandbox.command("bash").args(["-c", &command]).run().succeeds().stdout, "it\n");
    }
}

#[test]
fn delays_are_kept_for_when_there_is_company() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("late_company", &[]);
    let (mut before, mut after) = (0, 0);
    for seed in 0..4 {
        let options = [&format!("--chaos={seed}"), "-o", &format!("trace-{seed}")];
        sandbox.record(&options, &["./late_company"]).succeeds();
        let mut has_company = false;
        let mut file = std::fs::read(sandbox.path(&format!("trace-{seed}/events"))).unwrap();
        forge::events(&mut file, |event| match *event {
            Event::Spawn(_) => has_company = true,
            Event::Delay(nanoseconds) if has_company => after += nanoseconds,
            Event::Delay(nanoseconds) => before += nanoseconds,
            _ => {}
        });
    }
    assert!(before < 100_000_000 && after > before, "{before} ns before, and {after} after");
}

#[test]
fn chaos_finds_a_lone_threads_race_with_its_timer() {
    let sandbox = sandbox_with_race("signal_before_pause", "");
    let options = ["--chaos", "--until-fail", "--max-runs=400", "--jobs=16", "--timeout=4"];
    sandbox.record(&options, &["./race"]).exits_with(137);
}

/// A static program's C library always has traps, and so would the code to which a handler returns.
#[test]
fn a_handler_returns_under_chaos() {
    let sandbox = sandbox_with_race("signal_before_pause", "-static -DFIXED");
    let options = ["--chaos=1", "--until-fail", "--max-runs=4", "-j4"];
    sandbox.record(&options, &["./race"]).succeeds().complains_of(&["none of 4 runs"]);
}

/// Traps cannot reach generated code, and this window holds no syscall.
#[test]
fn chaos_finds_a_race_in_generated_code() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("generated_race", &[]);
    let options = ["--chaos", "--until-fail", "--max-runs=1000", "--jobs=4"];
    let hunt = sandbox.record(&options, &["./generated_race"]).exits_with(1);
    assert_eq!(sandbox.replay().succeeds().stdout, hunt.stdout);
}

#[test]
fn a_test_that_walks_its_directory_meets_no_trace() {
    let sandbox = Sandbox::new();
    let walk = "test -z \"$(find . -name events)\" || exit 1; echo >>runs; test $(wc -l <runs) -lt 6 || exit 9";
    for place in [&["-o", "found"][..], &[]] {
        sandbox.shell("rm -rf runs found");
        sandbox
            .record(&[&["--until-fail", "-j3"], place].concat(), &["sh", "-c", walk])
            .exits_with(9);
        assert_eq!(info(&sandbox, place.get(1..).unwrap_or_default())["status"], 9);
    }
    sandbox.replay().succeeds();
}

#[test]
fn a_hunt_says_when_a_failure_looks_like_no_race() {
    let sandbox = Sandbox::new();
    let hunt = |options: &[&str], script| {
        sandbox.record(&[&["--until-fail"], options].concat(), &["sh", "-c", script]).exits_with(3)
    };
    hunt(&["--chaos=1"], "exit 3").complains_of(&["first 4 runs all failed", "no race"]);
    hunt(&[], "exit 3").complains_of(&["very first run failed", "no race"]);
    hunt(&[], "test -e ran && exit 3; : >ran").complains_of(&["one thread", "no race"]);
    let once = hunt(&["--chaos=1"], "test -e seen && exit; : >seen; sleep 0; exit 3");
    assert!(!once.complains_of(&["run 1 failed"]).stderr.contains("no race"));
}

#[test]
fn a_failure_is_explained_on_request() {
    let sandbox = Sandbox::new();
    sandbox.write("crash.c", "int *volatile p; int main(int argc) { return argc > 1 ? *p : 0; }");
    sandbox.shell("cc -g -w crash.c -o crash");
    for options in [&["--explain"][..], &["--explain", "--until-fail"]] {
        let failed = sandbox.record(options, &["./crash", "now"]).exits_with(139);
        assert_eq!(failed.stderr.matches("SIGSEGV in thread").count(), 1, "{failed}");
        assert_eq!(failed.complains_of(&["crash.c:1"]).stdout, "");
    }
    assert_eq!(sandbox.record(&["--explain"], &["./crash"]).succeeds().stderr, "");
    let missing = sandbox.record(&["--explain"], &["./missing"]).exits_with(127);
    assert!(!missing.stderr.contains("explain"), "{missing}");
}
