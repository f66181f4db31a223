//! The kernel enforces the program's own seccomp filters, while it is recorded and afterwards.

use crate::harness::{PATHS, Sandbox};

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.add_guest("sandboxed", &[]);
    sandbox
}

fn behaves_as_natively(ending: &str) {
    let (sandbox, setting) = (sandbox(), format!("ENDING={ending}"));
    for case in ["verdicts", "strict", "synchronized", "narrow", "listener"] {
        let command = ["env", &setting, "./sandboxed", case];
        let native = sandbox.shell(&command.join(" "));
        for options in PATHS {
            let recorded = sandbox.record(options, &command).succeeds();
            assert_eq!(recorded.stdout, native.stdout, "{recorded}");
            let has_ended = recorded.stderr.contains("trap flag");
            // Under an outer filter there is no strict mode, and that case returns at once.
            assert!(has_ended == (ending != "never") || case == "strict", "{recorded}");
            let replayed = sandbox.replay().succeeds();
            assert!(has_ended || replayed.stdout == native.stdout, "{replayed}");
        }
    }
}

#[test]
fn filters_hold_while_recording() {
    behaves_as_natively("never");
}

#[test]
fn filters_outlive_the_trace() {
    behaves_as_natively("after");
}

#[test]
fn filters_can_be_installed_after_the_trace() {
    behaves_as_natively("before");
}

#[test]
fn no_site_of_the_recorder_leads_past_a_filter() {
    let sandbox = sandbox();
    let recorded = sandbox.record(&[], &["./sandboxed", "jumps"]).succeeds();
    assert_eq!(recorded.stdout, "jumps: status 0\n", "{recorded}");
}

#[test]
fn filters_are_recorded_without_syscall_user_dispatch() {
    let sandbox = sandbox();
    sandbox.add_guest("refusing", &[]);
    let native = sandbox.shell("ENDING=never ./refusing ./sandboxed");
    let script = "ENDING=never NO_DISPATCH=1 ./refusing backspin record ./sandboxed";
    sandbox.shell(script).prints_the_same_as(&native);
    sandbox.replay().succeeds().prints_the_same_as(&native);
}
