//! Asks the real kernel what each filter does with a syscall, in a traced child.
#![allow(unsafe_code)]

use backspin_seccomp_filter::{FOREIGN_ABI, NATIVE_ABI, Program, record, replay};
use libc::{SYS_getpid, SYS_getuid, SYS_openat, SYS_write, c_long};

const PAGE: u64 = 0x5510_0000_1000;
const SYSCALL: [u8; 2] = [0x0f, 0x05];
const INT_80: [u8; 2] = [0xcd, 0x80];
const X32: c_long = 1 << 30;

#[derive(Debug, PartialEq)]
enum Verdict {
    Allowed,
    Denied,
    Traced(u32),
    Killed(i32),
}

/// Never returns. Runs `instruction` so that it ends at `end`, with -1 as its first argument, then
/// raises `SIGTRAP`.
fn child(filter: &Program, instruction: [u8; 2], end: u64, number: c_long) -> ! {
    // mov rax, rsi; the instruction; int3
    let code = [0x48, 0x89, 0xf0, instruction[0], instruction[1], 0xcc];
    let start = end - 5;
    let program =
        libc::sock_fprog { len: filter.len() as u16, filter: filter.as_ptr().cast_mut().cast() };
    let protection = libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
    // SAFETY: this process is a throwaway copy that makes only raw syscalls, and the code is
    // written to the two pages just mapped.
    unsafe {
        libc::alarm(10);
        libc::mmap((start & !0xfff) as *mut _, 8192, protection, flags, -1, 0);
        (start as *mut [u8; 6]).write(code);
        libc::ptrace(libc::PTRACE_TRACEME, 0, 0, 0);
        libc::kill(libc::getpid(), libc::SIGSTOP);
        libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program), 0);
        std::mem::transmute::<u64, extern "C" fn(c_long, c_long) -> !>(start)(-1, number)
    }
}

fn verdict(filter: &Program, instruction: [u8; 2], end: u64, number: c_long) -> Verdict {
    // SAFETY: every request names our own child, and every pointer is to a local of the right type.
    unsafe {
        let pid = libc::fork();
        assert!(pid >= 0);
        if pid == 0 {
            child(filter, instruction, end, number);
        }
        let (mut status, mut message) = (0, 0_u64);
        let mut registers: libc::user_regs_struct = std::mem::zeroed();
        libc::waitpid(pid, &mut status, 0);
        let options = libc::PTRACE_O_TRACESECCOMP | libc::PTRACE_O_EXITKILL;
        libc::ptrace(libc::PTRACE_SETOPTIONS, pid, 0, c_long::from(options));
        libc::ptrace(libc::PTRACE_CONT, pid, 0, 0_u64);
        libc::waitpid(pid, &mut status, 0);
        libc::ptrace(libc::PTRACE_GETEVENTMSG, pid, 0, &mut message);
        libc::ptrace(libc::PTRACE_GETREGS, pid, 0, &mut registers);
        libc::kill(pid, libc::SIGKILL);
        libc::waitpid(pid, &mut 0, 0);
        match libc::WSTOPSIG(status) {
            _ if status >> 16 == libc::PTRACE_EVENT_SECCOMP => Verdict::Traced(message as u32),
            libc::SIGTRAP if registers.rax as i32 == -libc::EPERM => Verdict::Denied,
            libc::SIGTRAP => Verdict::Allowed,
            signal => Verdict::Killed(signal),
        }
    }
}

#[test]
fn only_calls_from_the_page_go_untraced() {
    for filter in [record(PAGE), replay(PAGE)] {
        for end in [PAGE, PAGE + 100, PAGE + 4095] {
            assert_eq!(verdict(&filter, SYSCALL, end, SYS_getpid), Verdict::Allowed, "{end:#x}");
        }
        for end in [PAGE - 1, PAGE + 4096, PAGE + (1 << 32), PAGE - (1 << 32)] {
            let verdict = verdict(&filter, SYSCALL, end, SYS_getpid);
            assert_eq!(verdict, Verdict::Traced(NATIVE_ABI), "{end:#x}");
        }
    }
}

#[test]
fn foreign_calls_are_traced_and_marked_from_anywhere() {
    for filter in [record(PAGE), replay(PAGE)] {
        for end in [PAGE + 100, PAGE + 5000] {
            let x32 = verdict(&filter, SYSCALL, end, X32 | SYS_getpid);
            assert_eq!(x32, Verdict::Traced(FOREIGN_ABI));
            // A kernel without i386 emulation has no `int 0x80`.
            let i386 = verdict(&filter, INT_80, end, 20);
            assert!(matches!(i386, Verdict::Traced(FOREIGN_ABI) | Verdict::Killed(libc::SIGSEGV)));
        }
        assert_eq!(verdict(&filter, SYSCALL, PAGE + 5000, -2), Verdict::Traced(NATIVE_ABI));
    }
}

#[test]
fn replay_denies_what_it_does_not_need() {
    for number in [SYS_openat, SYS_write, SYS_getuid] {
        assert_eq!(verdict(&record(PAGE), SYSCALL, PAGE + 100, number), Verdict::Allowed);
        assert_eq!(verdict(&replay(PAGE), SYSCALL, PAGE + 100, number), Verdict::Denied);
    }
    for number in [libc::SYS_munmap, libc::SYS_mprotect, libc::SYS_recvmsg, libc::SYS_close] {
        assert_eq!(verdict(&replay(PAGE), SYSCALL, PAGE + 100, number), Verdict::Allowed);
    }
}
