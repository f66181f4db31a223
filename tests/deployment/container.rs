//! An image that holds only Backspin and a static program, under Docker's default restrictions.

use std::fs;
use std::process::Command;

use linux_raw_sys::errno::{ENOSYS, EPERM};
use rustix::process::{Pid, Signal, kill_process};
use syscalls::Sysno;

use super::{confined, info, refusal, refusal_if, replay};
use crate::harness::{PATHS, Run, Sandbox};

/// What Docker's default profile does not allow at all.
const DENIED: &str = "syslog uselib ustat sysfs vhangup pivot_root _sysctl chroot acct \
    settimeofday mount umount2 swapon swapoff reboot sethostname setdomainname iopl ioperm \
    create_module init_module delete_module get_kernel_syms query_module quotactl nfsservctl \
    getpmsg putpmsg afs_syscall tuxcall security lookup_dcookie clock_settime vserver mbind \
    set_mempolicy get_mempolicy kexec_load add_key request_key keyctl migrate_pages unshare \
    move_pages perf_event_open fanotify_init open_by_handle_at setns kcmp finit_module \
    kexec_file_load bpf userfaultfd uprobe io_uring_setup io_uring_enter io_uring_register \
    open_tree move_mount fsopen fsconfig fsmount fspick pidfd_getfd process_madvise mount_setattr \
    quotactl_fd set_mempolicy_home_node lsm_get_self_attr lsm_set_self_attr lsm_list_modules \
    open_tree_attr file_getattr file_setattr";
const NAMESPACE_FLAGS: u32 = 0x7e02_0000;
const ALLOWED_PERSONALITY: u32 = 0x2_0008;
/// `AF_ALG` and `AF_VSOCK`.
const DENIED_FAMILIES: [u32; 2] = [38, 40];

pub fn refusals() -> impl Iterator<Item = String> {
    let any_of = |call, flags: u32| {
        let bits = (0..32).map(|bit| 1 << bit).filter(move |bit| flags & bit != 0);
        bits.map(move |bit| refusal_if(call, EPERM, 0, bit, bit))
    };
    (DENIED.split(' ').map(|name| refusal(name.parse().unwrap(), EPERM)))
        .chain([refusal(Sysno::clone3, ENOSYS)])
        .chain(any_of(Sysno::clone, NAMESPACE_FLAGS))
        .chain(any_of(Sysno::personality, !ALLOWED_PERSONALITY))
        .chain(DENIED_FAMILIES.map(|family| refusal_if(Sysno::socket, EPERM, 0, !0, family)))
}

fn image(guest: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.add_guest("confine", &[]);
    sandbox.add_guest(guest, &["-static"]);
    sandbox.shell(&format!("mkdir -p root/proc root/work; cp bin/backspin {guest} root"));
    sandbox
}

fn inside(sandbox: &Sandbox, arguments: &[&str]) -> Command {
    let options: Vec<_> = refusals().chain(["root=root".into()]).collect();
    let mut command = confined(sandbox, &options, &["/backspin"]);
    command.args(arguments);
    command
}

#[test]
fn threads_are_recorded_replayed_and_packed_inside_and_replay_outside() {
    for (guest, options) in [("threads", PATHS[0]), ("threads", PATHS[1]), ("spin", PATHS[0])] {
        let sandbox = image(guest);
        let mut record = inside(&sandbox, &["record", "-o", "/work/trace"]);
        let recorded = record.args(options).arg(format!("/{guest}")).run().succeeds();
        assert!(recorded.stderr.is_empty() && !recorded.stdout.is_empty(), "{recorded}");
        inside(&sandbox, &["pack", "-o", "/work/packed", "/work/trace"]).run().succeeds();
        for trace in ["/work/trace", "/work/packed"] {
            let replayed = inside(&sandbox, &["replay", "-a", trace]).run();
            replayed.succeeds().prints_the_same_as(&recorded);
        }
        replay(&sandbox, "root/work/packed").succeeds().prints_the_same_as(&recorded);
    }
}

#[test]
fn a_window_is_kept_and_packed_inside_while_it_is_recorded() {
    let sandbox = image("changing_heap");
    sandbox.shell("head -c 262100 /dev/urandom >root/parts");
    let record = ["record", "-o", "/work/trace", "--keep-last=200ms", "--stats", "/changing_heap"];
    let running = inside(&sandbox, &record).start();
    running.wait_for("round 1 ");
    sandbox.shell("until ls root/work/trace/snapshot-[3-9]*; do sleep .05; done");
    inside(&sandbox, &["pack", "-o", "/work/packed", "/work/trace"]).run().succeeds();
    sandbox.write("root/stop", "");
    let recorded = running.finish().succeeds();
    assert!(recorded.statistic("twins") > 0, "{recorded}");
    for trace in ["/work/trace", "/work/packed"] {
        let kept = inside(&sandbox, &["replay", "-a", trace]).run().succeeds().stdout;
        assert!(!kept.is_empty() && recorded.stdout.contains(&kept), "{trace}: {kept}");
    }
    assert!(info(&sandbox, "root/work/trace")["first_event"].as_u64() > Some(1));
}

/// Such a replay starts threads of its own, where there is a second core.
#[test]
fn several_programs_replay_inside() {
    let sandbox = image("threads");
    sandbox.shell("cp $(command -v busybox) root");
    let script = "/threads | /busybox cat; /threads";
    let record = ["record", "-o", "/work/trace", "/busybox", "sh", "-c", script];
    let recorded = inside(&sandbox, &record).run().succeeds();
    assert!(recorded.stderr.is_empty() && !recorded.stdout.is_empty(), "{recorded}");
    let replayed = inside(&sandbox, &["replay", "-a", "/work/trace"]).run();
    replayed.succeeds().prints_the_same_as(&recorded);
}

#[test]
fn as_pid_1_it_reaps_orphans_forwards_signals_and_ends_with_the_program() {
    let sandbox = image("service");
    let running = inside(&sandbox, &["record", "-o", "/work/trace", "/service"]).start();
    running.wait_for("ready, under 1\n");
    let pid = fs::read_to_string(sandbox.path("pid")).unwrap().parse().unwrap();
    kill_process(Pid::from_raw(pid).unwrap(), Signal::TERM).unwrap();
    let recorded = running.finish().exits_with(5);
    assert!(recorded.stdout.ends_with("stopping\n"), "{recorded}");
    replay(&sandbox, "root/work/trace").succeeds().prints_the_same_as(&recorded);
}

#[test]
fn doctor_says_what_a_container_lacks() {
    let report = inside(&image("service"), &["doctor"]).run().succeeds();
    for finding in ["slower   userfaultfd", "slower   pidfd_getfd", "record -o DIR", "can record"] {
        assert!(report.stdout.contains(finding), "{finding}: {report}");
    }
}
