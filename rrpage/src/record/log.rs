//! A group's log: encoded events that the baton's holder appends and the supervisor drains.
#![allow(unsafe_code)]

use core::cell::UnsafeCell;
use core::slice;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Release};

use trace_format::{Addr, Call, Encoder, Event, ThreadId};

/// One stop to drain it per 50,000 small calls or so.
const CAPACITY: usize = (2 << 20) - (12 << 10);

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
    bytes: UnsafeCell<[u8; CAPACITY]>,
}

impl Log {
    pub fn head(&self) -> Head {
        Head(self.head.load(Acquire))
    }

    pub(super) fn publish(&self, head: Head) {
        self.head.store(head.0, Release);
    }

    /// Passes the events between two heads to `take`.
    pub fn read(&self, from: Head, to: Head, take: impl FnOnce(&[u8])) {
        // SAFETY: the length is within the buffer, and published bytes change only after `clear`.
        let published = unsafe { slice::from_raw_parts(self.bytes.get().cast(), to.length()) };
        take(published.get(from.length()..).unwrap_or_default());
    }

    /// Only while the baton's holder is stopped outside `rrpage`.
    pub fn clear(&self) {
        self.publish(Head::default());
    }

    /// Starts a batch of events. Only the baton's holder may.
    #[inline(always)]
    pub(super) fn draft(&self, thread: ThreadId) -> Draft<'_> {
        let head = self.head();
        let mut draft = Draft { log: self, thread, length: head.length(), overflowed: false };
        if head.thread() != Some(thread) {
            draft.push(&Event::Switch(thread));
        }
        draft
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
