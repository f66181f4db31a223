//! How owners hear of births and deaths.

use std::io;

use super::space::Space;
use super::thread::{Process, Thread};

/// An owner that keeps something about threads, processes or address spaces.
pub trait Owner {
    /// For a new thread, whose `Spawn` has been logged and which has not run yet.
    fn inherit(&self, _parent: &Thread, _child: &Thread) -> io::Result<()> {
        Ok(())
    }

    fn forget(&self, thread: &Thread);

    fn forget_process(&self, _: Process) {}

    fn forget_space(&self, _: &Space) {}
}
