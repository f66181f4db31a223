//! A request that needs work when it completes, whichever kind of ring it came through.

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::rc::Rc;

use linux_raw_sys::errno::EFAULT;
use linux_raw_sys::general::{__NR_close, UIO_MAXIOV};
use trace_format::syscalls::uring::{REGISTERED_FILE, Transfer};
use trace_format::{Addr, Bytes, Completion, Event, Span, Stream};
use zerocopy::IntoBytes;

use super::home::{Caller, Home, is_mirrored};
use super::witness::Witness;

/// The most that the kernel transfers for one request.
const LONGEST_TRANSFER: u64 = 0x7fff_f000;

pub struct Request {
    pub home: Rc<Home>,
    pub user_data: u64,
    /// The syscall that it amounts to, if any, with its arguments and the path or address that it names.
    pub number: Option<u32>,
    pub args: [u64; 4],
    pub name: Vec<u8>,
    /// The buffers that it fills or sends, as far as its result says.
    pub data: Vec<Span>,
    /// What else the kernel may write if it succeeds. The mirror starts with a copy of these.
    pub extras: Vec<Span>,
    /// The structures that the kernel finds in the mirror.
    structures: Vec<Span>,
    /// Its data may be used before it completes, or is not all written, so the mirror starts with a copy.
    pub starts_with_copy: bool,
    /// It sends what an earlier request has yet to deliver.
    pub is_relayed: bool,
    pub write: Option<FileWrite>,
}

/// What a request does to a file.
#[derive(Clone)]
pub struct FileWrite {
    pub target: Target,
    /// `None` for the file's position. A change may also make the file grow.
    pub offset: Option<u64>,
    pub length: u64,
    pub payload: Payload,
    /// Whether anything will tell that it has completed.
    pub is_heard: bool,
    /// The recorder's stream that it writes to, once that is known.
    pub stream: Option<Stream>,
}

/// The bytes that a request writes to a file.
#[derive(Clone, Copy, PartialEq)]
pub enum Payload {
    Nothing,
    /// The program's memory has them when it completes.
    InMemory,
    Unseen,
}

#[derive(Clone)]
pub enum Target {
    Descriptor(u32),
    File(Rc<KnownFile>),
}

/// A file for which the program may have no descriptor.
#[derive(Default)]
pub struct KnownFile {
    /// Leads to it if it is a regular file.
    pub link: PathBuf,
    pub stream: Option<Stream>,
    /// What `link` names, if the file's own path cannot be relied on.
    pub _handle: Option<OwnedFd>,
}

impl FileWrite {
    pub fn new(target: Target, offset: u64, length: u64, payload: Payload) -> Self {
        let offset = (offset != u64::MAX).then_some(offset);
        Self { target, offset, length, payload, is_heard: true, stream: None }
    }
}

impl Request {
    pub fn new(home: &Rc<Home>, user_data: u64) -> Self {
        let (args, name, data, extras, structures) = Default::default();
        Self {
            home: home.clone(),
            user_data,
            number: None,
            args,
            name,
            data,
            extras,
            structures,
            starts_with_copy: false,
            is_relayed: false,
            write: None,
        }
    }

    pub fn amounts_to(&mut self, number: u32, args: [u64; 4]) {
        (self.number, self.args) = (Some(number), args);
    }

    fn is_sender(&self) -> bool {
        self.number.and_then(Transfer::of_call).is_some_and(|it| !it.fills_memory())
    }

    pub fn length(&self) -> u64 {
        self.data.iter().map(|it| it.length).sum()
    }

    /// The memory that it may write.
    pub fn outputs(&self) -> impl Iterator<Item = Span> {
        self.data.iter().filter(|_| !self.is_sender()).chain(&self.extras).copied()
    }

    /// Adds the parts of `home`'s mirror that it needs.
    pub fn list_busy(&self, home: &Rc<Home>, busy: &mut Vec<Span>) {
        if Rc::ptr_eq(home, &self.home) {
            busy.extend([&self.data, &self.extras, &self.structures].into_iter().flatten());
        }
    }

    /// Adds a buffer, and gives the kernel's address for it. `earlier` are the outputs of the requests
    /// that this one waits for: what it sends of those has to come from the mirror.
    pub fn add_buffer(
        &mut self,
        caller: &mut Caller,
        [start, length]: [u64; 2],
        earlier: &[Span],
    ) -> io::Result<u64> {
        let span = Span { start: Addr(start), length: length.min(LONGEST_TRANSFER) };
        self.data.push(span);
        let mut shared: Vec<_> = earlier.iter().filter_map(|it| it.intersection(span)).collect();
        if span.length == 0 || self.is_sender() && shared.is_empty() {
            return Ok(start);
        }
        self.is_relayed |= self.is_sender();
        if (self.is_relayed || self.starts_with_copy) && is_mirrored(span) {
            shared.sort_unstable_by_key(|it| it.start);
            let mut next = span.start;
            for part in shared.into_iter().chain([Span { start: span.end(), length: 0 }]) {
                self.home.reflect(Span::between(next, part.start))?;
                next = next.max(part.end());
            }
        }
        caller.expose(span)
    }

    /// The same for an array of `iovec`s.
    pub fn add_vectors(
        &mut self,
        caller: &mut Caller,
        [array, count]: [u64; 2],
        earlier: &[Span],
    ) -> io::Result<u64> {
        let mut vectors = vec![[0u64; 2]; count.min(UIO_MAXIOV.into()) as usize];
        if count > UIO_MAXIOV.into() || !self.home.read(Addr(array), vectors.as_mut_bytes()) {
            return Ok(0);
        }
        for vector in &mut vectors {
            vector[0] = self.add_buffer(caller, *vector, earlier)?;
        }
        if self.is_sender() && !self.is_relayed {
            return Ok(array);
        }
        self.add_structure(caller, array, vectors.as_bytes())
    }

    pub fn add_structure(
        &mut self,
        caller: &mut Caller,
        home: u64,
        bytes: &[u8],
    ) -> io::Result<u64> {
        self.structures.push(Span { start: Addr(home), length: bytes.len() as u64 });
        caller.expose_copy(home, bytes)
    }

    pub fn add_extra(&mut self, caller: &mut Caller, start: u64, length: u64) -> io::Result<u64> {
        let span = Span { start: Addr(start), length };
        if !is_mirrored(span) {
            // An empty buffer is not the same as none.
            return Ok(if length == 0 { start } else { 0 });
        }
        self.extras.push(span);
        self.home.reflect(span)?;
        caller.expose(span)
    }

    /// Delivers and logs what it has done, and gives its result. `data` stands in for its own.
    pub fn finish(&self, mut result: i64, data: &[Span], witness: Option<&dyn Witness>) -> i64 {
        let (home, fault) = (&self.home, -i64::from(EFAULT));
        let Some(task) = home.task.get() else { return result };
        if result >= 0 && !self.extras.iter().all(|it| home.deliver(*it, witness) == it.length) {
            result = fault;
        }
        let log = |args, result| {
            let name = Bytes(&self.name);
            let event = self.number.map(|number| Completion { number, args, result, name });
            witness.zip(event).inspect(|(it, event)| it.log(task, &Event::Completion(*event)));
        };
        let transfer = self.number.and_then(Transfer::of_call);
        let (mut args, mut done) = (self.args, 0);
        for span in data {
            let wanted = span.length.min((result.max(0) as u64).saturating_sub(done));
            let mut part = Span { length: wanted, ..*span };
            if wanted == 0 {
                continue;
            } else if !self.is_sender() {
                part.length = home.deliver(part, witness);
            } else if let Some(witness) = witness {
                witness.log_sent(task, part, self.write.as_ref().and_then(|it| it.stream));
            }
            done += part.length;
            if transfer.is_some() && part.length != 0 {
                log([args[0], part.start.0, part.length, args[3]], part.length as i64);
                if matches!(transfer, Some(Transfer::Read | Transfer::Write)) {
                    args[3] = args[3].saturating_add(part.length);
                }
            }
            if part.length < wanted {
                result = if done == 0 { fault } else { done as i64 };
            }
        }
        if transfer.is_none() || done == 0 {
            log(args, result);
        }
        if self.number == Some(__NR_close) && args[0] < REGISTERED_FILE {
            witness.inspect(|it| it.note_closed(task, args[0] as u32));
        }
        result
    }
}
