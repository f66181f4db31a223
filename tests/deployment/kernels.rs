//! Hosts that lack something: what Linux has gained since 5.4, or what recording cannot do without.

use linux_raw_sys::errno::{EINVAL, ENOSYS, ENOTTY, EPERM};
use linux_raw_sys::general::{O_EXCL, UFFD_USER_MODE_ONLY};
use linux_raw_sys::ioctl::UFFDIO_API;
use syscalls::Sysno;

use super::{confined, refusal, refusal_if};
use crate::harness::{Run, Sandbox};

const PAGEMAP_SCAN: u32 = 0xc060_6610;

/// Records and replays threads that are preempted, and others that take turns at syscalls.
#[track_caller]
fn works_without(options: &[String], finding: Option<&str>) {
    let sandbox = Sandbox::new();
    ["confine", "spin", "threads"].into_iter().for_each(|guest| sandbox.add_guest(guest, &[]));
    let run = |words: &[&str]| confined(&sandbox, options, words).run().succeeds();
    let recorded = run(&["backspin", "record", "sh", "-ec", "./spin; ./threads"]);
    assert!(recorded.stderr.is_empty(), "{recorded}");
    run(&["backspin", "replay", "-a"]).prints_the_same_as(&recorded);
    run(&["backspin", "pack", "-o", "packed"]);
    if let Some(finding) = finding {
        let report = run(&["backspin", "doctor"]);
        assert!(report.stdout.contains(&format!("slower   {finding}")), "{report}");
    }
}

fn no_request(request: u32, errno: u32) -> String {
    refusal_if(Sysno::ioctl, errno, 1, !0, request)
}

#[test]
fn without_close_range() {
    works_without(&[refusal(Sysno::close_range, ENOSYS)], Some("close_range"));
}

#[test]
fn without_pidfd_getfd() {
    works_without(&[refusal(Sysno::pidfd_getfd, ENOSYS)], Some("pidfd_getfd"));
}

#[test]
fn without_a_pidfd_for_a_thread() {
    works_without(&[refusal_if(Sysno::pidfd_open, EINVAL, 1, O_EXCL, O_EXCL)], None);
}

#[test]
fn without_an_unprivileged_userfaultfd() {
    let flag = UFFD_USER_MODE_ONLY;
    works_without(&[refusal_if(Sysno::userfaultfd, EINVAL, 0, flag, flag)], Some("userfaultfd"));
}

#[test]
fn without_asynchronous_write_protection() {
    works_without(&[no_request(UFFDIO_API, EINVAL)], Some("userfaultfd"));
}

#[test]
fn without_pagemap_scan() {
    works_without(&[no_request(PAGEMAP_SCAN, ENOTTY)], Some("PAGEMAP_SCAN"));
}

#[test]
fn without_fsgsbase() {
    works_without(&["no-fsgsbase".into()], Some("FSGSBASE"));
}

/// Sandboxes refuse some calls that are older than 5.4, and some file systems `fallocate`.
#[test]
fn without_any_call_since_linux_5_4_nor_some_before() {
    let older = [Sysno::statx, Sysno::clone3, Sysno::pidfd_open, Sysno::rseq, Sysno::fallocate];
    let newer = Sysno::iter().filter(|call| call.id() > Sysno::clone3.id());
    let calls = newer.chain(older).chain([Sysno::userfaultfd]).map(|call| refusal(call, ENOSYS));
    let rest = [no_request(PAGEMAP_SCAN, ENOTTY), "no-fsgsbase".into()];
    works_without(&calls.chain(rest).collect::<Vec<_>>(), Some("userfaultfd"));
}

#[test]
fn doctor_names_what_prevents_recording() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("confine", &[]);
    let healthy = sandbox.backspin(&["doctor"]).run().succeeds();
    assert!(healthy.stdout.ends_with("This host can record.\n"), "{healthy}");
    for (call, finding) in [
        (Sysno::ptrace, "ptrace: attaching"),
        (Sysno::process_vm_readv, "ptrace: reading memory"),
        (Sysno::seccomp, "seccomp filters"),
        (Sysno::memfd_create, "sparse shared memory"),
    ] {
        let run = |words: &[&str]| confined(&sandbox, &[refusal(call, EPERM)], words).run();
        let report = run(&["backspin", "doctor"]).exits_with(1);
        assert!(report.stdout.contains(&format!("FAILED   {finding}")), "{report}");
        assert!(!run(&["backspin", "record", "true"]).stderr.is_empty());
    }
}
