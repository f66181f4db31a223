//! One process's descriptors, as the calls in a trace make, copy and close them.
//!
//! A descriptor that came in some other way, as over a socket, is known only by its number.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeBounds;
use std::rc::Rc;

use linux_raw_sys::general::{
    F_DUPFD, F_DUPFD_CLOEXEC, F_SETFD, FD_CLOEXEC, MFD_CLOEXEC, O_CLOEXEC,
};
use linux_raw_sys::ioctl::{FIOCLEX, FIONCLEX};
use linux_raw_sys::net::{AF_INET, AF_INET6, AF_UNIX, SOCK_STREAM};
use syscalls::Sysno;
use trace_format::syscalls::Args;

use super::lines::Lines;

const CLOSE_RANGE_CLOEXEC: u64 = 4;
/// The bits of a socket's type that are not flags.
const SOCK_TYPE_MASK: u64 = 0xf;

/// A file, pipe or socket, as one process has it open under one or more descriptors.
#[derive(Default)]
pub struct Channel {
    pub name: Vec<u8>,
    /// Whether each message stands alone, and so ends a line.
    pub has_messages: bool,
    pub lines: Lines,
    /// The offset after the last call, if that gave one.
    pub position: Option<u64>,
}

struct Descriptor {
    channel: Rc<RefCell<Channel>>,
    closes_on_exec: bool,
}

/// A call that has returned.
pub struct Returned<'a> {
    pub call: Sysno,
    pub args: Args,
    pub result: i64,
    pub event: u64,
    /// The path or the socket address that it named, or the descriptors that it wrote.
    pub data: &'a [u8],
}

#[derive(Default)]
pub struct Descriptors {
    open: BTreeMap<u32, Descriptor>,
    /// Those whose last descriptor has gone, and whose last line has yet to be searched.
    pub closed: Vec<Channel>,
}

impl Descriptors {
    pub fn of_first_process() -> Self {
        let mut table = Self::default();
        (0..)
            .zip(["stdin", "stdout", "stderr"])
            .for_each(|(fd, name)| table.create(fd, name.into(), false, false));
        table
    }

    /// The child's lines are its own.
    pub fn fork(&self) -> Self {
        let mut copies = HashMap::new();
        let open = self.open.iter().map(|(fd, Descriptor { channel, closes_on_exec })| {
            let copy = copies.entry(Rc::as_ptr(channel)).or_insert_with(|| {
                let Channel { name, has_messages, .. } = &*channel.borrow();
                Rc::new(RefCell::new(Channel {
                    name: name.clone(),
                    has_messages: *has_messages,
                    ..Channel::default()
                }))
            });
            (*fd, Descriptor { channel: copy.clone(), closes_on_exec: *closes_on_exec })
        });
        Self { open: open.collect(), closed: Vec::new() }
    }

    pub fn exec(&mut self) {
        let closing = self.open.extract_if(.., |_, descriptor| descriptor.closes_on_exec);
        self.closed.extend(closing.filter_map(|(_, descriptor)| descriptor.into_last()));
    }

    pub fn close(&mut self, range: impl RangeBounds<u32>) {
        let closing = self.open.extract_if(range, |_, _| true);
        self.closed.extend(closing.filter_map(|(_, descriptor)| descriptor.into_last()));
    }

    pub fn channel(&mut self, fd: u32) -> &Rc<RefCell<Channel>> {
        let unknown = || Descriptor::new(format!("fd {fd}").into(), false, false);
        &self.open.entry(fd).or_insert_with(unknown).channel
    }

    pub fn follow(&mut self, &Returned { call, args, result, event, data }: &Returned) {
        let (fd, new) = (args[0] as u32, result as u32);
        // `SOCK_CLOEXEC` is the same bit.
        let cloexec = |position: usize| args[position] as u32 & O_CLOEXEC != 0;
        let has_messages = args[1] & SOCK_TYPE_MASK != u64::from(SOCK_STREAM);
        let anonymous = |kind| format!("{kind}#{event}").into_bytes();
        match call {
            Sysno::close => self.close(fd..=fd),
            // One that fails with `EINPROGRESS` has its address too.
            Sysno::bind | Sysno::connect => {
                socket_name(data)
                    .into_iter()
                    .for_each(|name| self.channel(fd).borrow_mut().name = name);
            }
            _ if result < 0 => {}

            Sysno::open | Sysno::creat => {
                self.create(new, data.into(), false, call == Sysno::open && cloexec(1))
            }
            Sysno::openat | Sysno::openat2 => {
                let directory = self.open.get(&fd).filter(|_| !data.starts_with(b"/"));
                let prefix = directory.map(|it| [&it.channel.borrow().name[..], b"/"].concat());
                // The flags of `openat2` are not in the trace, and its callers nearly always set this one.
                let closes_on_exec = call == Sysno::openat2 || cloexec(2);
                self.create(
                    new,
                    [&prefix.unwrap_or_default(), data].concat(),
                    false,
                    closes_on_exec,
                );
            }
            Sysno::memfd_create => {
                self.create(
                    new,
                    [b"memfd:", data].concat(),
                    false,
                    args[1] as u32 & MFD_CLOEXEC != 0,
                );
            }
            Sysno::socket => self.create(new, anonymous("socket"), has_messages, cloexec(1)),
            Sysno::accept | Sysno::accept4 => {
                let listener = self.channel(fd).borrow();
                let name = socket_name(data).unwrap_or_else(|| listener.name.clone());
                let has_messages = listener.has_messages;
                drop(listener);
                self.create(new, name, has_messages, call == Sysno::accept4 && cloexec(3));
            }
            Sysno::pipe | Sysno::pipe2 | Sysno::socketpair => {
                let (kind, has_messages) = if call == Sysno::socketpair {
                    ("socket", has_messages)
                } else {
                    ("pipe", false)
                };
                for end in data.as_chunks().0.iter().take(2) {
                    self.create(
                        u32::from_ne_bytes(*end),
                        anonymous(kind),
                        has_messages,
                        call != Sysno::pipe && cloexec(1),
                    );
                }
            }

            Sysno::dup | Sysno::dup2 | Sysno::dup3 => {
                self.duplicate(fd, new, call == Sysno::dup3 && cloexec(2))
            }
            Sysno::fcntl => match args[1] as u32 {
                command @ (F_DUPFD | F_DUPFD_CLOEXEC) => {
                    self.duplicate(fd, new, command == F_DUPFD_CLOEXEC)
                }
                F_SETFD => self.set_close_on_exec(fd..=fd, args[2] as u32 & FD_CLOEXEC != 0),
                _ => {}
            },
            Sysno::ioctl if [FIOCLEX, FIONCLEX].contains(&(args[1] as u32)) => {
                self.set_close_on_exec(fd..=fd, args[1] as u32 == FIOCLEX);
            }
            Sysno::close_range if fd <= args[1] as u32 => match args[2] & CLOSE_RANGE_CLOEXEC {
                0 => self.close(fd..=args[1] as u32),
                _ => self.set_close_on_exec(fd..=args[1] as u32, true),
            },
            _ => {}
        }
    }

    fn create(&mut self, fd: u32, name: Vec<u8>, has_messages: bool, closes_on_exec: bool) {
        self.put(fd, Descriptor::new(name, has_messages, closes_on_exec));
    }

    fn duplicate(&mut self, fd: u32, new: u32, closes_on_exec: bool) {
        if new != fd {
            let channel = self.channel(fd).clone();
            self.put(new, Descriptor { channel, closes_on_exec });
        }
    }

    fn put(&mut self, fd: u32, descriptor: Descriptor) {
        self.closed.extend(self.open.insert(fd, descriptor).and_then(Descriptor::into_last));
    }

    fn set_close_on_exec(&mut self, range: impl RangeBounds<u32>, closes: bool) {
        self.open.range_mut(range).for_each(|(_, descriptor)| descriptor.closes_on_exec = closes);
    }
}

impl Descriptor {
    fn new(mut name: Vec<u8>, has_messages: bool, closes_on_exec: bool) -> Self {
        // A walk down a tree of directories makes ever longer names.
        name.drain(..name.len().saturating_sub(4096));
        Self {
            channel: Rc::new(RefCell::new(Channel { name, has_messages, ..Channel::default() })),
            closes_on_exec,
        }
    }

    /// Its channel, if no other descriptor has that.
    fn into_last(self) -> Option<Channel> {
        Rc::into_inner(self.channel).map(RefCell::into_inner)
    }
}

/// The name for a socket that has this `sockaddr`, or whose peer has.
pub fn socket_name(address: &[u8]) -> Option<Vec<u8>> {
    let (family, rest) = address.split_first_chunk()?;
    let port = || rest.first_chunk().map(|port| u16::from_be_bytes(*port));
    let internet = match u32::from(u16::from_ne_bytes(*family)) {
        AF_INET => SocketAddr::from((Ipv4Addr::from(*rest.get(2..)?.first_chunk::<4>()?), port()?)),
        AF_INET6 => {
            SocketAddr::from((Ipv6Addr::from(*rest.get(6..)?.first_chunk::<16>()?), port()?))
        }
        AF_UNIX => {
            let (mark, path) = rest.strip_prefix(&[0]).map_or(("", rest), |name| ("@", name));
            let path = path.split(|byte| *byte == 0).next().filter(|path| !path.is_empty())?;
            return Some([b"socket ", mark.as_bytes(), path].concat());
        }
        _ => return None,
    };
    Some(format!("socket {internet}").into())
}
