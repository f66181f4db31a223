//! A snapshot holds all of the program, and the program does not notice it.

use trace_format::{Event, Pages, Pairs};

use super::{Service, figure, numbers};
use crate::deployment::{edit, replay};
use crate::harness::{Run, Sandbox, forge};

#[test]
fn a_service_replays_from_every_snapshot_and_reaches_the_next() {
    for options in [&[][..], &["-n"], &["--chaos"]] {
        let service = Service::start(&[options, &["--snapshot-every=20ms", "--stats"]].concat());
        service.await_snapshots(5);
        let (sandbox, recorded) = service.stop();
        let recorded = recorded.succeeds();
        assert!(recorded.statistic("snapshots") >= 4, "{recorded}");
        assert_eq!(replay(&sandbox, "trace").succeeds().stdout, recorded.stdout);

        // The heap's 2 MiB do not compress, and few of their pages change. A slow run takes more snapshots.
        let most = (5 << 20) + recorded.statistic("snapshots") * (128 << 10);
        let pages =
            sandbox.shell("cat trace/pages-* | wc -c").stdout.trim().parse::<u64>().unwrap();
        assert!(figure(&sandbox, "trace", "snapshots") >= 2 && pages < most, "{pages} of {most}");
        sandbox.shell("backspin rm trace; test ! -e trace");
    }
}

#[test]
fn a_large_heap_is_stored_once_and_only_its_written_pages_are_read_again() {
    for method in [None, Some("--dirty-pages=hash")] {
        let sandbox = Sandbox::new();
        sandbox.shell("head -c 262100 /dev/urandom >parts");
        let options: Vec<_> =
            method.into_iter().chain(["--snapshot-every=20ms", "--stats"]).collect();
        let service = Service::start_in(sandbox, "changing_heap", &options);
        service.await_snapshots(if method.is_none() { 10 } else { 3 });
        let (sandbox, recorded) = service.stop();
        let recorded = recorded.succeeds();
        assert_eq!(replay(&sandbox, "trace").succeeds().stdout, recorded.stdout);

        // The heap's 36 MiB do not compress.
        let pages = sandbox.shell("cat trace/pages-* | wc -c").stdout;
        assert!(pages.trim().parse::<u64>().unwrap() < 60 << 20, "{pages}");
        let [twins, snapshots] = ["twins", "snapshots"].map(|name| recorded.statistic(name));
        if method.is_some() {
            assert!(twins >= 2, "{recorded}");
        } else if !sandbox.backspin(&["doctor"]).run().stdout.contains("slower   userfaultfd") {
            assert!(twins + 4 <= snapshots, "{recorded}");
        } else {
            skip_part!("this machine has no record of written pages");
        }
    }
}

#[test]
fn a_short_run_takes_none_and_zero_turns_them_off() {
    let sandbox = Sandbox::new();
    sandbox.record(&["-o", "short"], &["sh", "-c", "kill -SEGV $$"]).exits_with(128 + 11);
    assert_eq!(
        [figure(&sandbox, "short", "snapshots"), figure(&sandbox, "short", "first_event")],
        [0, 1]
    );
    for (interval, takes_any) in [("0", false), ("10ms", true)] {
        sandbox
            .record(&["-o", interval, "--snapshot-every", interval], &["sleep", "0.5"])
            .succeeds();
        assert_eq!(figure(&sandbox, interval, "snapshots") > 0, takes_any);
    }
    let refused = sandbox.record(&["--snapshot-every=0", "--keep-last=1s"], &["true"]);
    assert_ne!(refused.complains_of(&["need snapshots"]).status, 0);
}

#[test]
fn one_that_would_pause_too_long_is_put_off() {
    let sandbox = Sandbox::new();
    // No twin can freeze shared memory.
    let script = "import mmap, time; m = mmap.mmap(-1, 256 << 20); m[::4096] = bytes(65536); time.sleep(1.2)";
    let options = ["--keep-last=300ms", "--stats"];
    let recorded = sandbox.record(&options, &["python3", "-Sc", script]).succeeds();
    recorded.complains_of(&["snapshots put off: ", "hold the program for", "keeps more than"]);
}

#[test]
fn a_replay_that_differs_from_a_snapshot_says_so_and_damage_spares_the_rest() {
    let service = Service::start(&["--snapshot-every=30ms"]);
    service.await_snapshots(4);
    let (sandbox, recorded) = service.stop();
    let number = numbers(&sandbox, "snapshot-").into_iter().nth_back(2).unwrap();
    let forged = |change: &dyn Fn(&mut Event)| {
        sandbox.shell("rm -rf case; cp -r trace case");
        edit(&sandbox, &format!("case/snapshot-{number}"), |file| forge::events(file, change));
        replay(&sandbox, "case").exits_with(70).complains_of(&["the snapshot here"])
    };
    let lose_pages = |of_object: bool| {
        move |event: &mut Event| match event {
            Event::Pages(Pages { object, runs, .. }) if object.is_some() == of_object => {
                *runs = Pairs::default()
            }
            _ => {}
        }
    };
    forged(&lose_pages(false)).complains_of(&["other bytes at"]);
    forged(&lose_pages(true)).complains_of(&["in object"]);
    forged(&|event| {
        if let Event::SetRegisters { registers, .. } = event {
            registers.gs_base = 8;
        }
    })
    .complains_of(&["gs_base"]);

    // The events do without a snapshot, and the snapshots without the first events.
    let last_line = recorded.stdout.lines().last().unwrap();
    for (file, all_replays) in [(format!("snapshot-{number}"), true), ("events".into(), false)] {
        sandbox.shell("rm -rf case; cp -r trace case");
        edit(&sandbox, &format!("case/{file}"), |bytes| bytes[1500] ^= 1);
        let replayed = replay(&sandbox, "case").exits_with(65).complains_of(&["bad checksum"]);
        assert_eq!(replayed.stderr.contains("going on from"), !all_replays, "{replayed}");
        assert!(replayed.stdout == recorded.stdout || !all_replays, "{replayed}");
        assert!(replayed.stdout.contains(last_line), "{replayed}");
        let gdb = sandbox.backspin(&["replay", "-e", "case", "--", "-batch", "-ex", "bt"]).run();
        assert!(gdb.stderr.contains("the program exited with 0"), "{gdb}");
    }
}
