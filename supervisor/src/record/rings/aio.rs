//! One context of native AIO. Its id is the address of its ring, so the program's is that of the shadow.
//!
//! `io_getevents` takes events out of the ring as it waits, so the two rings cannot be kept alike. Instead
//! each event is moved from the kernel's ring to the shadow, and the call takes from there first.

use std::collections::VecDeque;
use std::io;
use std::mem::offset_of;
use std::rc::Rc;

use linux_raw_sys::general::{PROT_READ, PROT_WRITE};
use rrpage::layout::WINDOWS;
use rrpage::record::{TAG, Watch};
use rustc_hash::{FxHashMap, FxHashSet};
use trace_format::syscalls::uring::Transfer;
use trace_format::{Addr, Span};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::home::{Caller, Home};
use super::request::{FileWrite, Payload, Request, Target};
use super::shadow::Shadow;
use super::witness::{View, Viewer, Witness};

/// The offsets in `aio_ring` of its size, its head, its tail and its events.
const SIZE: u32 = 4;
const HEAD: u32 = 8;
const TAIL: u32 = 12;
const EVENTS: u32 = 32;
const EVENT_SIZE: u32 = size_of::<IoEvent>() as u32;

const PREAD: u16 = 0;
const PWRITE: u16 = 1;
const FSYNC: u16 = 2;
const FDSYNC: u16 = 3;
const POLL: u16 = 5;
const PREADV: u16 = 7;
const PWRITEV: u16 = 8;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Iocb {
    data: u64,
    key: u32,
    rw_flags: u32,
    opcode: u16,
    priority: i16,
    fd: u32,
    buffer: [u64; 2],
    offset: u64,
    rest: [u64; 2],
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct IoEvent {
    data: u64,
    object: u64,
    result: [i64; 2],
}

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
            let mut request = Request::new(&self.home, iocb.data);
            let is_write = matches!(iocb.opcode, PWRITE | PWRITEV);
            let transfer = if is_write { Transfer::Write } else { Transfer::Read };
            request.amounts_to(transfer as u32, [iocb.fd.into(), iocb.buffer[0], 0, iocb.offset]);
            match iocb.opcode {
                PREAD | PWRITE => iocb.buffer[0] = request.add_buffer(caller, iocb.buffer, &[])?,
                PREADV | PWRITEV => {
                    iocb.buffer[0] = request.add_vectors(caller, iocb.buffer, &[])?
                }
                _ => iocb.opcode = u16::MAX,
            }
            let write = FileWrite::new(
                Target::Descriptor(iocb.fd),
                iocb.offset,
                request.length(),
                Payload::InMemory,
            );
            request.write = is_write.then_some(write);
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
        let mut writes = self.requests.values().filter(|it| it.request.write.is_some()).peekable();
        let events = if writes.peek().is_some() { self.real_events() } else { Vec::new() };
        writes
            .filter(|it| events.iter().all(|event| event.data != it.tag))
            .for_each(|it| visit(&it.request));
    }

    pub fn list_busy(&self, busy: &mut Vec<Span>) {
        self.requests.values().for_each(|it| it.request.list_busy(&self.home, busy));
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

    pub fn watch(&self) -> Watch {
        Watch { words: [HEAD, TAIL].map(|it| self.view.real.0 + u64::from(it)), mask: u64::MAX }
    }

    pub fn publish(&mut self, viewer: Viewer) {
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
            // This fails only if the process is gone.
            let _ = self.home.memory.poke(self.view.real + HEAD.into(), real_head.as_bytes());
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
        let is_tagged = WINDOWS.contains(Addr(event.object));
        let Some(Staged { object, request, .. }) =
            is_tagged.then(|| self.requests.remove(&event.data)).flatten()
        else {
            return event;
        };
        let result = request.finish(event.result[0], &request.data, witness);
        IoEvent { data: request.user_data, object, result: [result, event.result[1]] }
    }
}
