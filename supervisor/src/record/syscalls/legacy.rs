//! The old ways into the kernel: the vsyscall page, and `int 0x80`.
//!
//! Such a call is skipped, and its x86-64 equivalent made in its place.

use std::io;

use syscalls::Sysno::{self, *};
use trace_format::syscalls::Args;
use trace_format::{Event, Registers};

use crate::faults;
use crate::record::call::{Call, VSYSCALL_PAGE};
use crate::record::failure::{Failure, Result};
use crate::record::journal::Journal;
use crate::record::model::Turn;
use crate::record::undo::Position;
use crate::tracee::{Resume, Stop};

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

/// Logs an `int 0x80`, and gives its equivalent. `registers` have its number in `rax`.
pub fn translate(journal: &Journal, turn: &Turn, registers: &Registers) -> Result<Call> {
    let (thread, number) = (&turn.thread(), registers.rax as u32);
    let Some((_, equivalent)) = EQUIVALENTS.iter().find(|(known, _)| *known == number) else {
        return Err(Failure::MustEnd(format!(
            "it makes the 32-bit syscall {number}, which has no exact x86-64 equivalent"
        )));
    };
    journal.log(thread, &Event::Enter(trace_format::Call::new(number, 0, registers)));
    // Unlike `syscall`, it leaves `rcx` and `r11` alone.
    journal.log_registers(thread, registers);

    let program = Registers { orig_rax: equivalent.id() as u64, ..*registers };
    let mut translated = program;
    translated.set_syscall_args(i386_args(registers));
    let mut call = Call::new(equivalent.id() as u32, &translated);
    (call.registers, call.i386_number) = (program, Some(number));
    Ok(call)
}

/// Takes the thread to a stop from which the kernel makes x86-64 calls.
pub fn enter_equivalent(turn: &mut Turn, call: &Call) -> io::Result<()> {
    let mut translated = call.registers;
    translated.set_syscall_args(call.args);
    turn.ring_doorbell()?;
    turn.set_registers(&translated)
}

/// Lets a thread return from the vsyscall page with nothing done, and gives the call that it is to
/// make from there.
pub fn leave_vsyscall_page(turn: &mut Turn, entered: &Registers) -> Result<Call> {
    // The kernel kills a thread whose `rip` changes here, so it has to return by itself first.
    let stop = faults::as_one(|| {
        turn.set_registers(&entered.normalized())?;
        turn.interrupt()?;
        turn.run(Resume::Continue)
    })?;
    turn.thread().undo.note(Position::At(Box::new(entered.normalized())));
    if stop == Stop::Exiting {
        return Err(turn.leave_exit_stop().into());
    }
    let registers = Registers { orig_rax: entered.orig_rax, ..turn.registers()? };
    if !matches!(stop, Stop::Interrupted | Stop::GroupStop(_)) || registers.ip() >= VSYSCALL_PAGE {
        return Err(Failure::must_end("it did not return from the vsyscall page"));
    }
    turn.ring_doorbell()?;
    turn.set_registers(&registers)?;
    if stop != Stop::Interrupted {
        // Makes the kernel report the job-control stop again.
        turn.interrupt()?;
    }
    Ok(Call::new(entered.rax as u32, &registers))
}
