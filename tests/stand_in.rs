//! The process that was started is the program, or passes for it.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use rustix::process::{Signal, getpid, kill_process, kill_process_group};

use crate::harness::{Run, Running, Sandbox};

/// The options with which `record` becomes the program, and stays as its parent.
const WAYS: [&[&str]; 2] = [&[], &["--wait"]];

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.add_guest("stand_in", &[]);
    sandbox
}

fn start(sandbox: &Sandbox, options: &[&str], command: &[&str]) -> Running {
    sandbox.backspin(&["record"]).args(options).args(command).start()
}

#[test]
fn the_program_has_the_pid_the_parent_and_the_group_and_no_child() {
    let sandbox = sandbox();
    for (prefix, is_subreaper) in [(["env", "--"], 0), (["./stand_in", "as_subreaper"], 1)] {
        let mut command = sandbox.command(prefix[0]);
        let running =
            command.args([prefix[1], "backspin", "record", "./stand_in", "alone"]).start();
        let (pid, parent) = (running.pid().as_raw_pid(), getpid().as_raw_pid());
        let recorded = running.finish().succeeds();
        assert_eq!(recorded.stdout, format!("{pid} {parent} {pid} {is_subreaper}\n"));
        assert_eq!(sandbox.own_processes(), [], "the tracer has outlived the program");
    }
}

#[test]
fn a_death_by_signal_is_seen_as_one_and_only_after_all_else() {
    for way in WAYS {
        let sandbox = Sandbox::new();
        let options = [way, &["--stats", "--keep-failed"]].concat();
        let recorded = sandbox.record(&options, &["sh", "-c", "echo last; kill -SEGV $$"]);
        recorded.dies_of(Signal::SEGV).complains_of(&["kept the trace", "trace bytes"]);
        assert_eq!(sandbox.replay().succeeds().stdout, "last\n");
    }
}

#[test]
fn each_signal_arrives_once_with_its_value() {
    for way in WAYS {
        let sandbox = sandbox();
        let running = start(&sandbox, way, &["./stand_in", "listen_to_signals"]);
        running.wait_for("ready");
        kill_process_group(running.pid(), Signal::TERM).unwrap();
        running.wait_for("15:0");
        kill_process(running.pid(), Signal::CHILD).unwrap();
        running.wait_for("17:0");
        sandbox.shell(&format!("./stand_in queue_signals {}", running.pid().as_raw_pid()));
        let recorded = running.finish().succeeds();
        assert_eq!(recorded.stdout, "ready\n15:0\n17:0\n40:1\n40:2\n40:3\n");
        sandbox.replay().succeeds().prints_the_same_as(&recorded);
    }
}

#[test]
fn a_signal_to_the_parent_reaches_whoever_started_the_recording() {
    for way in ["", "--wait"] {
        let script =
            format!("trap 'echo told' USR1; backspin record {way} sh -c 'kill -USR1 $PPID'");
        assert_eq!(Sandbox::new().shell(&script).stdout, "told\n");
    }
}

#[test]
fn a_shell_sees_one_job_that_reads_stops_and_goes_on() {
    for way in ["", "--wait"] {
        let script = format!("./stand_in shell backspin record {way} ./stand_in read_twice");
        assert_eq!(sandbox().shell(&script).stdout, "read a\nstopped\nread b\n");
    }
}

#[test]
fn a_loop_that_is_killed_replays_up_to_where_it_was() {
    for case in ["spin", "spin_in_a_thread"] {
        let sandbox = sandbox();
        let running = start(&sandbox, &["--stats"], &["./stand_in", case]);
        running.wait_for("ready");
        sleep(Duration::from_millis(500));
        kill_process_group(running.pid(), Signal::KILL).unwrap();
        let recorded = running.finish().dies_of(Signal::KILL);
        assert!(recorded.statistic("points named by state") > 0, "{recorded}");
        assert_eq!(sandbox.replay().succeeds().stderr, "");
        let gdb = ["replay", "-e", "--", "-batch", "-ex", "thread apply all bt 1"];
        let shown = sandbox.backspin(&gdb).run().succeeds();
        assert!(shown.stdout.contains("livelock"), "{shown}");
    }
}

/// The daemon closes its streams, and goes on once the test has opened the FIFO.
const LAUNCHER: &str = "mkfifo go; echo launched
    setsid sh -c 'touch ready; cat go; touch saved' >/dev/null 2>&1 &
    until test -e ready; do sleep 0.01; done";

fn let_daemon_save(sandbox: &Sandbox) {
    sandbox.shell(": > go; until test -e saved; do sleep 0.01; done");
    sandbox.await_own_processes();
}

#[test]
fn record_ends_with_the_first_process_and_the_rest_are_still_recorded() {
    let sandbox = Sandbox::new();
    sandbox.write("launcher", LAUNCHER);
    let piped = sandbox.shell("backspin record sh launcher 2>&1 | cat").stdout;
    let ["launched", line] = piped.lines().collect::<Vec<_>>()[..] else { panic!("{piped}") };
    assert!(line.contains("still recording") && line.contains("sh (pid"), "{line}");
    let so_far = sandbox.replay().succeeds().complains_of(&["still being recorded"]);
    assert_eq!(so_far.stdout, "launched\n");

    let_daemon_save(&sandbox);
    assert_eq!(sandbox.replay().succeeds().stderr, "");
    assert!(sandbox.shell("backspin ps").stdout.contains("touch saved\n"));
}

#[test]
fn a_passing_run_loses_its_trace_at_once_and_keeps_its_daemon() {
    let sandbox = Sandbox::new();
    let recorded = sandbox.record(&["--keep-failed", "-o", "trace"], &["sh", "-c", LAUNCHER]);
    assert!(recorded.succeeds().stderr.is_empty() && !sandbox.path("trace").exists());
    let_daemon_save(&sandbox);
}

#[test]
fn a_kill_or_a_hang_up_of_the_job_spares_a_daemon() {
    for (way, signal) in [(0, Signal::KILL), (1, Signal::KILL), (0, Signal::HUP)] {
        let sandbox = Sandbox::new();
        let script = format!("{LAUNCHER}; echo ready; exec sleep 100");
        let running = start(&sandbox, WAYS[way], &["sh", "-c", &script]);
        running.wait_for("ready");
        kill_process_group(running.pid(), signal).unwrap();
        running.finish().dies_of(signal);
        let_daemon_save(&sandbox);
        assert_eq!(sandbox.replay().succeeds().stdout, "launched\nready\n");
    }
}

#[test]
fn wait_waits_for_a_daemon_and_passes_signals_on_to_it() {
    let sandbox = Sandbox::new();
    let daemon =
        "trap 'echo stopping; exit' TERM; while kill -0 $0 2>/dev/null; do sleep 0.01; done
        echo orphaned; while :; do sleep 0.01; done 2>/dev/null";
    sandbox.write("daemon", daemon);
    let launcher = "setsid sh -c \"$(cat daemon)\" $$ & exit 3";
    let running = start(&sandbox, &["--wait"], &["sh", "-c", launcher]);
    running.wait_for("orphaned");
    kill_process(running.pid(), Signal::HUP).unwrap();
    kill_process(running.pid(), Signal::TERM).unwrap();
    let recorded = running.finish().exits_with(3);
    assert_eq!(recorded.stdout, "orphaned\nstopping\n");
    sandbox.replay().succeeds().prints_the_same_as(&recorded);
}

#[test]
fn a_pipe_ends_when_the_program_closes_it() {
    for way in ["", "--wait"] {
        let script = format!(
            "mkfifo go; backspin record {way} --print-trace-dir 7 sh -c 'exec >&- 7>&-; cat go >&2' 7>&1 |
             (wc -l; : > go)"
        );
        assert_eq!(Sandbox::new().shell(&script).stdout, "1\n");
    }
}

#[test]
fn the_time_limit_kills_the_program_and_all_that_it_started() {
    for way in WAYS {
        let (sandbox, options) = (Sandbox::new(), [way, &["--timeout=1"]].concat());
        let recorded = sandbox.record(&options, &["sh", "-c", "setsid sleep 100 & sleep 100"]);
        recorded.dies_of(Signal::KILL).complains_of(&["out of time"]);
        assert_eq!(sandbox.replay().succeeds().stderr, "");
    }
}

#[test]
fn a_program_that_cannot_be_recorded_does_not_start_in_either_way() {
    for way in ["", "--wait"] {
        let sandbox = Sandbox::new();
        let script = format!("mkdir -m 500 closed; exec backspin record {way} -o closed touch ran");
        sandbox.command("sh").args(["-c", &script]).run().exits_with(125).complains_of(&["-o"]);
        assert!(!sandbox.path("ran").exists());
    }
    Sandbox::new().record(&["--wait"], &["./missing"]).exits_with(127).complains_of(&["missing"]);
}

#[test]
fn a_hunt_passes_signals_on_and_lets_its_run_clean_up() {
    let sandbox = Sandbox::new();
    let test = "trap 'echo USR1 >>log' USR1; trap 'echo TERM >>log; exit 1' TERM; : > log
        while :; do sleep 0.01; done";
    let running = start(&sandbox, &["--until-fail", "-o", "found"], &["sh", "-c", test]);
    sandbox.shell("until test -e log; do sleep 0.01; done");
    kill_process(running.pid(), Signal::USR1).unwrap();
    sandbox.shell("until test -s log; do sleep 0.01; done");
    kill_process(running.pid(), Signal::TERM).unwrap();
    running.finish().dies_of(Signal::TERM);
    assert_eq!(fs::read_to_string(sandbox.path("log")).unwrap(), "USR1\nTERM\n");
    assert!(!sandbox.path("found").exists());
}
