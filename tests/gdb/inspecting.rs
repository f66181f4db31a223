//! Threads, registers and memory.

use super::{debug, debug_with, recorded};
use crate::harness::Sandbox;

#[test]
fn threads_have_their_recorded_ids_names_and_variables() {
    let sandbox = recorded("turns");
    let output = sandbox.replay().succeeds().stdout;
    let pid = output.split(' ').nth(1).unwrap();
    debug(
        &sandbox,
        &[
            // gdb numbers threads as it meets them, so it is to hear of the earlier hits too.
            &["break take_turn"],
            &["ignore 1 3"],
            &["continue"],
            &[
                "info threads",
                &format!("Thread {pid}.{pid} \"turns\""),
                "\"ping\"",
                "* 3",
                "\"pong<&>\"",
            ],
            &["thread apply all -ascending print own_index", "= -1", "= 0", "= 1"],
            &["thread apply 1 backtrace", "join_thread", "main"],
            &["print *(long *)$fs_base == $fs_base", "= 1"],
        ],
    );
}

#[test]
fn vector_registers_are_shown() {
    let sandbox = recorded("vectors");
    let features = sandbox.replay().succeeds().stdout;
    let mut checks: Vec<&[&str]> = vec![
        &["print $xmm9.v2_int64", "{1, 2}"],
        &["print $st0", "= 1"],
        &["print/x $ftag", "0x3fff"],
        &["print $mxcsr", "[ IM DM ZM OM UM PM ]"],
    ];
    if features.contains("avx256") {
        checks.push(&["print $ymm10.v4_int64", "{1, 2, 3, 4}"]);
    }
    if features.contains("avx512") {
        checks.push(&["print $zmm11.v8_int64", "{1, 2, 3, 4, 5, 6, 7, 8}"]);
        checks.push(&["print $zmm29.v8_int64", "{1, 2, 3, 4, 5, 6, 7, 8}"]);
        checks.push(&["print $k3", "= 7"]);
    }
    let there: &[&[&str]] = &[&["break *filled"], &["continue", "Breakpoint 1"]];
    let back: &[&[&str]] = &[&["continue", "SIGKILL"], &["reverse-continue", "Breakpoint 1"]];
    debug(&sandbox, &[there, &checks, back, &checks].concat());
}

#[test]
fn functions_are_called_in_a_copy() {
    debug(
        &recorded("stepping"),
        &[
            &["break square if number == 3"],
            &["continue", "square (number=3)"],
            &["print square(square(2))", "= 16"],
            &["print (add(10), total)", "= 105"],
            &["print total", "= 5"],
            &["set variable total = 1", "Cannot access memory"],
            &[r#"print ((double (*)(char *))atof)("2.5")"#, "= 2.5"],
            &["print ((double (*)(double, int))ldexp)(1.5, 2)", "= 6"],
            &[r#"call (long)write(1, "aside", 5)"#, "aside", "= 5"],
            &["print (int)puts(8)", "SIGSEGV"],
            &["print square(3)", "stopped while in a function called from GDB"],
            &["next", "return result"],
            &["continue"],
            &["backtrace", "square (number=3)", "add (number=3)", "!called from gdb"],
            &["delete"],
            &["reverse-stepi"],
            &["break add if square(number) == 16"],
            &["continue", "add (number=4)"],
            &["continue", "total 55", "exited with 3"],
        ],
    );
}

#[test]
fn memory_is_read_and_nothing_can_be_changed() {
    debug(
        &recorded("stepping"),
        &[
            &["break 24"],
            &["continue"],
            &["print argv[0]", "\"./stepping\""],
            &["print own_variable", "= 42"],
            &["print *(int *)&errno", "= 9"],
            &["print *(char *)8", "Cannot access memory"],
            &["info proc mappings", "r-xp", "/stepping", "libc.so"],
            &["info auxv", "AT_EXECFN", "./stepping"],
            &["set variable total = 1", "Cannot access memory"],
            &["set variable $rbx = 1", "a replay cannot be changed"],
            &["print total", "= 55"],
            &["continue", "exited with 3"],
        ],
    );
}

#[test]
fn code_shows_nothing_of_the_recorders() {
    let disassemble: &[&str] = &["x/100xb write"];
    let outputs = debug(
        &recorded("stepping"),
        &[&["break main"], &["continue"], disassemble, &["continue", "SIGKILL"], disassemble],
    );
    assert_eq!(outputs[2], outputs[4]);
}

#[test]
fn a_static_program_is_debugged() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("stepping", &["-O0", "-static"]);
    sandbox.record(&[], &["./stepping"]).exits_with(3);
    debug(
        &sandbox,
        &[
            &["continue", "SIGKILL"],
            &["break add"],
            &["reverse-continue", "add (number=5)"],
            &["print own_variable", "= 41"],
        ],
    );
}

#[test]
fn the_end_of_a_crash_is_shown_as_it_was_in_the_run() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("identity", &["-O0"]);
    sandbox.shell("ln -s identity linked");
    let time = sandbox.record(&[], &["./linked", "an argument"]).exits_with(139).stdout;
    let time: u64 = time.trim().parse().unwrap();
    let outputs = debug_with(
        &sandbox,
        &["-e"],
        &[
            &["print (long)time(0)"],
            &["elapsed-time", "Elapsed Time (s): "],
            &["when-time", "Wall-clock time: "],
            &["backtrace 1", "crash"],
            &["print $_siginfo.si_signo", "= 11"],
            &["info threads", "\"linked\"", "* 2", "\"given\""],
            &["print knows_its_ids()", "= 1"],
            &["print knows_the_time()", "= 1"],
            &["info proc", "cmdline = './linked an argument'", "exe = '", "/identity'"],
            &["info proc mappings", "[heap]", "[stack]"],
            &["info proc status", "Name:\tlinked", "Threads:\t2"],
            &["gcore core", "Saved corefile"],
            &["continue", "SIGSEGV killed the program"],
            &["backtrace 1", "crash"],
        ],
    );
    let last_word = |step: usize| outputs[step].rsplit(' ').next().unwrap();
    let shown = sandbox.shell(&format!("date -d {} +%s", last_word(2))).stdout;
    for seconds in [last_word(0), shown.trim()] {
        assert!(seconds.parse::<u64>().unwrap().abs_diff(time) < 30, "{outputs:?}, not {time}");
    }
    assert!((0.04..100.0).contains(&last_word(1).parse::<f64>().unwrap()), "{outputs:?}");
    assert!(sandbox.path("core").metadata().unwrap().len() < 50 << 20);
    let core = sandbox.shell("gdb -batch identity core -ex backtrace -ex 'print ids[0] > 0'");
    assert!(["crash (", "$1 = 1"].iter().all(|text| core.stdout.contains(text)), "{core}");
}
