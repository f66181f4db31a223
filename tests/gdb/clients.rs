//! lldb, gdb's MI, Delve, and scripts that start `rr`.

use std::env;

use super::connecting::{Client, serve};
use super::recorded;
use crate::harness::{Finished, Run, Sandbox};

/// Each step is a command, then what it must print.
type Steps<'a> = &'a [&'a [&'a str]];

/// Writes the commands to the file `script`.
fn write_script(sandbox: &Sandbox, steps: Steps) {
    sandbox.write("script", steps.iter().map(|step| format!("{}\n", step[0])).collect::<String>());
}

#[track_caller]
fn check_transcript(session: &Finished, steps: Steps) {
    let mut rest = session.stdout.as_str();
    for (command, expected) in steps.iter().flat_map(|it| it[1..].iter().map(|text| (it[0], text)))
    {
        let Some((_, after)) = rest.split_once(expected) else {
            panic!("{command:?} did not print {expected:?}, in:\n{rest}\n{}", session.stderr)
        };
        rest = after;
    }
}

#[test]
fn lldb() {
    let sandbox = recorded("stepping");
    let steps: Steps = &[
        &["breakpoint set -n add"],
        &["continue", "stepping`add(number=1)"],
        &["bt", "`add", "`main", "libc.so.6`"],
        &["continue", "add(number=2)"],
        &["expression square(square(3))", "= 81"],
        &["expression (add(10), total)", "= 101"],
        &["step", "square(number=2)"],
        &["expression square(total + 1)", "= 4"],
        &["finish", "Return value", "= 4"],
        &["breakpoint delete 1"],
        &["watchpoint set variable total"],
        &["continue", "old value: 1", "new value: 5"],
        &["watchpoint delete 1"],
        &["process plugin packet monitor when", "Completed event: "],
        &["continue", "SIGKILL"],
        &["target variable input", "= 77"],
    ];
    let commands = steps.iter().flat_map(|step| ["-o", step[0]]);
    let mut replay = sandbox.backspin(&["replay", "-d", "lldb", "--", "--batch"]);
    // A signal ends lldb's batch, and it goes on with the commands of `-k`.
    let commands = commands.take(2 * steps.len() - 2).chain(["-k", steps[steps.len() - 1][0]]);
    check_transcript(&replay.args(commands).args(["-k", "quit"]).run().succeeds(), steps);
}

#[test]
fn mi_goes_both_ways() {
    let sandbox = recorded("stepping");
    let steps: Steps = &[
        &["-break-insert square"],
        &["-exec-continue", "*stopped", r#"name="number",value="1""#],
        &["-exec-continue", "*stopped", r#"name="number",value="2""#],
        &["-exec-next", "*stopped", r#"line="10""#],
        &["-exec-next --reverse", "*stopped", r#"line="9""#],
        &["-exec-continue --reverse", "*stopped", r#"name="number",value="1""#],
        &["-exec-finish --reverse", "*stopped", r#"func="add""#],
        &["-exec-step-instruction", "*stopped", r#"func="square""#],
        &["-exec-step-instruction --reverse", "*stopped", r#"func="add""#],
        &["-break-delete"],
        &["-break-watch total"],
        &["-exec-continue", "*stopped", r#"old="0",new="1""#],
        &["-exec-continue --reverse", "*stopped", r#"old="1",new="0""#],
        &["-break-delete"],
        &["-exec-step --reverse", r#"*stopped,reason="end-stepping-range""#],
        &["-exec-continue --reverse", "No more reverse-execution history", "*stopped"],
        &["-exec-continue", r#"*stopped,reason="signal-received",signal-name="SIGKILL""#],
        &["-gdb-exit", "^exit"],
    ];
    write_script(&sandbox, steps);
    check_transcript(&sandbox.shell("backspin replay -q -i=mi <script"), steps);
}

/// As an editor does it: its own gdb connects to a server.
#[test]
fn mi_connects_to_a_server() {
    let sandbox = recorded("stepping");
    let (server, line) = serve(&sandbox, &[]);
    let target = line.split('\'').find_map(|word| word.strip_prefix("target ")).unwrap();
    let steps: Steps = &[
        &["-file-exec-and-symbols stepping"],
        &["-gdb-set sysroot /"],
        &[&format!("-target-select {target}"), "^connected"],
        &["-break-insert add"],
        &["-exec-continue", "*stopped", r#"name="number",value="1""#],
        &["-exec-continue", "*stopped", r#"name="number",value="2""#],
        &["-interpreter-exec console reverse-continue", "*stopped", r#"name="number",value="1""#],
        &["-gdb-exit", "^exit"],
    ];
    write_script(&sandbox, steps);
    check_transcript(&sandbox.shell("gdb -i=mi <script"), steps);
    server.finish().succeeds();
}

fn linked_as_rr() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.shell("ln -s backspin bin/rr");
    sandbox
}

#[test]
fn rr_records_and_starts_gdb() {
    let run = linked_as_rr().shell(
        r#"export _RR_TRACE_DIR="$HOME/traces"
        rr --version | head -n 1
        rr record -h -w --print-trace-dir=3 true 3>where 2>/dev/null
        test "$(cat where)" = "$(realpath traces/latest-trace)"
        rr gdbinit >script; echo when >>script
        rr replay -d /usr/bin/gdb -x script -k -u --serve-files -o -batch 2>&1 | tail -n 1"#,
    );
    assert_eq!(run.stdout, "rr version 5.9.0\nCompleted event: 0\n");
}

#[test]
fn rr_lists_names_in_its_own_order() {
    let run = linked_as_rr().shell(
        "for program in true env sh; do rr record $program >/dev/null; done
        for flags in '' -t '-t -r'; do echo $(rr ls $flags); done
        echo $(rr ls -l -t -r | cut -d' ' -f1)",
    );
    let expected =
        "env-0 sh-0 true-0\ntrue-0 env-0 sh-0\nsh-0 env-0 true-0\nNAME sh-0 env-0 true-0\n";
    assert_eq!(run.stdout, expected);
}

#[test]
fn rr_serves_a_process_that_ps_listed() {
    let sandbox = linked_as_rr();
    let listed = sandbox.shell("rr record sh -c '/bin/true; :'; rr ps | tail -n 1 | cut -f 1");
    let pid = listed.stdout.trim();
    for options in [&["-h", "localhost"][..], &["--dbgport=0", "-h", "127.0.0.1", "-k", "-q"]] {
        let server =
            sandbox.command("rr").args(["replay", "--onprocess", pid]).args(options).start();
        let status = Client::connect(&server.wait_for("'\n")).ask("?");
        let (_, thread) = status.split(';').next().unwrap().split_once("thread:").unwrap();
        assert_eq!(u32::from_str_radix(thread, 16), pid.parse(), "{status}");
    }
}

#[test]
fn delve() {
    let path = env::var_os("PATH").unwrap_or_default();
    let Some(dlv) = env::split_paths(&path).map(|it| it.join("dlv")).find(|it| it.exists()) else {
        skip!("`dlv` is not installed");
    };
    let sandbox = linked_as_rr();
    sandbox.copy_in(&dlv, "bin/dlv");
    sandbox.add_file("squares.go");
    let steps: Steps = &[
        &["break main.square"],
        &["continue"],
        &["print 100 + n", "(dlv) 101"],
        &["checkpoint first", "Checkpoint c1 created"],
        &["continue"],
        &["continue"],
        &["print 200 + n", "(dlv) 203"],
        &["stack", "main.square", "runtime.goexit"],
        &["rewind"],
        &["print 300 + n", "(dlv) 302"],
        &["checkpoints", "c1", "first"],
        &["restart c1"],
        &["continue"],
        &["print 400 + n", "(dlv) 402"],
        &["continue"],
        &["continue", "has exited"],
        &["rewind"],
        &["print 500 + n", "(dlv) 503"],
        &["next"],
        &["call main.times(12, 12)", "Values returned", ": 144"],
        &["clearall"],
        &["rewind", "_rt0_amd64_linux"],
        &["exit"],
    ];
    write_script(&sandbox, steps);
    // Delve refuses a setting above 1, so it is shown a stand-in.
    let script = "
        ip link set lo up
        setting=/proc/sys/kernel/perf_event_paranoid
        echo 1 >stand-in; test ! -e $setting || mount --bind stand-in $setting
        go build -gcflags='-N -l' squares.go
        TERM=dumb dlv exec --backend rr --check-go-version=false --allow-non-terminal-interactive \
            ./squares <script 2>&1";
    let namespaces = ["-Urmnpf", "--mount-proc", "--kill-child"];
    let session = sandbox.command("unshare").args(namespaces).args(["sh", "-ec", script]).run();
    check_transcript(&session.succeeds(), steps);
}
