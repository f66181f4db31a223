//! What the recorder and the writer of one snapshot tell each other.

use std::io;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

/// The writer is reading memory for which the whole program has to stand still.
const HOLDING: u8 = 0;
const RELEASED: u8 = 1;
/// The program may have moved under the writer, or the snapshot is no longer wanted.
const CALLED_OFF: u8 = 2;

#[derive(Default)]
pub struct Handover {
    state: AtomicU8,
    /// The CPU time that the snapshot took, or why there is none.
    outcome: OnceLock<Result<Duration, String>>,
}

impl Handover {
    pub fn is_holding(&self) -> bool {
        self.state.load(SeqCst) == HOLDING && self.outcome().is_none()
    }

    /// Lets the program go on, with all that was read so far still good.
    pub fn release(&self) {
        let _ = self.state.compare_exchange(HOLDING, RELEASED, SeqCst, SeqCst);
    }

    pub fn call_off(&self) {
        self.state.store(CALLED_OFF, SeqCst);
    }

    /// Comes after a read, which counts only if this succeeds.
    pub fn check(&self) -> io::Result<()> {
        match self.state.load(SeqCst) {
            CALLED_OFF => Err(io::Error::other("it was called off")),
            _ => Ok(()),
        }
    }

    /// Only the first outcome counts.
    pub fn conclude(&self, outcome: Result<Duration, String>) {
        let _ = self.outcome.set(outcome);
    }

    pub fn outcome(&self) -> Option<&Result<Duration, String>> {
        self.outcome.get()
    }
}
