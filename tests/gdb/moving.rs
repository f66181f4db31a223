//! Running and stepping, in both directions.

use rustix::process::{Signal, kill_process_group};

use super::{debug, gdb_command, recorded};
use crate::harness::{PATHS, Run, Sandbox};

#[test]
fn one_reverse_continue_leads_from_a_crash_to_its_cause() {
    for options in PATHS {
        let sandbox = Sandbox::new();
        sandbox.write("test.c", include_str!("../../examples/overflow.c"));
        sandbox.shell("cc -g -O0 -pthread -o test test.c");
        sandbox.record(options, &["./test", "--seed", "42"]).exits_with(128 + 11);
        debug(
            &sandbox,
            &[
                &["continue", "SIGSEGV", "in weigh"],
                &["watch -l corrupted_field", "Hardware watchpoint"],
                &[
                    "reverse-continue",
                    "Old value = 1099511627776",
                    "New value = 0",
                    "count (key=44)",
                    "!SIGSEGV",
                    "!warning",
                ],
                &["continue", "Old value = 0", "New value = 1099511627776"],
                &["continue", "SIGSEGV"],
                &["continue", "SIGSEGV killed the program", "SIGKILL"],
                &["reverse-continue", "New value = 0", "count (key=44)", "!SIGSEGV"],
            ],
        );
    }
}

#[test]
fn breakpoints_are_hit_in_both_directions() {
    debug(
        &recorded("stepping"),
        &[
            &["break add"],
            &["continue", "add (number=1)"],
            &["continue 3", "add (number=4)"],
            &["reverse-continue", "add (number=3)"],
            &["print total", "= 5"],
            &["condition 1 number == 1"],
            &["reverse-continue", "add (number=1)"],
            &["hbreak square if number == 5"],
            &["continue", "square (number=5)"],
        ],
    );
}

#[test]
fn lines_and_calls_are_stepped_in_both_directions() {
    debug(
        &recorded("stepping"),
        &[
            &["tbreak add if number == 3"],
            &["continue", "add (number=3)"],
            &["step", "square (number=3)", "long result ="],
            &["next", "return result"],
            &["reverse-next", "long result ="],
            &["reverse-finish", "add (number=3)", "total += square"],
            &["step", "square (number=3)"],
            &["finish", "Value returned is $1 = 9"],
            &["next", "}"],
            &["print total", "= 14"],
            &["finish", "main ("],
            &["reverse-step", "add (number=3)"],
            &["tbreak 22"],
            &["continue", "total 55", "own_variable++"],
            &["reverse-next", "SAY("],
            &["print total", "= 55"],
            &["reverse-next", "for (long number"],
        ],
    );
}

#[test]
fn instructions_are_undone_exactly_even_across_a_syscall() {
    const STEPS: usize = 25;
    let start: [&[&str]; 3] = [&["tbreak main"], &["continue"], &["tbreak close"]];
    let state: &[&str] = &["info registers"];
    let mut steps = [&start[..], &[&["continue", "close"], state]].concat();
    steps.extend([&["stepi"], state].repeat(STEPS));
    steps.extend([&["reverse-stepi"], state].repeat(STEPS));
    let outputs = debug(&recorded("stepping"), &steps);
    let states: Vec<_> = outputs[4..].iter().step_by(2).collect();
    assert!(states[..=STEPS].iter().any(|state| state.contains("0xfffffffffffffff7")), "no EBADF");
    for step in 0..STEPS {
        assert_ne!(states[step], states[step + 1]);
        assert_eq!(states[step], states[2 * STEPS - step], "after {step} steps");
    }
}

#[test]
fn both_ends_are_stops_to_turn_round_at() {
    debug(
        &recorded("stepping"),
        &[
            &["reverse-continue", "No more reverse-execution history"],
            &["reverse-stepi", "No more reverse-execution history"],
            &["continue", "total 55", "exited with 3", "SIGKILL"],
            &["print total", "= 55"],
            &["continue", "SIGKILL"],
            &["tbreak add"],
            &["reverse-continue", "add (number=5)"],
            &["reverse-continue", "No more reverse-execution history", "_start"],
            &["when", "event: 0"],
            &["break main"],
            &["continue", "main ("],
            &["print total", "= 0"],
        ],
    );
}

#[test]
fn run_goes_back_to_the_start() {
    debug(
        &recorded("stepping"),
        &[
            &["break add"],
            &["continue", "add (number=1)"],
            &["continue", "add (number=2)"],
            &["run", "_start"],
            &["continue", "add (number=1)"],
            &["start", "main ("],
            &["kill"],
            &["run", "_start"],
            &["continue", "add (number=1)"],
        ],
    );
}

#[test]
fn watchpoints_see_reads_and_the_kernels_writes() {
    debug(
        &recorded("stepping"),
        &[
            &["break main"],
            &["continue"],
            &["watch input"],
            &["continue", "Old value = 0", "New value = 77", "read"],
            &["continue", "SIGKILL"],
            &["reverse-continue", "Old value = 77", "New value = 0"],
            &["delete"],
            &["rwatch total"],
            &["reverse-continue", "Value = 55", "SAY("],
            &["delete"],
            &["awatch total"],
            &["reverse-continue", "Old value = 55", "New value = 30"],
        ],
    );
}

#[test]
fn watchpoints_follow_a_variable_across_threads() {
    debug(
        &recorded("turns"),
        &[
            &["handle SIGUSR1 nostop noprint"],
            &["continue", "counted 6", "SIGKILL"],
            &["watch counter"],
            &["reverse-continue", "pong", "New value = 5", "index=1"],
            &["reverse-continue", "ping", "New value = 4", "index=0"],
            &["reverse-continue", "pong", "New value = 3", "index=1"],
            &["continue", "pong", "New value = 4"],
            &["continue", "ping", "New value = 5"],
        ],
    );
}

#[test]
fn a_step_moves_the_selected_thread() {
    let position: &[&str] = &["print/x $pc"];
    let outputs = debug(
        &recorded("turns"),
        &[
            &["handle SIGUSR1 nostop noprint"],
            &["tbreak take_turn"],
            &["ignore 1 3"],
            &["continue", "pong", "index=1"],
            &["thread 2", "Switching"],
            &["print own_index", "= 0"],
            position,
            &["info threads"],
            &["reverse-stepi"],
            &["print $_thread", "= 2"],
            position,
            &["stepi"],
            &["print $_thread", "= 2"],
            position,
        ],
    );
    let [before, back, again] = [6, 10, 13].map(|step| outputs[step].split_once('=').unwrap().1);
    assert!(before != back && before == again, "{outputs:#?}");
}

#[test]
fn stepping_over_a_breakpoint_loses_no_other_threads_stop() {
    debug(
        &recorded("blocked"),
        &[
            &["break *at_call"],
            &["continue", "Breakpoint 1"],
            &["watch counter"],
            &["continue", "New value = 1", "!SIG"],
            &["continue", "New value = 2"],
            &["delete 1"],
            // gdb steps over a breakpoint backwards only if it did not stop there.
            &["set breakpoint condition-evaluation host"],
            &["break *after_call if 0"],
            &["continue", "New value = 3"],
            &["continue", "SIGKILL"],
            &["reverse-continue", "New value = 2", "!SIG"],
            &["reverse-continue", "New value = 1"],
        ],
    );
}

#[test]
fn signals_stop_with_their_information() {
    debug(
        &recorded("turns"),
        &[
            &["continue", "pong", "SIGUSR1", "!SIGALRM"],
            &["print $_siginfo.si_signo", "= 10"],
            &["print handled", "= 1"],
            &["break on_signal"],
            &["continue", "on_signal (signal=10"],
            &["backtrace", "<signal handler called>", "raise", "work"],
            &["reverse-continue", "pong", "SIGUSR1"],
            &["print $_siginfo.si_signo", "= 10"],
            &["reverse-continue", "ping", "on_signal (signal=14"],
            &["handle SIGALRM stop nopass"],
            &["reverse-continue", "ping", "SIGALRM"],
            &["delete"],
            &["continue", "SIGUSR1"],
            &["continue", "SIGKILL"],
            &["handle SIGUSR1 nostop"],
            &["reverse-continue", "SIGUSR1", "SIGALRM"],
        ],
    );
}

#[test]
fn an_exec_is_followed() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("stepping", &["-O0"]);
    sandbox.add_guest("turns", &["-O0"]);
    sandbox.record(&[], &["./stepping", "./turns"]).succeeds();
    sandbox.shell("rm stepping turns");
    debug(
        &sandbox,
        &[
            &["break main"],
            &["continue", "stepping.c"],
            &["continue", "is executing new program", "turns.c"],
            &["reverse-continue", "No more reverse-execution history"],
            &["continue", "turns.c"],
            &["run", "_start"],
            &["continue", "stepping.c"],
        ],
    );
}

#[test]
fn ctrl_c_interrupts_a_long_run() {
    let sandbox = recorded("long_loop");
    let commands = ["continue", "print lap < 500000000", "stepi", "break exit", "continue"];
    let gdb = gdb_command(&sandbox, &[], &commands).start();
    gdb.wait_for("looping");
    // As a terminal does.
    kill_process_group(gdb.pid(), Signal::INT).unwrap();
    let session = gdb.finish().succeeds();
    let expected = ["SIGINT", "$1 = 1", "done", "Breakpoint 1, "];
    assert!(expected.iter().all(|text| session.stdout.contains(text)), "{session}");
}

#[test]
fn a_watchpoint_sees_another_process_change_shared_memory() {
    debug(
        &recorded("sharing"),
        &[
            &["break wait_for_child"],
            &["continue"],
            &["delete"],
            &["watch -l *shared"],
            &["continue", "Old value = 0", "New value = 1"],
            &["continue", "Old value = 1", "New value = 2"],
            &["continue", "End of the recording"],
            &["reverse-continue", "Old value = 2", "New value = 1", "main ("],
            &["reverse-continue", "Old value = 1", "New value = 0"],
        ],
    );
}

/// The search has to pass checkpoints that native running took inside one stretch.
#[test]
fn a_store_is_found_far_back_in_a_run_with_no_syscall() {
    debug(
        &recorded("far_store"),
        &[
            &["continue", "SIGSEGV"],
            &["watch -l pointer"],
            &["reverse-continue", "Old value = (long *) 0x0", "pointer = NULL"],
            &["print lap", "= 1000"],
            &["delete"],
            &["continue", "SIGSEGV"],
            &["watch -l sum"],
            &["reverse-continue", "sum += lap"],
            &["print LAPS - lap", "= 1"],
            &["delete"],
            &["break add"],
            &["reverse-continue", "add (lap=59999999)"],
            &["reverse-continue", "add (lap=59999998)"],
        ],
    );
}

#[test]
fn calls_into_the_vdso_are_stepped_over_in_both_directions() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("clocks", &["-O0", "-Wl,-z,now"]);
    sandbox.record(&[], &["./clocks"]).succeeds();
    let calls = ["time(NULL", "gettimeofday(", "clock_gettime(", "clock_getres(", "sched_getcpu("];
    let mut steps = vec![vec!["tbreak main"], vec!["continue", calls[0]]];
    steps.extend(calls[1..].iter().chain(&["return"]).map(|line| vec!["next", line]));
    steps.extend(calls.iter().rev().map(|line| vec!["reverse-next", line]));
    // gdb has no lines to stop at in these two, which the program calls directly.
    steps.extend([1, 2].map(|line| vec!["step", calls[line]]));
    steps.extend([1, 0].map(|line| vec!["reverse-step", calls[line]]));
    debug(&sandbox, &steps.iter().map(Vec::as_slice).collect::<Vec<_>>());
}
