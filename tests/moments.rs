//! From a time or a log line to its event: `dump`'s filters and `replay --at`.

use crate::harness::{Finished, Run, Sandbox};

/// Five and three quarter hours east of UTC, where the tests never are.
const ZONE: &str = "NPT-5:45";

fn ticker() -> (Sandbox, Finished) {
    let sandbox = Sandbox::new();
    sandbox.add_guest("ticker", &["-O0"]);
    let recorded = sandbox.backspin(&["record", "./ticker"]).env("TZ", ZONE).run().succeeds();
    (sandbox, recorded)
}

fn pids(sandbox: &Sandbox) -> Vec<String> {
    let listed = sandbox.shell("backspin ps | tail -n +2 | cut -f1").stdout;
    listed.lines().map(Into::into).collect()
}

fn stamp_of(log: &str, tick: usize) -> &str {
    &log.lines().nth(tick).unwrap()[..12]
}

/// Starts at a time, and runs on to the next line that is logged.
fn next_logged(sandbox: &Sandbox, arguments: &[&str]) -> Finished {
    let commands = ["-batch", "-ex", "break sprintf", "-ex", "continue", "-ex", "print tick"];
    sandbox.backspin(&["replay", "-q"]).args(arguments).arg("--").args(commands).run().succeeds()
}

#[test]
fn a_time_from_a_log_leads_to_its_line_in_the_recording_hosts_zone() {
    let (sandbox, recorded) = ticker();
    let (pids, child_log) = (pids(&sandbox), sandbox.shell("backspin pack -o pack; cat child.log"));
    for (pid, log, trace) in
        [(&pids[0], &recorded.stdout, "ticker-0"), (&pids[1], &child_log.stdout, "pack")]
    {
        let gdb = next_logged(&sandbox, &["-f", pid, "--at", stamp_of(log, 3), trace]);
        let gdb = gdb.complains_of(&["starting after event", &format!("process {pid}"), "+05:45"]);
        assert!(gdb.stdout.ends_with("$1 = 3\n"), "{gdb}");
    }
}

#[test]
fn offsets_count_from_either_end_and_a_time_outside_gets_the_range() {
    let (sandbox, _) = ticker();
    let tick_at = |time| {
        let commands = ["-batch", "-ex", "print (int) tick"];
        sandbox
            .backspin(&["replay", "-q", "--at", time, "--"])
            .args(commands)
            .run()
            .succeeds()
            .stdout
    };
    assert!(tick_at("+0s").ends_with("= 0\n") && tick_at("-0s").ends_with("= 5\n"));
    for time in ["+1h", "-1h", "2001-01-01T00:00:00Z", "86400"] {
        let refused = sandbox.backspin(&["replay", "--at", time]).run();
        refused.exits_with(1).complains_of(&["outside the trace", "+05:45 to "]);
    }
    sandbox.backspin(&["replay", "--at", "noon"]).run().exits_with(2).complains_of(&["+90s"]);
}

#[test]
fn dump_is_narrowed_and_shows_the_times_that_the_program_saw() {
    let (sandbox, recorded) = ticker();
    let dump = |arguments: &[&str]| -> Vec<String> {
        let listed = sandbox.backspin(&["dump"]).args(arguments).run().succeeds().stdout;
        let is_stop = |line: &&str| !line[..8].trim().is_empty();
        listed.lines().skip(2).filter(is_stop).map(Into::into).collect()
    };
    let (all, pids) = (dump(&[]), pids(&sandbox));
    assert_eq!(dump(&["7"]), all[6..7]);
    assert_eq!(dump(&["ticker-0", "3-5", "9..10"]), [&all[2..5], &all[8..10]].concat());
    assert_eq!(dump(&["20-"]), all[19..]);
    let of_child = |line: &&String| line.split_whitespace().nth(1) == Some(&pids[1]);
    let expected: Vec<_> = all.iter().filter(of_child).cloned().collect();
    assert!(
        !expected.is_empty()
            && dump(&["-p", &pids[1]]) == expected
            && dump(&["-t", &pids[1]]) == expected
    );

    let writes = dump(&["--pid", &pids[0], "--syscall", "write,writev"]);
    assert!(
        writes.len() == 10 && writes.iter().all(|line| line.contains("write(1, ")),
        "{writes:?}"
    );
    let readings = sandbox.shell(&format!("backspin dump -p {} -s clock_gettime", pids[0]));
    assert!(readings.stdout.contains(stamp_of(&recorded.stdout, 2)), "{readings}");
    for wrong in [&["--syscall", "printf"][..], &["ticker-0", "9-3"]] {
        sandbox.backspin(&["dump"]).args(wrong).run().exits_with(2);
    }
}
