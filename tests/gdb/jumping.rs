//! Choosing a process, and going straight to an event or a checkpoint.

use super::connecting::{Client, serve};
use super::{debug, debug_with, recorded};
use crate::harness::{Run, Sandbox};

/// The rows of `backspin ps`.
pub(super) fn processes(sandbox: &Sandbox) -> Vec<Vec<String>> {
    let listing = sandbox.backspin(&["ps"]).run().succeeds().stdout;
    let rows = listing.strip_prefix("PID\tPPID\tEXIT\tCMD\n").unwrap().lines();
    rows.map(|row| row.split('\t').map(Into::into).collect()).collect()
}

/// The process and the event that wrote `text`, as `replay -M` gives them.
fn writer_of(sandbox: &Sandbox, text: &str) -> (String, String) {
    let output = sandbox.backspin(&["replay", "-a", "-M"]).run().succeeds().stdout;
    let (before, _) = output.split_once(&format!("]{text}")).unwrap();
    let (pid, event) = before.rsplit_once("[backspin ").unwrap().1.split_once(' ').unwrap();
    (pid.into(), event.into())
}

/// The event before the last, which is the exit.
pub(super) fn last_write(sandbox: &Sandbox) -> String {
    let refusal = sandbox.backspin(&["replay", "-g", "99999999"]).run().exits_with(1).stderr;
    (refusal.split_whitespace().last().unwrap().parse::<u64>().unwrap() - 1).to_string()
}

/// A shell that runs `stepping` as its child.
fn recorded_under_shell() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.add_guest("stepping", &["-O0"]);
    sandbox.record(&[], &["sh", "-c", "echo before; ./stepping; echo after"]).succeeds();
    sandbox
}

fn hex(text: &str) -> String {
    text.bytes().map(|byte| format!("{byte:02x}")).collect()
}

#[test]
fn an_event_is_debugged_in_its_own_process() {
    let sandbox = recorded_under_shell();
    let (pid, event) = writer_of(&sandbox, "total 55");
    let when = format!("event: {event}");
    debug_with(
        &sandbox,
        &["-g", &event],
        &[
            &["when", &when],
            &["info inferiors", &format!("process {pid}")],
            &["backtrace", "write", "main"],
            &["break add"],
            &["reverse-continue", "add (number=5)"],
            &["run", "_start"],
            &["continue", "add (number=1)"],
            &["run 1"],
            &["backtrace 1", "fork"],
            &[&format!("run {event}")],
            &["when", &when],
            &["backtrace", "write", "main"],
            &["continue", "exited with 3"],
        ],
    );
    let shell = &processes(&sandbox)[0][0];
    debug_with(&sandbox, &["-g", &event, "-p", shell], &[&["when", &when], &["continue", "after"]]);
}

#[test]
fn a_process_is_debugged_from_its_exec_its_fork_or_its_end() {
    let sandbox = recorded_under_shell();
    let rows = processes(&sandbox);
    assert_eq!(rows[0][1..], ["--", "0", "sh -c echo before; ./stepping; echo after"]);
    assert_eq!(rows[1][1..], [&rows[0][0], "3", "./stepping"]);
    let pid = &*rows[1][0];
    for process in [pid, "stepping"] {
        debug_with(
            &sandbox,
            &["-q", "-p", process],
            &[&["break add"], &["continue", "number=1"], &["delete"], &["continue", "!total 55"]],
        );
    }
    debug_with(
        &sandbox,
        &["-f", pid],
        &[
            &["backtrace 1", "fork"],
            &["reverse-continue", "No more reverse-execution history"],
            &["continue", "executing new program", "total 55", "exited with 3"],
        ],
    );
    debug_with(
        &sandbox,
        &["-e", "-p", pid],
        &[&["print total", "= 55"], &["break add"], &["reverse-continue", "number=5"]],
    );
}

#[test]
fn what_does_not_exist_is_named() {
    let sandbox = recorded("processes");
    let rows = processes(&sandbox);
    assert_eq!(rows[1][2..], ["1", "(forked without exec)"]);
    assert_eq!(rows.last().unwrap()[2], "-9");
    let (child, (_, late)) = (&*rows[1][0], writer_of(&sandbox, "started as exec"));
    let cases: [(&[&str], _); 5] = [
        (&["-g", "99999999"], "there is no event 99999999: the last is"),
        (&["-f", "0"], "there is no process 0"),
        (&["-p", "cesses"], "no process runs \"cesses\""),
        (&["-p", child], "never calls exec"),
        (&["-f", child, "-g", &late], "ends at event"),
    ];
    for (options, message) in cases {
        sandbox.backspin(&["replay"]).args(options).run().exits_with(1).complains_of(&[message]);
    }
    debug_with(&sandbox, &["-f", child], &[&["watch mark"], &["continue", "New value = 1"]]);
}

#[test]
fn checkpoints_are_returned_to_from_either_side() {
    debug(
        &recorded("stepping"),
        &[
            &["info checkpoints", "No checkpoints."],
            &["break add"],
            &["continue 1"],
            &["continue", "add (number=2)"],
            &["checkpoint", "Checkpoint 1 at 0x"],
            &["continue 2", "add (number=4)"],
            &["checkpoint", "Checkpoint 2 at 0x"],
            &["restart 1", "add (number=2)"],
            &["reverse-continue", "add (number=1)"],
            &["restart 2", "add (number=4)"],
            &["reverse-continue", "add (number=3)"],
            &["restart 1", "add (number=2)"],
            &["continue", "add (number=3)"],
            &["delete checkpoint 1", "Deleted checkpoint 1."],
            &["info checkpoints", "ID\tWhen\tWhere\n2\t"],
            &["restart 1", "there is no checkpoint 1", "add (number=3)"],
            &["run 99999999", "there is no event", "add (number=3)"],
            &["run", "_start"],
            &["restart 2", "add (number=4)"],
            &["print total", "= 14"],
        ],
    );
}

#[test]
fn checkpoints_are_worded_as_delve_expects() {
    let sandbox = recorded("stepping");
    let (server, line) = serve(&sandbox, &["-g", "5"]);
    let mut client = Client::connect(&line);
    let registers = client.ask("g");
    let made = client.ask(&format!("qRRCmd:checkpoint:-1:{}", hex("main.go:7")));
    assert_eq!(made, hex("Checkpoint 1 at main.go:7\n"));
    let listing = client.ask("qRRCmd:info checkpoints:-1");
    assert_eq!(listing, hex("ID\tWhen\tWhere\n1\t5\tmain.go:7\n"));
    for place in ["c1", "5"] {
        assert!(client.ask("vCont;c").starts_with("T09"));
        assert!(client.ask(&format!("vRun;;{}", hex(place))).starts_with('T'));
        assert!(client.ask("vCont;c").starts_with("T00"));
        assert_eq!(client.ask("g"), registers);
    }
    let deleted = client.ask(&format!("qRRCmd:delete checkpoint:-1:{}", hex("1")));
    assert_eq!(deleted, hex("Deleted checkpoint 1.\n"));
    assert!(client.ask(&format!("vRun;;{}", hex("c1"))).starts_with('E'));
    drop(client);
    server.finish().succeeds();
}

/// Each checkpoint of the guest comes to hold 16 MiB.
fn checkpoints_keep_to(budget: u32, least: u32) {
    let held: &[&str] = &["monitor checkpoint-memory", "automatic checkpoints hold"];
    let outputs = debug_with(
        &recorded("churn"),
        &["--checkpoint-memory", &format!("{budget}M")],
        &[
            &["break finished"],
            &["continue", "finished"],
            held,
            &["watch memory[0]"],
            &["reverse-continue", "Old value = -113", "New value = -114"],
            &["print lap", "= 399"],
            held,
        ],
    );
    let [ahead, back] = [2, 6].map(|at| outputs[at].rsplit(' ').nth(1).unwrap().parse().unwrap());
    assert!((least..=budget).contains(&ahead) && back <= budget, "{outputs:?}");
}

#[test]
fn checkpoints_keep_to_a_budget() {
    checkpoints_keep_to(40, 15);
}

#[test]
fn checkpoints_keep_to_a_budget_that_is_too_small_for_one() {
    checkpoints_keep_to(8, 0);
}

#[test]
fn traces_are_listed_in_either_order() {
    let run = Sandbox::new().shell(
        "backspin record true; backspin record env >/dev/null
        for flags in -t '-t -r'; do backspin ls $flags | cut -d- -f1; done",
    );
    assert_eq!(run.stdout, "env\ntrue\ntrue\nenv\n");
}

#[test]
fn ctrl_c_interrupts_searches_and_jumps() {
    const CTRL_C: &str = "\x03";
    let sandbox = recorded("long_loop");
    let event = last_write(&sandbox);
    let (_server, line) = serve(&sandbox, &[]);
    let mut client = Client::connect(&line);
    client.ask("qSupported:qRelocInsn+;exec-events+");
    let mut jump = |more| {
        client.ask(&format!("vRun;;{}", hex(&event)));
        let mut stop = client.ask_then("vCont;c", more);
        if stop.contains("exec:") {
            stop = client.ask("vCont;c");
        }
        let is_there = client.ask("qRRCmd:when:-1").ends_with(&hex(&format!(" {event}\n")));
        (stop[..3].to_owned(), is_there)
    };
    assert_eq!(jump(CTRL_C), ("T02".into(), false));
    assert_eq!(jump(""), ("T00".into(), true));

    client.ask("Z2,1000,8");
    assert!(client.ask_then("bc", CTRL_C).starts_with("T02"));
    client.ask("z2,1000,8");
    assert!(client.ask("bs").starts_with("T05"));
}

#[test]
fn gdb_finds_a_library_that_was_loaded_on_a_long_way() {
    let sandbox = recorded("long_loop");
    let event = last_write(&sandbox);
    debug(
        &sandbox,
        &[
            &["set breakpoint pending on"],
            &["break exit"],
            &[&format!("run {event}"), "write"],
            &["when", &format!("event: {event}")],
            &["info sharedlibrary", "libm.so"],
            &["continue", "Breakpoint 1, "],
        ],
    );
}
