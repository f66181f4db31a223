//! Events that a client wants to stop at: syscalls, forks and signals.
//!
//! The stop for a syscall or a fork comes just after its event, in either direction, and the stop
//! for a signal just before.
//!
//! The recorder interrupts calls for its own ends, and the kernel then restarts them unseen by the
//! program. Such a call is caught as one: at its first entry and at its last return.

use std::collections::BTreeSet;

use linux_raw_sys::auxvec::AT_SYSINFO_EHDR;
use linux_raw_sys::errno::EPIPE;
use linux_raw_sys::general::{SI_TKILL, SI_USER};
use syscalls::Sysno;
use trace_format::{Addr, Event, Span};

use super::inspect::auxiliary_value;
use super::stop::StopReason;
use crate::replay::{Position, ReplayedThread};
use crate::tracee::{Signal, SignalInfo};

/// No kernel's vDSO is longer.
const VDSO_LENGTH: u64 = 8 << 10;
const RESTART_SYSCALL: u32 = Sysno::restart_syscall as u32;
const MSG_NOSIGNAL: u64 = 0x4000;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Catches {
    pub syscalls: Syscalls,
    pub forks: bool,
    /// A mask of signals. Any signal that is delivered stops a forward run. These also stop a
    /// backward run, and also where the program ignores them.
    pub signals: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Syscalls {
    #[default]
    None,
    These(BTreeSet<u32>),
    All,
}

impl Syscalls {
    fn contains(&self, number: u32) -> bool {
        match self {
            Self::None => false,
            Self::These(numbers) => numbers.contains(&number),
            Self::All => true,
        }
    }
}

impl Catches {
    pub const NONE: Self = Self { syscalls: Syscalls::None, forks: false, signals: 0 };

    /// Whether a batch has to end before this event, so that it and what follows can be looked at.
    #[inline]
    pub(super) fn needs_look_at(&self, event: &Event) -> bool {
        match *event {
            Event::Enter(ref call) => {
                let may_continue =
                    call.number == RESTART_SYSCALL && self.syscalls != Syscalls::None;
                may_continue
                    || self.syscalls.contains(call.number)
                    || self.signals != 0 && is_kill(call.number)
            }
            // The thread may be inside a call that is caught.
            Event::Switch(_) => self.syscalls != Syscalls::None,
            Event::Return(result) => self.signals != 0 && result == -i64::from(EPIPE),
            _ => false,
        }
    }

    /// The stop that follows an event of `thread`, which is the next at `position`.
    pub(super) fn after(
        &self,
        event: &Event,
        thread: &ReplayedThread,
        position: &Position,
    ) -> Option<StopReason> {
        match *event {
            Event::Enter(_)
                if thread.restarted_call.is_some_and(|(_, at)| at == thread.last_stop) =>
            {
                None
            }
            Event::Return(result) if asks_for_restart(result) && !is_signal_next(position) => None,
            Event::Enter(ref call) if self.catches_call(call.number, call.resume, thread) => {
                Some(StopReason::SyscallEntry(call.number))
            }
            Event::Return(result) => match call_in_progress(thread) {
                number if self.catches_call(number, thread.registers.ip(), thread) => {
                    Some(StopReason::SyscallReturn(number))
                }
                number => raised_by(number, result, thread)
                    .filter(|info| info.signal().bit() & self.signals & thread.ignored_signals != 0)
                    .map(StopReason::Signal),
            },
            Event::Spawn(spawn) if self.forks && spawn.process != thread.process.id => {
                Some(StopReason::Fork { pid: spawn.pid, shares_memory: spawn.shares_memory })
            }
            _ => None,
        }
    }

    /// The stop that a backward run makes before an event. A fatal signal gets none, since it is
    /// where a search for the cause of a crash begins.
    pub(super) fn before(&self, event: &Event) -> Option<StopReason> {
        let Event::Signal { signal, fatal: false, info } = *event else { return None };
        let is_caught = Signal(signal).bit() & self.signals != 0;
        is_caught.then(|| StopReason::Signal(signal_info(signal, info.0)))
    }

    /// The vDSO makes syscalls only because the recorder has rewritten it.
    fn catches_call(&self, number: u32, resume: Addr, thread: &ReplayedThread) -> bool {
        let is_vdso = |start| Span { start: Addr(start), length: VDSO_LENGTH }.contains(resume);
        self.syscalls.contains(number)
            && !auxiliary_value(&thread.process.auxv, AT_SYSINFO_EHDR).is_some_and(is_vdso)
    }
}

/// Whether a result is one of the kernel's `ERESTART` codes, which no program sees.
pub fn asks_for_restart(result: i64) -> bool {
    (-516..=-512).contains(&result)
}

/// The number of the call that a thread is in, as the program made it.
pub fn call_in_progress(thread: &ReplayedThread) -> u32 {
    // Until the result replaces it, `rax` holds the number.
    match (thread.registers.rax as u32, thread.restarted_call) {
        (RESTART_SYSCALL, Some((number, _))) => number,
        (number, _) => number,
    }
}

/// Whether the current thread gets a signal before it, or any other, runs again.
fn is_signal_next(position: &Position) -> bool {
    let mut events = position.upcoming();
    let ends_search =
        |event: Event| event.is_stop() || matches!(event, Event::Signal { .. } | Event::Switch(_));
    events
        .find(|entry| ends_search(entry.event()))
        .is_some_and(|it| matches!(it.event(), Event::Signal { .. }))
}

fn is_kill(number: u32) -> bool {
    matches!(Sysno::new(number as usize), Some(Sysno::kill | Sysno::tkill | Sysno::tgkill))
}

/// The signal that a thread's own call has raised in its process. A trace holds no signal that was
/// ignored, so this is the only sign of one.
fn raised_by(number: u32, result: i64, thread: &ReplayedThread) -> Option<SignalInfo> {
    use Sysno::*;
    let (pid, is_broken) = (thread.process.pid, result == -i64::from(EPIPE));
    let sigpipe = (Signal::SIGPIPE.0.into(), SI_USER as i32);
    let (signal, code) = match (Sysno::new(number as usize)?, thread.registers.syscall_args()) {
        (write | writev | pwritev2 | sendfile | splice | vmsplice | tee, _) if is_broken => sigpipe,
        (sendto | sendmmsg, [_, _, _, flags, ..]) | (sendmsg, [_, _, flags, ..])
            if is_broken && flags & MSG_NOSIGNAL == 0 =>
        {
            sigpipe
        }
        (kill, [to, signal, ..]) if result == 0 && [0, pid].contains(&(to as i32)) => {
            (signal, SI_USER as i32)
        }
        (tgkill, [_, to, signal, ..]) | (tkill, [to, signal, ..])
            if result == 0 && to as i32 == thread.tid =>
        {
            (signal, SI_TKILL)
        }
        _ => return None,
    };
    let fields = [0, 0, code, 0, pid].map(i32::to_le_bytes);
    (signal as u8 != 0).then(|| signal_info(signal as u8, fields.as_flattened()))
}

pub fn signal_info(signal: u8, recorded: &[u8]) -> SignalInfo {
    let mut info = [0; 128];
    info.iter_mut().zip(recorded).for_each(|(to, from)| *to = *from);
    info[0] = signal;
    SignalInfo(info)
}
