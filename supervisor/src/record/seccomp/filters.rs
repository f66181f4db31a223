//! Keeps each thread's filters, and gives their verdicts.

use std::io;
use std::rc::Rc;

use linux_raw_sys::errno::ENOSYS;
use linux_raw_sys::general::{
    __NR_clock_getres, __NR_clock_gettime, SYS_SECCOMP, SYS_USER_DISPATCH,
};
use linux_raw_sys::prctl::{SYSCALL_DISPATCH_FILTER_ALLOW, SYSCALL_DISPATCH_FILTER_BLOCK};
use linux_raw_sys::ptrace::*;
use rrpage::record::{SeccompData, kernel_advice};
use syscalls::Sysno;
use trace_format::syscalls::{Args, Handler, MemoryCall, Param, SlowCall, Timeout};
use trace_format::{Addr, Registers, ThreadId};
use zerocopy::{FromBytes, IntoBytes};

use super::bpf::{Program, WORDS};
use super::policy::Policy;
use crate::record::call::Call;
use crate::record::failure::refusable;
use crate::record::memory::AddressSpaces;
use crate::record::model::{Owner, Thread, Threads, Turn};
use crate::record::signals::Signals;
use crate::record::table::Table;
use crate::record::trapping::{has_inherited_filter, trap_ahead_of_filters};
use crate::record::twins::Twins;
use crate::tracee::{Signal, SignalInfo, unfiltered};

const MAX_ERRNO: u32 = 4095;
/// The words of a description at which the site's address and the arguments start.
const SITE: usize = 2;
const ARGUMENTS: usize = 4;

pub struct Filters {
    threads: Rc<Threads>,
    twins: Rc<Twins>,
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
    /// The program's listener is to decide.
    Notify,
}

impl Filters {
    pub fn new(
        threads: Rc<Threads>,
        twins: Rc<Twins>,
        signals: Rc<Signals>,
        spaces: Rc<AddressSpaces>,
    ) -> Self {
        Self { threads, twins, signals, spaces, policies: Table::default() }
    }

    pub fn judge(&self, turn: &mut Turn, call: &Call) -> io::Result<Option<Objection>> {
        let thread = &turn.thread();
        let Some(verdict) = self.verdict_against(thread, call) else { return Ok(None) };
        let (action, data) = (verdict & SECCOMP_RET_ACTION_FULL, verdict & SECCOMP_RET_DATA);
        let Policy { strict: is_strict, has_listener, .. } = *self.policies.row(thread.id);
        Ok(Some(match action {
            SECCOMP_RET_ERRNO => Objection::Return(-i64::from(data.min(MAX_ERRNO))),
            SECCOMP_RET_USER_NOTIF if has_listener => Objection::Notify,
            // The program has no tracer of its own.
            SECCOMP_RET_TRACE | SECCOMP_RET_USER_NOTIF => Objection::Return(-i64::from(ENOSYS)),
            SECCOMP_RET_KILL_THREAD if self.threads.count_in(thread.process) > 1 => {
                Objection::KillThread
            }
            _ if is_strict => {
                turn.send(Signal::SIGKILL)?;
                Objection::Killed
            }
            _ => {
                let info = sigsys(call, SYS_SECCOMP, data);
                self.signals.force(turn, info, action != SECCOMP_RET_TRAP)?;
                // The handler finds the registers as the call did.
                Objection::Return(describe(call)[0].into())
            }
        }))
    }

    /// Plays the thread's Syscall User Dispatch, which comes before its filters. If that diverts the
    /// call, the signal is on its way, and this gives what `rax` holds for the handler.
    pub fn dispatch_to_user(&self, turn: &mut Turn, call: &Call) -> io::Result<Option<i64>> {
        let (thread, ip) = (&turn.thread(), call.registers.ip());
        let Some(setting) = thread.undo.user_dispatch().filter(|it| it.covers(ip)) else {
            return Ok(None);
        };
        // Natively the vDSO makes no call.
        if self.spaces.sites().is_in_vdso(&thread.space(), ip) {
            return Ok(None);
        }
        let selector = match setting.selector {
            Addr::NULL => Ok(SYSCALL_DISPATCH_FILTER_BLOCK),
            address => refusable(turn.read_value::<u8>(address))?.map(u32::from),
        };
        let mut info = sigsys(call, SYS_USER_DISPATCH, 0);
        match selector {
            Ok(SYSCALL_DISPATCH_FILTER_ALLOW) => return Ok(None),
            Ok(_) => {}
            Err(_) => info.0[0] = Signal::SIGSEGV.0,
        }
        self.signals.force(turn, info, selector != Ok(SYSCALL_DISPATCH_FILTER_BLOCK))?;
        Ok(Some(call.registers.rax as i64))
    }

    /// The verdict of its filters, unless they let the call through. The fast path then takes its like.
    fn verdict_against(&self, thread: &Thread, call: &Call) -> Option<u32> {
        let policy = self.policies.get(thread.id).filter(|policy| !policy.is_empty())?;
        let (words, mut read) = (describe(call), 0);
        let reads_clock = [__NR_clock_gettime, __NR_clock_getres].contains(&call.number);
        // Natively the vDSO makes no call. The kernel's prefix lets these through.
        if self.spaces.sites().is_in_vdso(&thread.space(), call.registers.ip())
            && (!reads_clock || seccomp_filter::is_system_clock(call.args[0]))
        {
            read = 1 << SITE | u32::from(reads_clock) << ARGUMENTS;
        } else {
            let verdict = policy.verdict(&words, &mut read)?;
            if !allows(verdict) {
                return Some(verdict);
            }
            if read & changed_by_fast_path(call) != 0 {
                return None;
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

    /// For a call that only the thread's slot tells of, which the program can write to.
    pub fn allow(&self, thread: &Thread, call: &Call) -> bool {
        let policy = self.policies.get(thread.id);
        policy.is_none_or(|policy| policy.verdict(&describe(call), &mut 0).is_some_and(allows))
    }

    /// Whether the kernel would refuse a call that has been judged, in the form in which it gets it.
    pub fn needs_vouching(&self, thread: &Thread, call: &Call) -> bool {
        // These do not return where they were made, or not only there.
        let moves = matches!(
            call.row.handler(),
            Handler::Slow(SlowCall::Clone | SlowCall::Exec | SlowCall::Sigreturn)
        );
        let Some(policy) = self.policies.get(thread.id).filter(|it| !it.is_empty() && !moves)
        else {
            return false;
        };
        let words = seccomp_data([call.number, AUDIT_ARCH_X86_64], call, &call.kernel_args);
        !policy.verdict(&words, &mut 0).is_some_and(allows)
    }

    pub fn is_filtered(&self, thread: &Thread) -> bool {
        let policy = self.policies.row(thread.id);
        !policy.is_empty()
            || policy.came_filtered
            || has_inherited_filter() && !unfiltered::is_chosen()
    }

    pub fn has_no_new_privs(&self, thread: &Thread) -> bool {
        let is_inherited =
            || !unfiltered::is_chosen() && rustix::thread::no_new_privs().unwrap_or(false);
        self.policies.row(thread.id).no_new_privs || is_inherited()
    }

    /// For a thread that has been attached to. `None` stands for filters that could not be read.
    pub fn note_found(&self, thread: &Thread, filters: Option<&[Rc<Program>]>, no_new_privs: bool) {
        let came_filtered = filters.is_none_or(|all| !all.is_empty());
        let filters = filters.unwrap_or_default().into();
        let policy = Policy {
            strict: false,
            filters,
            no_new_privs,
            has_listener: came_filtered,
            came_filtered,
        };
        policy.publish(&thread.slot.allowed);
        self.policies.set(thread.id, policy);
    }

    pub fn note_no_new_privs(&self, thread: &Thread) {
        self.policies.row(thread.id).no_new_privs = true;
    }

    /// For a thread that the kernel has just given strict mode's filter.
    pub fn note_strict(&self, thread: &Thread) {
        let mut policy = self.policies.row(thread.id);
        self.twins.note_own_filter(thread);
        policy.strict = true;
        policy.publish(&thread.slot.allowed);
        trap_ahead_of_filters(thread);
    }

    /// For a filter that the kernel has just added with these flags.
    pub fn note_filter(&self, thread: &Thread, program: Program, flags: u32) {
        let mut policy = self.policies.row(thread.id).clone();
        self.twins.note_own_filter(thread);
        policy.filters.push(Rc::new(program));
        policy.has_listener |= flags & SECCOMP_FILTER_FLAG_NEW_LISTENER != 0;
        let to_all = flags & SECCOMP_FILTER_FLAG_TSYNC != 0;
        let siblings = if to_all { self.threads.siblings(thread) } else { Vec::new() };
        for thread in siblings.iter().map(Rc::as_ref).chain([thread]) {
            let mut theirs = self.policies.row(thread.id);
            let no_new_privs = theirs.no_new_privs || policy.no_new_privs;
            *theirs = Policy { no_new_privs, ..policy.clone() };
            theirs.publish(&thread.slot.allowed);
            trap_ahead_of_filters(thread);
        }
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

/// Whether all of these filters let the recorder make a call from the instruction that ends at `site`.
pub fn let_through(filters: &[Rc<Program>], site: Addr, call: Sysno, some: &[u64]) -> bool {
    let (number, mut args) = (call.id() as u32, [0; 6]);
    args[..some.len()].copy_from_slice(some);
    let call = Call::new(number, &Registers { rip: site.0, ..Registers::default() });
    let words = seccomp_data([number, AUDIT_ARCH_X86_64], &call, &args);
    // One that was installed during an earlier attach has the prefix, which asks the tracer.
    let passes =
        |verdict| allows(verdict) || verdict == SECCOMP_RET_TRACE | seccomp_filter::INJECTED;
    filters.iter().all(|filter| filter.run(&words, &mut 0).is_some_and(passes))
}

fn sigsys(call: &Call, code: u32, errno: u32) -> SignalInfo {
    let [number, architecture, low, high, ..] = describe(call);
    let fields = [Signal::SIGSYS.0.into(), errno, code, 0, low, high, number, architecture];
    let mut info = SignalInfo([0; _]);
    info.0[..size_of_val(&fields)].copy_from_slice(fields.as_bytes());
    info
}

fn allows(verdict: u32) -> bool {
    matches!(verdict & SECCOMP_RET_ACTION_FULL, SECCOMP_RET_ALLOW | SECCOMP_RET_LOG)
}

/// A bit for each word of a call's description that the kernel may see changed on the fast path.
fn changed_by_fast_path(call: &Call) -> u32 {
    let is_advice = call.row.handler() == Handler::Memory(MemoryCall::Madvise);
    // The fast path tries such advice from a site of its own, and then gives other advice.
    let advice = (is_advice && kernel_advice(call.args[2]) != call.args[2]).then_some(2);
    let timeout = call.row.timeout(&call.args).map(|timeout| match timeout {
        Timeout::Milliseconds(position)
        | Timeout::Timespec(position)
        | Timeout::Indirect(position) => position.into(),
    });
    let params = call.row.params().iter().enumerate();
    let outputs = params.filter(|(_, it)| matches!(it, Param::Out(_))).map(|(at, _)| at);
    let changed = outputs.chain(timeout).chain(advice);
    changed.fold(0b11 << SITE, |all, position| all | 0b11 << (ARGUMENTS + 2 * position))
}

/// The call as the program made it.
fn describe(call: &Call) -> [u32; WORDS] {
    let identity = match call.i386_number {
        Some(number) => [number, AUDIT_ARCH_I386],
        None => [call.number, AUDIT_ARCH_X86_64],
    };
    seccomp_data(identity, call, &call.args)
}

/// The kernel's description of a call with this number and architecture.
fn seccomp_data(identity: [u32; 2], call: &Call, args: &Args) -> [u32; WORDS] {
    let mut words = [0; WORDS];
    words[..SITE].copy_from_slice(&identity);
    words[SITE..ARGUMENTS].as_mut_bytes().copy_from_slice(call.registers.rip.as_bytes());
    words[ARGUMENTS..].as_mut_bytes().copy_from_slice(args.as_bytes());
    words
}
