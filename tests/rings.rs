//! Asynchronous I/O: `io_uring` and native AIO.

use syscalls::Sysno;

use crate::deployment::{confined, refusal, replay};
use crate::gdb::debug;
use crate::harness::{PATHS, Run, Sandbox, Scenario};

const LIBURING: &[&str] = &["-luring"];

/// A sandbox with both guests, or `None` if the kernel refuses them their rings.
fn with_guests() -> Option<Sandbox> {
    let sandbox = Sandbox::new();
    sandbox.add_guest("uring", LIBURING);
    sandbox.add_guest("aio", &[]);
    let limit = std::fs::read_to_string("/proc/sys/fs/aio-max-nr");
    (sandbox.shell("./uring").stdout == "done\n" && limit.is_ok()).then_some(sandbox)
}

macro_rules! sandbox {
    () => {
        match with_guests() {
            Some(sandbox) => sandbox,
            None => skip!("this machine lacks io_uring or native AIO"),
        }
    };
}

#[track_caller]
fn matches_native(parts: &[&str]) {
    drop(sandbox!());
    let guest = Scenario::guest_built_by("cc", "uring", LIBURING);
    let scenario = parts.iter().fold(guest, |scenario, part| scenario.argument(part));
    scenario.matches_native();
}

#[test]
fn transfers_of_each_kind() {
    matches_native(&["transfers", "registered", "sockets"]);
}

#[test]
fn links_and_cancellation() {
    matches_native(&["links"]);
}

#[test]
fn each_way_to_wait_and_to_be_woken() {
    matches_native(&["waits", "setups", "signals"]);
}

#[test]
fn threads_and_processes_share_a_ring() {
    matches_native(&["threads", "processes"]);
}

#[test]
fn writes_to_mapped_files_and_to_stdout() {
    matches_native(&["files"]);
}

#[test]
fn native_aio() {
    drop(sandbox!());
    Scenario::guest("aio").matches_native();
}

#[test]
fn plain_requests_of_native_aio_make_no_stop_and_can_be_interrupted() {
    let sandbox = sandbox!();
    sandbox.add_guest("aio_busy", &[]);
    let recorded = sandbox.record(&["--stats"], &["./aio_busy", "10000"]).succeeds();
    assert!(recorded.statistic("ptrace stops") < 600, "{recorded}");
    sandbox.replay().succeeds();
    for options in [["--snapshot-every", "5ms"], ["--duration", "60ms"]] {
        let recorded = sandbox.record(&options, &["./aio_busy", "10000", "ticking"]).succeeds();
        assert_eq!(recorded.stdout, "done\n");
        sandbox.replay().succeeds();
    }
}

#[test]
fn plain_transfers_make_no_stop_and_leave_memory_as_the_trace_has_it() {
    let sandbox = sandbox!();
    let recorded = sandbox.record(&["--stats"], &["./uring", "transfers"]).succeeds();
    assert!(recorded.statistic("ptrace stops") < 600, "{recorded}");
    for command in [&["./uring", "registered", "links", "sockets", "files"][..], &["./aio"]] {
        let options = if command[0] == "./aio" { "--chaos" } else { "--checksum" };
        let recorded = sandbox.record(&[options], command).succeeds();
        assert!(recorded.stderr.is_empty(), "{recorded}");
        sandbox.replay().succeeds().prints_the_same_as(&recorded);
    }
}

#[test]
fn an_unsupported_opcode_is_missing_from_the_probe_and_fails_with_one_warning() {
    let sandbox = sandbox!();
    let recorded = sandbox.record(&[], &["./uring", "refusals"]).succeeds();
    assert_eq!(recorded.stdout, "probe: 1 0\n-22\n-22\ndone\n");
    assert_eq!(recorded.stderr.matches("opcode 25").count(), 1, "{recorded}");
    assert_eq!(sandbox.replay().succeeds().stdout, recorded.stdout);
}

#[test]
fn hiding_is_by_interface_and_the_hosts_refusal_gets_through() {
    let sandbox = sandbox!();
    let both = ["sh", "-c", "./uring; ./aio | tail -n 1"];
    for (list, expected) in [
        ("io_uring", "no io_uring: ENOSYS\ndone\n"),
        ("aio", "done\nno aio: ENOSYS\n"),
        ("AIO,io-uring", "no io_uring: ENOSYS\nno aio: ENOSYS\n"),
    ] {
        let recorded = sandbox.record(&["--hide", list], &both).succeeds();
        assert_eq!((&*recorded.stdout, &*recorded.stderr), (expected, ""));
    }
    sandbox.record(&["--hide", "rseq"], &both).complains_of(&["io_uring, aio"]);

    sandbox.add_guest("confine", &[]);
    let refusals = [Sysno::io_uring_setup, Sysno::io_setup].map(|call| refusal(call, 1));
    let record = [&["bin/backspin", "record", "-o", "trace"][..], &both].concat();
    let recorded = confined(&sandbox, &refusals, &record).run().succeeds();
    assert_eq!(recorded.stdout, "no io_uring: EPERM\nno aio: EPERM\n");
    replay(&sandbox, "trace").succeeds().prints_the_same_as(&recorded);
}

#[test]
fn rings_go_on_working_once_the_trace_has_ended() {
    let sandbox = sandbox!();
    let parts = "outliving transfers registered links sockets waits signals threads processes";
    for command in [&format!("./uring {parts}"), "./aio outliving"] {
        let (native, words) = (sandbox.shell(command), command.split(' ').collect::<Vec<_>>());
        for options in PATHS {
            let recorded = sandbox.record(options, &words).succeeds();
            assert_eq!(recorded.stdout, native.stdout);
            recorded.complains_of(&["modify_ldt", "runs on"]);
            sandbox.replay().succeeds();
        }
    }
}

#[cfg(debug_assertions)]
fn outlives_failures(tries: usize) {
    let sandbox = sandbox!();
    let mut rng = fastrand::Rng::with_seed(tries as u64);
    for command in ["./uring registered links sockets files threads", "./aio"] {
        let (native, words) = (sandbox.shell(command), command.split(' ').collect::<Vec<_>>());
        let count = |words| sandbox.record(&["--stats"], words).statistic("fallible operations");
        let operations = count(&["./uring"]) - 150..count(&words);
        for turn in 0..tries {
            let fault = format!("{}:{}", ["fail", "panic"][turn % 2], rng.u64(operations.clone()));
            let mut record = sandbox.backspin(&["record"]);
            let recorded = record.args(&words).env("BACKSPIN_FAULT", &fault).run();
            assert!(
                recorded.status == 0 && recorded.stdout == native.stdout,
                "{fault}: {recorded}"
            );
            let replayed = sandbox.replay();
            let is_start = replayed.status == 0 && native.stdout.starts_with(&replayed.stdout);
            assert!(is_start, "{fault}: {replayed}");
        }
    }
}

#[cfg(debug_assertions)]
#[test]
fn rings_outlive_a_failure_of_the_recorder() {
    outlives_failures(4);
}

/// The failures fall while the three threads are being started.
#[cfg(debug_assertions)]
#[test]
fn a_thread_that_is_born_as_the_recorder_fails_has_its_rings() {
    let sandbox = sandbox!();
    let count = |words| sandbox.record(&["--stats"], words).statistic("fallible operations");
    let first = count(&["./uring"]);
    for operation in (first - 60..first + 120).step_by(4) {
        let mut record = sandbox.backspin(&["record", "./uring", "threads"]);
        let recorded = record.env("BACKSPIN_FAULT", format!("fail:{operation}")).run();
        assert!(
            recorded.status == 0 && recorded.stdout.ends_with("done\n"),
            "{operation}: {recorded}"
        );
    }
}

#[cfg(debug_assertions)]
#[test]
#[ignore = "it takes minutes"]
fn rings_outlive_many_failures() {
    outlives_failures(150);
}

#[test]
fn snapshots_are_taken_with_requests_in_flight() {
    let sandbox = sandbox!();
    for options in PATHS {
        let options = [options, &["--snapshot-every=10ms", "--stats"]].concat();
        let recorded =
            sandbox.record(&options, &["./uring", "files", "signals", "busy"]).succeeds();
        assert!(recorded.statistic("snapshots") >= 1, "{recorded}");
        assert_eq!(sandbox.replay().succeeds().stdout, recorded.stdout);
    }
}

#[test]
fn grep_finds_what_went_through_a_ring() {
    let sandbox = sandbox!();
    let script = "./uring transfers registered files; ./aio";
    sandbox.record(&[], &["sh", "-ec", script]).succeeds();
    let found = sandbox.shell("backspin grep ^mark: | cut -f 4- | grep -v '|'").stdout;
    let expected = "data\tmark: through a ring\ndirect\tmark: direct\n\
                    stdout\tmark: by descriptor\nstdout\tmark: by descriptor\ndata\tmark: native\n";
    assert_eq!(found, expected);
    let read =
        sandbox.shell("backspin grep --input '^mark: (thr|nat)' | cut -f 4- | sort -u").stdout;
    assert_eq!(read, "data\tmark: native\ndata\tmark: through a ring\n");
}

#[test]
fn a_watchpoint_and_explain_find_the_completion() {
    let sandbox = sandbox!();
    sandbox.record(&[], &["./uring", "crash"]).exits_with(128 + 11);
    let steps: &[&[&str]] = &[
        &["continue", "SIGSEGV"],
        &["watch -l pointer"],
        &["reverse-continue", "Old value", "0x1234", "New value", "0x0"],
        &["backtrace", "reap", "crash"],
        &["continue", "New value", "0x1234"],
    ];
    debug(&sandbox, steps);
    let report = sandbox.backspin(&["explain", "--json"]).run().succeeds().stdout;
    let value: serde_json::Value = serde_json::from_str(&report).unwrap();
    let input = &value["origin"].as_array().and_then(|it| it.last()).unwrap()["input"];
    assert!(input["syscall"] == "pread64" && input["source"] == "pointer.bin", "{report}");
}
