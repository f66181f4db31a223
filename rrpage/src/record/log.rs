//! An address space's log: encoded events that its threads append, and the supervisor drains.
//!
//! Only the holder of the baton appends. A group may have several address spaces, none of which may see
//! another's events. So each log is cut into *segments*, numbered by a counter that the group shares: a
//! thread starts a new one if another log has had the latest. The supervisor merges them by number.
#![allow(unsafe_code)]

use core::cell::UnsafeCell;
use core::mem::offset_of;
use core::ops::Range;
use core::slice;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU32, AtomicU64};

use trace_format::{Addr, Call, Encoder, Event, ThreadId};

/// One stop to drain it per 50,000 small calls or so.
const CAPACITY: usize = (2 << 20) - (12 << 10);
const SEGMENTS: usize = 4096;

/// How much of the log is published, and whose event is the last, in one word.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Head(pub(super) u64);

impl Head {
    fn new(length: usize, thread: ThreadId) -> Self {
        Self(length as u64 | u64::from(thread.0) << 32)
    }

    pub fn length(self) -> usize {
        (self.0 as u32 as usize).min(CAPACITY)
    }

    pub fn thread(self) -> Option<ThreadId> {
        Some(ThreadId((self.0 >> 32) as u32)).filter(|thread| thread.0 != 0)
    }
}

#[repr(C)]
pub struct Log {
    head: AtomicU64,
    /// The number of the segment that the next event would go into, or zero.
    current: AtomicU64,
    segment_count: AtomicU32,
    bytes: UnsafeCell<[u8; CAPACITY]>,
    /// One counts only once its first event is published.
    segments: [Segment; SEGMENTS],
}

#[repr(C)]
struct Segment {
    number: AtomicU64,
    start: AtomicU64,
}

/// How far the supervisor has read a log.
#[derive(Clone, Copy, Default)]
pub struct Cursor {
    head: Head,
    segment: usize,
}

/// Unread events of one segment.
pub struct Run<'a> {
    pub segment: u64,
    /// Whose events these begin with, unless they begin with a `Switch`.
    pub first_thread: Option<ThreadId>,
    pub last_thread: Option<ThreadId>,
    pub events: &'a [u8],
}

impl Log {
    pub(super) const BYTES: Range<usize> =
        offset_of!(Self, bytes)..offset_of!(Self, bytes) + CAPACITY;

    pub fn head(&self) -> Head {
        Head(self.head.load(Acquire))
    }

    pub(super) fn publish(&self, head: Head) {
        self.head.store(head.0, Release);
    }

    pub fn unread_bytes(&self, cursor: Cursor) -> usize {
        self.head().length().saturating_sub(cursor.head.length())
    }

    /// Whether more events may come without a notice, given that its group has begun segment `latest`.
    pub fn may_grow(&self, latest: u64) -> bool {
        let last = self.segments.get((self.segment_count.load(Acquire) as usize).wrapping_sub(1));
        last.is_some_and(|segment| segment.number.load(Acquire) >= latest)
    }

    /// The next published events, unless their segment is later than `latest`.
    pub fn read(&self, cursor: &mut Cursor, latest: u64) -> Option<Run<'_>> {
        let (head, from) = (self.head(), cursor.head.length());
        if head.length() <= from {
            return None;
        }
        let segments = self.segments.get(..self.segment_count.load(Acquire) as usize)?;
        let start_of =
            |index| Some(segments.get(index).map(|it: &Segment| it.start.load(Acquire))? as usize);
        while start_of(cursor.segment + 1).is_some_and(|start| start <= from) {
            cursor.segment += 1;
        }
        let segment = segments.get(cursor.segment)?.number.load(Acquire);
        if segment > latest {
            return None;
        }
        let end = start_of(cursor.segment + 1).filter(|end| *end < head.length());
        let to = end.map_or(head, |end| Head::new(end, ThreadId(0)));
        // SAFETY: the length is within the buffer. Published bytes change only after `clear`, or by
        // scribbling, and they are only copied.
        let published = unsafe { slice::from_raw_parts(self.bytes.get().cast(), to.length()) };
        let first_thread = core::mem::replace(&mut cursor.head, to).thread();
        Some(Run {
            segment,
            first_thread,
            last_thread: to.thread(),
            events: published.get(from..)?,
        })
    }

    /// Only once all is read, and while the baton's holder is stopped outside `rrpage`.
    pub fn clear(&self) {
        self.publish(Head::default());
        self.segment_count.store(0, Relaxed);
        self.end_segment();
    }

    /// For a log whose address space moves to another group.
    pub fn end_segment(&self) {
        self.current.store(0, Relaxed);
    }

    /// Starts a batch of events. Only the baton's holder may. `latest` is its group's counter, and
    /// `notify` tells the supervisor of a new segment.
    #[inline(always)]
    pub(super) fn draft(
        &self,
        thread: ThreadId,
        latest: &AtomicU64,
        notify: impl Fn(),
    ) -> Draft<'_> {
        let overflowed = self.current.load(Relaxed) != latest.load(Relaxed)
            && !self.begin_segment(latest, notify);
        let head = self.head();
        let mut draft = Draft { log: self, thread, length: head.length(), overflowed };
        if head.thread() != Some(thread) {
            draft.push(&Event::Switch(thread));
        }
        draft
    }

    /// Returns whether there was room. It can be cut short after any step, and done again.
    #[cold]
    fn begin_segment(&self, latest: &AtomicU64, notify: impl Fn()) -> bool {
        let (length, count) = (self.head().length(), self.segment_count.load(Relaxed) as usize);
        let last = self.segments.get(count.wrapping_sub(1));
        let index =
            count - usize::from(last.is_some_and(|it| it.start.load(Relaxed) == length as u64));
        let Some(segment) = self.segments.get(index) else { return false };
        let number = latest.load(Relaxed).wrapping_add(1);
        latest.store(number, Release);
        segment.number.store(number, Release);
        segment.start.store(length as u64, Release);
        self.segment_count.store(index as u32 + 1, Release);
        // Other logs' events come before it, so it has to begin with a `Switch`.
        self.publish(Head::new(length, ThreadId(0)));
        notify();
        self.current.store(number, Release);
        true
    }
}

/// Events that are written but not yet published.
pub(super) struct Draft<'a> {
    log: &'a Log,
    thread: ThreadId,
    length: usize,
    overflowed: bool,
}

impl Draft<'_> {
    #[inline(always)]
    pub fn push(&mut self, event: &Event) {
        #[inline(never)]
        fn encode(event: &Event, rest: &mut [u8]) -> Option<usize> {
            Some(postcard::to_slice(event, rest).ok()?.len())
        }
        let used = encode(event, self.rest());
        self.advance(used);
    }

    #[inline(always)]
    pub fn push_enter(&mut self, call: &Call) {
        let Some(room) = self.rest().first_chunk_mut() else { return self.advance(None) };
        let used = Encoder::new(room).enter(call);
        self.advance(Some(used));
    }

    #[inline(always)]
    pub fn push_return(&mut self, result: i64) {
        let Some(room) = self.rest().first_chunk_mut() else { return self.advance(None) };
        let used = Encoder::new(room).result(result);
        self.advance(Some(used));
    }

    #[inline(always)]
    pub fn push_input(&mut self, address: Addr, length: u32, digest: u32) {
        let Some(room) = self.rest().first_chunk_mut() else { return self.advance(None) };
        let used = Encoder::new(room).input(address, length, digest);
        self.advance(Some(used));
    }

    #[inline(always)]
    pub fn push_write(&mut self, address: Addr, bytes: &[u8]) {
        let Some(room) = self.rest().first_chunk_mut() else { return self.advance(None) };
        let used = Encoder::new(room).start_of_write(address, bytes.len());
        let place = self.rest().get_mut(used..used + bytes.len());
        let copied = place.map(|place| place.copy_from_slice(bytes));
        self.advance(copied.map(|()| used + bytes.len()));
    }

    #[inline(always)]
    fn rest(&mut self) -> &mut [u8] {
        let start = self.log.bytes.get().cast::<u8>().wrapping_add(self.length);
        // SAFETY: this is the buffer's unpublished rest, which only the baton's holder touches.
        unsafe { slice::from_raw_parts_mut(start, CAPACITY - self.length) }
    }

    /// `used` is `None` for an event that did not fit.
    #[inline(always)]
    fn advance(&mut self, used: Option<usize>) {
        self.length += used.unwrap_or(0);
        self.overflowed |= used.is_none();
    }

    /// The head that publishes these events, if they all fitted.
    #[inline]
    pub fn head(self) -> Option<Head> {
        (!self.overflowed).then(|| Head::new(self.length, self.thread))
    }
}
