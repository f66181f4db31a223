//! `backspin grep`.

use serde_json::Value;

use crate::deployment::edit;
use crate::harness::{Finished, PATHS, Run, Sandbox};

fn grep(sandbox: &Sandbox, arguments: &[&str]) -> Finished {
    sandbox.backspin(&["grep"]).args(arguments).run()
}

fn writers(options: &[&str]) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.add_guest("writers", &["-O0"]);
    sandbox.record(options, &["./writers"]).succeeds();
    sandbox
}

/// Each match's destination and line, with the number of a pipe left out.
fn matches(found: &Finished) -> Vec<String> {
    let of_line = |line: &str| {
        let [_, _, _, destination, text] = line.split('\t').collect::<Vec<_>>()[..] else {
            panic!("{found}")
        };
        format!("{}|{text}", destination.split('#').next().unwrap())
    };
    found.stdout.lines().map(of_line).collect()
}

#[test]
fn every_way_to_write_or_read_a_line_is_searched() {
    for options in PATHS {
        let sandbox = writers(options);
        let written = [
            r"stderr|mark: between\ta\x1b[2J\xff",
            "a log|mark: in three writes",
            "a log|mark: gathered",
            "large|mark: large",
            "socket box|mark: datagram",
            "socket box|mark: one",
            "socket box|mark: two",
            "pipe|mark: never ended",
        ];
        assert_eq!(matches(&grep(&sandbox, &["^mark"]).succeeds()), written);
        let read = ["socket box|mark: datagram", "pipe|mark: never ended"];
        assert_eq!(matches(&grep(&sandbox, &["--input", "^mark"]).succeeds()), read);
    }
}

#[test]
fn the_event_of_a_match_has_the_write_on_its_stack() {
    let sandbox = writers(&[]);
    let found: Value =
        serde_json::from_str(&grep(&sandbox, &["--json", "never"]).succeeds().stdout).unwrap();
    assert!(found["line"] == "mark: never ended" && found["pid"] == found["tid"], "{found}");
    let text = grep(&sandbox, &["never"]).stdout;
    assert!(text.starts_with(&format!(
        "{}\t{}\t{}\t",
        found["event"],
        found["time"].as_str().unwrap(),
        found["pid"]
    )));
    let gdb =
        sandbox.shell(&format!("backspin replay -g {} -- -batch -ex backtrace", found["event"]));
    assert!(gdb.stdout.contains("write") && gdb.stdout.contains("from_the_child"), "{gdb}");
}

#[test]
fn options_and_statuses_are_those_of_grep() {
    let sandbox = Sandbox::new();
    sandbox.record(&["-o", "trace"], &["printf", "Größe (1.5)\\nGrosse 105\\n"]).succeeds();
    let count = |arguments: &[&str]| {
        grep(&sandbox, &[arguments, &["trace"]].concat()).succeeds().stdout.lines().count()
    };
    let counts =
        [&["1.5"][..], &["-F", "1.5"], &["-i", "GRÖ"], &["-Fi", "GROSSE\n("], &["-E", "e$|5$"]]
            .map(count);
    assert_eq!(counts, [2, 1, 1, 2, 1]);
    assert_eq!(grep(&sandbox, &["größe", "trace"]).exits_with(1).stdout, "");
    grep(&sandbox, &["(", "trace"]).exits_with(2).complains_of(&["-F"]);
    grep(&sandbox, &["a", "missing"]).exits_with(2);
    edit(&sandbox, "trace/events", |file| file.truncate(file.len() - 1));
    grep(&sandbox, &["a", "trace"]).exits_with(2).complains_of(&["cut short"]);
}

#[test]
fn programs_that_replay_side_by_side_are_searched_in_full_and_in_order() {
    let sandbox = Sandbox::new();
    let script =
        "for n in 1 2 3 4; do seq 200000 | sed -u \"s/^/$n:/; 3000q\" > out$n & done; wait";
    sandbox.record(&[], &["sh", "-c", script]).succeeds();
    let found = grep(&sandbox, &[r"^\d:\d+0$"]).succeeds();
    let events: Vec<u64> =
        found.stdout.lines().map(|it| it.split('\t').next().unwrap().parse().unwrap()).collect();
    let mut lines = matches(&found);
    lines.sort_by_key(|line| line[..4].to_owned());
    let expected = (1..=4).flat_map(|n| (1..=300).map(move |tens| format!("out{n}|{n}:{tens}0")));
    assert_eq!(lines, expected.collect::<Vec<_>>());
    assert_eq!(events.iter().collect::<std::collections::BTreeSet<_>>().len(), 1200);
    let alone = sandbox
        .shell(r"taskset -c $(taskset -cp $$ | grep -o '[0-9]*$') backspin grep '^\d:\d+0$'");
    assert!(alone.stdout == found.stdout);
}

#[test]
fn bytes_that_only_the_kernel_saw_are_searched_on_stdout_and_otherwise_counted() {
    let sandbox = Sandbox::new();
    sandbox.write("source", "needle\n");
    let copy = "import os; [os.sendfile(to, os.open('source', 0), 0, 99) for to in (1, os.open('copy', 65))]";
    sandbox.record(&[], &["python3", "-Sc", copy]).succeeds();
    let found = grep(&sandbox, &["needle"]).succeeds().complains_of(&["7 bytes were not searched"]);
    assert_eq!(matches(&found), ["stdout|needle"]);
}
