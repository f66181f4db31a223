//! Signals and preemptions that land between syscalls replay at the same instruction of the same lap.

use crate::harness::{Sandbox, Scenario};

/// Records and replays with each way of finding dirty pages.
#[track_caller]
fn replays_exactly(sandbox: &Sandbox, command: &[&str]) {
    for method in ["userfaultfd", "hash"] {
        let recorded = sandbox.record(&["--stats", "--dirty-pages", method], command);
        if recorded.stderr.contains("cannot track dirty pages with userfaultfd") {
            skip_part!("{method} does not work here");
            continue;
        }
        let recorded = recorded.succeeds();
        assert!(recorded.statistic("points named by state") > 0, "{recorded}");
        assert_eq!(sandbox.replay().succeeds().stdout, recorded.stdout);
    }
}

macro_rules! laps_that_differ {
    ($($name:ident)*) => {
        mod laps_that_differ {
            $(#[test]
            fn $name() {
                super::interrupt(stringify!($name));
            })*
        }
    };
}

laps_that_differ! {
    in_a_register in_a_vector in_memory behind_a_pointer not_at_all in_long_strings
    in_generated_code in_code_that_rewrites_itself
}

fn interrupt(name: &str) {
    let sandbox = Sandbox::new();
    sandbox.add_guest("laps", &[]);
    for interrupter in ["timer", "thread", "process"] {
        replays_exactly(&sandbox, &["./laps", name, interrupter]);
    }
}

fn interpret(interpreter: &str, script: &str) {
    let sandbox = Sandbox::new();
    sandbox.add_file(script);
    replays_exactly(&sandbox, &[interpreter, script]);
}

#[test]
fn python() {
    interpret("python3", "ticks.py");
}

#[test]
fn perl() {
    interpret("perl", "ticks.pl");
}

#[test]
fn node() {
    interpret("node", "ticks.js");
}

/// Records and replays a case of `large_heap.c`, and returns how many twins that took.
#[track_caller]
fn twins_for(case: &str, options: &[&str]) -> u64 {
    let sandbox = Sandbox::new();
    sandbox.add_guest("large_heap", &[]);
    let recorded = sandbox
        .record(&[&["--stats", "--snapshot-every=0"], options].concat(), &["./large_heap", case])
        .succeeds();
    let replayed = sandbox.replay().succeeds();
    assert_eq!(
        (replayed.stdout.as_str(), replayed.stderr.as_str()),
        (recorded.stdout.as_str(), "")
    );
    recorded.statistic("twins")
}

#[test]
fn a_twin_goes_unnoticed() {
    assert_eq!(twins_for("unnoticed", &[]), 1);
}

#[test]
fn what_a_twin_does_not_freeze_is_hashed_in_the_program() {
    assert_eq!(twins_for("shared", &["--dirty-pages=hash"]), 1);
    assert_eq!(twins_for("wiped", &[]), 1);
}

#[test]
fn there_is_no_twin_where_it_would_be_forbidden_or_seen() {
    assert_eq!(twins_for("filtered", &[]), 0);
    assert_eq!(twins_for("subreaper", &[]), 0);
}

#[test]
fn other_threads_run_in_the_middle_of_a_long_string_instruction() {
    twins_for("strings", &[]);
}

#[test]
fn a_loop_that_writes_all_over_a_heap_has_its_laps_counted() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("large_heap", &[]);
    let options = ["--stats", "--snapshot-every=300ms", "--dirty-pages=hash"];
    let recorded = sandbox.record(&options, &["./large_heap", "scatter"]).succeeds();
    assert!(recorded.statistic("points named by count") > 0, "{recorded}");
    assert_eq!(sandbox.replay().succeeds().stdout, recorded.stdout);

    let session = sandbox.shell(
        "backspin replay -e -- -batch -ex 'break tally' -ex reverse-continue -ex delete \
           -ex 'watch laps[0]' -ex reverse-continue -ex reverse-continue -ex delete -ex continue",
    );
    assert_eq!(session.stdout.matches("Old value").count(), 2, "{session}");
    assert!(!session.stderr.contains("diverge"), "{session}");
}

#[test]
fn a_thread_makes_room_for_its_loops_only_counted_site() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("large_heap", &[]);
    let options = ["--stats", "--snapshot-every=0", "--dirty-pages=hash"];
    let recorded = sandbox.record(&options, &["./large_heap", "narrow"]).succeeds();
    assert!(recorded.statistic("points named by count") > 0, "{recorded}");
    assert_eq!(sandbox.replay().succeeds().stdout, recorded.stdout);
}

/// The stubs count in memory that a child does not get once the trace has ended.
#[test]
fn laps_are_no_longer_counted_after_the_trace() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("large_heap", &[]);
    let options = ["--stats", "--dirty-pages=hash"];
    let recorded = sandbox.record(&options, &["./large_heap", "outlive"]).succeeds();
    assert!(recorded.statistic("points named by count") > 0, "{recorded}");
    assert_eq!(recorded.complains_of(&["modify_ldt"]).stdout.matches("laps").count(), 2);
}

#[test]
fn no_tick_outlives_its_timer() {
    Scenario::guest("last_tick").matches_native();
}
