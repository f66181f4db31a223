//! Interfaces in which the supervisor plays the kernel's part, or which need its help.

use crate::harness::{Sandbox, Scenario};

#[test]
fn priority_inheriting_mutexes() {
    Scenario::guest("pi_mutexes").matches_native();
}

#[test]
fn dispatch_ethtool_counters_and_the_like() {
    Scenario::guest("interfaces").matches_native();
}

#[test]
fn the_kernel_takes_over_when_a_call_ends_the_trace() {
    let sandbox = Sandbox::new();
    for (guest, reason) in [("pi_mutexes", "modify_ldt"), ("interfaces", "32-bit syscall 65")] {
        sandbox.add_guest(guest, &[]);
        let native = sandbox.shell(&format!("./{guest} outliving"));
        if !native.stdout.ends_with("status 0\n") || native.stdout.contains("no dispatch") {
            skip!("this kernel lacks `int 0x80` or Syscall User Dispatch");
        }
        let recorded = sandbox.record(&[], &[&format!("./{guest}"), "outliving"]).succeeds();
        assert_eq!(recorded.stdout, native.stdout);
        recorded.complains_of(&[reason, "runs on"]);
        sandbox.replay().succeeds().complains_of(&[reason]);
    }
}
