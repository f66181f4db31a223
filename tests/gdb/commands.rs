//! Backspin's own commands, and interrupting gdb.

use std::process::Command;

use rustix::process::{Signal, kill_process};

use super::jumping::last_write;
use super::{debug, gdb_command, recorded};
use crate::harness::{Run, Sandbox};

#[test]
fn commands_print_on_stdout() {
    let sandbox = recorded("stepping");
    let pid = sandbox.shell("backspin ps | tail -n 1 | cut -f 1").stdout;
    let session = sandbox.shell(
        "backspin replay -g 3 -- -batch -ex when -ex when-tid -ex checkpoint \
            -ex 'info checkpoints' -ex 'delete checkpoint 1' \
            -ex \"python print('captured', gdb.execute('when', to_string=True))\"",
    );
    let expected = [
        "Completed event: 3\n",
        &format!("Current tid: {pid}"),
        "Checkpoint 1 at",
        "\n1\t3\t",
        "Deleted checkpoint 1.",
        "captured Completed event: 3",
    ];
    assert!(expected.iter().all(|text| session.stdout.contains(text)), "{session}");
}

#[test]
fn commands_work_in_a_rust_program() {
    let sandbox = Sandbox::new();
    sandbox.add_file("panics.rs");
    let mut rustc = Command::new("rustc");
    rustc.arg("-g").arg(sandbox.path("panics.rs")).arg("-o").arg(sandbox.path("panics"));
    rustc.run().succeeds();
    sandbox.record(&[], &["./panics"]).exits_with(101);
    debug(
        &sandbox,
        &[
            &["break panics::shorten"],
            &["continue", "length=2"],
            &["checkpoint", "Checkpoint 1", "!arning"],
            &["continue", "length=1"],
            &["when", "Completed event", "!arning"],
            &["restart 1", "length=2", "!arning"],
            &["print length", "= 2"],
            &["delete"],
            &["break rust_panic"],
            &["continue", "rust_panic"],
            &["break panics::shorten"],
            &["reverse-continue", "length=0"],
        ],
    );
}

#[test]
fn threads_keep_their_numbers() {
    let sandbox = recorded("turns");
    let event = last_write(&sandbox);
    debug(
        &sandbox,
        &[
            &["handle SIGUSR1 nostop noprint"],
            &["tbreak take_turn if index == 1"],
            &["continue", "Thread 2 \"pong"],
            &["checkpoint"],
            &["break take_turn thread 3"],
            &["watch counter"],
            &["reverse-continue", "Thread 3 \"ping\"", "New value = 0"],
            &["restart 1", "Thread 2 \"pong", "!deleted"],
            &["continue", "Thread 2 \"pong", "Old value = 1", "New value = 2"],
            &["delete 3"],
            &["continue", "Thread 3 \"ping\" hit Breakpoint 2"],
            &["disable"],
            &["reverse-continue", "No more", "_start", "!deleted"],
            &["info threads", "* 1", "not alive"],
            &["thread apply all print 4321", "4321", "!Thread 2 ("],
            &["thread 2", "terminated"],
            &["continue", "SIGKILL"],
            &["enable"],
            &["reverse-continue", "Thread 3 \"ping\" hit Breakpoint 2"],
            &["delete"],
            &[&format!("run {event}")],
            &["break take_turn"],
            &["reverse-continue", "Thread 2 \"pong"],
            &["run"],
            &["continue", "Thread 3 \"ping"],
        ],
    );
}

#[test]
fn the_end_stops_a_gdb_that_ignores_every_signal() {
    debug(
        &recorded("stepping"),
        &[
            &["handle all nostop noprint"],
            &["continue", "exited with 3", "No more"],
            &["continue", "No more"],
            &["tbreak add"],
            &["reverse-continue", "number=5"],
        ],
    );
}

#[test]
fn a_signal_to_backspin_alone_interrupts_the_replay() {
    let sandbox = recorded("long_loop");
    let gdb = gdb_command(&sandbox, &[], &["continue", "print lap < 500000000"]).start();
    gdb.wait_for("looping");
    kill_process(gdb.pid(), Signal::INT).unwrap();
    let session = gdb.finish().succeeds();
    assert!(["SIGINT", "$1 = 1"].iter().all(|text| session.stdout.contains(text)), "{session}");
}

/// gdb signals itself as soon as it has been told that the program has started.
#[test]
fn ctrl_c_at_the_start_of_run_leaves_gdb_working() {
    let sandbox = recorded("long_loop");
    let event = last_write(&sandbox);
    sandbox.write(
        "interrupt.py",
        "import os, signal
def interrupt(_):
    gdb.events.new_thread.disconnect(interrupt)
    os.system(f'(sleep 0.001; kill -INT {os.getpid()}) &')
gdb.events.new_thread.connect(interrupt)",
    );
    debug(
        &sandbox,
        &[
            &["set breakpoint pending on"],
            &["break exit"],
            &["source interrupt.py"],
            &[&format!("run {event}")],
            &["continue", "Breakpoint 1, "],
            &["print lap", "= 500000000"],
            &["info sharedlibrary", "libm.so"],
            &["run", "_start"],
        ],
    );
}
