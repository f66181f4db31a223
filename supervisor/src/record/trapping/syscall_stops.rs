//! Trapping by ptrace's own stops at both ends of every syscall.

use std::io;

use linux_raw_sys::ptrace::PTRACE_EVENTMSG_SYSCALL_ENTRY;
use rrpage::layout::IMAGE;

use super::backend::Backend;
use crate::record::model::Halted;
use crate::record::undo::{Entry, Position};
use crate::tracee::{Stop, Stopped};

pub struct SyscallStops;

impl Backend for SyscallStops {
    fn is_entry(&self, stopped: &Stopped, stop: Stop) -> io::Result<bool> {
        Ok(stop == Stop::Seccomp
            || is_entering(stopped, stop)? && !IMAGE.contains(stopped.registers()?.ip()))
    }

    fn enter(&self, halted: &mut Halted, stop: Stop) -> io::Result<()> {
        if stop == Stop::Seccomp { Ok(()) } else { halted.ring_doorbell() }
    }

    fn is_idle_stop(&self, stopped: &Stopped, undo: &Entry, stop: Stop) -> io::Result<bool> {
        let is_in_call = matches!(*undo.position(), Position::InCall(_) | Position::Remainder(..));
        Ok(stop == Stop::SyscallExit && (!is_in_call || is_entering(stopped, stop)?))
    }
}

fn is_entering(stopped: &Stopped, stop: Stop) -> io::Result<bool> {
    Ok(stop == Stop::SyscallExit
        && stopped.event_message()? == u64::from(PTRACE_EVENTMSG_SYSCALL_ENTRY))
}
