//! A line on a terminal that says how far long work has got.

use std::cell::Cell;
use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

/// Work that is over sooner shows nothing.
const INTERVAL: Duration = Duration::from_millis(500);
const ERASE_LINE: &str = "\r\x1b[K";

/// It draws on stderr if that is a terminal, and leaves nothing behind.
pub struct Progress {
    label: &'static str,
    /// `None` without a terminal.
    due: Cell<Option<Instant>>,
    drawn: Cell<bool>,
    /// Other output has left the cursor in the middle of a line.
    line_is_taken: Cell<bool>,
}

impl Progress {
    pub fn new(label: &'static str) -> Self {
        let due = io::stderr().is_terminal().then(|| Instant::now() + INTERVAL);
        Self { label, due: due.into(), drawn: false.into(), line_is_taken: false.into() }
    }

    pub fn show(&self, done: u64, total: u64) {
        self.draw(|| format!("{}%", (100 * u128::from(done) / u128::from(total.max(1))).min(100)));
    }

    /// For work with no known end.
    pub fn count(&self, done: u64, what: &str) {
        self.draw(|| format!("{done} {what}"));
    }

    fn draw(&self, text: impl FnOnce() -> String) {
        if self.due.get().is_some_and(|due| Instant::now() >= due) && !self.line_is_taken.get() {
            let _ = write!(io::stderr(), "{ERASE_LINE}{}: {}", self.label, text());
            self.due.set(Some(Instant::now() + INTERVAL));
            self.drawn.set(true);
        }
    }

    /// Call this before `output` goes to what may be the same terminal.
    pub fn make_way_for(&self, output: &[u8]) {
        if self.drawn.replace(false) {
            let _ = write!(io::stderr(), "{ERASE_LINE}");
        }
        if let Some(last) = output.last() {
            self.line_is_taken.set(*last != b'\n');
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.make_way_for(&[]);
    }
}
