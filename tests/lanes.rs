//! `replay -a` plays independent programs on several cores, and nobody can tell.

use std::fs;

use trace_format::{Bytes, Event};

use crate::harness::{Run, Sandbox, forge};

/// Two rows of programs that run side by side, each of which computes and then prints.
const RACE: &str = r#"
    row() {
        for n in 1 2 3 4 5 6; do
            echo "input $1$n" | awk '{ for (i = 0; i < 300000; i++) x += i; print $2, x }'
        done
    }
    row a & row b; wait; echo done"#;

#[test]
fn output_keeps_its_order() {
    let sandbox = Sandbox::new();
    let recorded = sandbox.record(&[], &["sh", "-ec", RACE]).succeeds();
    assert_eq!(recorded.stdout.lines().count(), 13, "{recorded}");
    sandbox.replay().succeeds().prints_the_same_as(&recorded);
}

#[test]
fn nothing_is_printed_after_a_divergence_in_any_program() {
    let sandbox = Sandbox::new();
    let recorded = sandbox.record(&["-o", "trace"], &["sh", "-ec", RACE]).succeeds();
    let original = fs::read(sandbox.path("trace/events")).unwrap();
    for victim in ["a3", "b3", "a5", "b5"] {
        let (input, mut events) = (format!("input {victim}\n"), original.clone());
        forge::events(&mut events, |event| match event {
            Event::Write { bytes, .. } if bytes.0 == input.as_bytes() => {
                *bytes = Bytes(b"input zz\n")
            }
            _ => {}
        });
        sandbox.write("trace/events", events);
        let replay = sandbox.backspin(&["replay", "-a", "trace"]).run().exits_with(70);
        let on_one_core = sandbox.shell(
            "core=$(awk '/Cpus_allowed_list/ { print $2 + 0 }' /proc/self/status)
             taskset -c $core backspin replay -a trace || test $? = 70",
        );
        let before = &recorded.stdout[..recorded.stdout.find(victim).unwrap()];
        assert!(before.starts_with(&replay.stdout) && !replay.stdout.is_empty(), "{replay}");
        replay.prints_the_same_as(&on_one_core);
    }
}

#[test]
fn programs_that_share_memory_stay_together() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("shared_counter", &[]);
    let script = "truncate -s 4096 counter
        for n in 1 2 3 4 5 6; do ./shared_counter counter & ./shared_counter counter; wait; done";
    let recorded = sandbox.record(&[], &["sh", "-ec", script]).succeeds();
    assert!(recorded.stdout.contains("12\n"), "{recorded}");
    sandbox.replay().succeeds().prints_the_same_as(&recorded);
}
