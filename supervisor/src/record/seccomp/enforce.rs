//! Does to a call what the program's filters say.

use std::rc::Rc;

use anyhow::Result;
use linux_raw_sys::errno::ENOSYS;
use linux_raw_sys::general::{__NR_exit, SYS_SECCOMP};
use linux_raw_sys::ptrace::*;
use rrpage::record::Particulars;
use trace_format::Registers;
use trace_format::syscalls::Handler;
use zerocopy::{FromBytes, IntoBytes};

use super::bpf::WORDS;
use crate::record::model::Thread;
use crate::record::recorder::Recorder;
use crate::record::syscall::Call;
use crate::tracee::{Signal, SignalInfo};

const MAX_ERRNO: u32 = 4095;
/// The word of a description at which the site's address starts. The arguments follow it.
const SITE: usize = 2;

/// The kernel's `seccomp_data`.
fn describe(call: &Call) -> [u32; WORDS] {
    let mut words = [0; WORDS];
    words[..2].copy_from_slice(&match call.i386_number {
        Some(number) => [number, AUDIT_ARCH_I386],
        None => [call.number, AUDIT_ARCH_X86_64],
    });
    words[2..4].as_mut_bytes().copy_from_slice(call.registers.rip.as_bytes());
    words[4..].as_mut_bytes().copy_from_slice(call.args.as_bytes());
    words
}

impl Thread {
    /// The verdict of its filters, unless they let the call through. The fast path then takes its like.
    pub fn objection_to(&self, call: &Call) -> Option<u32> {
        // Natively the vDSO makes no call, and nothing interrupts one just to look at the thread.
        let in_vdso =
            || self.space.layout.borrow().vdso.is_some_and(|it| it.contains(call.registers.ip()));
        if self.policy.is_empty() || call.row.handler() == Handler::RestartSyscall {
            return None;
        }
        let (words, mut read) = (describe(call), 0);
        if in_vdso() {
            read = 1 << SITE;
        } else {
            let verdict = self.policy.verdict(&words, &mut read)?;
            if !matches!(verdict & SECCOMP_RET_ACTION_FULL, SECCOMP_RET_ALLOW | SECCOMP_RET_LOG) {
                return Some(verdict);
            }
        }
        if call.i386_number.is_none() {
            let particulars = Particulars::read_from_bytes(words[SITE..].as_bytes()).ok()?;
            let was_read = |at: &usize| read >> (SITE + 2 * at) & 0b11 != 0;
            let relevant = (0..particulars.len()).filter(was_read).map(|at| 1 << at).sum();
            self.slot.clearance.add_precedent(call.number, particulars, relevant);
        }
        None
    }
}

impl Recorder {
    pub fn enforce(&mut self, thread: &mut Thread, call: &Call, verdict: u32) -> Result<()> {
        let (action, data) = (verdict & SECCOMP_RET_ACTION_FULL, verdict & SECCOMP_RET_DATA);
        let has_siblings =
            || self.threads.values().any(|other| Rc::ptr_eq(&other.process, &thread.process));
        let result = match action {
            SECCOMP_RET_ERRNO => -i64::from(data.min(MAX_ERRNO)),
            // The program has neither a tracer nor a listener of its own.
            SECCOMP_RET_TRACE | SECCOMP_RET_USER_NOTIF => -i64::from(ENOSYS),
            SECCOMP_RET_KILL_THREAD if has_siblings() => {
                let exiting = Registers { orig_rax: __NR_exit.into(), rdi: 0, ..call.registers };
                thread.task.set_registers(&exiting)?;
                return self.run_in_kernel(thread, Call::new(__NR_exit, &exiting));
            }
            _ if thread.policy.strict => return Ok(thread.task.send(Signal::SIGKILL)?),
            _ => {
                let [number, architecture, low, high, ..] = describe(call);
                let fields = [
                    Signal::SIGSYS.0.into(),
                    data,
                    SYS_SECCOMP,
                    0,
                    low,
                    high,
                    number,
                    architecture,
                ];
                let mut info = SignalInfo([0; _]);
                info.0[..size_of_val(&fields)].copy_from_slice(fields.as_bytes());
                thread.force(info, action != SECCOMP_RET_TRAP)?;
                // The handler finds the registers as the call did.
                number.into()
            }
        };
        self.skip_call(thread, &call.registers, result)
    }
}
