//! Reads events in order, a chunk at a time.

use std::fs::File;
use std::rc::Rc;

use anyhow::Result;
use trace_format::Event;

use super::Damaged;
use super::chunks::Chunk;
use crate::progress::Progress;

/// A place between two events. Clones are cheap and move independently.
///
/// A read that meets damage fails with [`Damaged`], and leaves the cursor where it was.
#[derive(Clone)]
pub struct Cursor {
    file: Rc<File>,
    chunk: Rc<Chunk>,
    /// How much of the chunk lies behind the cursor.
    consumed: usize,
    ended: bool,
    /// Where the events started and ended in the file when it was opened.
    extent: (u64, u64),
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
    pub(super) fn after(file: Rc<File>, chunk: Rc<Chunk>) -> Self {
        let extent = (chunk.end, file.metadata().map_or(0, |status| status.len()));
        Self { file, consumed: chunk.contents.len(), chunk, ended: false, extent }
    }

    pub fn report_to(&self, progress: &Progress) {
        let (Chunk { offset, end, contents }, (first, last)) = (&*self.chunk, self.extent);
        let here = offset + (end - offset) * self.consumed as u64 / contents.len() as u64;
        progress.show(here.saturating_sub(first), last.saturating_sub(first));
    }

    pub(super) fn end_of_chunk(&self) -> u64 {
        self.chunk.end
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
            self.chunk = Chunk::read(&self.file, self.chunk.end)?.into();
            self.consumed = 0;
        }
        Ok(&self.chunk.contents[self.consumed..])
    }

    /// Passes whole events at the start of [`Self::rest_of_chunk`], none of them [`Event::End`].
    pub fn skip(&mut self, bytes: usize) {
        assert!(bytes <= self.chunk.contents.len() - self.consumed);
        self.consumed += bytes;
    }
}
