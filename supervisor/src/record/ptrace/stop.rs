//! A tracee's stop, as its tracer sees it.

use linux_raw_sys::ptrace::{
    PTRACE_EVENT_EXIT, PTRACE_EVENT_STOP, PTRACE_EVENT_VFORK, PTRACE_O_TRACESYSGOOD,
};
use trace_format::Registers;

use crate::record::call::is_in_syscall;
use crate::tracee::{ExtendedState, Signal, SignalInfo};

#[derive(Clone, Copy)]
pub enum Cause {
    /// The thread is in the kernel's own stop for this signal.
    Signal(SignalInfo),
    /// The kernel would have sent this signal only because the thread is traced.
    Notice(SignalInfo),
    Entry,
    Exit,
    /// A `PTRACE_EVENT_*`, and its message.
    Event(u32, u64),
    /// Job control, or with `SIGTRAP` a stop that the tracer has asked for.
    Job(Signal),
}

pub struct Stop {
    pub cause: Cause,
    /// The tracer reads and changes these.
    pub registers: Registers,
    /// Those that it has set. The thread gets them only as they are logged, since a snapshot may come first.
    pub vectors: Option<ExtendedState>,
    pub(super) first_registers: Registers,
    pub(super) is_reported: bool,
}

impl Cause {
    pub(super) fn notice(signal: Signal, code: u32) -> Self {
        Self::Notice(SignalInfo::new(signal, code))
    }
}

impl Stop {
    pub(super) fn new(cause: Cause, real: Registers) -> Self {
        let orig_rax = if is_in_syscall(&real) { real.orig_rax } else { Registers::NO_SYSCALL };
        let registers = Registers { orig_rax, ..real.normalized() };
        Self { cause, registers, vectors: None, first_registers: registers, is_reported: false }
    }

    /// Whether the thread is at rest there, and goes on with the registers that the stop has.
    pub(super) fn is_at_rest(&self) -> bool {
        !matches!(
            self.cause,
            Cause::Entry | Cause::Event(PTRACE_EVENT_VFORK | PTRACE_EVENT_EXIT, _)
        )
    }

    /// What a wait's status has above its lowest byte.
    pub fn code(&self, options: u32, is_seized: bool) -> u32 {
        let trap = u32::from(Signal::SIGTRAP.0);
        match self.cause {
            Cause::Signal(info) | Cause::Notice(info) => info.signal().0.into(),
            Cause::Entry | Cause::Exit if options & PTRACE_O_TRACESYSGOOD != 0 => trap | 0x80,
            Cause::Entry | Cause::Exit => trap,
            Cause::Event(event, _) => event << 8 | trap,
            Cause::Job(signal) if is_seized => PTRACE_EVENT_STOP << 8 | u32::from(signal.0),
            Cause::Job(signal) => signal.0.into(),
        }
    }
}
