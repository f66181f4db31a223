//! Once the trace has ended, the tracer that has to stay gets in the program's way as little as it can.

use crate::harness::{PATHS, Run, Sandbox};

#[track_caller]
fn runs_as_natively(case: &str) {
    let sandbox = Sandbox::new();
    sandbox.add_guest("afterwards", &[]);
    let native = sandbox.command("./afterwards").arg(case).run().succeeds();
    for options in PATHS {
        let recorded = sandbox.record(options, &["./afterwards", case]).succeeds();
        assert_eq!(recorded.stdout, native.stdout, "{recorded}");
    }
}

#[test]
fn a_crash_reporter_stops_and_reads_threads() {
    ["inspected", "inspected_in_a_namespace", "target_dies"].into_iter().for_each(runs_as_natively);
}

#[test]
fn it_needs_the_kernels_permission_for_that() {
    runs_as_natively("inspected_without_the_right");
}

#[test]
fn leak_sanitizer_makes_its_check() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("sanitized", &["-fsanitize=address"]);
    let record = |arguments: &[&str]| sandbox.record(&["--duration=1us", "./sanitized"], arguments);
    assert_eq!(record(&["3"]).succeeds().stderr, "");
    record(&["2", "leak"]).exits_with(1).complains_of(&["1234 byte(s) leaked in 1 allocation"]);
}

#[test]
fn a_sandbox_that_is_set_up_later_sees_the_programs_own_sites() {
    runs_as_natively("late_sandbox");
}

#[test]
fn a_later_filter_spares_the_release_of_a_sleeping_thread() {
    runs_as_natively("late_filter_for_all");
}

#[test]
fn a_child_that_asks_for_no_tracer_can_make_calls() {
    runs_as_natively("untraced_child");
}

#[test]
fn a_fast_timer_lets_the_program_finish() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("afterwards", &[]);
    let recorded = sandbox.record(&[], &["./afterwards", "fast_timer"]).succeeds();
    assert_eq!(recorded.complains_of(&["runs on"]).stdout, "fast_timer: status 0\n");
}
