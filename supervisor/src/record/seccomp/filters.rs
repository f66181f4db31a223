//! Keeps each thread's filters, and gives their verdicts.

use std::io;
use std::rc::Rc;

use linux_raw_sys::errno::ENOSYS;
use linux_raw_sys::general::SYS_SECCOMP;
use linux_raw_sys::ptrace::*;
use rrpage::record::SeccompData;
use trace_format::ThreadId;
use zerocopy::{FromBytes, IntoBytes};

use super::bpf::{Program, WORDS};
use super::policy::Policy;
use crate::record::call::Call;
use crate::record::memory::AddressSpaces;
use crate::record::model::{Owner, Thread, Threads, Turn};
use crate::record::signals::Signals;
use crate::record::table::Table;
use crate::record::trapping::has_inherited_filter;
use crate::tracee::{Signal, SignalInfo};

const MAX_ERRNO: u32 = 4095;
/// The most instructions that a thread's filters may have, counting four more for each filter.
const MAX_TOTAL_LENGTH: usize = 32768;
/// The word of a description at which the site's address starts. The arguments follow it.
const SITE: usize = 2;

pub struct Filters {
    threads: Rc<Threads>,
    signals: Rc<Signals>,
    spaces: Rc<AddressSpaces>,
    policies: Table<ThreadId, Policy>,
}

/// What becomes of a call that a filter does not allow.
pub enum Objection {
    /// It returns this. Any signal that the filter asks for is on its way.
    Return(i64),
    /// The thread exits, and the rest of its process goes on.
    KillThread,
    /// The process has been sent `SIGKILL`.
    Killed,
}

impl Filters {
    pub fn new(threads: Rc<Threads>, signals: Rc<Signals>, spaces: Rc<AddressSpaces>) -> Self {
        Self { threads, signals, spaces, policies: Table::default() }
    }

    pub fn judge(&self, turn: &mut Turn, call: &Call) -> io::Result<Option<Objection>> {
        let thread = &turn.thread();
        let Some(verdict) = self.verdict_against(thread, call) else { return Ok(None) };
        let (action, data) = (verdict & SECCOMP_RET_ACTION_FULL, verdict & SECCOMP_RET_DATA);
        let is_strict = self.policies.row(thread.id).strict;
        Ok(Some(match action {
            SECCOMP_RET_ERRNO => Objection::Return(-i64::from(data.min(MAX_ERRNO))),
            // The program has neither a tracer nor a listener of its own.
            SECCOMP_RET_TRACE | SECCOMP_RET_USER_NOTIF => Objection::Return(-i64::from(ENOSYS)),
            SECCOMP_RET_KILL_THREAD if !self.threads.siblings(thread).is_empty() => {
                Objection::KillThread
            }
            _ if is_strict => {
                turn.send(Signal::SIGKILL)?;
                Objection::Killed
            }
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
                self.signals.force(turn, info, action != SECCOMP_RET_TRAP)?;
                // The handler finds the registers as the call did.
                Objection::Return(number.into())
            }
        }))
    }

    /// The verdict of its filters, unless they let the call through. The fast path then takes its like.
    fn verdict_against(&self, thread: &Thread, call: &Call) -> Option<u32> {
        let policy = self.policies.get(thread.id).filter(|policy| !policy.is_empty())?;
        let (words, mut read) = (describe(call), 0);
        // Natively the vDSO makes no call.
        if self.spaces.sites().is_in_vdso(&thread.space(), call.registers.ip()) {
            read = 1 << SITE;
        } else {
            let verdict = policy.verdict(&words, &mut read)?;
            if !matches!(verdict & SECCOMP_RET_ACTION_FULL, SECCOMP_RET_ALLOW | SECCOMP_RET_LOG) {
                return Some(verdict);
            }
        }
        if call.i386_number.is_none() {
            let data = SeccompData::read_from_bytes(words[SITE..].as_bytes()).ok()?;
            let was_read = |at: &usize| read >> (SITE + 2 * at) & 0b11 != 0;
            let relevant = (0..data.len()).filter(was_read).map(|at| 1 << at).sum();
            thread.slot.allowed.cache(call.number, data, relevant);
        }
        None
    }

    pub fn is_filtered(&self, thread: &Thread) -> bool {
        !self.policies.row(thread.id).is_empty() || has_inherited_filter()
    }

    pub fn has_no_new_privs(&self, thread: &Thread) -> bool {
        self.policies.row(thread.id).no_new_privs || rustix::thread::no_new_privs().unwrap_or(false)
    }

    pub fn note_no_new_privs(&self, thread: &Thread) {
        self.policies.row(thread.id).no_new_privs = true;
    }

    pub fn make_strict(&self, thread: &Thread) {
        let mut policy = self.policies.row(thread.id);
        policy.strict = true;
        policy.publish(&thread.slot.allowed);
    }

    pub fn has_room_for(&self, thread: &Thread, program: &Program) -> bool {
        let older: usize =
            self.policies.row(thread.id).filters.iter().map(|it| it.length() + 4).sum();
        older + program.length() <= MAX_TOTAL_LENGTH
    }

    /// Adds a filter to the thread, or with `to_all` to its whole process. That fails, with the first
    /// such thread, if one has a filter that this thread lacks.
    pub fn add(&self, thread: &Thread, program: Program, to_all: bool) -> Result<(), Rc<Thread>> {
        let mut policy = self.policies.row(thread.id).clone();
        let siblings = if to_all { self.threads.siblings(thread) } else { Vec::new() };
        if let Some(stray) = siblings.iter().find(|it| !policy.extends(&self.policies.row(it.id))) {
            return Err(stray.clone());
        }
        policy.filters.push(Rc::new(program));
        for thread in siblings.iter().map(Rc::as_ref).chain([thread]) {
            let mut theirs = self.policies.row(thread.id);
            theirs.filters.clone_from(&policy.filters);
            theirs.no_new_privs |= policy.no_new_privs;
            theirs.publish(&thread.slot.allowed);
        }
        Ok(())
    }
}

impl Owner for Filters {
    fn inherit(&self, parent: &Thread, child: &Thread) -> io::Result<()> {
        self.policies.copy(parent.id, child.id);
        child.slot.allowed.reset(|number| parent.slot.allowed.needs_verdict(number));
        Ok(())
    }

    fn forget(&self, thread: &Thread) {
        self.policies.remove(thread.id);
    }
}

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
