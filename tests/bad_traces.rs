//! Traces that are damaged, and traces that are intact but tell of another run.

use std::fs;

use trace_format::framing::Preamble;
use trace_format::{Bytes, Event};

use crate::harness::{Finished, PATHS, Run, Sandbox, forge};

const INPUT: &[u8] = b"the original input\n";

/// A sandbox with a recording of `tr` in `trace`.
fn recording(options: &[&str]) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("input", INPUT);
    sandbox.shell(&format!("backspin record {} -o trace tr a-z A-Z < input", options.join(" ")));
    sandbox
}

/// Replays a copy of the trace whose events file has been edited.
fn replay_edited(sandbox: &Sandbox, edit: impl FnOnce(&mut Vec<u8>)) -> Finished {
    sandbox.shell("rm -rf edited; cp -r trace edited; rm edited/events");
    let mut events = fs::read(sandbox.path("trace/events")).unwrap();
    edit(&mut events);
    sandbox.write("edited/events", events);
    sandbox.backspin(&["replay", "-a", "edited"]).run()
}

#[track_caller]
fn assert_diverges(sandbox: &Sandbox, change: impl FnMut(&mut Event)) {
    let replay = replay_edited(sandbox, |file| forge::events(file, change));
    replay.exits_with(70).complains_of(&["event", "thread", "expected", "found"]);
}

#[test]
fn forging_alone_changes_nothing() {
    let replay = replay_edited(&recording(&[]), |file| forge::events(file, |_| {}));
    assert_eq!(replay.succeeds().stdout.as_bytes(), INPUT.to_ascii_uppercase());
}

#[test]
fn an_altered_result_diverges() {
    for options in PATHS {
        assert_diverges(&recording(options), |event| {
            if *event == Event::Return(INPUT.len() as i64) {
                *event = Event::Return(3);
            }
        });
    }
}

#[test]
fn altered_input_diverges() {
    for options in PATHS {
        assert_diverges(&recording(options), |event| match event {
            Event::Write { bytes, .. } if bytes.0 == INPUT => {
                *bytes = Bytes(b"the modified input\n")
            }
            _ => {}
        });
    }
}

#[test]
fn an_altered_call_diverges() {
    for options in PATHS {
        assert_diverges(&recording(options), |event| match event {
            Event::Enter(call) if call.number == syscalls::Sysno::close as u32 => call.args[0] += 1,
            _ => {}
        });
    }
}

#[test]
fn a_flipped_bit_is_damage() {
    let sandbox = recording(&[]);
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..10 {
        let flip = |file: &mut Vec<u8>| {
            let offset = random.usize(size_of::<Preamble>()..file.len());
            file[offset] ^= 1 << random.u8(..8);
        };
        replay_edited(&sandbox, flip).exits_with(65).complains_of(&["damaged"]);
    }
}

#[test]
fn a_trace_cut_short_says_so() {
    let sandbox = recording(&[]);
    for percent in [1, 50, 99] {
        let replay = replay_edited(&sandbox, |file| file.truncate(file.len() * percent / 100));
        replay.exits_with(65).complains_of(&["cut short"]);
    }
}

#[test]
fn a_later_version_is_refused() {
    let replay = replay_edited(&recording(&[]), |file| {
        file[std::mem::offset_of!(Preamble, version)] += 1;
    });
    replay.exits_with(65).complains_of(&["version"]);
}

#[test]
fn a_damaged_or_missing_copy_of_a_file_is_damage() {
    let overwrite = "chmod u+w $f; printf damage | dd of=$f bs=1 seek=100 conv=notrunc";
    for damage in [overwrite, "rm -f $f"] {
        let sandbox = recording(&[]);
        sandbox.shell(&format!("for f in trace/object-*; do {damage}; done"));
        sandbox
            .backspin(&["replay", "-a", "trace"])
            .run()
            .exits_with(65)
            .complains_of(&["damaged"]);
    }
}

#[test]
fn a_shortage_of_descriptors_is_not_blamed_on_the_trace() {
    let sandbox = Sandbox::new();
    sandbox.record(&[], &["sh", "-c", "/bin/true; /bin/true"]).succeeds();
    for limit in 3..24 {
        let script = format!("ulimit -n {limit}; exec backspin replay -a");
        let replayed = sandbox.command("sh").args(["-c", &script]).run();
        assert!([0, 1].contains(&replayed.status), "{replayed}");
    }
}
