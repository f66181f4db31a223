//! One context of native AIO. Its id is the address of its ring, so the program's is that of the shadow.
//!
//! `io_getevents` takes events out of the ring as it waits, so the two rings cannot be kept alike. Instead
//! each event is moved from the kernel's ring to the shadow, and the call takes from there first.

use std::collections::VecDeque;
use std::io;
use std::mem::offset_of;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::{PROT_READ, PROT_WRITE};
use rrpage::layout::WINDOWS;
use rrpage::record::{AioFlight, BoardContext, TAG, Watch};
use rustc_hash::{FxHashMap, FxHashSet};
use trace_format::syscalls::aio::*;
use trace_format::syscalls::uring::Transfer;
use trace_format::{Addr, Span};
use zerocopy::{FromZeros, IntoBytes};

use super::home::{Caller, Home};
use super::request::{FileWrite, Payload, Request, Target};
use super::shadow::Shadow;
use super::witness::{View, Viewer, Witness};

/// A request of a call that submits, with its position in that call and the address of its `iocb`.
pub struct Staged {
    pub tag: u64,
    pub position: usize,
    object: u64,
    pub request: Request,
}

pub struct Context {
    home: Rc<Home>,
    pub shadow: Shadow,
    pub view: View,
    /// How many events each ring has room for, and one more.
    size: u32,
    requests: FxHashMap<u64, Staged>,
    next_tag: u64,
    /// The events that are ready for the shadow, and are not in it.
    backlog: VecDeque<IoEvent>,
    /// Each call that may be taking events out of the kernel's ring has a clone.
    takers: Rc<()>,
}

impl Context {
    /// For the ring that the kernel has mapped at `real`.
    pub fn new(caller: &mut Caller, real: Addr) -> io::Result<Self> {
        let mut header = [0u32; EVENTS as usize / 4];
        caller.stopped.read(real, header.as_mut_bytes())?;
        let size = header[SIZE as usize / 4];
        let range = Span::pages(real, (EVENTS + size * EVENT_SIZE).into());
        let mut shadow = Shadow::new(range.length as u32, header.as_bytes())?;
        let view = shadow.map(caller, "[aio]", range, 0, PROT_READ | PROT_WRITE)?;
        let (home, (requests, backlog, takers)) = (caller.home.clone(), Default::default());
        Ok(Self { home, shadow, view, size, requests, next_tag: TAG, backlog, takers })
    }

    /// Gives the array for the kernel in place of the `count` pointers at `array`, and its requests.
    pub fn stage(
        &mut self,
        caller: &mut Caller,
        array: u64,
        count: u64,
    ) -> io::Result<(Vec<u64>, Vec<Staged>)> {
        let (mut pointers, mut staged, mut seen) = (Vec::new(), Vec::new(), FxHashSet::default());
        for position in 0..count.min(self.size.into()) {
            let object = self.home.read_value(array.wrapping_add(8 * position)).unwrap_or(0);
            // The kernel writes the key. A null pointer fails just as one does where it cannot.
            let key = Addr(object) + offset_of!(Iocb, key) as u64;
            let is_ready = |it: &Iocb| it.key == 0 || self.home.write(key, &[0; 4], caller.witness);
            let Some(mut iocb) = self.home.read_value(object).filter(is_ready) else {
                pointers.push(0);
                break;
            };
            if matches!(iocb.opcode, FSYNC | FDSYNC | POLL) {
                pointers.push(object);
                continue;
            }
            // The mirror has room for only one copy of each, so a repeat is left to the next call.
            if !seen.insert(object) {
                break;
            }
            let (mut request, asked) = (self.request_for(&iocb), iocb);
            match iocb.opcode {
                PREAD | PWRITE => iocb.buffer[0] = request.add_buffer(caller, iocb.buffer, &[])?,
                PREADV | PWRITEV => {
                    iocb.buffer[0] = request.add_vectors(caller, iocb.buffer, &[])?
                }
                _ => iocb.opcode = u16::MAX,
            }
            note_write(&mut request, &asked);
            self.next_tag += 1;
            iocb.data = self.next_tag;
            pointers.push(request.add_structure(caller, object, iocb.as_bytes())?);
            staged.push(Staged {
                tag: self.next_tag,
                position: position as usize,
                object,
                request,
            });
        }
        Ok((pointers, staged))
    }

    pub fn release(&mut self, staged: Vec<Staged>) {
        self.requests.extend(staged.into_iter().map(|it| (it.tag, it)));
    }

    /// Forgets those of one call's requests that lie past the `count` that the kernel has taken.
    pub fn withdraw(&mut self, tags: &[u64], count: usize) {
        for tag in tags {
            if self.requests.get(tag).is_some_and(|it| it.position >= count) {
                self.requests.remove(tag);
            }
        }
    }

    /// An event stays in the kernel's ring until it is overwritten, whoever has taken it.
    pub fn is_idle(&self, tag: u64) -> bool {
        !self.requests.contains_key(&tag) || self.real_events().iter().any(|it| it.data == tag)
    }

    pub fn writes_under_way(&self, visit: &mut dyn FnMut(&Request)) {
        let flights: Vec<_> =
            self.flights().map(|it| (it.given.get().data, self.request_of(it))).collect();
        let all = self.requests.values().map(|it| (it.tag, &it.request));
        let all = all.chain(flights.iter().map(|(tag, request)| (*tag, request)));
        let mut writes = all.filter(|(_, it)| it.write.is_some()).peekable();
        let events = if writes.peek().is_some() { self.real_events() } else { Vec::new() };
        writes
            .filter(|(tag, _)| events.iter().all(|it| it.data != *tag))
            .for_each(|(_, it)| visit(it));
    }

    pub fn list_busy(&self, busy: &mut Vec<Span>) {
        self.requests.values().for_each(|it| it.request.list_busy(&self.home, busy));
        self.flights().for_each(|it| self.request_of(it).list_busy(&self.home, busy));
    }

    /// The fast path's requests.
    fn flights(&self) -> impl Iterator<Item = &AioFlight> {
        self.home.board.busy_aio_flights(self.view.shadow.start.0)
    }

    /// It has no buffers yet.
    fn request_for(&self, iocb: &Iocb) -> Request {
        let mut request = Request::new(&self.home, iocb.data);
        request
            .amounts_to(iocb.transfer() as u32, [iocb.fd.into(), iocb.buffer[0], 0, iocb.offset]);
        request
    }

    fn request_of(&self, flight: &AioFlight) -> Request {
        let iocb = flight.iocb.get();
        let mut request = self.request_for(&iocb);
        request.data.push(Span { start: Addr(iocb.buffer[0]), length: iocb.buffer[1] });
        note_write(&mut request, &iocb);
        request
    }

    fn real_events(&self) -> Vec<IoEvent> {
        let mut events = vec![IoEvent::new_zeroed(); self.size as usize];
        self.home.memory.peek(self.view.real + EVENTS.into(), events.as_mut_bytes());
        events
    }

    /// While the result is kept, the kernel's ring is left alone.
    pub fn add_taker(&self) -> Rc<()> {
        self.takers.clone()
    }

    /// The head and the tail of the kernel's ring, unless a call is taking from it.
    fn real_ends(&self) -> [u32; 2] {
        let mut ends = [0u32; 2];
        if Rc::strong_count(&self.takers) == 1 {
            self.home.memory.peek(self.view.real + HEAD.into(), ends.as_mut_bytes());
        }
        ends.map(|it| it % self.size)
    }

    fn shadow_ends(&self) -> [u32; 2] {
        [HEAD, TAIL].map(|offset| self.shadow.words.get(offset) % self.size)
    }

    pub fn has_news(&self) -> bool {
        let ([head, tail], [real_head, real_tail]) = (self.shadow_ends(), self.real_ends());
        (tail + 1) % self.size != head && (real_head != real_tail || self.has_backlog())
    }

    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// Tells the fast path of it, in `place` if there is one. Gives what that has to watch if it may not publish.
    pub fn describe(&self, place: Option<&BoardContext>) -> Option<Watch> {
        let may_publish = Rc::strong_count(&self.takers) == 1 && !self.has_backlog();
        if let Some(place) = place {
            place.shadow.store(self.view.shadow.start.0, Relaxed);
            place.real.store(self.view.real.0, Relaxed);
            place.size.store(self.size, Relaxed);
            place.may_publish.store(may_publish, Relaxed);
        }
        let words = [HEAD, TAIL].map(|it| self.view.real.0 + u64::from(it));
        (place.is_none() || !may_publish).then_some(Watch { words, mask: u64::MAX })
    }

    /// Takes back the events that the fast path was carrying across when it was stopped.
    fn settle(&self) {
        let id = self.view.shadow.start.0;
        let places = self.home.board.contexts.iter().filter(|it| it.shadow.load(Relaxed) == id);
        for place in places.filter(|it| it.is_unsettled.swap(false, Relaxed)) {
            self.shadow.words.set(TAIL, place.settled_tail.load(Relaxed));
            self.set_real_head(place.settled_head.load(Relaxed));
        }
    }

    fn set_real_head(&self, head: u32) {
        // This fails only if the process is gone.
        let _ = self.home.memory.poke(self.view.real + HEAD.into(), head.as_bytes());
    }

    pub fn publish(&mut self, viewer: Viewer) {
        self.settle();
        let ([head, first], [mut real_head, real_tail]) = (self.shadow_ends(), self.real_ends());
        let (mut tail, old_real_head) = (first, real_head);
        while (tail + 1) % self.size != head {
            let event = match self.backlog.pop_front() {
                Some(event) => event,
                None if real_head == real_tail => break,
                None => {
                    let (mut event, offset) =
                        (IoEvent::new_zeroed(), EVENTS + real_head * EVENT_SIZE);
                    self.home.memory.peek(self.view.real + offset.into(), event.as_mut_bytes());
                    real_head = (real_head + 1) % self.size;
                    self.complete(event, viewer.witness)
                }
            };
            self.shadow.words.write(EVENTS + tail * EVENT_SIZE, event.as_bytes());
            self.shadow.log(viewer, EVENTS + tail * EVENT_SIZE, EVENT_SIZE);
            tail = (tail + 1) % self.size;
        }
        if real_head != old_real_head {
            self.set_real_head(real_head);
        }
        if tail != first {
            self.shadow.set(viewer, TAIL, tail);
        }
    }

    /// Takes up to `most` events that the program has not reaped, for a call to return.
    pub fn claim(&mut self, viewer: Viewer, most: usize) -> Vec<IoEvent> {
        let ([mut head, tail], mut events) = (self.shadow_ends(), Vec::new());
        while head != tail && events.len() < most {
            let mut event = IoEvent::new_zeroed();
            self.shadow.words.read(EVENTS + head * EVENT_SIZE, event.as_mut_bytes());
            events.push(event);
            head = (head + 1) % self.size;
        }
        if !events.is_empty() {
            self.shadow.set(viewer, HEAD, head);
        }
        events.extend(self.backlog.drain(..self.backlog.len().min(most - events.len())));
        events
    }

    /// For events that a call has taken, and does not return.
    pub fn put_back(&mut self, events: &[IoEvent]) {
        events.iter().rev().for_each(|event| self.backlog.push_front(*event));
    }

    /// Does the work for an event of the kernel's, and gives what the program is to see of it.
    pub fn complete(&mut self, event: IoEvent, witness: Option<&dyn Witness>) -> IoEvent {
        let (object, request) = if let Some(flight) = self.home.board.aio_flight_at(event.object) {
            flight.free();
            (flight.object.load(Relaxed), self.request_of(flight))
        } else if WINDOWS.contains(Addr(event.object))
            && let Some(staged) = self.requests.remove(&event.data)
        {
            (staged.object, staged.request)
        } else {
            return event;
        };
        let result = request.finish(event.result[0], &request.data, witness);
        IoEvent { data: request.user_data, object, result: [result, event.result[1]] }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.flights().for_each(AioFlight::free);
    }
}

/// For a request that has its buffers.
fn note_write(request: &mut Request, iocb: &Iocb) {
    let write = FileWrite::new(
        Target::Descriptor(iocb.fd),
        iocb.offset,
        request.length(),
        Payload::InMemory,
    );
    request.write = (iocb.transfer() == Transfer::Write).then_some(write);
}
