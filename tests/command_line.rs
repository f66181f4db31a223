//! Each command's arguments, messages and exit statuses.

use std::fs;

use crate::harness::{Run, Sandbox, Scenario};

#[test]
fn record_is_silent_and_passes_on_the_status() {
    Scenario::shell("echo out; echo error >&2; exit 42").exiting_with(42).matches_native();
    Scenario::shell("echo out; kill -TERM $$").exiting_with(128 + 15).matches_native();
}

#[test]
fn everything_after_the_program_is_the_programs() {
    Scenario::command(&["echo", "--stats", "-o", "x", "--", "-n", "--help", ""]).matches_native();
}

#[test]
fn the_program_inherits_nothing_of_the_recorders() {
    let script = "env | grep -v -e HOME= -e PATH= -e TMPDIR= -e PWD=; ls /proc/self/fd
        grep -e SigBlk -e SigIgn /proc/self/status; ulimit -a; nproc";
    Scenario::shell(script).matches_native();
}

#[test]
fn a_program_that_cannot_start_leaves_no_trace() {
    let sandbox = Sandbox::new();
    sandbox.write("text", "not executable");
    for (program, status) in [("no-such-program", 127), ("./missing", 127), ("./text", 126)] {
        sandbox.record(&["-o", "trace"], &[program]).exits_with(status).complains_of(&[program]);
        assert!(!sandbox.path("trace").exists());
    }
}

#[test]
fn the_recorders_own_failures_give_125() {
    let sandbox = Sandbox::new();
    sandbox.record(&["--no-such-option"], &["true"]).exits_with(125);
    sandbox.record(&["-o", "/dev/null/trace"], &["true"]).exits_with(125).complains_of(&["-o"]);
}

#[test]
fn a_trace_is_never_overwritten() {
    let sandbox = Sandbox::new();
    sandbox.record(&["--output-trace-dir", "trace"], &["echo", "first"]).succeeds();
    let second = sandbox.record(&["-o", "trace"], &["echo", "second"]);
    assert_eq!(second.exits_with(125).complains_of(&["exists"]).stdout, "");
    assert_eq!(sandbox.backspin(&["replay", "-a", "trace"]).run().succeeds().stdout, "first\n");
}

#[test]
fn traces_are_numbered_in_the_data_home() {
    let sandbox = Sandbox::new();
    let script = "export XDG_DATA_HOME=$PWD/data
        backspin record echo first > /dev/null; backspin record /bin/echo second > /dev/null
        ls data/backspin; backspin replay -a; backspin replay -a data/backspin/echo-0";
    assert_eq!(sandbox.shell(script).stdout, "echo-0\necho-1\nlatest-trace\nsecond\nfirst\n");
    let latest = fs::canonicalize(sandbox.path("data/backspin/latest-trace")).unwrap();
    assert!(latest.ends_with("echo-1"));
}

#[test]
fn dump_names_the_calls() {
    let sandbox = Sandbox::new();
    sandbox.record(&[], &["echo", "hello"]).succeeds();
    let dump = sandbox.backspin(&["dump"]).run().succeeds();
    assert!(dump.stdout.contains("write(") && dump.stdout.contains("exit_group("), "{dump}");
}

#[test]
fn a_32_bit_program_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("i386", &["-m32", "-nostdlib", "-static"]);
    sandbox.record(&[], &["./i386"]).exits_with(125).complains_of(&["32-bit", "64"]);
}

#[test]
fn refused_ptrace_is_explained() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("no_ptrace", &[]);
    sandbox.record(&[], &["true"]).succeeds();
    let confined =
        |words: [&str; 2]| sandbox.command("./no_ptrace").arg("backspin").args(words).run();
    confined(["replay", "-a"]).exits_with(1).complains_of(&["ptrace", "container"]);
    confined(["record", "true"]).exits_with(125).complains_of(&["ptrace", "container"]);
}

#[test]
fn a_missing_gdb_is_explained() {
    let sandbox = Sandbox::new();
    sandbox.record(&[], &["true"]).succeeds();
    let replay = sandbox.backspin(&["replay"]).env("PATH", sandbox.path("bin")).run();
    replay.exits_with(1).complains_of(&["gdb", "install"]);
}

#[test]
fn a_path_that_is_no_trace_is_explained() {
    let sandbox = Sandbox::new();
    sandbox.replay().exits_with(66).complains_of(&["backspin record"]);
    sandbox.shell("mkdir folder; touch file");
    for path in ["missing", "folder", "file"] {
        for command in [&["replay", "-a"][..], &["replay"], &["dump"]] {
            let run = sandbox.backspin(command).arg(path).run();
            run.exits_with(66).complains_of(&[path, "backspin record"]);
        }
    }
}

#[test]
fn closed_streams_and_ignored_signals_are_inherited() {
    let script = r#"probe='grep SigIgn /proc/self/status >>$0; for n in 0 1 2; do
            if test -e /proc/$$/fd/$n; then echo open $n >>$0; fi; done'
        sh -c "$probe" native <&- 2>&-; backspin record sh -c "$probe" recorded <&- 2>&-
        trap '' PIPE
        sh -c "$probe" native >&-; backspin record sh -c "$probe" recorded >&-
        diff native recorded; backspin replay -a"#;
    Sandbox::new().shell(script);
}

#[test]
fn arguments_need_not_be_text() {
    let script = r#"name=$(printf 'e\377'); cp /bin/echo "$name"
        backspin record "./$name" "$name"; backspin replay -a "$name-0""#;
    assert_eq!(Sandbox::new().shell(script).stdout, "e\\xff\ne\\xff\n");
}

#[test]
fn concurrent_recordings_each_get_a_trace() {
    let script = "for n in 1 2 3 4 5 6; do backspin record echo $n >/dev/null & done; wait
        backspin replay -a >/dev/null; cd .local/share/backspin; ls | wc -l
        for n in 0 1 2 3 4 5; do backspin replay -a echo-$n; done | sort";
    assert_eq!(Sandbox::new().shell(script).stdout, "7\n1\n2\n3\n4\n5\n6\n");
}
