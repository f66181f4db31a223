//! One small program for each part of the kernel's interface.

use std::os::unix::process::CommandExt;

use crate::harness::{Run, Sandbox, Scenario};

#[test]
fn fork_vfork_clone_exec_and_wait() {
    Scenario::guest("processes").exiting_with(7).matches_native();
}

#[test]
fn threads_and_futexes() {
    Scenario::guest("threads").matches_native();
}

#[test]
fn threads_under_musl() {
    Scenario::guest_built_by("musl-gcc", "handoffs", &["-static"])
        .argument("1000")
        .argument("futex")
        .matches_native();
}

#[test]
fn racing_threads() {
    Scenario::guest("race").replays();
}

#[test]
fn loops_without_syscalls() {
    Scenario::guest("spin").replays();
}

#[test]
fn a_root_in_which_every_path_finds_no_process() {
    Scenario::guest("dead_root").matches_native();
}

#[test]
fn files_and_pipes() {
    Scenario::guest("files").matches_native();
}

#[test]
fn sockets() {
    Scenario::guest("sockets").matches_native();
}

#[test]
fn poll_select_and_epoll() {
    Scenario::guest("polling").matches_native();
}

#[test]
fn mappings() {
    Scenario::guest("mappings").matches_native();
}

#[test]
fn vdso_rdtsc_and_randomness() {
    for scenario in [
        Scenario::guest("chance"),
        Scenario::guest_built_by("cc", "chance", &["-static"]),
        Scenario::guest_built_by("musl-gcc", "chance", &[]),
    ] {
        let [fast, slow] = scenario.replays();
        assert_ne!(fast.stdout, slow.stdout);
    }
}

#[test]
fn cpuid_is_recorded_and_hides_what_cannot_be() {
    for recorded in Scenario::guest("cpuid").replays() {
        assert!(recorded.stdout.contains("rdrand: 0\nrdseed: 0, rdpid: 0, rtm: 0\n"), "{recorded}");
    }
}

#[test]
fn faults() {
    Scenario::guest("faults").exiting_with(128 + 11).matches_native();
}

#[test]
fn signals_at_syscalls() {
    Scenario::guest("signals").exiting_with(128 + 13).matches_native();
}

#[test]
fn syscalls_clobber_nothing() {
    Scenario::guest("registers").matches_native();
}

#[test]
fn mappings_that_the_recorder_forbids() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("forbidden_mappings", &[]);
    for options in [&[][..], &["-n"]] {
        let recorded = sandbox.record(options, &["./forbidden_mappings"]).succeeds();
        recorded.complains_of(&["own memory", "TCP socket"]);
        assert_eq!(sandbox.replay().succeeds().stdout, "still recorded\n");
    }
}

#[test]
fn root_drops_its_privileges() {
    if !rustix::process::geteuid().is_root() {
        skip!("the tests were not started by root");
    }
    // Root has no CAP_SYS_RESOURCE in a container.
    let script = "setpriv --bounding-set -sys_resource backspin record -o trace \
        setpriv --reuid 65534 sh -c 'ulimit -s 4096; id -u'; backspin replay -a trace";
    let sandbox = Sandbox::new();
    let both = sandbox.command("sh").uid(0).args(["-ec", script]).run();
    assert_eq!(both.succeeds().stdout, "65534\n65534\n");
}

#[test]
fn mxcsr_survives_while_vector_registers_are_zero() {
    Scenario::guest("mxcsr").matches_native();
}
