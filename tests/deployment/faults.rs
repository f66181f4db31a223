//! Recording never takes the service down, and the evidence survives a crash.

use std::time::Duration;
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process};

use super::{info, replay};
use crate::harness::{Finished, PATHS, Run, Sandbox};

fn chatter() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.add_guest("chatter", &[]);
    sandbox
}

/// Checks that the program ran to its end after one warning, and that a part of it replays.
#[track_caller]
fn stopped_early(sandbox: &Sandbox, recorded: Finished, why: &str) -> Finished {
    let recorded = recorded.exits_with(3).complains_of(&["warning", why]);
    assert!(recorded.stderr.lines().count() == 1 && recorded.stdout.contains("done"), "{recorded}");
    let replayed = replay(sandbox, "trace").succeeds().complains_of(&["ends here", why]);
    assert!(recorded.stdout.starts_with(&replayed.stdout), "{replayed}");
    assert!(replayed.stdout.contains("line 2") && !replayed.stdout.contains("done"), "{replayed}");
    assert!(info(sandbox, "trace")["ended_early"].as_str().unwrap().contains(why));
    replayed
}

#[test]
fn a_killed_tracer_takes_the_program_along_and_leaves_all_but_the_last_second() {
    for options in PATHS {
        let sandbox = chatter();
        let mut record = sandbox.backspin(&["record", "-o", "trace"]);
        let running = record.args(options).args(["./chatter", "3", "wait"]).start();
        let output = running.wait_for("done");
        // A second, unless the machine is so busy that the recorder has not had its turn.
        thread::sleep(Duration::from_secs(1));
        let has_caught_up = || replay(&sandbox, "trace").stdout == output;
        assert!((0..5).any(|_| has_caught_up()));
        let status = fs::read_to_string(format!("/proc/{}/status", running.pid().as_raw_pid()));
        let tracer = |line: &str| line.strip_prefix("TracerPid:\t")?.parse().ok();
        let tracer = status.unwrap().lines().find_map(tracer).and_then(Pid::from_raw);
        kill_process(tracer.unwrap(), Signal::KILL).unwrap();

        let stat = format!("/proc/{}/stat", output.split_whitespace().last().unwrap());
        let is_dead = || fs::read_to_string(&stat).map_or(true, |stat| stat.contains(") Z "));
        let soon = |_| is_dead() || (thread::sleep(Duration::from_millis(20)), false).1;
        assert!((0..3000).any(soon), "the program outlived the recorder");
        running.finish().exits_with(128 + 9);

        sandbox
            .backspin(&["pack", "-o", "packed", "trace"])
            .run()
            .succeeds()
            .complains_of(&["cut"]);
        for trace in ["trace", "packed"] {
            let replayed = replay(&sandbox, trace).exits_with(65).complains_of(&["cut short"]);
            assert_eq!(replayed.stdout, output);
        }
    }
}

#[test]
fn the_limit_on_size_holds_for_events_and_for_copies() {
    for command in [&["./chatter", "300"][..], &["./chatter", "20", "large"]] {
        let sandbox = chatter();
        let recorded = sandbox.record(&["-o", "trace", "--max-size", "8M"], command);
        stopped_early(&sandbox, recorded, "--max-size");
        assert!(info(&sandbox, "trace")["bytes"].as_u64().unwrap() <= 8 << 20);
    }
}

fn record_on_a_small_disk(sandbox: &Sandbox, before: &str, command: &str) -> Finished {
    let script = format!(
        "mkdir disk; mount -t tmpfs -o size=8m small disk; {before}
         backspin record -o disk/trace {command}; status=$?
         df -k --output=avail disk >free; cp -r disk/trace .; exit $status"
    );
    sandbox.command("unshare").args(["-Urm", "sh", "-c", &script]).run()
}

#[test]
fn a_disk_that_fills_ends_only_the_trace() {
    for command in ["./chatter 300", "-n ./chatter 300", "./chatter 20 large"] {
        let (sandbox, command) = (chatter(), format!("--min-free 0 {command}"));
        stopped_early(&sandbox, record_on_a_small_disk(&sandbox, "", &command), "No space left");
    }
}

#[test]
fn the_trace_leaves_its_reserve_free() {
    for (command, megabytes) in
        [("./chatter 300", 12), ("./chatter 20 large", 12), ("--min-free 17MiB ./chatter 300", 17)]
    {
        let sandbox = chatter();
        let recorded =
            record_on_a_small_disk(&sandbox, "mount -t tmpfs -o size=24m larger disk", command);
        stopped_early(&sandbox, recorded, "--min-free");
        let free: u64 = sandbox.shell("tail -1 free").stdout.trim().parse().unwrap();
        assert!(free >= megabytes << 10, "{command} left {free} KiB");
    }
}

#[test]
fn the_trace_stops_growing_when_others_take_the_reserve() {
    let sandbox = chatter();
    let command = "sh -c 'head -c 20M /dev/zero >disk/filler && ./chatter 100 && exit 1; \
        head -c 5M /dev/zero >disk/result'";
    record_on_a_small_disk(&sandbox, "mount -t tmpfs -o size=32m larger disk", command)
        .succeeds()
        .complains_of(&["--min-free"]);
    replay(&sandbox, "trace").succeeds().complains_of(&["ends here", "--min-free"]);
}

#[test]
fn a_reserve_that_is_gone_from_the_start_leaves_an_empty_trace() {
    let sandbox = chatter();
    let recorded = record_on_a_small_disk(&sandbox, ":", "--min-free 1T ./chatter 3");
    assert!(recorded.exits_with(3).complains_of(&["--min-free"]).stdout.contains("done"));
    replay(&sandbox, "trace").succeeds().complains_of(&["ends here", "--min-free"]);
}

#[test]
fn a_disk_that_is_full_from_the_start_keeps_no_program_from_running() {
    let sandbox = chatter();
    let fill = "cat /dev/zero >disk/filler 2>/dev/null";
    let recorded = record_on_a_small_disk(&sandbox, fill, "./chatter 3").exits_with(3);
    assert!(recorded.stderr.lines().count() == 1 && recorded.stdout.contains("done"), "{recorded}");
    replay(&sandbox, "trace").exits_with(65);
    sandbox.shell("backspin rm trace; test ! -e trace");
}

#[test]
fn something_unrecordable_ends_only_the_trace() {
    for options in PATHS {
        let sandbox = chatter();
        sandbox.add_guest("i386", &["-m32", "-static", "-nostdlib"]);
        let options = [&["-o", "trace"], options].concat();
        stopped_early(&sandbox, sandbox.record(&options, &["./chatter", "8", "i386"]), "32-bit");
    }
}

#[test]
fn a_failure_of_the_recorder_ends_only_the_trace() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("too_much", &[]);
    for (case, why) in [
        ("many_processes", "ulimit -Hn"),
        ("unreadable_file", "Permission denied"),
        ("unreadable_program", "Permission denied"),
        ("trap_flag", "trap flag"),
    ] {
        let native = sandbox.shell(&format!("./too_much {case}"));
        for options in PATHS.map(|options| options.join(" ")) {
            let script = format!("ulimit -n 64; backspin record {options} ./too_much {case}");
            let recorded = sandbox.shell(&script).complains_of(&["warning", why]);
            assert_eq!((&recorded.stdout, recorded.stderr.lines().count()), (&native.stdout, 1));
            assert_eq!(sandbox.replay().succeeds().complains_of(&["ends here"]).stdout, "begun\n");
        }
    }
}

#[test]
fn a_limit_that_makes_no_sense_is_refused() {
    for size in ["", "5", "1,5G", "7X", "99999999999T"] {
        let recorded = Sandbox::new().record(&["--max-size", size], &["true"]);
        recorded.exits_with(125).complains_of(&["at least 1M"]);
    }
}
