//! What replay checks with no option given, and how it reports a difference.

use std::fs;

use trace_format::{Bytes, Event};

use crate::harness::{Finished, PATHS, Run, Sandbox, forge};

const SECRET: &[u8] = b"the-original-input";
const DIVERGED: i32 = 70;

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.add_guest("checked", &[]);
    sandbox.write("input", SECRET);
    sandbox
}

/// Records the guest, checks that the trace replays, and changes what the guest reads in it.
fn record_and_alter(sandbox: &Sandbox, options: &[&str], how: &str) {
    let record = format!("backspin record {} -o trace ./checked {how}", options.join(" "));
    sandbox.shell(&format!("rm -rf trace; {record} <input || test $? = 143"));
    assert!(!replay(sandbox).succeeds().stderr.contains("warning"));
    edit(sandbox, |file| {
        forge::events(file, |event| match event {
            Event::Write { bytes, .. } if bytes.0 == SECRET => {
                *bytes = Bytes(b"the-modified-input")
            }
            _ => {}
        })
    });
}

fn edit(sandbox: &Sandbox, change: impl FnOnce(&mut Vec<u8>)) {
    let mut file = fs::read(sandbox.path("trace/events")).unwrap();
    change(&mut file);
    sandbox.write("trace/events", file);
}

fn replay(sandbox: &Sandbox) -> Finished {
    sandbox.backspin(&["replay", "-a", "trace"]).run()
}

#[test]
fn what_the_kernel_is_given_is_checked() {
    let sandbox = sandbox();
    for options in PATHS {
        for call in ["write", "writev", "sendmmsg", "rename", "connect", "execve"] {
            record_and_alter(&sandbox, options, call);
            let replayed = replay(&sandbox).exits_with(DIVERGED);
            assert_eq!(replayed.stdout, "");
            replayed.complains_of(&[&format!("{call} to be given"), "the-modified-input"]);
        }
    }
}

#[test]
fn memory_is_checked_at_a_fatal_signal_and_at_intervals() {
    let sandbox = sandbox();
    for how in ["crash", "work"] {
        record_and_alter(&sandbox, &[], how);
        replay(&sandbox).exits_with(DIVERGED).complains_of(&["memory differs in 0x"]);
    }
}

#[test]
fn on_another_cpu_only_text_has_to_be_the_same() {
    let sandbox = sandbox();
    for (how, status) in [("crash", 0), ("padded", 0), ("rename", DIVERGED)] {
        record_and_alter(&sandbox, &[], how);
        edit(&sandbox, |file| forge::header(file, |it| it.cpu.vendor = *b"OtherVendor!"));
        let replayed = replay(&sandbox).exits_with(status);
        assert_eq!(replayed.stderr.contains("depend on the CPU; "), status == 0, "{replayed}");
    }
}

#[test]
fn the_report_has_the_last_good_event_the_calls_and_the_warnings() {
    let sandbox = sandbox();
    record_and_alter(&sandbox, &[], "write");
    let listed = sandbox.shell("backspin dump trace | grep ' write(' | head -n 1").stdout;
    let event: u64 = listed.split_whitespace().next().unwrap().parse().unwrap();
    replay(&sandbox).exits_with(DIVERGED).complains_of(&[
        &format!("diverged at event {event} "),
        &format!("last good event is {}", event - 1),
        "in hand_over (",
        "checked.c:",
        "The recorder warned: refused the program's prctl",
    ]);
    let info = sandbox.shell("backspin traceinfo trace").stdout;
    let info: serde_json::Value = serde_json::from_str(&info).unwrap();
    assert!(info["warnings"][0].as_str().unwrap().contains("prctl"), "{info}");
}
