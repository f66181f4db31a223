//! How often the recorder stops the program, and what `--stats` says.

use std::fs;

use crate::harness::{Finished, Run, Sandbox, Scenario};

const FEW_STOPS: u64 = 2000;

/// Records a command that makes at least `calls` syscalls, nearly all of which must be fast.
#[track_caller]
fn assert_fast(sandbox: &Sandbox, command: &[&str], calls: u64) {
    let recorded = sandbox.record(&["--stats"], command).succeeds();
    assert!(recorded.statistic("ptrace stops") < FEW_STOPS, "{recorded}");
    assert!(recorded.statistic("fast syscalls") >= calls - FEW_STOPS, "{recorded}");
    assert_eq!(sandbox.replay().succeeds().stdout, recorded.stdout);
}

fn with_guest(name: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.add_guest(name, &[]);
    sandbox
}

#[test]
fn a_million_pipe_writes_and_reads() {
    assert_fast(&with_guest("pipe_loop"), &["./pipe_loop", "1000000"], 2_000_000);
}

#[test]
fn handoffs_through_pipes() {
    assert_fast(&with_guest("handoffs"), &["./handoffs", "100000", "pipe"], 200_000);
}

#[test]
fn handoffs_through_futexes() {
    assert_fast(&with_guest("handoffs"), &["./handoffs", "100000", "futex"], 50_000);
}

#[test]
fn static_programs_are_fast_too() {
    for compiler in ["cc", "musl-gcc"] {
        let sandbox = Sandbox::new();
        sandbox.add_guest_built_by(compiler, "pipe_loop", &["-static", "-s"]);
        assert_fast(&sandbox, &["./pipe_loop", "10000"], 20_000);
    }
}

#[test]
fn reading_the_time_is_fast() {
    assert_fast(&Sandbox::new(), &["perl", "-e", "$sum += time for 1..10000; print $sum"], 10_000);
}

#[test]
fn the_clock_is_right_and_an_rdtsc_in_any_code_is_recorded() {
    for kind in ["generated", "copied", "moved", "rewritten", "fault"] {
        Scenario::guest("clock").argument("50").argument(kind).replays();
    }
}

#[test]
fn reading_the_clock_makes_no_syscall() {
    let sandbox = with_guest("without_clock");
    if sandbox.command("./without_clock").arg("./without_clock").run().status != 0 {
        skip!("the vDSO cannot read this machine's clock");
    }
    let recorded = sandbox.shell("./without_clock backspin record ./without_clock");
    assert_eq!(sandbox.replay().succeeds().stdout, recorded.stdout);
}

#[test]
fn reading_the_time_stamp_counter_is_fast() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("time_stamps", &["-static"]);
    let recorded = sandbox.record(&["--stats"], &["./time_stamps", "2000"]).succeeds();
    assert!(recorded.statistic("ptrace stops") < 500, "{recorded}");
    assert_eq!(sandbox.replay().succeeds().stdout, recorded.stdout);
}

#[test]
fn snapshots_agree_after_loops_around_rdtsc() {
    let sandbox = with_guest("time_stamps");
    let recorded = sandbox
        .record(&["--snapshot-every=5ms"], &["./time_stamps", "3000", "contended"])
        .succeeds();
    assert_eq!(sandbox.replay().succeeds().stdout, recorded.stdout);
}

/// Replay takes such a loop through `rrpage` too, but not past a breakpoint.
#[test]
fn gdb_stops_in_a_loop_around_rdtsc() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("time_stamps", &["-O0", "-g"]);
    let recorded = sandbox.record(&[], &["./time_stamps", "2000"]).succeeds();
    let session = sandbox.shell(
        "backspin replay -- -batch -ex 'break with_core' -ex continue -ex delete \
           -ex 'break time_stamps.c:24' -ex reverse-continue \
           -ex 'print lap' -ex reverse-continue -ex 'print lap' -ex delete -ex 'watch lap' \
           -ex continue -ex delete -ex continue",
    );
    for expected in ["$1 = 1999", "$2 = 1998", "New value = 1999", "SIGKILL"] {
        assert!(session.stdout.contains(expected), "{session}");
    }
    assert!(session.stdout.contains(recorded.stdout.lines().last().unwrap()), "{session}");
}

/// A thread at a barrier must not need a point each time, and a loop that only seems to wait must not
/// keep its trap.
#[test]
fn threads_that_spin_pass_the_baton_at_a_trap() {
    let sandbox = with_guest("barrier");
    for kind in ["pause", "poll", "heap", "copied", "scan"] {
        let recorded = sandbox.record(&["--stats"], &["./barrier", "400", kind]).succeeds();
        let (points, stops) = ("points named by state", "ptrace stops");
        let is_barrier = matches!(kind, "pause" | "poll" | "heap");
        assert!(!is_barrier || recorded.statistic(points) < 100, "{recorded}");
        assert!(recorded.statistic(stops) < 20_000, "{recorded}");
        assert_eq!(sandbox.replay().succeeds().stdout, recorded.stdout);
    }
}

#[test]
fn a_barrier_that_stays_busy_needs_few_stops() {
    let sandbox = with_guest("barrier");
    for kind in ["pause", "poll"] {
        let recorded = sandbox.record(&["--stats"], &["./barrier", "5000", kind]).succeeds();
        assert!(recorded.statistic("ptrace stops") < 1000, "{recorded}");
        assert_eq!(sandbox.replay().succeeds().stdout, recorded.stdout);
    }
}

/// Signals and snapshots find threads that have passed the baton on from a stub, and the trace ends there.
#[test]
fn threads_at_a_busy_barrier_can_be_interrupted() {
    let sandbox = with_guest("barrier");
    for options in [&["--snapshot-every", "10ms"], &["--duration", "150ms"]] {
        let recorded = sandbox.record(options, &["./barrier", "20000", "ticking"]).succeeds();
        assert_eq!(recorded.stdout, "40000 arrivals\n");
        let replayed = sandbox.replay().succeeds();
        assert!(recorded.stdout.starts_with(&replayed.stdout), "{replayed}");
    }
}

#[test]
fn a_loop_around_rdtsc_gives_way_to_threads_and_signals() {
    Scenario::guest("time_stamps").argument("50").argument("contended").replays();
}

/// How many ticks come depends on the machine's load, and each takes a few stops.
#[test]
fn late_ticks_leave_the_fast_path_open() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("handlers", &["-fexceptions"]);
    for case in ["one_late_tick", "every_tick_late"] {
        let recorded = sandbox.record(&["--stats"], &["./handlers", case]).succeeds();
        assert!(recorded.statistic("fast syscalls") > 150_000, "{recorded}");
        assert_eq!(sandbox.replay().succeeds().stdout, recorded.stdout);
    }
}

#[test]
fn calls_that_the_programs_own_filter_has_allowed_are_fast() {
    let sandbox = with_guest("picky_filter");
    sandbox.command("./picky_filter").run().succeeds();
    assert_fast(&sandbox, &["./picky_filter"], 10_000);
}

#[test]
fn the_slow_path_stops_at_every_call() {
    let sandbox = with_guest("pipe_loop");
    for option in ["-n", "--no-syscall-buffer"] {
        let recorded = sandbox.record(&[option, "--stats"], &["./pipe_loop", "1000"]).succeeds();
        assert_eq!(recorded.statistic("fast syscalls"), 0);
        assert!(recorded.statistic("ptrace stops") >= 2000, "{recorded}");
    }
}

fn stops_by_cause(recorded: &Finished) -> impl Iterator<Item = u64> {
    let causes = recorded.stderr.lines().filter(|line| line.starts_with("  "));
    causes.map(|line| line.rsplit(": ").next().unwrap().parse().unwrap())
}

#[test]
fn the_statistics_add_up() {
    let sandbox = Sandbox::new();
    let recorded = sandbox.record(&["--stats", "-o", "trace"], &["date"]).succeeds();
    assert_eq!(stops_by_cause(&recorded).sum::<u64>(), recorded.statistic("ptrace stops"));
    let on_disk = sandbox.shell("find trace -type f -exec cat {} + | wc -c").stdout;
    let events = fs::metadata(sandbox.path("trace/events")).unwrap().len();
    let plausible = events..=on_disk.trim().parse().unwrap();
    assert!(plausible.contains(&recorded.statistic("trace bytes")), "{plausible:?}: {recorded}");
}

#[test]
fn a_thread_that_makes_its_calls_under_a_lock_starves_no_other() {
    let sandbox = with_guest("lock_hog");
    for options in [&[][..], &["-n"]] {
        assert_eq!(sandbox.record(options, &["./lock_hog"]).succeeds().stdout, "done\n");
        sandbox.replay().succeeds();
    }
}
