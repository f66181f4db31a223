//! Trapping by Syscall User Dispatch, which raises `SIGSYS` at any call from outside `rrpage`.

use std::io;

use linux_raw_sys::general::SYS_USER_DISPATCH;
use linux_raw_sys::prctl::{PR_SET_SYSCALL_USER_DISPATCH, PR_SYS_DISPATCH_OFF, PR_SYS_DISPATCH_ON};
use rrpage::layout::{IMAGE, RR_PAGE};
use syscalls::Sysno;
use trace_format::{Addr, Registers};

use super::backend::Backend;
use super::forced;
use crate::record::call::rewound;
use crate::record::model::Halted;
use crate::record::undo::Position;
use crate::tracee::{Signal, Stop, Stopped, image, unfiltered};

const OPTION: u64 = PR_SET_SYSCALL_USER_DISPATCH as u64;

pub struct Dispatch;

impl Dispatch {
    /// Neither a new thread nor a new program inherits it.
    pub fn arm(halted: &mut Halted) -> io::Result<()> {
        // With no filter of ours, dispatch has to catch the doorbell too.
        let spared = if unfiltered::is_chosen() { RR_PAGE } else { IMAGE };
        let args = [OPTION, PR_SYS_DISPATCH_ON.into(), spared.start.0, spared.length];
        halted.inject(Sysno::prctl, &args).map(drop)
    }
}

impl Backend for Dispatch {
    fn disarm(&self, stopped: &mut Stopped) -> io::Result<()> {
        stopped.inject(Sysno::prctl, &[OPTION, PR_SYS_DISPATCH_OFF.into()]).map(drop)
    }

    fn is_entry(&self, stopped: &Stopped, stop: Stop) -> io::Result<bool> {
        if stop != Stop::Signal(Signal::SIGSYS) {
            // The doorbell and the vsyscall page still stop by the filter.
            return Ok(stop == Stop::Seccomp);
        }
        // A call's signal merges with one that was pending. Then only the registers tell, as no
        // finished call leaves them like this in the program's code.
        let Registers { rax, orig_rax, rcx, rip, .. } = stopped.registers()?;
        let is_trapped_site = !IMAGE.contains(Addr(rip)) || Addr(rip) == image::DOORBELL_RUNG;
        let entering = rax == orig_rax && rax as i32 >= 0 && rcx == rip && is_trapped_site;
        Ok(entering || stopped.signal_info()?.code() == SYS_USER_DISPATCH as i32)
    }

    fn enter(&self, halted: &mut Halted, stop: Stop) -> io::Result<()> {
        if stop == Stop::Seccomp {
            return Ok(());
        }
        let thread = halted.thread();
        let merged = halted.signal_info()?.code() != SYS_USER_DISPATCH as i32;
        if matches!(*thread.undo.position(), Position::Live) {
            let registers = halted.registers()?;
            if !IMAGE.contains(registers.ip()) {
                thread.undo.note(Position::At(Box::new(rewound(&registers))));
            }
        }
        forced::undo(halted, &thread, Signal::SIGSYS)?;
        halted.ring_doorbell()?;
        if merged { halted.send(Signal::SIGSYS) } else { Ok(()) }
    }

    fn has_unreported_entry(&self, stopped: &Stopped, registers: &Registers) -> io::Result<bool> {
        Ok(registers.rax == registers.orig_rax
            && forced::is_pending(stopped, Signal::SIGSYS.bit())?)
    }
}
