//! `seccomp` and its kin in `prctl`. The checks come in the kernel's order, as programs probe for
//! features by the error that a null filter gets.

use std::rc::Rc;

use linux_raw_sys::errno::{EACCES, EFAULT, EINVAL};
use linux_raw_sys::general::{__NR_prctl, CAP_SYS_ADMIN};
use linux_raw_sys::prctl::{PR_GET_NO_NEW_PRIVS, PR_GET_SECCOMP, PR_SET_NO_NEW_PRIVS};
use linux_raw_sys::ptrace::{
    BPF_MAXINSNS, SECCOMP_FILTER_FLAG_NEW_LISTENER, SECCOMP_MODE_DISABLED, SECCOMP_MODE_FILTER,
    SECCOMP_SET_MODE_FILTER,
};
use rustix::io::Errno;
use syscalls::Sysno;
use trace_format::{Addr, Registers};
use zerocopy::{FromZeros, IntoBytes};

use crate::record::call::Call;
use crate::record::failure::{Failure, Result, refusable};
use crate::record::model::Turn;
use crate::record::seccomp::{self, Encoded, Filters, Program, Request};
use crate::record::syscalls::family::{Family, Verdict};
use crate::record::undo::Position;
use crate::tracee::Task;

pub struct Seccomp(pub Rc<Filters>);

impl Family for Seccomp {
    fn before(&mut self, turn: &mut Turn, call: &mut Call) -> Result<Verdict> {
        let (thread, [command, second, third, fourth, fifth, _]) = (&turn.thread(), call.args);
        match Request::of(call.number, call.args) {
            Some(Request::Strict) => return self.make_strict(turn, call),
            Some(Request::Filter(flags, at)) => return self.add_filter(turn, call, flags, at),
            None if call.number != __NR_prctl => return Ok(Verdict::fail(EINVAL)),
            None => {}
        }
        let rest_is_zero = third | fourth | fifth == 0;
        Ok(match command as u32 {
            PR_SET_NO_NEW_PRIVS => {
                if second == 1 && rest_is_zero {
                    self.0.note_no_new_privs(thread);
                }
                Verdict::Run
            }
            PR_GET_NO_NEW_PRIVS if second == 0 && rest_is_zero => {
                Verdict::Return(self.0.has_no_new_privs(thread).into())
            }
            PR_GET_NO_NEW_PRIVS => Verdict::fail(EINVAL),
            PR_GET_SECCOMP if self.0.is_filtered(thread) => {
                Verdict::Return(SECCOMP_MODE_FILTER.into())
            }
            PR_GET_SECCOMP => Verdict::Return(SECCOMP_MODE_DISABLED.into()),
            _ => Verdict::fail(EINVAL),
        })
    }
}

impl Seccomp {
    fn add_filter(&self, turn: &mut Turn, call: &Call, flags: u32, at: Addr) -> Result<Verdict> {
        let thread = &turn.thread();
        // The kernel gets as far as the null filter only if it knows the flags.
        let probe = [SECCOMP_SET_MODE_FILTER.into(), flags.into()];
        if let Err(errno) = refusable(turn.inject(Sysno::seccomp, &probe))?
            && errno != Errno::FAULT
        {
            return Ok(Verdict::fail(errno.raw_os_error() as u32));
        }
        let may_filter =
            self.0.has_no_new_privs(thread) || thread.task().has_capability(CAP_SYS_ADMIN)?;
        let filter = match read_filter(thread.task(), at, may_filter)? {
            Ok(filter) => filter,
            Err(errno) => return Ok(Verdict::fail(errno)),
        };
        let Some(program) = Program::new(&filter) else { return Ok(Verdict::fail(EINVAL)) };
        if !seccomp::fits(&filter) {
            return Err(Failure::must_end("its seccomp filter leaves no room for Backspin's part"));
        }
        let result = install(turn, call, flags, &filter)?;
        // Any other positive result names a thread that could not be given the filter.
        if result == 0 || result > 0 && flags & SECCOMP_FILTER_FLAG_NEW_LISTENER != 0 {
            self.0.note_filter(thread, program, flags);
        }
        Ok(Verdict::Return(result))
    }

    fn make_strict(&self, turn: &mut Turn, call: &Call) -> Result<Verdict> {
        if self.0.is_filtered(&turn.thread()) {
            return Ok(Verdict::fail(EINVAL));
        }
        let filter = seccomp::strict_filter(turn)?;
        let result = install(turn, call, 0, &filter)?;
        if result == 0 {
            self.0.note_strict(&turn.thread());
        }
        Ok(Verdict::Return(result))
    }
}

/// A filter cannot be taken back, so from here on the undo log has the call as done.
fn install(turn: &mut Turn, call: &Call, flags: u32, filter: &[Encoded]) -> Result<i64> {
    let thread = turn.thread();
    let result = seccomp::install(turn, &thread.space().memory, flags, filter)?;
    let returned = Registers { rax: result as u64, ..call.registers.normalized() };
    thread.undo.note(Position::At(returned.into()));
    Ok(result)
}

/// Reads the filter that the `sock_fprog` at `address` describes, or gives the errno that refuses it.
fn read_filter(task: Task, address: Addr, may_filter: bool) -> Result<Result<Vec<Encoded>, u32>> {
    let Ok([length, start]) = refusable(task.read_value::<[u64; 2]>(address))? else {
        return Ok(Err(EFAULT));
    };
    let mut encoded = vec![Encoded::new_zeroed(); (length as u16).into()];
    Ok(if encoded.is_empty() || encoded.len() > BPF_MAXINSNS as usize {
        Err(EINVAL)
    } else if !may_filter {
        Err(EACCES)
    } else if start == 0 {
        Err(EINVAL)
    } else if refusable(task.read(Addr(start), encoded.as_mut_bytes()))?.is_err() {
        Err(EFAULT)
    } else {
        Ok(encoded)
    })
}
