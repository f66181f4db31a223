//! Interfaces in which the supervisor plays the kernel's part, or which need its help.

use crate::harness::{Sandbox, Scenario};

#[test]
fn priority_inheriting_mutexes() {
    Scenario::guest("pi_mutexes").matches_native();
}

#[test]
fn dispatch_ethtool_counters_and_the_like() {
    Scenario::guest("interfaces").matches_native();
}

#[test]
fn the_kernel_takes_over_when_a_call_ends_the_trace() {
    let sandbox = Sandbox::new();
    for (guest, reason) in [("pi_mutexes", "modify_ldt"), ("interfaces", "32-bit syscall 65")] {
        sandbox.add_guest(guest, &[]);
        let native = sandbox.shell(&format!("./{guest} outliving"));
        if !native.stdout.ends_with("status 0\n") || native.stdout.contains("no dispatch") {
            skip!("this kernel lacks `int 0x80` or Syscall User Dispatch");
        }
        let recorded = sandbox.record(&[], &[&format!("./{guest}"), "outliving"]).succeeds();
        assert_eq!(recorded.stdout, native.stdout);
        recorded.complains_of(&[reason, "runs on"]);
        sandbox.replay().succeeds().complains_of(&[reason]);
    }
}

#[test]
fn a_tracer_and_its_tracees() {
    Scenario::guest("tracer").matches_native();
}

#[test]
fn snapshots_are_taken_while_tracees_are_held() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("tracer", &[]);
    let recorded =
        sandbox.record(&["--stats", "--snapshot-every", "2ms"], &["./tracer"]).succeeds();
    assert_eq!(sandbox.replay().succeeds().stdout, recorded.stdout);
    assert!(recorded.statistic("snapshots") > 0, "{recorded}");
}

#[test]
fn a_tracer_goes_on_when_the_trace_cannot_grow() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("tracer", &[]);
    let recorded = sandbox.record(&["--max-size", "6M"], &["./tracer", "outgrowing"]).succeeds();
    assert_eq!(recorded.complains_of(&["while it uses ptrace"]).stdout, "outgrowing: status 0\n");
    sandbox.replay().succeeds().complains_of(&["ends here"]);
}

#[test]
fn a_tracer_goes_on_when_the_duration_is_over() {
    let sandbox = Sandbox::new();
    let script = "strace -o log sh -c 'echo early; sleep 3; echo late'; grep -c 'write(1, ' log";
    let recorded = sandbox.record(&["--duration", "2s"], &["sh", "-c", script]).succeeds();
    if recorded.stderr.contains("PTRACE") {
        skip!("the machine was too slow for strace to start in time");
    }
    assert_eq!(recorded.complains_of(&["while it uses ptrace"]).stdout, "early\nlate\n2\n");
    let replayed = sandbox.replay().succeeds().complains_of(&["--duration"]);
    assert!("early\n".starts_with(&replayed.stdout), "{replayed}");
}

#[test]
fn tracees_are_let_go_when_the_recorder_has_to_go() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("tracer", &[]);
    let recorded = sandbox.record(&[], &["./tracer", "abandoned"]).succeeds();
    assert_eq!(recorded.complains_of(&["tracer had died"]).stdout, "abandoned: status 0\n");
    sandbox.replay().succeeds().complains_of(&["modify_ldt"]);
}

#[test]
fn strace_follows_a_child() {
    let sandbox = Sandbox::new();
    let script = "strace -f -o log sh -c '/bin/echo one; /bin/echo two'; grep -c 'write(1, ' log";
    let recorded = sandbox.record(&[], &["sh", "-c", script]).succeeds();
    assert_eq!(recorded.stdout, "one\ntwo\n2\n");
    sandbox.replay().succeeds().prints_the_same_as(&recorded);
}

#[test]
fn gdb_runs_a_child_to_its_crash() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("debuggee", &[]);
    // Without the libraries' debug info, gdb starts several times as fast.
    let gdb = "gdb -nx -batch -iex 'set debug-file-directory /none' -ex 'tbreak twice' -ex run \
               -ex finish -ex 'print twice(50)' -ex continue -ex bt ./debuggee";
    let recorded = sandbox.record(&[], &["sh", "-c", gdb]).succeeds();
    for expected in ["$1 = 42", "$2 = 100", "SIGSEGV", "crash (place=0x8)"] {
        assert!(recorded.stdout.contains(expected), "{expected}: {recorded}");
    }
    sandbox.replay().succeeds().prints_the_same_as(&recorded);
}
