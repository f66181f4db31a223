//! Replay needs nothing but the trace, and changes nothing.

use crate::harness::{PATHS, Run, Sandbox};

#[test]
fn replay_outlives_the_inputs_the_executable_and_its_library() {
    for options in PATHS {
        let sandbox = Sandbox::new();
        sandbox.shell("cp /bin/cat /lib/x86_64-linux-gnu/libc.so.6 .; echo only here > input");
        let command = ["env", "LD_LIBRARY_PATH=.", "./cat", "input"];
        let recorded = sandbox.record(options, &command).succeeds();
        assert_eq!(recorded.stdout, "only here\n");
        // Emptying them first also defeats a trace that merely links to them.
        sandbox.shell("truncate -s 0 cat libc.so.6 input; rm cat libc.so.6 input");
        sandbox.replay().succeeds().prints_the_same_as(&recorded);
    }
}

#[test]
fn replay_touches_no_file() {
    for options in PATHS {
        let sandbox = Sandbox::new();
        sandbox.shell("mkdir work; echo old > work/kept; touch work/removed");
        let script = "cd work; echo new >> kept; rm removed; mkdir made";
        sandbox.record(options, &["sh", "-ec", script]).succeeds();
        sandbox.shell("cd work; echo old > kept; touch removed; rmdir made");
        sandbox.replay().succeeds();
        assert_eq!(sandbox.shell("cd work; ls; cat kept").stdout, "kept\nremoved\nold\n");
    }
}

#[test]
fn standard_input_comes_from_the_trace() {
    let sandbox = Sandbox::new();
    let recorded = sandbox.shell("echo typed | backspin record tr a-z A-Z | cat");
    assert_eq!(recorded.stdout, "TYPED\n");
    assert_eq!(sandbox.shell("echo other | { backspin replay -a; cat; }").stdout, "TYPED\nother\n");
}

#[test]
fn a_moved_trace_replays_again_and_again() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("chance", &[]);
    let recorded = sandbox.record(&["-o", "trace"], &["./chance"]).succeeds();
    sandbox.shell("cp -r trace copy; rm -r trace; chmod -R a-w copy");
    for _ in 0..5 {
        sandbox.backspin(&["replay", "-a", "copy"]).run().succeeds().prints_the_same_as(&recorded);
    }
    sandbox.shell("chmod -R u+w copy");
}

#[test]
fn output_keeps_its_order_across_streams_and_processes() {
    let sandbox = Sandbox::new();
    sandbox.write("script", "echo 1; echo 2 >&2; /bin/echo 3; (echo 4 >&2); echo 5 >/dev/null");
    assert_eq!(sandbox.shell("backspin record sh script 2>&1").stdout, "1\n2\n3\n4\n");
    assert_eq!(sandbox.shell("backspin replay -a 2>&1").stdout, "1\n2\n3\n4\n");
}
