//! The program goes on as if nothing had happened, and each trace replays.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use rustix::process::{Signal, kill_process};

use super::{Target, check_outputs, sandbox};
use crate::harness::Run;

#[test]
fn racing_threads_replay_from_each_attach() {
    let sandbox = sandbox();
    let target = Target::start(&sandbox, "race");
    let replays = [&[][..], &["-n"], &["--checksum"]].map(|options| {
        target.record(&[&["--duration", "150ms"], options].concat());
        sandbox.replay().succeeds()
    });
    check_outputs(&replays, &target.finish());
}

#[test]
fn calls_in_progress_end_as_they_would_have() {
    let sandbox = sandbox();
    let target = Target::start(&sandbox, "waits");
    target.command("doctor", &[]).run().succeeds();
    target.record(&["-o", "first", "--duration", "100ms"]);
    target.record(&["-o", "second", "--duration", "500ms"]);
    let finished = target.finish();
    // Each began 800 ms before the first attach, and would end at least that late had it begun again.
    let times = finished
        .stdout
        .lines()
        .filter_map(|it| it.split_once(" took ")?.1.strip_suffix(" ms")?.parse().ok());
    let times: Vec<u32> = times.collect();
    let longest = if fs::exists("/proc/self/sched").unwrap() { 3790 } else { u32::MAX };
    assert!(times.len() == 8 && times.iter().all(|it| (3000..longest).contains(it)), "{finished}");
    sandbox.shell("backspin replay -a first; backspin replay -a second");
}

/// All that is to be the same after a detach. The page that an attach leaves is the only code with no name.
fn state_of(target: &Target) -> (String, Vec<u8>) {
    let memory = File::open(format!("/proc/{}/mem", target.pid)).unwrap();
    let (mut text, mut code) = (target.read("limits"), Vec::new());
    for line in target.read("maps").lines() {
        let fields: Vec<_> = line.split_whitespace().collect();
        let (start, end) = fields[0].split_once('-').unwrap();
        let [start, end] = [start, end].map(|it| u64::from_str_radix(it, 16).unwrap());
        if fields[1] == "r-xp" && fields.len() > 5 {
            let mut bytes = vec![0; (end - start) as usize];
            memory.read_exact_at(&mut bytes, start).unwrap();
            code.extend(bytes);
        } else if fields[1] != "r-xp" {
            text += &format!("{} {}\n", fields[0], fields[1]);
        }
    }
    let names =
        ["TracerPid", "SigBlk", "SigIgn", "SigCgt", "Seccomp", "NoNewPrivs", "Cpus_allowed:"];
    for task in fs::read_dir(format!("/proc/{}/task", target.pid)).unwrap() {
        let status = fs::read_to_string(task.unwrap().path().join("status")).unwrap();
        text.extend(
            status.split_inclusive('\n').filter(|line| names.iter().any(|it| line.starts_with(it))),
        );
    }
    text += &fs::read_dir(format!("/proc/{}/fd", target.pid)).unwrap().count().to_string();
    (text, code)
}

#[test]
fn a_detach_leaves_the_process_as_it_was() {
    let sandbox = sandbox();
    let target = Target::start(&sandbox, "thread");
    if File::open(format!("/proc/{}/mem", target.pid)).is_err() {
        skip!("the tests may not read the memory of their own children");
    }
    target.wait_until(|| target.status("SigBlk") == format!("{:016x}", 1 << 30));
    std::thread::sleep(std::time::Duration::from_millis(50));
    let (before, mut sizes) = (state_of(&target), Vec::new());
    for _ in 0..3 {
        target.record(&["--duration", "30ms"]);
        let after = state_of(&target);
        assert_eq!(after.0, before.0);
        assert!(after.1 == before.1, "its code has changed");
        sizes.push(target.status("VmSize"));
    }
    assert!(sizes.iter().all(|size| *size == sizes[0]), "it has grown: {sizes:?}");
    target.finish();
}

#[test]
fn critical_sections_stay_atomic() {
    let sandbox = sandbox();
    let target = Target::start(&sandbox, "sections");
    let recording = target.start_recording(&["--duration", "300ms"]);
    sandbox.write("go", "");
    recording.finish().succeeds();
    target.finish();
    sandbox.replay().succeeds();
}

#[test]
fn restrictions_that_it_asks_for_meanwhile_stay() {
    let sandbox = sandbox();
    let target = Target::start(&sandbox, "confine");
    let recording = target.start_recording(&[]);
    sandbox.write("go", "");
    target.running.wait_for("confined");
    kill_process(recording.pid(), Signal::TERM).unwrap();
    recording.finish().succeeds();
    target.finish();
    assert_eq!(sandbox.replay().succeeds().stdout, "confined\n");
}

#[test]
fn a_tree_that_shares_memory_is_taken_whole() {
    let sandbox = sandbox();
    let target = Target::start(&sandbox, "family");
    target
        .command("record", &[])
        .run()
        .exits_with(125)
        .complains_of(&["shares writable memory", "--tree"]);
    let recording = target.start_recording(&["--tree"]);
    let finished = target.finish();
    recording.finish().succeeds().complains_of(&["exited with status 0"]);
    let replayed = sandbox.replay().succeeds();
    assert!(
        replayed.stdout.ends_with("done\n") && finished.stdout.ends_with(&replayed.stdout),
        "{replayed}"
    );
}

#[test]
fn a_stopped_process_stays_stopped() {
    let sandbox = sandbox();
    let target = Target::start(&sandbox, "late-call");
    kill_process(target.running.pid(), Signal::STOP).unwrap();
    target.wait_until(|| target.status("State") == "T");
    target.record(&["--duration", "30ms"]);
    target.wait_until(|| target.status("State") == "T");
    sandbox.write("go", "");
    kill_process(target.running.pid(), Signal::CONT).unwrap();
    target.finish();
    sandbox.replay().succeeds();
}

#[test]
fn a_process_whose_leader_has_exited_is_recorded() {
    let sandbox = sandbox();
    let target = Target::start(&sandbox, "leaderless");
    target.wait_until(|| target.status("State") == "Z");
    target.record(&["--duration", "50ms"]);
    target.finish();
    sandbox.replay().succeeds();
}

#[test]
fn deleted_and_replaced_files_are_no_obstacle() {
    let sandbox = sandbox();
    sandbox.shell("mkdir lib; cp $(ldd running | awk '/lib[cm].so/ { print $3 }') lib");
    let target = Target::of(
        &sandbox,
        sandbox.command("./running").arg("race").env("LD_LIBRARY_PATH", sandbox.path("lib")),
    );
    sandbox.shell("rm running lib/libm.so.6; echo other > new; cp lib/libc.so.6 old; rm lib/libc.so.6; cp old lib/libc.so.6; mv new running");
    target.record(&["--duration", "150ms"]);
    check_outputs(&[sandbox.replay().succeeds()], &target.finish());
}

#[test]
fn the_store_behind_a_later_crash_can_be_found() {
    let sandbox = sandbox();
    let target = Target::start(&sandbox, "crash");
    let recording = target.start_recording(&["--keep-last", "1m"]);
    sandbox.write("go", "");
    target.running.finish().dies_of(Signal::SEGV);
    recording.finish().succeeds().complains_of(&["died of SIGSEGV"]);
    let commands = "-ex continue -ex 'watch -l table.pointer' -ex reverse-continue -ex bt";
    let session = sandbox.shell(&format!(
        "backspin pack -o one.pack; backspin replay one.pack -- -batch {commands}"
    ));
    assert!(session.stdout.contains("overflow (index="), "{session}");
}
