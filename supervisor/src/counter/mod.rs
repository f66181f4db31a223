//! The counter of retired conditional branches, by which `record --points=rcb` names points.
//!
//! A count starts at the thread's previous stop event, so it covers only the program's own code,
//! which is the same in recording, in replay and under the executor. `docs/points.md` has the details.

mod hardware;
mod self_test;
#[cfg(debug_assertions)]
mod software;
mod stretch;
#[cfg(test)]
mod tests;

use std::io;
use std::rc::Rc;

pub use self::stretch::Stretch;
use crate::sys::perf::Count;
use crate::tracee::{Signal, Stopped};

/// Replayed tasks leave this one unblocked, and never receive it.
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

/// This machine's counter, if it passes the self-test.
pub fn find() -> Result<Rc<dyn Counter>, Unusable> {
    let counter = choose()?;
    self_test::run(&*counter)?;
    Ok(counter)
}

fn choose() -> Result<Rc<dyn Counter>, Unusable> {
    #[cfg(debug_assertions)]
    if let Some(software) = software::Software::from_environment() {
        return Ok(Rc::new(software));
    }
    Ok(Rc::new(hardware::Pmu::of_this_cpu()?))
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
