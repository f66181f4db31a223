//! What every kind of counter offers, and why one may be unusable.

use std::io;

use crate::sys::perf::Count;
use crate::tracee::{Signal, Stopped};

/// The signal of a counter's overflow. Replayed tasks leave it unblocked, so that it stops them, and
/// the supervisor never delivers it.
pub const ALARM: Signal = Signal::SIGXCPU;

/// A way to count the `jcc`, `loop` and `jrcxz` instructions that a thread completes.
pub trait Counter {
    /// How many branches late an alarm may come.
    fn max_skid(&self) -> u64;

    /// The task gets [`ALARM`] once it has passed `alarm` branches.
    fn start(&self, stopped: &Stopped, alarm: Option<u64>) -> io::Result<Count>;

    /// Only the difference between two readings means anything, and it may wrap.
    fn read(&self, _stopped: &Stopped, count: &Count) -> io::Result<u64> {
        count.read()
    }
}

#[derive(Debug, thiserror::Error)]
#[error(
    "cannot use the counter of retired conditional branches: {cause}; {remedy}, or record without \
     --points=rcb"
)]
pub struct Unusable {
    pub cause: String,
    pub remedy: &'static str,
}

impl From<io::Error> for Unusable {
    fn from(error: io::Error) -> Self {
        use rustix::io::Errno;
        let (what, remedy) = match Errno::from_io_error(&error) {
            Some(Errno::NOENT | Errno::NODEV | Errno::OPNOTSUPP) => (
                "it is missing, as this machine shows no PMU",
                "use bare metal or a virtual machine with a virtual PMU",
            ),
            Some(Errno::ACCESS | Errno::PERM | Errno::NOSYS) => (
                "access was refused",
                "set kernel.perf_event_paranoid to 2 or less and let the sandbox allow \
                 perf_event_open and ptrace",
            ),
            _ => ("it failed", "stop other users of the PMU, such as perf or the NMI watchdog"),
        };
        Self { cause: format!("{what}: {error}"), remedy }
    }
}
