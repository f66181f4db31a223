//! Signal numbers and `siginfo_t`.

use std::fmt;

use linux_raw_sys::general as kernel;
use trace_format::Addr;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Signal(pub u8);

macro_rules! signals {
    ($($name:ident)*) => {
        #[allow(dead_code, reason = "the list is whole so that every signal has a name")]
        impl Signal {
            $(pub const $name: Self = Self(kernel::$name as u8);)*
        }

        impl fmt::Display for Signal {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match *self {
                    $(Self::$name => f.write_str(stringify!($name)),)*
                    Self(number) => write!(f, "SIG{number}"),
                }
            }
        }
    };
}

signals! {
    SIGHUP SIGINT SIGQUIT SIGILL SIGTRAP SIGABRT SIGBUS SIGFPE SIGKILL SIGUSR1 SIGSEGV SIGUSR2
    SIGPIPE SIGALRM SIGTERM SIGSTKFLT SIGCHLD SIGCONT SIGSTOP SIGTSTP SIGTTIN SIGTTOU SIGURG
    SIGXCPU SIGXFSZ SIGVTALRM SIGPROF SIGWINCH SIGIO SIGPWR SIGSYS
}

impl Signal {
    /// The signals that an instruction can raise, as a mask.
    pub const FAULTS: u64 =
        Self::mask(&[Self::SIGILL, Self::SIGTRAP, Self::SIGBUS, Self::SIGFPE, Self::SIGSEGV]);

    /// The signals that, by default, leave a core file.
    pub const DUMPING: u64 = Self::FAULTS
        | Self::mask(&[Self::SIGQUIT, Self::SIGABRT, Self::SIGSYS, Self::SIGXCPU, Self::SIGXFSZ]);

    /// Its bit in a signal mask.
    pub const fn bit(self) -> u64 {
        1 << (self.0.wrapping_sub(1) % 64)
    }

    pub const fn mask(signals: &[Self]) -> u64 {
        match signals {
            [] => 0,
            [first, rest @ ..] => first.bit() | Self::mask(rest),
        }
    }
}

/// The kernel's `siginfo_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SignalInfo(pub [u8; 128]);

impl SignalInfo {
    /// With no details.
    pub fn new(signal: Signal, code: u32) -> Self {
        let mut info = [0; 128];
        info[0] = signal.0;
        info[8..12].copy_from_slice(&code.to_ne_bytes());
        Self(info)
    }

    /// Whether it is the kernel's report of a single step, over an instruction or out of a call.
    pub fn ends_step(&self) -> bool {
        self.signal() == Signal::SIGTRAP
            && matches!(self.code() as u32, kernel::TRAP_TRACE | kernel::TRAP_BRKPT)
    }

    fn field<const N: usize>(&self, offset: usize) -> [u8; N] {
        std::array::from_fn(|index| self.0[offset + index])
    }

    pub fn signal(&self) -> Signal {
        Signal(self.0[0])
    }

    pub fn code(&self) -> i32 {
        i32::from_ne_bytes(self.field(8))
    }

    /// For a signal that a process sent.
    pub fn sender(&self) -> i32 {
        i32::from_ne_bytes(self.field(16))
    }

    /// Where the call ends for which a filter or Syscall User Dispatch has raised it.
    pub fn call_address(&self) -> Option<Addr> {
        let is_for_call = self.signal() == Signal::SIGSYS && self.code() > 0;
        is_for_call.then(|| Addr(u64::from_ne_bytes(self.field(16))))
    }

    pub fn set_call_address(&mut self, address: Addr) {
        self.0[16..24].copy_from_slice(&address.0.to_ne_bytes());
    }

    /// Whether it only reports that a single step has entered a signal handler.
    pub fn is_handler_entry(&self) -> bool {
        self.signal() == Signal::SIGTRAP && self.code() == i32::from(Signal::SIGTRAP.0)
    }

    /// Whether a fault or a seccomp filter raised it.
    pub fn is_forced(&self) -> bool {
        self.is_fault() || self.call_address().is_some()
    }

    /// Whether the thread's own instruction raised it.
    pub fn is_fault(&self) -> bool {
        self.signal().bit() & Signal::FAULTS != 0 && self.code() > 0
    }
}
