//! However the recording ends, the program runs on and the trace is whole.

use rustix::process::{Signal, kill_process, kill_process_group};

use super::{Target, sandbox};
use crate::harness::{Run, Sandbox};

#[test]
fn a_signal_to_record_ends_in_a_detach() {
    let sandbox = sandbox();
    let target = Target::start(&sandbox, "thread");
    for signal in [Signal::INT, Signal::HUP, Signal::KILL] {
        let recording = target.start_recording(&[]);
        kill_process_group(recording.pid(), signal).unwrap();
        let finished = recording.finish();
        assert_eq!(finished.status, if signal == Signal::KILL { 137 } else { 0 }, "{finished}");
        sandbox.await_own_processes();
        assert_eq!(target.status("TracerPid"), "0");
        sandbox.replay().succeeds();
    }
    target.finish();
}

#[test]
fn the_parent_sees_the_death() {
    let sandbox = sandbox();
    let target = Target::start(&sandbox, "thread");
    let recording = target.start_recording(&[]);
    kill_process(target.running.pid(), Signal::TERM).unwrap();
    target.running.finish().dies_of(Signal::TERM);
    recording.finish().succeeds().complains_of(&["died of SIGTERM"]);
    sandbox.replay().succeeds();
}

#[test]
fn a_call_that_cannot_be_recorded_is_left_to_the_kernel() {
    let sandbox = sandbox();
    let target = Target::start(&sandbox, "late-call");
    let recording = target.start_recording(&[]);
    std::thread::sleep(std::time::Duration::from_millis(200));
    sandbox.write("go", "");
    target.finish();
    recording.finish().complains_of(&["its io_setup cannot be recorded"]);
}

#[test]
fn a_trace_with_no_room_for_its_snapshot_is_not_kept() {
    let sandbox = sandbox();
    let target = Target::start(&sandbox, "thread");
    target.command("record", &["-o", "trace", "--min-free", "1000T"]).run().exits_with(125);
    assert!(!sandbox.path("trace").exists());
    target.finish();
}

/// `BACKSPIN_FAULT` fails one operation of the attach or of the recording.
fn survive_faults(numbers: impl Iterator<Item = u64>) {
    if !cfg!(debug_assertions) {
        skip!("only a debug build can inject faults");
    }
    let sandbox = sandbox();
    let target = Target::start(&sandbox, "race");
    for number in numbers {
        let fault = format!("{}:{number}", if number % 2 == 0 { "fail" } else { "panic" });
        let recorded =
            target.command("record", &["--duration", "100ms"]).env("BACKSPIN_FAULT", &fault).run();
        assert!(
            [0, 125].contains(&recorded.status) && !recorded.stderr.contains("killed"),
            "{fault}: {recorded}"
        );
        assert!(
            target.status("TracerPid") == "0" && target.status("State") != "Z",
            "{fault}: {recorded}\n{}",
            target.running.finish()
        );
        if recorded.status == 0 {
            sandbox.shell("backspin replay -a; backspin rm latest-trace");
        }
    }
    target.finish();
}

#[test]
fn an_error_of_the_recorders_ends_in_a_detach() {
    survive_faults([4, 31, 120, 251, 330, 901].into_iter());
}

#[test]
#[ignore = "it attaches a thousand times"]
fn every_error_of_the_recorders_ends_in_a_detach() {
    let step = std::env::var("FAULT_STEP").map_or(1, |step| step.parse().unwrap());
    survive_faults((1..1000).step_by(step));
}

#[test]
fn for_a_launched_program_a_duration_ends_only_the_trace() {
    let sandbox = Sandbox::new();
    let script = "echo early; while [ $(backspin ls -l | grep -c 'recordin[g]') != 0 ]; do sleep 0.05; done; echo late; exit 3";
    let recorded = sandbox.record(&["--duration", "200ms"], &["sh", "-c", script]).exits_with(3);
    assert_eq!((&*recorded.stdout, &*recorded.stderr), ("early\nlate\n", ""));
    assert!(!sandbox.replay().succeeds().complains_of(&["--duration"]).stdout.contains("late"));
}
