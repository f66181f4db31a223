//! The program cannot tell that it is recorded.

use std::os::unix::process::CommandExt;

use crate::harness::{Run, Sandbox, Scenario};

#[test]
fn the_recorders_machinery_does_not_show() {
    Scenario::guest("unnoticed").matches_native();
}

#[test]
fn a_change_of_user_makes_a_process_undumpable() {
    if !rustix::process::geteuid().is_root() {
        skip!("the tests were not started by root");
    }
    let sandbox = Sandbox::new();
    sandbox.add_guest("unnoticed", &[]);
    let as_root = |script| sandbox.command("sh").uid(0).args(["-ec", script]).run().succeeds();
    let native = as_root("./unnoticed dumpable");
    as_root("backspin record -o trace ./unnoticed dumpable").prints_the_same_as(&native);
    as_root("backspin replay -a trace").prints_the_same_as(&native);
}

#[test]
fn the_late_tick_of_a_posix_timer_does_not_kill() {
    for recorded in Scenario::guest("unnoticed").argument("late_ticks").replays() {
        assert_eq!(recorded.stdout, "late_ticks: status 0\n");
    }
}

#[test]
fn namespaces_and_their_first_processes() {
    if Sandbox::new().command("unshare").args(["-Upif", "true"]).run().status != 0 {
        skip!("this machine lets no ordinary user make namespaces");
    }
    Scenario::guest("namespaces").matches_native();
}

fn undisturbed(script: &str) -> Scenario {
    Scenario::shell(script).after(|sandbox| sandbox.add_guest("undisturbed", &[]))
}

#[test]
fn no_call_is_cut_short() {
    undisturbed("./undisturbed").matches_native();
}

#[test]
fn scratch_space_changes_no_result() {
    undisturbed("THREADED=1 ./undisturbed").matches_native();
}

#[test]
fn no_call_is_cut_short_by_a_signal_that_a_sibling_takes() {
    undisturbed("SNATCHED=1 ./undisturbed").matches_native();
}

#[test]
fn no_call_is_cut_short_after_the_trace_has_ended() {
    let (sandbox, command) = (Sandbox::new(), ["env", "ENDED=1", "./undisturbed"]);
    sandbox.add_guest("undisturbed", &[]);
    let native = sandbox.shell(&command.join(" "));
    let recorded = sandbox.record(&[], &command).succeeds().complains_of(&["trap flag"]);
    assert_eq!(recorded.stdout, native.stdout, "{recorded}");
}
