//! Replay shows what the program saw, however that reached it, or says that it cannot.

use crate::harness::{PATHS, Run, Sandbox, Scenario};

#[test]
fn bytes_that_no_row_describes() {
    Scenario::guest("kernel_bytes").matches_native();
}

#[test]
fn unknown_writes_are_found_without_the_kernels_tracking() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("kernel_bytes", &[]);
    let native = sandbox.shell("./kernel_bytes");
    sandbox.record(&["--dirty-pages=hash"], &["./kernel_bytes"]).succeeds();
    sandbox.replay().succeeds().prints_the_same_as(&native);
}

#[test]
fn output_from_sources_that_cannot_be_read_again() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("kernel_bytes", &[]);
    let recorded = sandbox.shell("backspin record ./kernel_bytes copies | cat");
    assert!(recorded.stdout.ends_with("\npipiped\ncopies: status 0\n"), "{recorded}");
    sandbox.replay().succeeds().prints_the_same_as(&recorded);
}

#[test]
fn views_of_changing_files() {
    Scenario::guest("file_views").matches_native();
}

#[test]
fn a_view_stays_with_the_lower_file_of_an_overlay() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("file_views", &[]);
    let ids = "export USER_ID=$(id -u) GROUP_ID=$(id -g)";
    let native = sandbox.shell(&format!("{ids}; ./file_views overlay"));
    if native.stdout.contains("no namespaces") {
        skip!("an ordinary user cannot mount an overlay here");
    }
    sandbox.shell(&format!("{ids}; backspin record ./file_views overlay"));
    sandbox.replay().succeeds().prints_the_same_as(&native);
}

#[test]
fn a_file_replaced_with_its_size_and_time_kept_is_copied_again() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("mapper", &[]);
    sandbox.shell("echo old > file; touch -d @1 file; mkfifo go");
    let script = "./mapper private /dev/null; echo paused; cat go; ./mapper private /dev/null";
    let recording = sandbox.backspin(&["record", "sh", "-c", script]).start();
    recording.wait_for("paused");
    sandbox.shell("echo new > file; touch -d @1 file; : > go");
    let recorded = recording.finish().succeeds();
    assert!(recorded.stdout.contains("old") && recorded.stdout.contains("new"), "{recorded}");
    sandbox.replay().succeeds().prints_the_same_as(&recorded);
}

#[test]
fn a_change_from_outside_fails_replay_if_the_memory_was_mapped() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("file_views", &[]);
    for way in ["write", "store", "segment"] {
        for when in ["early", "unmapped", "exec", "exit"] {
            sandbox.shell(&format!("./file_views {way} {when} backspin record ./file_views"));
            let replay = sandbox.replay();
            if when == "early" {
                replay.succeeds();
            } else {
                assert_ne!(replay.status, 0, "{way}, {when}");
                replay.complains_of(&["changed from outside"]);
            }
        }
    }
}

#[test]
fn side_effects_of_mapping_calls() {
    Scenario::guest("side_effects").matches_native();
}

#[test]
fn random_mapping_calls_leave_what_the_kernel_lists() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("random_mappings", &[]);
    for (seed, options) in (1..=6).zip(PATHS.iter().cycle()) {
        let recorded = sandbox.record(options, &["./random_mappings", &seed.to_string()]);
        sandbox.replay().succeeds().prints_the_same_as(&recorded.succeeds());
    }
}

#[test]
fn a_program_does_as_it_likes_with_its_code() {
    Scenario::guest("own_code").matches_native();
}

#[test]
fn a_cryptographic_module_finds_its_code_unchanged() {
    Scenario::guest("fips").matches_native();
}

#[test]
fn rdrand_that_nobody_asked_cpuid_about() {
    if !is_x86_feature_detected!("rdrand") {
        skip!("this machine lacks rdrand");
    }
    let [fast, slow] = Scenario::guest("own_code").argument("randomness").replays();
    assert_ne!(fast.stdout, slow.stdout);
}

#[test]
fn a_signal_in_32_bit_code_ends_the_trace_and_reaches_the_program() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("own_code", &[]);
    let native = sandbox.shell("./own_code far_call");
    if !native.stdout.contains("back") {
        skip!("this kernel runs no 32-bit code");
    }
    let recorded = sandbox.record(&[], &["./own_code", "far_call"]).succeeds();
    assert_eq!(recorded.stdout, native.stdout);
    sandbox.replay().complains_of(&["32-bit code"]);
}
