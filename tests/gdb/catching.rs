//! Stopping at syscalls, signals, forks and execs, and going from one process to another.

use super::jumping::processes;
use super::{debug, debug_with, recorded};
use crate::harness::{PATHS, Sandbox};

const NO_SIGNALS: &[&str] = &["handle SIGPIPE SIGHUP nostop noprint"];

#[test]
fn syscalls_are_caught_in_both_directions() {
    for options in PATHS {
        let sandbox = Sandbox::new();
        sandbox.add_guest("family", &["-O0"]);
        sandbox.record(options, &["./family"]).succeeds();
        debug(
            &sandbox,
            &[
                NO_SIGNALS,
                &["tbreak main"],
                &["continue"],
                &["catch syscall read time"],
                &["continue", "call to syscall read"],
                &["print $orig_rax", "= 0"],
                &["print $rax", "= -38"],
                &["print *(char *)$rsi", "= 0"],
                &["continue", "returned from syscall read"],
                &["print *(char *)$rsi", "'!'"],
                &["tbreak fork"],
                &["continue", "Temporary breakpoint"],
                &["reverse-continue", "returned from syscall read"],
                &["print $rax", "= 1"],
                &["reverse-continue", "call to syscall read"],
                &["continue", "returned from syscall read"],
                &["delete"],
                // Until then, the other thread may make a call in the middle of one.
                &["tbreak close"],
                &["continue", "Temporary breakpoint"],
                &["catch syscall"],
                &["continue", "call to syscall"],
                &["continue", "returned from syscall"],
                &["reverse-continue", "call to syscall"],
                &["reverse-continue", "returned from syscall"],
            ],
        );
    }
}

#[test]
fn signals_that_the_program_ignores_stop_it_in_both_directions() {
    debug(
        &recorded("family"),
        &[
            &["continue", "received signal SIGPIPE"],
            &["backtrace", "write", "main"],
            &["continue", "received signal SIGHUP"],
            &["print $_siginfo.si_signo", "= 1"],
            &["reverse-continue", "received signal SIGPIPE"],
            &["reverse-continue", "No more"],
            &["handle SIGPIPE nostop noprint pass"],
            &["continue", "!SIGPIPE", "SIGHUP"],
            &["handle SIGWINCH stop"],
            &["continue", "received signal SIGWINCH"],
        ],
    );
}

#[test]
fn forks_and_execs_are_caught_in_both_directions() {
    debug(
        &recorded("family"),
        &[
            NO_SIGNALS,
            &["catch fork"],
            &["catch vfork"],
            &["catch exec"],
            &["continue", "Catchpoint 1 (forked process"],
            &["continue", "Catchpoint 2 (vforked process"],
            &["tbreak execl"],
            &["continue", "Temporary breakpoint"],
            &["reverse-continue", "Catchpoint 2 (vforked process"],
            &["reverse-continue", "Catchpoint 1 (forked process"],
            &["continue", "Catchpoint 2"],
            &["continue", "Catchpoint 3 (exec'd"],
            &["continue", "SIGKILL"],
            &["reverse-continue", "Catchpoint 3 (exec'd"],
            &["reverse-continue", "No more"],
        ],
    );
}

#[test]
fn a_fork_is_stepped_over() {
    debug(
        &recorded("family"),
        &[
            NO_SIGNALS,
            &["tbreak 31"],
            &["break in_child"],
            &["continue", "fork()"],
            &["next", "child == 0"],
            &["reverse-next", "fork()"],
            &["next 3", "posix_spawn"],
            &["next", "== 5"],
        ],
    );
}

#[test]
fn a_fork_is_followed_into_the_child() {
    let sandbox = recorded("family");
    let rows = processes(&sandbox);
    let [parent, child, spawned] = [0, 1, 2].map(|row| format!("process {}", rows[row][0]));
    debug(
        &sandbox,
        &[
            NO_SIGNALS,
            &["set follow-fork-mode child"],
            &["break in_child"],
            &["continue", &child, "in_child"],
            &["watch generation"],
            &["reverse-continue", "New value = 0"],
            &["delete"],
            &["reverse-continue", "No more", "ork"],
            &["break main"],
            &["continue", "executing new program", "count=2"],
            &["continue", "exited with 0"],
            &["run"],
            &["info inferiors", &parent],
            &["set follow-fork-mode parent"],
            &["delete"],
            &["tcatch vfork"],
            &["continue", "vforked"],
            &["set follow-fork-mode child"],
            &["continue", &spawned, "exited with 5"],
        ],
    );
}

#[test]
fn gdb_holds_both_sides_of_a_fork() {
    debug(
        &recorded("family"),
        &[
            NO_SIGNALS,
            &["set detach-on-fork off"],
            &["set follow-fork-mode child"],
            &["break in_child"],
            &["continue", "New inferior 2", "in_child"],
            &["print generation", "= 1"],
            &["inferior 1"],
            &["print generation", "= 0"],
            &["backtrace", "main"],
            &["tbreak posix_spawn"],
            &["continue", "Thread 1.1", "posix_spawn"],
            &["inferior 2"],
            &["continue", "exited normally"],
            &["inferior 1"],
            &["backtrace", "posix_spawn", "main"],
        ],
    );
}

#[test]
fn a_watchpoint_leads_to_the_process_that_set_it_off() {
    let sandbox = recorded("sharing");
    let rows = processes(&sandbox);
    let [parent, child] = [0, 1].map(|row| format!("process {}", rows[row][0]));
    debug(
        &sandbox,
        &[
            &["tbreak wait_for_child"],
            &["continue"],
            &["checkpoint"],
            &[&child, "is alive at this moment"],
            &["watch -l *shared"],
            &["continue", &format!("`{child}`"), "`reverse-continue`", "New value = 1"],
            &["info processes", &format!("* {}", rows[0][0]), &rows[1][0]],
            &[&child],
            &["info inferiors", &child],
            &["reverse-continue", "New value = 0", "*shared = 1"],
            &[&parent],
            &["continue", &format!("`{child}`"), "New value = 1"],
            &["continue", "!Process", "New value = 2"],
            &["reverse-continue", "New value = 1"],
            &["reverse-continue", &format!("`{child}`"), "`continue`", "New value = 0"],
            &[&child],
            &["continue", "New value = 1", "wait_for_child"],
            &["restart 1", "wait_for_child"],
            &["info inferiors", &parent],
        ],
    );
}

#[test]
fn a_process_that_runs_another_program_is_changed_to() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("stepping", &["-O0"]);
    sandbox.record(&[], &["sh", "-c", "./stepping; echo after"]).succeeds();
    let rows = processes(&sandbox);
    debug_with(
        &sandbox,
        &["-p", "stepping"],
        &[
            &["tbreak add if number == 3"],
            &["continue", "number=3"],
            &[&format!("process {}", rows[0][0])],
            &["info proc", "sh -c"],
            &["reverse-continue", "No more"],
            &["when", "event: 0"],
            &["run"],
            &["break add"],
            &["continue", "number=1"],
        ],
    );
}

#[test]
fn the_program_that_a_process_ended_up_in_is_opened() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("family", &["-O0"]);
    sandbox.write("job", "#!/usr/bin/env sh\nexit 4");
    sandbox.shell("chmod +x job");
    let script = "env ./family 0; env ./family 7; env ./family 0; ./job; true";
    sandbox.record(&[], &["sh", "-c", script]).succeeds();
    for process in [&*processes(&sandbox)[2][0], "family"] {
        let steps: &[&[&str]] =
            &[&["break main"], &["continue", "!executing", "count=2"], &["continue", "with 7"]];
        debug_with(&sandbox, &["-p", process], steps);
    }
    debug_with(&sandbox, &["-p", "job"], &[&["continue", "!executing", "exited with 4"]]);
}

#[test]
fn a_call_that_the_kernel_restarts_is_caught_once() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("restarts", &["-O0"]);
    sandbox.record(&["-n"], &["./restarts"]).succeeds();
    let (call, back) = ("call to syscall poll", "returned from syscall poll");
    debug(
        &sandbox,
        &[
            &["catch syscall poll restart_syscall"],
            &["continue", call],
            &["continue", back],
            &["print $rax", "= 0"],
            &["continue", call],
            &["continue", back],
            &["reverse-continue", call],
            &["reverse-continue", back],
            &["print $rax", "= 0"],
            &["reverse-continue", call],
            &["reverse-continue", "No more"],
        ],
    );
}
