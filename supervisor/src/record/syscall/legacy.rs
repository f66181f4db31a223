//! The old ways into the kernel: the vsyscall page, and `int 0x80`.
//!
//! Such a call is skipped, and its x86-64 equivalent made in its place.

use anyhow::{Result, ensure};
use linux_raw_sys::errno::ENOSYS;
use syscalls::Sysno::{self, *};
use trace_format::syscalls::Args;
use trace_format::{Addr, Event, Registers};

use super::Call;
use crate::record::model::Thread;
use crate::record::recorder::Recorder;
use crate::tracee::{OldStop as Stop, Resume};

const VSYSCALL_PAGE: Addr = Addr(0xffff_ffff_ff60_0000);

/// The i386 calls whose arguments and outputs are laid out as on x86-64.
#[rustfmt::skip]
const EQUIVALENTS: &[(u32, Sysno)] = &[
    (1, exit), (3, read), (4, write), (5, open), (6, close), (8, creat), (10, unlink), (12, chdir),
    (15, chmod), (20, getpid), (27, alarm), (29, pause), (33, access), (37, kill), (38, rename),
    (39, mkdir), (40, rmdir), (41, dup), (42, pipe), (45, brk), (60, umask), (63, dup2),
    (64, getppid), (85, readlink), (91, munmap), (118, fsync), (122, uname), (125, mprotect),
    (158, sched_yield), (183, getcwd), (199, getuid), (200, getgid), (201, geteuid), (202, getegid),
    (224, gettid), (238, tkill), (252, exit_group), (270, tgkill), (295, openat), (355, getrandom),
];

fn i386_args(registers: &Registers) -> Args {
    let Registers { rbx, rcx, rdx, rsi, rdi, rbp, .. } = *registers;
    [rbx, rcx, rdx, rsi, rdi, rbp].map(|argument| argument & 0xffff_ffff)
}

impl Recorder {
    /// `registers` have the call's number in `rax`.
    pub fn on_legacy_call(&mut self, thread: &mut Thread, registers: Registers) -> Result<()> {
        self.stats.count_stop("legacy syscall");
        self.journal.recycle(&thread.group);
        let number = registers.rax as u32;
        if registers.ip() >= VSYSCALL_PAGE {
            self.journal.log(thread, &Call::new(number, &registers).enter_event());
            return self.on_vsyscall(thread, registers);
        }

        self.journal.log(thread, &Event::Enter(trace_format::Call::new(number, 0, &registers)));
        // Unlike `syscall`, it leaves `rcx` and `r11` alone.
        self.journal.log_registers(thread, &registers);
        let Some((_, equivalent)) = EQUIVALENTS.iter().find(|(known, _)| *known == number) else {
            self.journal.warn(format!(
                "refused the program's 32-bit syscall {number}: `int 0x80` is recorded only for \
                 calls that have an exact x86-64 equivalent"
            ));
            return self.skip_call(thread, &registers, -i64::from(ENOSYS));
        };
        let program = Registers { orig_rax: equivalent.id() as u64, ..registers };
        let mut translated = program;
        translated.set_syscall_args(i386_args(&registers));
        let mut call = Call::new(equivalent.id() as u32, &translated);
        (call.registers, call.i386_number) = (program, Some(number));
        let signals_go_first = thread.signals_go_before(&call)?;
        thread.left_handler = false;
        if signals_go_first {
            return self.rewind(thread, registers);
        }
        thread.task.ring_doorbell()?;
        thread.task.set_registers(&translated)?;
        self.begin(thread, call)
    }

    fn on_vsyscall(&mut self, thread: &mut Thread, entered: Registers) -> Result<()> {
        // The kernel kills a thread whose `rip` changes here, so it has to return by itself first.
        let task = thread.task;
        task.set_registers(&entered.normalized())?;
        task.interrupt()?;
        task.resume(Resume::Continue)?;
        let stop = task.old_wait()?;
        if !matches!(stop, Stop::Interrupted | Stop::GroupStop(_)) {
            self.backlog.push_back((task, stop));
            return Ok(());
        }
        let registers = Registers { orig_rax: entered.orig_rax, ..task.registers()? };
        ensure!(registers.ip() < VSYSCALL_PAGE, "it did not return from the vsyscall page");
        task.ring_doorbell()?;
        task.set_registers(&registers)?;
        if stop != Stop::Interrupted {
            // Makes the kernel report the job-control stop again.
            task.interrupt()?;
        }
        self.begin(thread, Call::new(entered.rax as u32, &registers))
    }
}
