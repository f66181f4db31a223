//! What a way of trapping syscalls has to offer.

use std::io;

use trace_format::Registers;

use crate::record::model::Halted;
use crate::record::undo::Entry;
use crate::tracee::{Stop, Stopped};

pub trait Backend {
    /// Switches it off for good, as far as it can be.
    fn disarm(&self, _: &mut Stopped) -> io::Result<()> {
        Ok(())
    }

    /// Whether a thread has made this stop as it enters one of the program's calls.
    fn is_entry(&self, stopped: &Stopped, stop: Stop) -> io::Result<bool>;

    /// Takes a thread from such a stop to a seccomp stop, with the same registers.
    fn enter(&self, _: &mut Halted, _: Stop) -> io::Result<()> {
        Ok(())
    }

    /// Whether a stop is only this back end's by-product, after which the thread goes on as it was.
    fn is_idle_stop(&self, _: &Stopped, _: &Entry, _: Stop) -> io::Result<bool> {
        Ok(false)
    }

    /// Whether another stop has come between a call and its entry stop. The thread then looks as if it
    /// had finished the call, though the trace has yet to see it begin.
    fn has_unreported_entry(&self, _: &Stopped, _: &Registers) -> io::Result<bool> {
        Ok(false)
    }
}
