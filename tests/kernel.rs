//! The corners of the kernel's interface: filters, tracers, and the routes by which memory changes.

use crate::harness::{PATHS, Run, Sandbox, Scenario};

#[test]
fn calls_that_an_outer_filter_refuses_replay_with_or_without_it() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("refusing", &[]);
    sandbox.add_guest("refused", &[]);
    let native = sandbox.shell("./refusing ./refused");
    // The last imitates a kernel without syscall user dispatch.
    for (options, variable) in [(PATHS[0], None), (PATHS[1], None), (PATHS[0], Some("NO_DISPATCH"))]
    {
        let mut record = sandbox.command("./refusing");
        record.envs(variable.map(|name| (name, "1")));
        record.args(["backspin", "record"]).args(options).args(["sh", "-c", "./refused"]);
        record.run().succeeds().prints_the_same_as(&native);
        sandbox.replay().succeeds().prints_the_same_as(&native);
        sandbox.shell("./refusing backspin replay -a").prints_the_same_as(&native);
    }
}

#[test]
fn int_0x80_and_the_vsyscall_page() {
    Scenario::guest("legacy_calls").matches_native();
}

#[test]
fn own_seccomp_filters() {
    Scenario::guest("own_filter").matches_native();
}

#[test]
fn leak_sanitizer() {
    let sanitized = || Scenario::guest_built_by("cc", "sanitized", &["-fsanitize=address"]);
    sanitized().argument("3").matches_native();
    for threads in ["0", "2"] {
        for recorded in sanitized().argument(threads).argument("leak").exiting_with(1).replays() {
            assert!(recorded.stderr.contains("1234 byte(s) leaked in 1 allocation"), "{recorded}");
        }
    }
}

#[test]
fn memory_changed_by_any_route() {
    Scenario::guest("changes").matches_native();
}

#[test]
fn advice_growth_and_limits() {
    Scenario::guest("address_space").matches_native();
}

#[test]
fn huge_sparse_mappings_cost_what_is_touched() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("address_space", &[]);
    let native = sandbox.shell("./address_space sparse");
    let recorded = sandbox.record(&["--stats"], &["./address_space", "sparse"]).succeeds();
    assert!(recorded.statistic("trace bytes") < 16 << 20, "{recorded}");
    sandbox.replay().succeeds().prints_the_same_as(&native);
}

#[test]
fn a_writer_outside_the_recording_is_pointed_out() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("mapper", &[]);
    sandbox.shell("echo first > file; mkfifo go");
    let outsider = sandbox.command("./mapper").args(["shared", "go"]).start();
    outsider.wait_for("mapped");
    let recorded = sandbox.record(&[], &["./mapper", "shared", "/dev/null"]).succeeds();
    assert!(recorded.stderr.contains("outside the recording, has"), "{recorded}");
    sandbox.shell(": > go");
    outsider.finish().succeeds();

    let recording = sandbox.backspin(&["record", "./mapper", "private", "go"]).start();
    recording.wait_for("mapped");
    sandbox.shell("echo second > file; : > go");
    let recorded = recording.finish().succeeds();
    assert!(recorded.stderr.contains("was changed from outside the recording"), "{recorded}");
}

#[test]
fn exec_and_exit_in_unusual_company() {
    Scenario::guest("lives").matches_native();
}

#[test]
fn a_kill_at_any_moment_leaves_nobody_stopped_and_no_store_lost() {
    for recorded in Scenario::guest("deaths").replays() {
        assert_eq!(recorded.stdout.matches("status 0").count(), 5, "{recorded}");
    }
}

#[test]
fn sharing_and_signals_that_begin_during_a_call() {
    Scenario::guest("midway").matches_native();
}

#[test]
fn calls_that_have_broken_recorders() {
    Scenario::guest("odd_calls").matches_native();
}

#[test]
fn unknown_calls_are_pointed_out_once() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("odd_calls", &[]);
    let native = sandbox.shell("./odd_calls unknowns");
    for options in PATHS {
        let recorded = sandbox.record(options, &["./odd_calls", "unknowns"]).succeeds();
        assert_eq!(recorded.stderr.matches("syscall 999").count(), 1, "{recorded}");
        sandbox.replay().succeeds().prints_the_same_as(&native);
    }
}
