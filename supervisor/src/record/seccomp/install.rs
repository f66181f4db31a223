//! `seccomp` and its kin in `prctl`. The checks come in the kernel's order, as programs probe for
//! features by the error that a null filter gets.

use std::rc::Rc;

use anyhow::Result;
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

use super::bpf::{Encoded, Program};
use super::inherited::has_inherited_filter;
use crate::record::model::Thread;
use crate::record::recorder::Recorder;
use crate::record::syscall::{Call, Verdict};

/// The most instructions that a thread's filters may have, counting four more for each filter.
const MAX_TOTAL_LENGTH: usize = 32768;

impl Recorder {
    pub fn judge_seccomp(&mut self, thread: &mut Thread, call: &Call) -> Result<Verdict> {
        let [command, second, third, fourth, fifth, _] = call.args;
        if call.number == __NR_seccomp {
            return match (command as u32, second as u32) {
                (SECCOMP_SET_MODE_FILTER, flags) => self.add_filter(thread, flags, Addr(third)),
                (_, 0) if third == 0 => Ok(thread.become_strict()),
                _ => Ok(Verdict::fail(EINVAL)),
            };
        }
        let rest_is_zero = third | fourth | fifth == 0;
        Ok(match command as u32 {
            PR_SET_NO_NEW_PRIVS => {
                thread.policy.no_new_privs |= second == 1 && rest_is_zero;
                Verdict::Run
            }
            PR_GET_NO_NEW_PRIVS if second == 0 && rest_is_zero => {
                Verdict::Return(thread.has_no_new_privs().into())
            }
            PR_GET_NO_NEW_PRIVS => Verdict::fail(EINVAL),
            PR_GET_SECCOMP if thread.is_filtered() => Verdict::Return(SECCOMP_MODE_FILTER.into()),
            PR_GET_SECCOMP => Verdict::Return(SECCOMP_MODE_DISABLED.into()),
            _ if second == u64::from(SECCOMP_MODE_STRICT) => thread.become_strict(),
            _ if second == u64::from(SECCOMP_MODE_FILTER) => {
                self.add_filter(thread, 0, Addr(third))?
            }
            _ => Verdict::fail(EINVAL),
        })
    }

    fn add_filter(&mut self, thread: &mut Thread, flags: u32, address: Addr) -> Result<Verdict> {
        let has = |flag| flags & flag != 0;
        if has(!(TSYNC | LOG | SPEC_ALLOW | NEW_LISTENER | TSYNC_ESRCH | WAIT_KILLABLE))
            || has(TSYNC) && has(NEW_LISTENER) && !has(TSYNC_ESRCH)
            || has(WAIT_KILLABLE) && !has(NEW_LISTENER)
        {
            return Ok(Verdict::fail(EINVAL));
        }
        let may_filter = thread.has_no_new_privs() || thread.task.has_capability(CAP_SYS_ADMIN)?;
        let program = match read_program(thread, address, may_filter) {
            Ok(program) => program,
            Err(errno) => return Ok(Verdict::fail(errno)),
        };
        if has(NEW_LISTENER) {
            self.journal.warn(
                "refused the program's seccomp filter: it asks for a listener, which only the \
                 kernel can provide"
                    .into(),
            );
            return Ok(Verdict::fail(EINVAL));
        }
        let older: usize = thread.policy.filters.iter().map(|filter| filter.length() + 4).sum();
        if older + program.length() > MAX_TOTAL_LENGTH {
            return Ok(Verdict::fail(ENOMEM));
        }

        let joins =
            |other: &&mut Box<Thread>| has(TSYNC) && Rc::ptr_eq(&other.process, &thread.process);
        let siblings: Vec<_> = self.threads.values_mut().filter(joins).collect();
        if let Some(stray) = siblings.iter().find(|other| !thread.policy.extends(&other.policy)) {
            let tid = stray.task.tid_in_own_namespace()?;
            return Ok(if has(TSYNC_ESRCH) {
                Verdict::fail(ESRCH)
            } else {
                Verdict::Return(tid.into())
            });
        }
        thread.policy.filters.push(Rc::new(program));
        thread.policy.publish(&thread.slot.clearance);
        for sibling in siblings {
            sibling.policy.filters.clone_from(&thread.policy.filters);
            sibling.policy.no_new_privs |= thread.policy.no_new_privs;
            sibling.policy.publish(&sibling.slot.clearance);
        }
        Ok(Verdict::Return(0))
    }
}

impl Thread {
    fn is_filtered(&self) -> bool {
        !self.policy.is_empty() || has_inherited_filter()
    }

    fn has_no_new_privs(&self) -> bool {
        self.policy.no_new_privs || rustix::thread::no_new_privs().unwrap_or(false)
    }

    fn become_strict(&mut self) -> Verdict {
        if self.is_filtered() {
            return Verdict::fail(EINVAL);
        }
        self.policy.strict = true;
        self.policy.publish(&self.slot.clearance);
        Verdict::Return(0)
    }
}

/// `address` is that of a `sock_fprog`.
fn read_program(thread: &Thread, address: Addr, may_filter: bool) -> Result<Program, u32> {
    let [length, start]: [u64; 2] = thread.task.read_value(address).map_err(|_| EFAULT)?;
    let length = length as u16;
    if length == 0 || u32::from(length) > BPF_MAXINSNS {
        return Err(EINVAL);
    }
    if !may_filter {
        return Err(EACCES);
    }
    if start == 0 {
        return Err(EINVAL);
    }
    let mut encoded = vec![Encoded::new_zeroed(); length.into()];
    thread.task.read(Addr(start), encoded.as_mut_bytes()).map_err(|_| EFAULT)?;
    Program::new(&encoded).ok_or(EINVAL)
}
