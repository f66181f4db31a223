//! However the recording ends, the program runs on and the trace is whole.

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use super::{Target, needs_right_to_trace, sandbox};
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

/// The tracer of a program that waits in the kernel, once that tracer has nothing to do.
fn idle_tracer(target: &Target) -> Pid {
    target.wait_until(|| has_snapshot(target));
    target.wait_until(|| target.status("State") == "S");
    Pid::from_raw(target.status("TracerPid").parse().unwrap()).unwrap()
}

fn has_snapshot(target: &Target) -> bool {
    let files = std::fs::read_dir(target.sandbox.path("trace")).unwrap().flatten();
    files.map(|it| it.file_name()).any(|it| it.to_string_lossy().starts_with("snapshot"))
}

/// A tracer that is at work takes the program with it, so only some of the kills can be survived.
#[test]
fn the_standby_detaches_for_a_tracer_that_is_killed() {
    let sandbox = sandbox();
    for _ in 0..20 {
        let target = Target::start(&sandbox, "thread");
        let recording = target.start_recording(&["-o", "trace"]);
        kill_process(idle_tracer(&target), Signal::KILL).unwrap();
        let recorded = recording.finish().exits_with(125).complains_of(&["died of SIGKILL"]);
        if recorded.stderr.contains("runs on") {
            assert!(
                target.status("TracerPid") == "0"
                    && !target.read("maps").contains("memfd:backspin")
            );
            target.record(&["--duration", "20ms"]);
            target.finish();
            return;
        }
        target.running.finish().dies_of(Signal::KILL);
        sandbox.shell("rm -r trace");
    }
    panic!("the program was never saved");
}

#[test]
fn with_no_standby_left_the_program_dies_with_the_tracer() {
    let sandbox = sandbox();
    let target = Target::start(&sandbox, "thread");
    let recording = target.start_recording(&["-o", "trace"]);
    let (tracer, mut others) = (idle_tracer(&target), sandbox.own_processes());
    others.retain(|pid| ![tracer, recording.pid()].contains(pid));
    assert_eq!(others.len(), 1);
    [others[0], tracer].into_iter().for_each(|pid| kill_process(pid, Signal::KILL).unwrap());
    recording.finish().exits_with(125).complains_of(&["could not be saved"]);
    assert!(target.running.finish().signal.is_some());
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

#[test]
fn a_trace_that_cannot_grow_ends_in_a_detach() {
    let sandbox = sandbox();
    let script = "echo ready; until [ -e stop ]; do head -c 1000000 /dev/urandom > /dev/null; done";
    needs_right_to_trace();
    let target = Target::of(&sandbox, sandbox.command("sh").args(["-c", script]));
    let recorded = target.command("record", &["--max-size", "12MB"]).run().succeeds();
    assert!(!recorded.complains_of(&["--max-size", "runs on"]).stderr.contains("kept 0 MB"));
    target.finish();
    sandbox.replay().succeeds();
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
