//! `seccomp` and its kin in `prctl`. The checks come in the kernel's order, as programs probe for
//! features by the error that a null filter gets.

use std::rc::Rc;

use linux_raw_sys::errno::{EACCES, EFAULT, EINVAL, ENOMEM, ESRCH};
use linux_raw_sys::general::{__NR_seccomp, CAP_SYS_ADMIN};
use linux_raw_sys::prctl::{PR_GET_NO_NEW_PRIVS, PR_GET_SECCOMP, PR_SET_NO_NEW_PRIVS};
use linux_raw_sys::ptrace::{
    BPF_MAXINSNS, SECCOMP_FILTER_FLAG_LOG as LOG, SECCOMP_FILTER_FLAG_NEW_LISTENER as NEW_LISTENER,
    SECCOMP_FILTER_FLAG_SPEC_ALLOW as SPEC_ALLOW, SECCOMP_FILTER_FLAG_TSYNC as TSYNC,
    SECCOMP_FILTER_FLAG_TSYNC_ESRCH as TSYNC_ESRCH,
    SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV as WAIT_KILLABLE, SECCOMP_MODE_DISABLED,
    SECCOMP_MODE_FILTER, SECCOMP_MODE_STRICT, SECCOMP_SET_MODE_FILTER,
};
use trace_format::Addr;
use zerocopy::{FromZeros, IntoBytes};

use crate::record::call::Call;
use crate::record::failure::{Result, refusable};
use crate::record::journal::Journal;
use crate::record::model::{Thread, Turn};
use crate::record::seccomp::{Encoded, Filters, Program};
use crate::record::syscalls::family::{Family, Verdict};
use crate::tracee::Task;

pub struct Seccomp(pub Rc<Filters>, pub Rc<Journal>);

impl Family for Seccomp {
    fn before(&mut self, turn: &mut Turn, call: &mut Call) -> Result<Verdict> {
        let (thread, [command, second, third, fourth, fifth, _]) = (&turn.thread(), call.args);
        if call.number == __NR_seccomp {
            return match (command as u32, second as u32) {
                (SECCOMP_SET_MODE_FILTER, flags) => self.add_filter(thread, flags, Addr(third)),
                (_, 0) if third == 0 => Ok(self.make_strict(thread)),
                _ => Ok(Verdict::fail(EINVAL)),
            };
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
            _ if second == u64::from(SECCOMP_MODE_STRICT) => self.make_strict(thread),
            _ if second == u64::from(SECCOMP_MODE_FILTER) => {
                self.add_filter(thread, 0, Addr(third))?
            }
            _ => Verdict::fail(EINVAL),
        })
    }
}

impl Seccomp {
    fn add_filter(&self, thread: &Thread, flags: u32, address: Addr) -> Result<Verdict> {
        let has = |flag| flags & flag != 0;
        if has(!(TSYNC | LOG | SPEC_ALLOW | NEW_LISTENER | TSYNC_ESRCH | WAIT_KILLABLE))
            || has(TSYNC) && has(NEW_LISTENER) && !has(TSYNC_ESRCH)
            || has(WAIT_KILLABLE) && !has(NEW_LISTENER)
        {
            return Ok(Verdict::fail(EINVAL));
        }
        let may_filter =
            self.0.has_no_new_privs(thread) || thread.task().has_capability(CAP_SYS_ADMIN)?;
        let program = match read_program(thread.task(), address, may_filter)? {
            Ok(program) => program,
            Err(errno) => return Ok(Verdict::fail(errno)),
        };
        if has(NEW_LISTENER) {
            self.1.warn(
                "refused the program's seccomp filter: it asks for a listener, which only the \
                 kernel can provide",
            );
            return Ok(Verdict::fail(EINVAL));
        }
        if !self.0.has_room_for(thread, &program) {
            return Ok(Verdict::fail(ENOMEM));
        }
        Ok(match self.0.add(thread, program, has(TSYNC)) {
            Ok(()) => Verdict::Return(0),
            Err(_) if has(TSYNC_ESRCH) => Verdict::fail(ESRCH),
            Err(stray) => Verdict::Return(stray.task().tid_in_own_namespace()?.into()),
        })
    }

    fn make_strict(&self, thread: &Thread) -> Verdict {
        if self.0.is_filtered(thread) {
            return Verdict::fail(EINVAL);
        }
        self.0.make_strict(thread);
        Verdict::Return(0)
    }
}

/// Reads the filter that the `sock_fprog` at `address` describes, or gives the errno that refuses it.
fn read_program(task: Task, address: Addr, may_filter: bool) -> Result<Result<Program, u32>> {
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
        Program::new(&encoded).ok_or(EINVAL)
    })
}
