//! Reads events in order, a chunk at a time.

use std::rc::Rc;

use anyhow::Result;
use trace_format::Event;

use super::chunks::Chunk;
use super::parts::PartName;
use super::{Damaged, Trace};
use crate::progress::Progress;

/// A place between two events. Clones are cheap and move independently.
///
/// A read that meets damage fails with [`Damaged`], and leaves the cursor where it was.
#[derive(Clone)]
pub struct Cursor {
    trace: Rc<Trace>,
    /// While it is among the events of the snapshot that the trace starts with, how many more chunks
    /// that has.
    chunks_of_snapshot: Option<u32>,
    chunk: Rc<Chunk>,
    /// How much of the chunk lies behind the cursor.
    consumed: usize,
    ended: bool,
}

/// One event. It keeps its chunk alive, so it borrows nothing from the cursor.
#[derive(Clone)]
pub struct Entry {
    chunk: Rc<Chunk>,
    start: usize,
    end: usize,
    is_last: bool,
}

impl Entry {
    pub fn event(&self) -> Event<'_> {
        Event::take(&mut &self.chunk.contents[self.start..])
            .expect("it was decoded to find its end")
    }

    #[cfg(test)]
    pub fn encoded(&self) -> &[u8] {
        &self.chunk.contents[self.start..self.end]
    }
}

impl Cursor {
    pub(super) fn start_of(trace: &Trace) -> Self {
        let snapshot = trace.start();
        let offset = snapshot.map_or(trace.header.end, |it| it.first_chunk);
        Self {
            trace: trace.clone().into(),
            chunks_of_snapshot: snapshot.map(|it| it.landmark.chunks),
            chunk: Chunk::before(offset).into(),
            consumed: 0,
            ended: false,
        }
    }

    pub fn report_to(&self, progress: &Progress) {
        let (Chunk { offset, end, contents }, (first, last)) = (&*self.chunk, self.trace.extent());
        let here = offset + (end - offset) * self.consumed as u64 / contents.len().max(1) as u64;
        let done = if self.chunks_of_snapshot.is_some() { 0 } else { here.saturating_sub(first) };
        progress.show(done, last.saturating_sub(first));
    }

    /// The offset after the last chunk of recorded events that it has read.
    pub(super) fn end_of_chunk(&self) -> u64 {
        let start = self.trace.start().filter(|_| self.chunks_of_snapshot.is_some());
        start.map_or(self.chunk.end, |snapshot| snapshot.landmark.offset)
    }

    /// Whether it has passed all the events that lie before `offset`.
    pub(super) fn has_passed(&self, offset: u64) -> bool {
        let is_between_chunks = self.consumed == self.chunk.contents.len();
        self.chunks_of_snapshot.is_none() && is_between_chunks && self.chunk.end >= offset
    }

    /// Passes the events of the snapshot that the trace starts with, if it is among them.
    pub(super) fn skip_snapshot(&mut self) {
        if self.chunks_of_snapshot.is_some() {
            (self.chunk, self.consumed) = (Chunk::before(self.end_of_chunk()).into(), 0);
            self.chunks_of_snapshot = None;
        }
    }

    fn read_next_chunk(&mut self) -> Result<()> {
        let chunk = match self.trace.start().zip(self.chunks_of_snapshot) {
            Some((snapshot, 1..)) => {
                self.trace.part(PartName::Snapshot(snapshot.number))?.chunk(self.chunk.end)?
            }
            _ => self.trace.segments.chunk(self.end_of_chunk())?,
        };
        self.chunks_of_snapshot = self.chunks_of_snapshot.and_then(|left| left.checked_sub(1));
        (self.chunk, self.consumed) = (chunk.into(), 0);
        Ok(())
    }

    /// The next event, without passing it. `None` comes only after [`Event::End`].
    pub fn peek(&mut self) -> Result<Option<Entry>> {
        if self.ended {
            return Ok(None);
        }
        let mut after = self.rest_of_chunk()?;
        let Some(event) = Event::take(&mut after) else {
            let (within, offset) = (self.consumed, self.chunk.offset);
            let problem = format!("no event starts {within} bytes into the chunk at byte {offset}");
            return Err(Damaged::BadContents(problem).into());
        };
        let (is_last, unread) = (matches!(event, Event::End { .. }), after.len());
        let end = self.chunk.contents.len() - unread;
        Ok(Some(Entry { chunk: self.chunk.clone(), start: self.consumed, end, is_last }))
    }

    /// Passes the event that [`Self::peek`] just gave.
    pub fn advance(&mut self, entry: &Entry) {
        assert!(entry.chunk.offset == self.chunk.offset && entry.start == self.consumed);
        (self.consumed, self.ended) = (entry.end, entry.is_last);
    }

    /// The next event, passing it. `None` comes only after [`Event::End`].
    pub fn read(&mut self) -> Result<Option<Entry>> {
        Ok(self.peek()?.inspect(|entry| self.advance(entry)))
    }

    /// The encoded events from here to the end of a chunk: at least one, until the trace has ended.
    /// Their checksum was right, but they may yet fail to decode.
    pub fn rest_of_chunk(&mut self) -> Result<&[u8]> {
        if self.ended {
            return Ok(&[]);
        }
        if self.consumed == self.chunk.contents.len() {
            self.read_next_chunk()?;
        }
        Ok(&self.chunk.contents[self.consumed..])
    }

    /// Passes whole events at the start of [`Self::rest_of_chunk`], none of them [`Event::End`].
    pub fn skip(&mut self, bytes: usize) {
        assert!(bytes <= self.chunk.contents.len() - self.consumed);
        self.consumed += bytes;
    }
}
