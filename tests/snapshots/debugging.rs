//! gdb and `explain`, from the nearest snapshot.

use super::{Service, figure};
use crate::deployment::edit;
use crate::gdb::debug_with;
use crate::harness::Run;

#[test]
fn gdb_crosses_snapshots_both_ways() {
    let service = Service::start(&["--snapshot-every=40ms"]);
    service.await_snapshots(2);
    service.corrupt();
    service.await_snapshots(3);
    let (sandbox, recorded) = service.stop();
    recorded.exits_with(128 + 11);
    let last = figure(&sandbox, "trace", "events");
    let (late, early) = (format!("run {}", last - 20), format!("run {}", last / 2));
    let steps: &[&[&str]] = &[
        &["bt", "main"],
        &["info threads", "in-handler", "waiter"],
        &["watch -l pointer"],
        &["reverse-continue", "corrupt"],
        &["delete"],
        &[&late],
        &["when", &late[4..]],
        &["print pointer", "0x8"],
        &[&early],
        &["when", &early[4..]],
        &["thread 2"],
        &["bt", "stay_in_handler", "signal handler called"],
        &["reverse-continue", "SIGUSR1"],
    ];
    debug_with(&sandbox, &["-e", "trace"], steps);

    // Nothing before the nearest snapshot is played, or even read.
    edit(&sandbox, "trace/events", |bytes| {
        let middle = bytes.len() / 2;
        bytes[middle] ^= 1
    });
    let last = last.to_string();
    debug_with(
        &sandbox,
        &["-g", &last, "trace"],
        &[&["when", &last], &["info sharedlibrary", "libc"]],
    );
}

#[test]
fn a_crash_gets_a_snapshot_and_explain_knows_what_is_older_than_the_window() {
    let service = Service::start(&["--keep-last=100ms", "--snapshot-every=50ms"]);
    service.corrupt();
    service.await_snapshots(6);
    service.await_trimming();
    let (sandbox, _) = service.stop();
    let explained = sandbox.backspin(&["explain", "trace"]).run().succeeds();
    assert!(explained.stdout.contains("older than the trace"), "{explained}");

    sandbox.shell("backspin pack -o end --last 1us trace");
    let dump = sandbox.backspin(&["dump", "end"]).run().succeeds().stdout;
    assert!(dump.contains("SIGSEGV, fatal") && !dump.contains("fault SIGSEGV"), "{dump}");
    debug_with(&sandbox, &["-e", "end"], &[&["bt", "main"], &["print pointer", "0x8"]]);
    let steps: &[&[&str]] = &[
        &["info threads", "waiter"],
        &["reverse-continue", "No more reverse"],
        &["continue", "SIGSEGV"],
    ];
    debug_with(&sandbox, &["trace"], steps);
}
