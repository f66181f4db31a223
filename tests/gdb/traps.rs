//! Breakpoint conditions, and watchpoints beyond the debug registers.

use super::{debug, recorded};

/// With a stop for each of the millions of hits, these would run out of time.
#[test]
fn conditions_are_tested_inside_the_replay() {
    debug(
        &recorded("tables"),
        &[
            &["break visit if lap == 2500000"],
            &["continue", "Breakpoint 1, visit (lap=2500000)"],
            &["break visit if item->small == -2 && item->bits == 6 && lap % 400000 == 7"],
            &["reverse-continue", "Breakpoint 2, visit (lap=1600007)"],
            &["reverse-continue", "Breakpoint 2, visit (lap=1200007)"],
            &["reverse-continue", "No more reverse-execution history"],
            &["ignore 2 1"],
            &["continue", "Breakpoint 2, visit (lap=1600007)"],
            &["continue", "Breakpoint 1, visit (lap=2500000)"],
            &["info breakpoints", "target evals", "hit 2 times", "target evals", "hit 4 times"],
            &["set breakpoint always-inserted on"],
            &["condition 1 lap == 2500002"],
            &["continue", "visit (lap=2500002)"],
            &["tbreak visit"],
            &["continue", "Temporary breakpoint 3, visit (lap=2500003)"],
            &["continue", "SIGKILL"],
        ],
    );
}

#[test]
fn gdb_gets_the_conditions_that_fail_or_do_not_compile() {
    debug(
        &recorded("tables"),
        &[
            &["break visit if lap * 0.5 == 2"],
            &["continue", "visit (lap=4)"],
            &["condition 1 item->next->small == 9"],
            &["continue", "Error in testing", "visit (lap=2000000)"],
            &["condition 1 6 / (lap - 1500000) == 7"],
            &["reverse-continue", "Division by zero", "visit (lap=1500000)"],
        ],
    );
}

#[test]
fn watchpoints_are_of_any_number_and_size() {
    let watch = ["a", "b", "c", "d", "e", "f", "table", "-l own"].map(|it| format!("watch {it}"));
    let watch = watch.each_ref().map(|command| [command, "Hardware watchpoint"]);
    let mut steps: Vec<&[&str]> = vec![&["tbreak main"], &["continue"]];
    steps.extend(watch.iter().map(|step| &step[..]));
    steps.extend::<[&[&str]; 10]>([
        &["continue", ": table", "New value = {0 <repeats 17 times>, 1,", "main ("],
        &["continue", "Thread 2", ": table", "work ("],
        &["continue", ": f", "New value = 1"],
        &["continue", "Thread 1", "own", "New value = 4"],
        &["continue", ": e", "New value = 3"],
        &["reverse-continue", ": e", "New value = 0"],
        &["reverse-continue", "own", "New value = 0"],
        &["reverse-continue", ": f", "f = table[17]"],
        &["reverse-continue", ": table", "table[4000] = 2"],
        &["reverse-continue", ": table", "table[17] = 1"],
    ]);
    debug(&recorded("tables"), &steps);
}

#[test]
fn reads_are_told_from_writes() {
    debug(
        &recorded("tables"),
        &[
            &["continue", "SIGKILL"],
            &["rwatch e"],
            &["rwatch table"],
            &["reverse-continue", ": e", "__atomic_add_fetch"],
            &["reverse-continue", ": table", "f = table[17]"],
            &["continue", ": table", "work ("],
            &["continue", ": e", "Value = 4"],
            &["continue", "SIGKILL"],
        ],
    );
}

#[test]
fn of_two_watchpoints_that_a_store_covers_the_changed_one_stops() {
    debug(
        &recorded("tables"),
        &[
            &["continue", "SIGKILL"],
            &["watch table[16]"],
            &["watch table[17]"],
            &["reverse-continue", ": table[17]", "New value = 1", "rep stosq"],
        ],
    );
}

#[test]
fn a_string_instruction_that_faults_has_still_stored() {
    let sandbox = recorded("runaway");
    for watch in ["watch -l *victim", "watch -l victim[0]@8"] {
        debug(
            &sandbox,
            &[
                &["continue", "SIGSEGV"],
                &[watch],
                &["reverse-continue", "Old value", "rep stosb"],
                &["print $rcx", "= 1044480"],
                &["continue", "New value", "72340172838076673"],
                &["reverse-stepi", "Old value"],
                &["print $rcx", "= 1044480"],
                &["delete"],
                &["continue", "SIGSEGV"],
            ],
        );
    }
}
