//! What cannot be recorded is refused with its cause, by `record` and `doctor` alike, and is left alone.

use std::os::unix::process::CommandExt;
use std::process::Command;

use super::{Target, is_filtered, sandbox};
use crate::harness::Run;

#[track_caller]
fn check_refusal(target: &Target, words: &[&str], adjust: impl Fn(&mut Command) -> &mut Command) {
    let mappings = target.read("maps");
    adjust(&mut target.command("record", &["-o", "trace"]))
        .run()
        .exits_with(125)
        .complains_of(words);
    let verdict = adjust(&mut target.command("doctor", &[])).run().exits_with(1);
    assert!(words.iter().all(|word| verdict.stdout.contains(word)), "{verdict}");
    assert!(target.read("maps") == mappings && !target.sandbox.path("trace").exists());
}

#[track_caller]
fn is_refused(kind: &str, words: &[&str]) {
    let sandbox = sandbox();
    let target = Target::start(&sandbox, kind);
    if target.running.wait_for("ready").contains("lacking") {
        skip!("this kernel has no {kind}");
    }
    check_refusal(&target, words, |command| command);
    target.finish();
}

#[test]
fn a_process_that_is_not_dumpable() {
    is_refused("undumpable", &["not dumpable", "CAP_SYS_PTRACE"]);
}

#[test]
fn a_live_ring() {
    is_refused("ring", &["io_uring", "from its start"]);
}

#[test]
fn its_own_dispatch() {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let numbers: Vec<u32> = release.split(['.', '-']).map_while(|it| it.parse().ok()).collect();
    if numbers < vec![6, 4] {
        skip!("before Linux 6.4, a tracer cannot ask for it");
    }
    is_refused("dispatch", &["Syscall User Dispatch"]);
}

#[test]
fn another_tracer() {
    let sandbox = sandbox();
    let target = Target::of(
        &sandbox,
        &mut sandbox.backspin(&["record", "-o", "outer", "./running", "family"]),
    );
    check_refusal(&target, &["has a tracer already, backspin"], |command| command);
    target.finish();
}

#[test]
fn a_32_bit_process() {
    let sandbox = sandbox();
    sandbox.write("pause.s", ".globl _start; _start: mov $29, %eax; int $0x80; jmp _start\n");
    if sandbox
        .command("cc")
        .args(["-m32", "-nostdlib", "-static", "pause.s", "-o", "pause"])
        .run()
        .status
        != 0
    {
        skip!("this compiler makes no 32-bit programs");
    }
    let target =
        Target::of(&sandbox, sandbox.command("sh").args(["-c", "echo ready; exec ./pause"]));
    target.wait_until(|| {
        target.status("Name") == "pause" && target.status("State") == "S"
            || target.status("State") == "Z"
    });
    if target.status("State") == "Z" || std::fs::exists("/proc/sys/kernel/yama").unwrap() {
        skip!("this kernel runs no 32-bit programs, or may forbid tracing this one");
    }
    check_refusal(&target, &["32-bit"], |command| command);
}

#[test]
fn a_filter_that_cannot_be_read_unless_it_is_trusted() {
    let sandbox = sandbox();
    let target = Target::start(&sandbox, "filter");
    if !is_filtered() {
        check_refusal(&target, &["no right to read", "--trust-filters"], |command| command);
    }
    target.record(&["--trust-filters", "--duration", "50ms"]);
    target.finish();
    sandbox.replay().succeeds();
}

#[test]
fn root_reads_the_filters() {
    if !rustix::process::geteuid().is_root() || is_filtered() {
        skip!("only root with no filter may read another's");
    }
    let sandbox = sandbox();
    let target = Target::start(&sandbox, "deadly-filter");
    check_refusal(&target, &["filter forbids prctl"], |command| command.uid(0).gid(0));
    target.finish();

    let target = Target::start(&sandbox, "filter");
    target.command("record", &["-o", "trace", "--duration", "50ms"]).uid(0).gid(0).run().succeeds();
    target.finish();
    sandbox.backspin(&["replay", "-a", "trace"]).uid(0).gid(0).run().succeeds();
}

#[test]
fn wrong_arguments() {
    let sandbox = sandbox();
    let record = |arguments: &[&str]| sandbox.record(arguments, &[]).exits_with(125);
    // No kernel hands out so high an id.
    record(&["-p", "2000000000"]).complains_of(&["no such process"]);
    record(&["--pid", "2000000000", "true"]).complains_of(&["cannot be used with"]);
    record(&["--tree", "true"]).complains_of(&["--tree"]);
}
