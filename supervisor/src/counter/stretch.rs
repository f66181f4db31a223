//! Recording: how many branches a thread has passed since its last stop event.

use std::io;
use std::rc::Rc;

use super::interface::Counter;
use crate::sys::perf::{Count, Event, Notes};
use crate::tracee::{Stopped, image};

/// `rrpage` logs stop events without the supervisor's knowledge, and takes other branches than it
/// does in replay. So a perf breakpoint at its exit, past its last branch, has the kernel note the
/// count there, and the stretch starts from the latest note.
pub struct Stretch {
    counter: Rc<dyn Counter>,
    count: Count,
    exits: Notes,
    /// The reading, and how many exits there had been, when the thread was last at rest.
    at_rest: (u64, u64),
}

impl Stretch {
    /// To be followed by [`Self::begin`].
    pub fn new(counter: Rc<dyn Counter>, stopped: &Stopped) -> io::Result<Self> {
        let count = counter.start(stopped, None)?;
        let exits = count.note_at(Event::Execution(image::RECORD_LEAVING), stopped.task().0)?;
        Ok(Self { counter, count, exits, at_rest: (0, 0) })
    }

    /// Starts the count afresh. The thread is at rest, just after a stop event.
    pub fn begin(&mut self, stopped: &Stopped) -> io::Result<()> {
        self.at_rest = (self.counter.read(stopped, &self.count)?, self.exits.last()?.0);
        Ok(())
    }

    /// The count so far. The thread is stopped in the program's code.
    pub fn branches(&self, stopped: &Stopped) -> io::Result<u64> {
        let (exits, at_exit) = self.exits.last()?;
        let start = if exits == self.at_rest.1 { self.at_rest.0 } else { at_exit };
        Ok(self.counter.read(stopped, &self.count)?.wrapping_sub(start))
    }
}
