//! Each call that has outputs, made as a program would make it.

use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use linux_raw_sys::{general as kernel, ioctl as request, prctl as option};
use syscalls::Sysno::*;

use crate::harness::{Program, alike, both, in_place, optional, steady, varying};
use crate::raw::syscall;

const CWD: u64 = libc::AT_FDCWD as u64;
const TEXT: &[u8] = b"twenty-three bytes here";

#[test]
fn reads() {
    steady(read, |p| [p.pipe(TEXT)[0], p.out(), 100]);
    steady(read, |p| [p.file(TEXT), p.out(), 7]);
    steady(pread64, |p| [p.file(TEXT), p.out(), 1024, 3]);
    steady(readv, |p| [p.pipe(TEXT)[0], p.vectors(&[5, 0, 1, 512, 9]), 5]);
    steady(preadv, |p| [p.file(TEXT), p.vectors(&[5, 6]), 2, 4]);
    steady(preadv2, |p| [p.file(TEXT), p.vectors(&[30, 6]), 2, u64::MAX]);
    varying(getrandom, |p| [p.out(), 64]);
    let pid = std::process::id().into();
    steady(process_vm_readv, |p| [pid, p.vectors(&[4, 40]), 2, p.put(&[p.put(TEXT), 23]), 1]);
    let spliced = in_place(vmsplice, |p| [p.pipe(TEXT)[0], p.vectors(&[4, 40]), 2]);
    assert_eq!((spliced.result, spliced.changed), (23, 23));
}

#[test]
fn copies_between_descriptors() {
    steady(sendfile, |p| [p.pipe(b"")[1], p.file(TEXT), p.put(&2_u64), 9]);
    steady(splice, |p| [p.file(TEXT), p.put(&2_u64), p.pipe(b"")[1], 0, 9]);
    steady(splice, |p| [p.pipe(TEXT)[0], 0, p.file(b""), p.put(&2_u64), 9]);
    optional(copy_file_range, |p| [p.file(TEXT), p.put(&2_u64), p.file(b""), p.put(&1_u64), 9]);
}

#[test]
fn paths() {
    let directory = tempfile::tempdir().unwrap();
    let path = |p: &Program, name| p.text(directory.path().join(name).as_os_str().as_bytes());
    std::fs::write(directory.path().join("file"), TEXT).unwrap();
    std::os::unix::fs::symlink("file", directory.path().join("link")).unwrap();

    steady(stat, |p| [path(p, "file"), p.out()]);
    steady(lstat, |p| [path(p, "file"), p.out()]);
    steady(newfstatat, |p| [CWD, path(p, "file"), p.out()]);
    steady(statx, |p| [CWD, path(p, "file"), 0, 0xfff, p.out()]);
    varying(fstat, |p| [p.file(TEXT), p.out()]);
    varying(statfs, |p| [path(p, "file"), p.out()]);
    varying(fstatfs, |p| [p.file(TEXT), p.out()]);
    steady(readlink, |p| [path(p, "link"), p.out(), 100]);
    steady(readlinkat, |p| [CWD, path(p, "link"), p.out(), 0xffff_ffff_0000_0002]);
    steady(getcwd, |p| [p.room(4096), 4096]);
    for list in [getdents, getdents64] {
        steady(list, |p| [p.open(open, &[path(p, ".")]), p.out(), 1024]);
    }
    optional(name_to_handle_at, |p| [CWD, path(p, "file"), p.put(&128_u32), p.out()]);
    optional(file_getattr, |p| [CWD, path(p, "file"), p.out(), 24]);
    optional(cachestat, |p| [p.file(TEXT), p.put(&[0_u64; 2]), p.out()]);
    optional(listmount, |p| [p.put(&[24, u64::MAX, 0]), p.out(), 16]);

    let p = Program::new();
    if syscall(setxattr, &[path(&p, "file"), p.text("user.a"), p.put(TEXT), 23]) == 0 {
        for (get, list) in [(getxattr, listxattr), (lgetxattr, llistxattr)] {
            steady(get, |p| [path(p, "file"), p.text("user.a"), p.out(), 100]);
            steady(list, |p| [path(p, "file"), p.out(), 1024]);
        }
        let size = alike(getxattr, |p| [path(p, "file"), p.text("user.a"), p.out(), 0]);
        assert_eq!((size.result, size.changed), (23, 0));
        optional(listxattrat, |p| [CWD, path(p, "file"), 0, p.out(), 1024]);
        let indirect = in_place(getxattrat, |p| {
            [CWD, path(p, "file"), 0, p.text("user.a"), p.put(&[p.out(), 100]), 16]
        });
        assert!(indirect.changed == 23 || indirect.result < 0);
    }
}

#[test]
fn descriptors() {
    varying(pipe, |p| [p.out()]);
    varying(pipe2, |p| [p.out(), 0]);
    for command in [kernel::F_GETLK, kernel::F_OFD_GETLK] {
        steady(fcntl, |p| [p.file(TEXT), command.into(), p.put(&[1_u64, 0, 0, 0])]);
    }
    steady(fcntl, |p| [p.file(TEXT), kernel::F_GETOWN_EX.into(), p.out()]);
    optional(fcntl, |p| [p.file(TEXT), kernel::F_GET_RW_HINT.into(), p.out()]);
    for code in [request::FIONREAD, request::FIOQSIZE, request::FIGETBSZ] {
        optional(ioctl, |p| [p.file(TEXT), code.into(), p.out()]);
    }
    for code in [request::FS_IOC_GETFLAGS, request::FS_IOC_GETVERSION, request::FS_IOC_FSGETXATTR] {
        optional(ioctl, |p| [p.file(TEXT), code.into(), p.out()]);
    }
    optional(ioctl, |p| [p.file(TEXT), request::FS_IOC_FIEMAP.into(), p.put(&[0, u64::MAX, 0, 4])]);
}

#[test]
fn terminals() {
    use request::*;
    let terminal =
        |p: &Program| p.open(open, &[p.text("/dev/ptmx"), (libc::O_RDWR | libc::O_NOCTTY) as u64]);
    let settings = [TCGETS, TCGETS2, TCGETA, TIOCGWINSZ, TIOCGLCKTRMIOS, TIOCGETD, TIOCGSOFTCAR];
    let states = [TIOCGPTLCK, TIOCGPKT, TIOCGEXCL, TIOCOUTQ, FIONREAD, TIOCGPGRP];
    for code in settings.into_iter().chain(states) {
        steady(ioctl, |p| [terminal(p), code.into(), p.out()]);
    }
    for code in [TIOCGPTN, TIOCGDEV] {
        varying(ioctl, |p| [terminal(p), code.into(), p.out()]);
    }
}

#[test]
fn waits_on_descriptors() {
    let entry = |fd: u64| fd | (libc::POLLIN as u64) << 32 | 0x7777 << 48;
    let entries = |p: &Program| p.put(&[entry(p.pipe(TEXT)[0]), entry(p.pipe(b"")[0])]);
    varying(poll, |p| [entries(p), 2, 1000]);
    varying(ppoll, |p| [entries(p), 2, p.put(&[5_u64, 0]), 0, 8]);

    let shared = Program::new();
    let [full, empty] = [shared.pipe(TEXT)[0], shared.pipe(b"")[0]];
    let mut set = [0_u64; 16];
    for fd in [full, empty] {
        set[fd as usize / 64] |= 1 << (fd % 64);
    }
    for number in [select, pselect6] {
        steady(number, |p| [full.max(empty) + 1, p.put(&set), p.put(&set), p.put(&set), 0]);
        varying(number, |p| [0, 0, 0, 0, p.put(&[0_u64, 1000])]);
    }

    let watcher = |p: &Program| {
        let watcher = p.open(epoll_create1, &[]);
        assert_eq!(syscall(epoll_ctl, &[watcher, 1, full, p.put(&[1_u32, 2, 3])]), 0);
        watcher
    };
    steady(epoll_wait, |p| [watcher(p), p.out(), 8, 1000]);
    steady(epoll_pwait, |p| [watcher(p), p.out(), 8, 1000, 0, 8]);
    optional(epoll_pwait2, |p| [watcher(p), p.out(), 8, 0, 0, 8]);
}

#[test]
fn children() {
    #[allow(clippy::zombie_processes, reason = "the call under test waits")]
    let child = || u64::from(Command::new("true").spawn().unwrap().id());
    varying(wait4, |p| [child(), p.out(), 0, p.out()]);
    varying(waitid, |p| [libc::P_PID.into(), child(), p.out(), libc::WEXITED as u64, p.out()]);

    let mut sleeper = Command::new("sleep").arg("10").spawn().unwrap();
    let early = alike(wait4, |p| [sleeper.id().into(), p.out(), libc::WNOHANG as u64, p.out()]);
    sleeper.kill().and_then(|()| sleeper.wait()).unwrap();
    assert_eq!((early.result, early.changed), (0, 0));
}

#[test]
fn identity_limits_and_scheduling() {
    steady(uname, |p| [p.out()]);
    varying(sysinfo, |p| [p.out()]);
    steady(getresuid, |p| [p.out(), p.out(), p.out()]);
    steady(getresgid, |p| [p.out(), p.out(), p.out()]);
    assert!(alike(getgroups, |p| [256, p.out()]).result >= 0);
    assert_eq!(alike(getgroups, |p| [0, p.out()]).changed, 0);
    steady(capget, |p| [p.put(&[kernel::_LINUX_CAPABILITY_VERSION_3, 0]), p.out()]);
    steady(capget, |p| [p.put(&[0_u32, 0]), 0]);
    steady(getrlimit, |p| [0, p.out()]);
    steady(prlimit64, |p| [0, 0, 0, p.out()]);
    varying(getrusage, |p| [0, p.out()]);
    varying(times, |p| [p.out()]);
    varying(getcpu, |p| [p.out(), p.out()]);
    steady(sched_getaffinity, |p| [0, 1024, p.out()]);
    steady(sched_getparam, |p| [0, p.out()]);
    steady(sched_getattr, |p| [0, p.out(), 200, 0]);
    varying(sched_rr_get_interval, |p| [0, p.out()]);
    optional(get_robust_list, |p| [0, p.out(), p.out()]);
    optional(lsm_list_modules, |p| [p.out(), p.put(&1024_u32)]);
    optional(keyctl, |p| [31, p.out(), 16]);
    optional(seccomp, |p| [3, 0, p.out()]);
    for command in [option::PR_GET_NAME, option::PR_GET_PDEATHSIG, option::PR_GET_CHILD_SUBREAPER] {
        steady(prctl, |p| [command.into(), p.out()]);
    }
    optional(prctl, |p| [option::PR_GET_TID_ADDRESS.into(), p.out()]);
    optional(prctl, |p| [option::PR_GET_AUXV.into(), p.out(), 1024]);
    for command in [0x1003, 0x1004, 0x1021, 0x1022] {
        optional(arch_prctl, |p| [command, p.out()]);
    }
}

#[test]
fn memory() {
    steady(mincore, |p| [p.memory.0.start.0, 3 * 4096 + 1, p.out()]);
    optional(get_mempolicy, |p| [p.out(), p.out(), 1025, 0, 0]);
    optional(move_pages, |p| [0, 2, p.put(&[p.memory.0.start.0; 2]), 0, p.out()]);
    let wake_and_set = u64::from(kernel::FUTEX_WAKE_OP);
    let woken = in_place(futex, |p| [p.out(), wake_and_set, 1, 1, p.out(), 7 << 12]);
    assert_eq!((woken.result, woken.changed), (0, 4));
}

#[test]
fn signals() {
    steady(rt_sigaction, |p| [libc::SIGUSR2 as u64, 0, p.out(), 8]);
    steady(rt_sigprocmask, |p| [0, 0, p.out(), 8]);
    steady(rt_sigpending, |p| [p.out(), 8]);
    steady(sigaltstack, |p| [0, p.out()]);
    let signal = libc::SIGUSR1 as u64;
    steady(rt_sigtimedwait, |p| {
        let mask = p.put(&(1_u64 << (signal - 1)));
        syscall(rt_sigprocmask, &[libc::SIG_BLOCK as u64, mask, 0, 8]);
        syscall(tkill, &[syscall(gettid, &[]) as u64, signal]);
        [mask, p.out(), p.put(&[5_u64, 0]), 8]
    });
}

#[test]
fn clocks_and_timers() {
    varying(clock_gettime, |p| [1, p.out()]);
    steady(clock_getres, |p| [1, p.out()]);
    varying(gettimeofday, |p| [p.out(), p.out()]);
    varying(time, |p| [p.out()]);
    optional(adjtimex, |p| [p.put(&0_u32)]);
    steady(getitimer, |p| [1, p.out()]);
    steady(setitimer, |p| [1, p.put(&[0_u64; 4]), p.out()]);
    assert_eq!(alike(nanosleep, |p| [p.put(&[0_u64, 1]), p.out()]).changed, 0);
    assert_eq!(alike(clock_nanosleep, |p| [1, 0, p.put(&[0_u64, 1]), p.out()]).changed, 0);
    steady(timerfd_gettime, |p| [p.open(timerfd_create, &[1]), p.out()]);
    steady(timerfd_settime, |p| [p.open(timerfd_create, &[1]), 0, p.put(&[0_u64; 4]), p.out()]);

    let mut timer = 0_u32;
    assert_eq!(syscall(timer_create, &[1, 0, &raw mut timer as u64]), 0);
    varying(timer_create, |p| [1, 0, p.out()]);
    steady(timer_gettime, |p| [timer.into(), p.out()]);
    steady(timer_settime, |p| [timer.into(), 0, p.put(&[0_u64; 4]), p.out()]);
}

/// A System V object, which outlives the process unless it is removed.
struct Ipc(syscalls::Sysno, u64);

impl Drop for Ipc {
    fn drop(&mut self) {
        syscall(self.0, &[self.1, libc::IPC_RMID as u64, libc::IPC_RMID as u64]);
    }
}

#[test]
fn system_v_ipc() {
    let (status, info) = (libc::IPC_STAT as u64, libc::IPC_INFO as u64);
    let segment = Ipc(shmctl, syscall(shmget, &[0, 4096, 0o600]) as u64);
    let set = Ipc(semctl, syscall(semget, &[0, 5, 0o600]) as u64);
    let queue = Ipc(msgctl, syscall(msgget, &[0, 0o600]) as u64);
    if segment.1 as i64 == -i64::from(libc::ENOSYS) {
        skip!("this kernel has no System V IPC");
    }
    for command in [status, info, 14] {
        varying(shmctl, |p| [segment.1, command, p.out()]);
    }
    for command in [status, info, 13, 19] {
        varying(semctl, |p| [set.1, 0, command, p.out()]);
    }
    for command in [status, info, 12] {
        varying(msgctl, |p| [queue.1, command, p.out()]);
    }
    steady(msgrcv, |p| {
        assert_eq!(syscall(msgsnd, &[queue.1, p.put(&[7_u64, 8, 9]), 13]), 0);
        [queue.1, p.out(), 100]
    });
}

#[test]
fn message_queues() {
    let p = Program::new();
    let name = p.text(format!("backspin-test-{}", std::process::id()));
    let flags = (libc::O_RDWR | libc::O_CREAT | libc::O_EXCL) as u64;
    let queue = syscall(mq_open, &[name, flags, 0o600, p.put(&[0_u64, 2, 64, 0, 0, 0, 0, 0])]);
    if queue < 0 {
        skip!("message queues are unavailable: {queue}");
    }
    syscall(mq_unlink, &[name]);
    let queue = p.keep(crate::raw::own(queue));
    steady(mq_getsetattr, |p| [queue, 0, p.out()]);
    steady(mq_timedreceive, |p| {
        assert_eq!(syscall(mq_timedsend, &[queue, p.put(TEXT), 23, 3]), 0);
        [queue, p.out(), 64, p.out()]
    });
}

#[test]
fn failures_write_nothing() {
    let runs = [
        both(read, |p| [u64::MAX, p.out(), 100]),
        both(readv, |p| [p.pipe(TEXT)[0], p.out(), 1025]),
        both(stat, |p| [p.text(""), p.out()]),
        both(ioctl, |p| [p.pipe(b"")[0], request::TCGETS.into(), p.out()]),
        both(epoll_wait, |p| [p.open(epoll_create1, &[]), p.out(), u64::MAX, 0]),
    ];
    for run in runs.iter().flatten() {
        assert!(run.result < 0 && run.changed == 0);
    }
}
