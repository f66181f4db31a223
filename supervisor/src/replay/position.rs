//! How far a replay has come in its trace.
//!
//! There are two counts. Every event has an *index*, by which the replayer and the debugger find
//! their way. Only stops have an *event number*, which is what users see. The two counts and the
//! cursor move together, and only once an event has been played, so an event that fails stays the
//! next one.

use anyhow::Result;

use crate::progress::Progress;
use crate::trace::{Cursor, Entry, Trace};

#[derive(Clone)]
pub struct Position {
    cursor: Cursor,
    index: u64,
    event_number: u64,
}

impl Position {
    pub fn start_of(trace: &Trace) -> Self {
        Self {
            cursor: trace.cursor(),
            index: trace.first_index(),
            event_number: trace.stops_before(),
        }
    }

    /// The index of the next event.
    pub fn index(&self) -> u64 {
        self.index
    }

    /// The number of the latest stop that has passed.
    pub fn event_number(&self) -> u64 {
        self.event_number
    }

    /// The next event, or `None` after the last.
    pub fn peek(&mut self) -> Result<Option<Entry>> {
        self.cursor.peek()
    }

    /// The events to come, up to any damage.
    pub fn upcoming(&self) -> impl Iterator<Item = Entry> {
        let mut cursor = self.cursor.clone();
        std::iter::from_fn(move || cursor.read().ok()?)
    }

    /// A cursor at the next event, for reading ahead.
    pub fn cursor(&self) -> Cursor {
        self.cursor.clone()
    }

    /// Moves past the event that [`Self::peek`] gave.
    pub fn pass(&mut self, entry: &Entry) {
        self.event_number += u64::from(entry.event().is_stop());
        self.index += 1;
        self.cursor.advance(entry);
    }

    /// Moves past `events` that take up `bytes` of the present chunk. `stops` of them are stops.
    pub fn pass_many(&mut self, bytes: usize, events: u64, stops: u64) {
        self.cursor.skip(bytes);
        self.index += events;
        self.event_number += stops;
    }

    pub fn report_to(&self, progress: &Progress) {
        self.cursor.report_to(progress);
    }
}
