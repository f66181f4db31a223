//! `--keep-last` and `--keep-size`.

use std::time::Duration;
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process};

use super::{Service, figure, numbers, replays_the_end};
use crate::deployment::{info, replay};
use crate::harness::{Run, Sandbox};

#[test]
fn a_window_replays_and_every_command_reads_it() {
    let service = Service::start(&["--keep-last=400ms"]);
    service.await_trimming();
    let (sandbox, recorded) = service.stop();
    let kept = replays_the_end(&sandbox, "trace", &recorded.succeeds());
    let dump = sandbox.backspin(&["dump", "trace"]).run().succeeds().stdout;
    let clock = |line: &str| {
        line[17..29].split(':').fold(0.0, |sum, it| sum * 60.0 + it.parse::<f64>().unwrap())
    };
    let [began, ended] =
        [dump.lines().nth(2), dump.lines().last()].map(|line| clock(line.unwrap()));
    assert!(
        (ended - began).rem_euclid(86400.0) >= 0.399 && dump.contains("in read("),
        "{dump:.2000}"
    );

    let first = figure(&sandbox, "trace", "first_event");
    let mut numbered = dump.lines().filter_map(|line| line[..8].trim().parse::<u64>().ok());
    assert!(first > 100 && numbered.next() == Some(first), "{first}");
    let dropped = format!("the first that is kept is {first}");
    for command in
        [&["dump", "trace", "5"][..], &["replay", "-g", "5"], &["pack", "--from=5", "-o", "p"]]
    {
        let trace = (command[0] != "dump").then_some("trace");
        assert_ne!(sandbox.backspin(command).args(trace).run().complains_of(&[&dropped]).status, 0);
    }
    let processes = sandbox.backspin(&["ps", "trace"]).run().succeeds().stdout;
    let rows: Vec<Vec<_>> = processes.lines().map(|line| line.split('\t').collect()).collect();
    assert!(rows[1][1..] == ["--", "0", "./rounds"] && rows[2][1] == rows[1][0], "{processes}");
    let line = kept.lines().last().unwrap();
    let found = sandbox.backspin(&["grep", "-F", line, "trace"]).run().succeeds().stdout;
    assert!(found.contains(line), "{found}");
    sandbox.shell("backspin timeline -o timeline.json trace; grep -q in-handler timeline.json");
}

#[test]
fn the_size_bounds_the_disk_and_takes_old_files_along() {
    let sandbox = Sandbox::new();
    // Each round maps a new file of 200 kB, and reads 400 kB that do not compress. Copies have holes.
    let script = "
import mmap, os, time
def size(entry):
    try: return min(entry.stat().st_size, 512 * entry.stat().st_blocks)
    except FileNotFoundError: return 0
for round in range(100):
    with open('file', 'wb+') as file:
        file.write(os.urandom(200000)); file.flush()
        mmap.mmap(file.fileno(), 0).close()
    os.unlink('file'); os.urandom(200000); time.sleep(.02)
    print(round, sum(map(size, os.scandir('trace'))), flush=True)";
    let recorded = sandbox.record(&["-o", "trace", "--keep-size=40M"], &["python3", "-Sc", script]);
    let recorded = recorded.succeeds();
    assert!(recorded.stderr.is_empty(), "{recorded}");
    replays_the_end(&sandbox, "trace", &recorded);
    let sizes =
        recorded.stdout.lines().map(|line| line.split_once(' ').unwrap().1.parse::<u64>().unwrap());
    assert!(sizes.max().unwrap() <= 40 << 20, "{recorded}");
}

#[test]
fn a_size_that_holds_no_snapshot_ends_the_trace() {
    let service = Service::start(&["--keep-size=4M", "--snapshot-every=20ms"]);
    service.running.wait_for("does not fit in --keep-size");
    let (sandbox, recorded) = service.stop();
    let replayed = replay(&sandbox, "trace").succeeds().complains_of(&["ends here", "--keep-size"]);
    assert!(recorded.succeeds().stdout.starts_with(&replayed.stdout));
    assert!(figure(&sandbox, "trace", "bytes") <= 4 << 20);
}

/// The window is so short that files are being dropped much of the time.
fn kill_the_tracer(seed: u64) {
    let service = Service::start(&["--keep-last=20ms"]);
    service.await_trimming();
    let status = fs::read_to_string(format!("/proc/{}/status", service.running.pid().as_raw_pid()));
    let tracer = |line: &str| line.strip_prefix("TracerPid:\t")?.parse().ok();
    let tracer = status.unwrap().lines().find_map(tracer).and_then(Pid::from_raw).unwrap();
    thread::sleep(Duration::from_micros(fastrand::Rng::with_seed(seed).u64(..30_000)));
    kill_process(tracer, Signal::KILL).unwrap();
    let (sandbox, recorded) = service.stop();
    let replayed = replay(&sandbox, "trace").exits_with(65).complains_of(&["cut short"]);
    assert!(recorded.stdout.contains(&replayed.stdout), "seed {seed}: {replayed}");
    let damage = info(&sandbox, "trace")["damage"].to_string();
    assert!(
        damage.contains("the recorder was killed") && replayed.stderr.lines().count() == 1,
        "{replayed}"
    );
    assert!(
        figure(&sandbox, "trace", "first_event") > 1 && !numbers(&sandbox, "snapshot-").is_empty()
    );
}

fn fill_the_disk(seed: u64) {
    let sandbox = Sandbox::new();
    sandbox.add_guest("rounds", &[]);
    let delay = fastrand::Rng::with_seed(seed).u32(..50);
    // The filler takes whatever the recorder frees, until that has given up.
    let script = format!(
        "mkdir disk; mount -t tmpfs -o size=24m small disk
         (until test $(ls disk/trace | grep -c '^pages-[1-9][0-9]') -gt 0; do sleep .02; done; sleep .0{delay:02}
          until grep -q stopped errors; do cat /dev/zero >>disk/filler; done; touch stop) 2>/dev/null &
         backspin record -w --min-free 0 --keep-last 20ms -o disk/trace ./rounds 2>errors && cp -r disk/trace ."
    );
    let recorded = sandbox.command("unshare").args(["-Urm", "sh", "-c", &script]).run().succeeds();
    let replayed =
        replay(&sandbox, "trace").succeeds().complains_of(&["ends here", "No space left"]);
    assert!(recorded.stdout.contains(&replayed.stdout), "seed {seed}: {replayed}");
    assert!(figure(&sandbox, "trace", "first_event") > 1);
}

#[test]
fn a_killed_tracer_and_a_full_disk_leave_the_window() {
    (0..2).for_each(kill_the_tracer);
    fill_the_disk(0);
}

#[test]
#[ignore = "it takes a minute or two"]
fn a_killed_tracer_and_a_full_disk_leave_the_window_at_many_moments() {
    (2..60).for_each(kill_the_tracer);
    (1..20).for_each(fill_the_disk);
}
