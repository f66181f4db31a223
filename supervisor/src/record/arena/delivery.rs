//! Has a tracee map one of the supervisor's files.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use linux_raw_sys::general::{
    MADV_DOFORK, MADV_DONTDUMP, MADV_DONTFORK, MAP_ANONYMOUS, MAP_FIXED, MAP_FIXED_NOREPLACE,
    MAP_PRIVATE, MAP_SHARED, O_CLOEXEC, O_NOCTTY, O_NONBLOCK, O_RDWR, PROT_READ, PROT_WRITE,
};
use linux_raw_sys::net::{AF_UNIX, SOCK_STREAM};
use rrpage::layout::PRIVATE;
use rustix::fs::fstat;
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix,
    SocketType,
};
use rustix::process::{
    Pid, PidfdFlags, PidfdGetfdFlags, Resource, Rlimit, pidfd_getfd, pidfd_open, prlimit,
};
use syscalls::Sysno;
use trace_format::syscalls::Args;
use trace_format::{Addr, PAGE_SIZE, Span};
use zerocopy::IntoBytes;

use crate::faults;
use crate::procfs::ProcDir;
use crate::record::failure::refusable;
use crate::record::files;
use crate::tracee::{Memory, Stopped};

/// Where the tracee is shown the file's path, and its calls. It cannot write there itself.
const ROOM: Addr = PRIVATE.start.offset(64);

pub struct Piece<'a> {
    pub file: BorrowedFd<'a>,
    pub range: Span,
    /// Whether the child of a fork is to have it too.
    pub is_inherited: bool,
}

impl Piece<'_> {
    pub fn deliver(&self, stopped: &mut Stopped, memory: &Memory) -> io::Result<()> {
        with_descriptor(stopped, memory, self.file, &mut |stopped, fd| {
            let protection = (PROT_READ | PROT_WRITE).into();
            let flags = (MAP_SHARED | MAP_FIXED_NOREPLACE).into();
            let args = [self.range.start.0, self.range.length, protection, flags, fd, 0];
            map_for_recorder(stopped, memory, &args, self.is_inherited)
        })
    }
}

/// Has a tracee map a part of `file`. Any `range` of the recorder's replaces what was there. One that
/// starts at null is for the program, and goes where the kernel finds room. Returns its start.
pub fn map_part(
    stopped: &mut Stopped,
    memory: &Memory,
    file: BorrowedFd,
    offset: u64,
    range: Span,
    protection: u32,
) -> io::Result<Addr> {
    let mut start = range.start;
    let flags = MAP_SHARED | if start.is_null() { 0 } else { MAP_FIXED };
    with_descriptor(stopped, memory, file, &mut |stopped, fd| {
        let args = [range.start.0, range.length, protection.into(), flags.into(), fd, offset];
        if !range.start.is_null() {
            return map_for_recorder(stopped, memory, &args, false);
        }
        start = Addr(stopped.inject(Sysno::mmap, &args)?);
        stopped.inject(Sysno::close, &[fd]).map(drop)
    })?;
    Ok(start)
}

/// Makes the `mmap` with these arguments, keeps that out of core files, and closes its descriptor.
fn map_for_recorder(
    stopped: &mut Stopped,
    memory: &Memory,
    args: &Args,
    is_inherited: bool,
) -> io::Result<()> {
    let advice = |advice: u32| [args[0], args[1], advice.into()];
    let calls: [(Sysno, &[u64]); _] = [
        (Sysno::mmap, args),
        (Sysno::madvise, &advice(if is_inherited { MADV_DOFORK } else { MADV_DONTFORK })),
        (Sysno::madvise, &advice(MADV_DONTDUMP)),
        (Sysno::close, &[args[4]]),
    ];
    stopped.inject_all(memory, ROOM, &calls)
}

/// Gives the tracee a descriptor for `file`, which `map` closes if it succeeds.
fn with_descriptor(
    stopped: &mut Stopped,
    memory: &Memory,
    file: BorrowedFd,
    map: &mut dyn FnMut(&mut Stopped, u64) -> io::Result<()>,
) -> io::Result<()> {
    let mut attempt = |stopped: &mut Stopped| {
        let fd = match open_by_path(stopped, memory, file)? {
            Some(fd) => fd,
            // It has another user, root or namespace, from which the supervisor's files are closed to it.
            None => send_descriptor(stopped, file)?,
        };
        map(stopped, fd).or_else(|error| stopped.inject(Sysno::close, &[fd]).and(Err(error)))
    };
    let delivered = faults::as_one(|| match attempt(stopped) {
        Err(error) if Errno::from_io_error(&error) == Some(Errno::MFILE) => {
            with_more_descriptors(stopped, attempt)
        }
        outcome => outcome,
    });
    refusable(delivered)?.map_err(|errno| {
        io::Error::other(format!("cannot map the recorder's shared memory in it: {errno}"))
    })
}

fn open_by_path(
    stopped: &mut Stopped,
    memory: &Memory,
    file: BorrowedFd,
) -> io::Result<Option<u64>> {
    memory.poke(ROOM, ProcDir::own().path(format_args!("fd/{}\0", file.as_raw_fd())).as_bytes())?;
    let flags = O_RDWR | O_CLOEXEC | O_NOCTTY | O_NONBLOCK;
    let Ok(fd) = refusable(stopped.inject(Sysno::open, &[ROOM.0, flags.into()]))? else {
        return Ok(None);
    };
    // In another pid namespace, that path may name someone else's file.
    let (ours, theirs) = (fstat(file)?, rustix::fs::stat(files::link(stopped.task(), fd as u32)));
    if theirs.is_ok_and(|theirs| (theirs.st_dev, theirs.st_ino) == (ours.st_dev, ours.st_ino)) {
        return Ok(Some(fd));
    }
    stopped.inject(Sysno::close, &[fd]).map(|_| None)
}

/// Lets a process that has used up its descriptors have a few more for a moment, if its hard limit allows.
fn with_more_descriptors(
    stopped: &mut Stopped,
    work: impl FnOnce(&mut Stopped) -> io::Result<()>,
) -> io::Result<()> {
    const NEEDED: u64 = 3;
    let pid = Pid::from_raw(stopped.task().0);
    let [soft, hard] = stopped.proc().limits(Resource::Nofile as u32)?;
    let (current, maximum) = (soft.saturating_add(NEEDED), soft.saturating_add(NEEDED).max(hard));
    let old =
        prlimit(pid, Resource::Nofile, Rlimit { current: Some(current), maximum: Some(maximum) });
    let old = old.map_err(|_| Errno::MFILE)?;
    let outcome = work(stopped);
    prlimit(pid, Resource::Nofile, old)?;
    outcome
}

/// Returns the descriptor's number in the task.
fn send_descriptor(task: &mut Stopped, descriptor: BorrowedFd) -> io::Result<u64> {
    let (protection, flags) = (PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS);
    let page = Addr(task.inject(Sysno::mmap, &[0, PAGE_SIZE, protection.into(), flags.into()])?);
    let connected = connect_by_pair(task, page).or_else(|_| connect_by_name(task, page));
    let received = connected.and_then(|(ours, theirs)| {
        let received = pass(task, page, descriptor, ours.as_fd(), theirs);
        task.inject(Sysno::close, &[theirs]).and(received)
    });
    task.inject(Sysno::munmap, &[page.0, PAGE_SIZE]).and(received)
}

fn pass(
    task: &mut Stopped,
    page: Addr,
    descriptor: BorrowedFd,
    ours: BorrowedFd,
    theirs: u64,
) -> io::Result<u64> {
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut room);
    let descriptors = [descriptor];
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    net::sendmsg(ours, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;

    // A `msghdr`, then its one `iovec`, that one's byte, and the control message.
    let (vector, byte, control) = (page + 56, page + 72, page + 80);
    task.write(page, [0, 0, vector.0, 1, control.0, 24, 0, byte.0, 1, 0, 0].as_bytes())?;
    task.inject(Sysno::recvmsg, &[theirs, page.0, net::RecvFlags::DONTWAIT.bits().into()])?;
    // With no room for the descriptor, the kernel leaves the control message out.
    let [length, _, received]: [u64; 3] = task.read_value(control)?;
    if length == 0 { Err(Errno::MFILE.into()) } else { Ok((received as u32).into()) }
}

/// Works across network namespaces, but containers refuse `pidfd_getfd`.
fn connect_by_pair(task: &mut Stopped, page: Addr) -> io::Result<(OwnedFd, u64)> {
    let pid = Pid::from_raw(task.proc().thread_group()?).ok_or(Errno::SRCH)?;
    let process = pidfd_open(pid, PidfdFlags::empty())?;
    task.inject(Sysno::socketpair, &[AF_UNIX.into(), SOCK_STREAM.into(), 0, page.0])?;
    let [first, second]: [u32; 2] = task.read_value(page)?;
    let ours = pidfd_getfd(process, first as i32, PidfdGetfdFlags::empty());
    task.inject(Sysno::close, &[first.into()])?;
    if ours.is_err() {
        task.inject(Sysno::close, &[second.into()])?;
    }
    Ok((ours?, second.into()))
}

fn connect_by_name(task: &mut Stopped, page: Addr) -> io::Result<(OwnedFd, u64)> {
    let (pid, name) = (task.proc().thread_group()?, format!("backspin-{:x}", fastrand::u128(..)));
    let listener = net::socket(AddressFamily::UNIX, SocketType::STREAM, None)?;
    net::bind(&listener, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
    net::listen(&listener, 8)?;
    let address = [&(AF_UNIX as u16).to_ne_bytes()[..], &[0], name.as_bytes()].concat();
    task.write(page, &address)?;
    let theirs = task.inject(Sysno::socket, &[AF_UNIX.into(), SOCK_STREAM.into()])?;
    if let Err(error) = task.inject(Sysno::connect, &[theirs, page.0, address.len() as u64]) {
        return task.inject(Sysno::close, &[theirs]).and(Err(error));
    }
    // The connection is queued by now, so there is nothing to wait for.
    rustix::io::ioctl_fionbio(&listener, true)?;
    loop {
        // Anyone can connect to such a name.
        let ours = net::accept(&listener)?;
        if net::sockopt::socket_peercred(&ours)?.pid.as_raw_pid() == pid {
            return Ok((ours, theirs));
        }
    }
}
