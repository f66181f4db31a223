//! `record --points=rcb`: with the software counter, with no counter, and with the CPU's if it has one.

use std::fs;
use std::process::Command;

use linux_raw_sys::errno::{EACCES, ENOENT};
use syscalls::Sysno;
use trace_format::Event;

use crate::deployment::{confined, edit, refusal};
use crate::gdb::debug;
use crate::harness::{Finished, PATHS, Run, Sandbox, forge};

const COUNTER: &str = "the counter of retired conditional branches";
const RECORD: [&str; 3] = ["record", "--points=rcb", "--stats"];

fn with_software(sandbox: &Sandbox, kind: &str, arguments: &[&str]) -> Command {
    let mut command = sandbox.backspin(arguments);
    command.env("BACKSPIN_SOFTWARE_COUNTER", kind);
    command
}

/// Has the guest `tallied`. It skips the test where the software counter cannot work.
fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    let report = with_software(&sandbox, "exact", &["doctor"]).run().stdout;
    let finding = report.lines().find(|line| line.contains(COUNTER)).unwrap();
    if !cfg!(debug_assertions) || finding.contains("missing") || finding.contains("refused") {
        skip!("the software counter needs a debug build and perf's breakpoint events");
    }
    assert!(finding.starts_with("ok"), "{finding}");
    sandbox.add_guest("tallied", &["-static", "-nostdlib", "-fno-stack-protector"]);
    sandbox
}

#[track_caller]
fn record(sandbox: &Sandbox, options: &[&str]) -> Finished {
    let recorded = with_software(sandbox, "exact", &RECORD).args(options).arg("./tallied").run();
    assert!(!recorded.stderr.contains("warning"), "{recorded}");
    assert!(recorded.statistic("points named by count") > 0, "{recorded}");
    recorded.succeeds()
}

#[test]
fn counted_points_replay_with_a_skidding_counter_and_with_none() {
    let sandbox = sandbox();
    for options in PATHS {
        let recorded = record(&sandbox, options);
        // The last loop has no conditional branch.
        assert!(recorded.statistic("points named by state") > 0, "{recorded}");
        assert_eq!(recorded.statistic("fast syscalls") > 0, options.is_empty(), "{recorded}");
        for replay in [&["replay", "-a"][..], &["replay", "-a", "--no-counter"]] {
            let replayed = with_software(&sandbox, "exact", replay).run().succeeds();
            assert_eq!(replayed.stdout, recorded.stdout);
        }
    }
}

#[test]
fn counted_points_replay_where_the_counter_is_missing_or_inexact() {
    let sandbox = sandbox();
    sandbox.add_guest("confine", &[]);
    let recorded = record(&sandbox, &[]);
    let no_pmu = [refusal(Sysno::perf_event_open, ENOENT)];
    for mut replay in [
        confined(&sandbox, &no_pmu, &["backspin", "replay", "-a"]),
        with_software(&sandbox, "inexact", &["replay", "-a"]),
    ] {
        assert_eq!(replay.run().succeeds().stdout, recorded.stdout);
    }
}

#[test]
fn an_interrupt_that_comes_too_late_is_reported() {
    let sandbox = sandbox();
    let recorded = record(&sandbox, &[]);
    let replay =
        |options: &[&str]| with_software(&sandbox, "late", &["replay", "-a"]).args(options).run();
    replay(&[]).exits_with(1).complains_of(&["its interrupt", "--no-counter"]);
    assert_eq!(replay(&["--no-counter"]).succeeds().stdout, recorded.stdout);
}

#[test]
fn a_count_that_is_off_by_one_is_a_divergence() {
    let sandbox = sandbox();
    record(&sandbox, &["-o", "trace"]);
    let original = fs::read(sandbox.path("trace/events")).unwrap();
    for error in [-1, 1] {
        edit(&sandbox, "trace/events", |file| {
            file.clone_from(&original);
            forge::events(file, |event| {
                if let Event::Branches(count) = event {
                    *count = count.saturating_add_signed(error);
                }
            });
        });
        with_software(&sandbox, "exact", &["replay", "-a", "trace"]).run().exits_with(70);
    }
}

#[test]
fn gdb_crosses_counted_points_in_both_directions() {
    let sandbox = sandbox();
    let recorded = record(&sandbox, &[]);
    let said: Vec<_> = recorded.stdout.lines().map(|laps| format!("= {laps}\n")).collect();
    let [first, second, .., third_last_turn, _, last_turn, _] = &said[..] else {
        panic!("{recorded}")
    };
    const LAPS: &str = r#"printf "= %ld\n.", laps"#;
    const LAPS_SEEN: &str = r#"printf "= %ld\n.", laps_seen"#;
    debug(
        &sandbox,
        &[
            &["break on_tick"],
            &["continue", "on_tick"],
            &["continue", "on_tick"],
            &[LAPS, second],
            &["reverse-continue", "on_tick"],
            &[LAPS, first],
            &["reverse-stepi 10"],
            &["backtrace", "take_ticks", "!on_tick"],
            &["continue", "on_tick"],
            &[LAPS, first],
            &["delete"],
            &["break take_turn if turn == 5"],
            &["continue", "take_turn"],
            &[LAPS_SEEN, last_turn],
            &["watch laps"],
            &["reverse-continue", "Old value"],
            &["reverse-stepi 20"],
            &["delete"],
            &["break take_turn if turn == 3"],
            &["reverse-continue", "take_turn"],
            &[LAPS_SEEN, third_last_turn],
            &["delete"],
            &["continue", "!diverged"],
            &[LAPS, said.last().unwrap()],
        ],
    );
}

/// `record` and `doctor` say the same, and the program does not run.
#[track_caller]
fn is_unusable(sandbox: &Sandbox, backspin: impl Fn(&[&str]) -> Command, findings: [&str; 2]) {
    let recorded = backspin(&["record", "--points=rcb", "-o", "trace", "echo", "ran"]).run();
    let recorded = recorded.exits_with(125).complains_of(&[COUNTER]).complains_of(&findings);
    assert!(recorded.stdout.is_empty() && !sandbox.path("trace").exists(), "{recorded}");
    let report = backspin(&["doctor"]).run().succeeds();
    assert!(findings.iter().all(|finding| report.stdout.contains(finding)), "{report}");
    backspin(&["record", "--points=state", "true"]).run().succeeds();
}

#[test]
fn a_missing_or_refused_counter_is_explained() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("confine", &[]);
    for (errno, findings) in
        [(ENOENT, ["missing", "virtual PMU"]), (EACCES, ["refused", "perf_event_paranoid"])]
    {
        let options = [refusal(Sysno::perf_event_open, errno)];
        let backspin =
            |words: &[&str]| confined(&sandbox, &options, &[&["backspin"], words].concat());
        is_unusable(&sandbox, backspin, findings);
    }
}

#[test]
fn an_inexact_counter_fails_the_self_test() {
    let sandbox = sandbox();
    let backspin = |words: &[&str]| with_software(&sandbox, "inexact", words);
    is_unusable(&sandbox, backspin, ["counted 901 of 900 branches", "bare metal"]);
}

#[test]
fn the_hardware_counter_names_the_points_of_real_programs() {
    let sandbox = Sandbox::new();
    let trial = sandbox.record(&["--points=rcb"], &["true"]);
    if trial.stderr.contains(COUNTER) {
        skip!("{}", trial.exits_with(125).stderr.trim_end());
    }
    for (interpreter, script) in [("python3", "ticks.py"), ("node", "ticks.js")] {
        sandbox.add_file(script);
        let recorded = sandbox.backspin(&RECORD).args([interpreter, script]).run().succeeds();
        assert!(recorded.statistic("points named by count") > 0, "{recorded}");
        for replay in [&["replay", "-a"][..], &["replay", "-a", "--no-counter"]] {
            assert_eq!(sandbox.backspin(replay).run().succeeds().stdout, recorded.stdout);
        }
    }
}
