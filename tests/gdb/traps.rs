//! Breakpoint conditions, and watchpoints beyond the debug registers.

use super::{debug, recorded};
use crate::harness::Sandbox;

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

/// There are more breakpoints than debug registers.
#[test]
fn a_program_that_reads_its_code_sees_no_breakpoint() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("reads_code", &["-O0"]);
    let sum = sandbox.record(&[], &["./reads_code", "sum"]).succeeds().stdout;
    let names = ["first", "second", "third", "fourth", "fifth", "sixth"];
    for count in [1, names.len()] {
        let breaks: Vec<_> = names[..count].iter().map(|name| format!("break {name}")).collect();
        let mut steps: Vec<_> = breaks.iter().map(|command| vec![&**command]).collect();
        steps.push(vec!["continue", sum.trim(), "first (number=-6)"]);
        steps.extend(names[1..count].iter().map(|name| vec!["continue", name]));
        steps.push(vec!["continue", "exited with 0"]);
        steps.push(vec!["reverse-continue", names[count - 1]]);
        debug(&sandbox, &steps.iter().map(Vec::as_slice).collect::<Vec<_>>());
    }
}

#[test]
fn a_breakpoint_leaves_what_else_lies_at_its_address_alone() {
    let sandbox = recorded("reads_code");
    for count in [1, 8] {
        let breaks: Vec<_> = (1..=count).map(|at| format!("break *0x3000000{at:x}")).collect();
        let mut steps = vec![
            vec!["tbreak generated_code_is_ready"],
            vec!["continue", "earlier 1111111111111111"],
        ];
        steps.extend(breaks.iter().map(|command| vec![&**command]));
        steps.extend(vec![vec!["reverse-continue", "Breakpoint", "0x000000003"]; count]);
        steps.extend([vec!["break *asks"], vec!["reverse-continue", "cpuid"]]);
        steps.extend([vec!["reverse-continue", "No more"], vec!["continue", "cpuid"]]);
        steps.extend(vec![vec!["continue", "Breakpoint", "0x000000003"]; count]);
        steps.extend([vec!["break *traps"], vec!["continue", "data 0", "int3"]]);
        steps.extend([vec!["continue", "SIGTRAP"], vec!["continue", "exited with 0"]]);
        debug(&sandbox, &steps.iter().map(Vec::as_slice).collect::<Vec<_>>());
    }
}

#[test]
fn a_watchpoint_sees_stores_through_another_view() {
    debug(
        &recorded("views"),
        &[
            &["tbreak begin"],
            &["continue"],
            &["watch -l shown[1]"],
            &["continue", "New value = 1", "scribble"],
            &["continue", "New value = 2", "scribble"],
            &["continue", "exited with 0"],
            &["reverse-continue", "New value = 1", "scribble"],
            &["reverse-continue", "New value = 0", "scribble"],
        ],
    );
}

#[test]
fn a_watchpoint_stops_inside_a_long_string_instruction() {
    let filled = |text| ["printf \"{%d, %d, %d}\", from[999], from[1001], from[30001]", text];
    debug(
        &recorded("views"),
        &[
            &["tbreak begin"],
            &["continue"],
            &["watch from[1000]"],
            &["watch from[30000]"],
            &["continue", "from[1000]", "New value = 7"],
            &filled("{7, 0, 0}"),
            &["checkpoint"],
            &["continue", "from[30000]", "New value = 7"],
            &filled("{7, 7, 0}"),
            &["reverse-continue", "from[30000]", "New value = 0"],
            &["reverse-continue", "from[1000]", "New value = 0"],
            &filled("{7, 0, 0}"),
            &["delete"],
            &["rwatch from[4000]"],
            &["continue", "Value = 7", "rep movsq"],
            &["printf \"{%d, %d}\", to[4000], to[4008]", "{7, 0}"],
            &["stepi"],
            &["print/d to[65535]", "= 7"],
            &["restart 1"],
            &filled("{7, 0, 0}"),
            &["delete"],
            &["continue", "exited with 0"],
        ],
    );
}
