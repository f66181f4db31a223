//! The recorder says how long it has held the program, and gives up rather than pass a limit.

use crate::harness::Sandbox;

#[test]
fn stats_give_the_longest_pause_and_its_cause() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("spin", &[]);
    let recorded = sandbox.record(&["--stats", "--max-pause", "1h"], &["./spin"]).succeeds();
    let line = recorded.stderr.lines().find_map(|line| line.strip_prefix("longest pause: "));
    let (length, cause) = line.and_then(|line| line.split_once(" ms (")).expect(&recorded.stderr);
    assert!(length.parse::<f64>().unwrap() > 0.0 && cause.len() > 1, "{recorded}");
    assert!(!recorded.stderr.contains("warning"), "{recorded}");
}

#[test]
fn a_pause_past_the_limit_ends_the_trace_and_not_the_program() {
    let sandbox = Sandbox::new();
    let command = ["sh", "-c", "/bin/echo still here; exit 3"];
    let recorded = sandbox.record(&["--max-pause", "1us"], &command).exits_with(3);
    assert_eq!(recorded.stdout, "still here\n");
    assert!(recorded.stderr.contains("longer than --max-pause allows"), "{recorded}");
    let replayed = sandbox.replay();
    assert!(replayed.stderr.contains("longer than --max-pause allows"), "{replayed}");
}
