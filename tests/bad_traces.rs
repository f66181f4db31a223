//! Traces that are damaged, and traces that are intact but tell of another run.

use std::fs;

use trace_format::framing::{ChunkFrame, MAX_CHUNK, Preamble};
use trace_format::{Bytes, Event};
use twox_hash::XxHash3_64;
use zerocopy::{FromBytes, IntoBytes};

use crate::harness::{Finished, PATHS, Run, Sandbox};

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

/// Changes events and seals the file again, so that only running the program can tell.
fn forge(file: &mut Vec<u8>, mut change: impl FnMut(&mut Event)) {
    let chunks = file.split_off(size_of::<Preamble>());
    let mut rest = &chunks[..];
    while let Ok((frame, after)) = ChunkFrame::read_from_prefix(rest) {
        let is_header = rest.len() == chunks.len();
        let compressed;
        (compressed, rest) = after.split_at(frame.compressed_length.get() as usize);
        let mut contents = zstd::bulk::decompress(compressed, MAX_CHUNK).unwrap();
        if !is_header {
            contents = change_events(&contents, &mut change);
        }
        let compressed = zstd::bulk::compress(&contents, 1).unwrap();
        let (stored, length) = (compressed.len() as u32, contents.len() as u32);
        let checksum = XxHash3_64::oneshot(&compressed);
        file.extend(ChunkFrame::new(file.len() as u64, stored, length, checksum).as_bytes());
        file.extend(compressed);
    }
}

fn change_events(mut encoded: &[u8], change: &mut impl FnMut(&mut Event)) -> Vec<u8> {
    let mut changed = Vec::new();
    while !encoded.is_empty() {
        let mut event;
        (event, encoded) = postcard::take_from_bytes(encoded).unwrap();
        change(&mut event);
        postcard::to_io(&event, &mut changed).unwrap();
    }
    changed
}

#[track_caller]
fn assert_diverges(sandbox: &Sandbox, change: impl FnMut(&mut Event)) {
    let replay = replay_edited(sandbox, |file| forge(file, change));
    replay.exits_with(70).complains_of(&["event", "thread", "expected", "found"]);
}

#[test]
fn forging_alone_changes_nothing() {
    let replay = replay_edited(&recording(&[]), |file| forge(file, |_| {}));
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
