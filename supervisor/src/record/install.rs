//! Puts `rrpage` and the arena into a process that has just been through `exec`.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use linux_raw_sys::general::{__NR_mmap, MAP_ANONYMOUS, MAP_PRIVATE, PROT_READ, PROT_WRITE};
use linux_raw_sys::net::{AF_UNIX, SOCK_STREAM};
use rrpage::layout::{ARENA, IMAGE, PRIVATE};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix,
    SocketType,
};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use syscalls::Sysno;
use trace_format::{Addr, PAGE_SIZE};
use zerocopy::IntoBytes;

use super::failure::{Failure, Result};
use super::model::Space;
use crate::faults;
use crate::tracee::{Memory, Stopped, image};

pub fn install(stopped: &mut Stopped, space: &Space, arena: BorrowedFd) -> Result<()> {
    map_image(stopped, &space.memory)?;
    let path = format!("/proc/{}/fd/{}\0", std::process::id(), arena.as_raw_fd());
    let pointers = [image::RECORD_ENTRY.0, space.slot_address().0];
    space.memory.poke(PRIVATE.start, &[pointers.as_bytes(), path.as_bytes()].concat())?;

    let path = PRIVATE.start.0 + size_of_val(&pointers) as u64;
    let mut result = run(stopped, image::RECORD_MAP_ARENA, path)?;
    if result != ARENA.start.0 {
        // It has another user, root or namespace, from which the supervisor's files are closed to it.
        let passed = faults::as_one(|| {
            let fd = send_descriptor(stopped, arena)?;
            run(stopped, image::RECORD_MAP_ARENA_DESCRIPTOR, fd)
        });
        result = passed.map_err(|it| {
            Failure::from(it).context("cannot pass it the recorder's shared memory")
        })?;
    }
    if result != ARENA.start.0 {
        let error = io::Error::from_raw_os_error((result as i32).wrapping_neg());
        return Err(Failure::MustEnd(format!(
            "cannot map the recorder's shared memory in it: {error}"
        )));
    }
    Ok(())
}

/// Tells `rrpage` in the child of a fork which address space it is in now.
pub fn rename_space(space: &Space) -> io::Result<()> {
    space.memory.poke(PRIVATE.start + 8, space.slot_address().0.as_bytes())
}

/// Makes every stub go back to its own `syscall` instruction, and `rrpage` record nothing more.
pub fn close_fast_path(memory: &Memory) -> io::Result<()> {
    memory.poke(PRIVATE.start, image::RECORD_BYPASS.0.as_bytes())
}

pub fn has_image(memory: &Memory) -> bool {
    memory.peek(IMAGE.start, &mut [0]) != 0
}

/// There is no `rrpage` to inject through yet, so the call is made from the program's first page.
pub fn map_image(stopped: &mut Stopped, memory: &Memory) -> io::Result<()> {
    // mov eax, NUMBER; syscall; mov r9, rax; and the call again, which only stops the task. As it is
    // like the first, no filter refuses it.
    let call = [&[0xb8][..], &__NR_mmap.to_le_bytes(), &[0x0f, 0x05]].concat();
    let code = [&call[..], &[0x49, 0x89, 0xc1], &call].concat();
    let start = stopped.registers()?.ip().page_down();
    let mut original = vec![0; code.len()];
    stopped.read(start, &mut original)?;
    let length = PRIVATE.start + PAGE_SIZE - IMAGE.start;
    let (protection, flags) = (seccomp_filter::IMAGE_PROTECTION, seccomp_filter::IMAGE_FLAGS);
    faults::as_one(|| {
        memory.poke(start, &code)?;
        let result = stopped.run_to_syscall(start + code.len() as u64, |registers| {
            (registers.rip, registers.rax) = (start.0, __NR_mmap.into());
            registers.set_syscall_args([
                IMAGE.start.0,
                length,
                protection.into(),
                flags.into(),
                0,
                0,
            ]);
        });
        memory.poke(start, &original)?;
        if result?.r9 != IMAGE.start.0 {
            return Err(io::Error::other(format!(
                "cannot map the recorder's code in it at {}",
                IMAGE.start
            )));
        }
        memory.poke(IMAGE.start, image::BYTES)
    })
}

fn run(stopped: &mut Stopped, routine: Addr, argument: u64) -> io::Result<u64> {
    stopped.run_to_doorbell(|registers| (registers.rip, registers.rdi) = (routine.0, argument))
}

/// Returns the descriptor's number in the task.
fn send_descriptor(task: &mut Stopped, descriptor: BorrowedFd) -> io::Result<u64> {
    let flags = MAP_PRIVATE | MAP_ANONYMOUS;
    let page = Addr(
        task.inject(Sysno::mmap, &[0, PAGE_SIZE, (PROT_READ | PROT_WRITE).into(), flags.into()])?,
    );
    let (ours, theirs) = connect_by_pair(task, page).or_else(|_| connect_by_name(task, page))?;

    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut room);
    let descriptors = [descriptor];
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    net::sendmsg(ours.as_fd(), &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;

    // A `msghdr`, then its one `iovec`, that one's byte, and the control message.
    let (vector, byte, control) = (page + 56, page + 72, page + 80);
    task.write(page, [0, 0, vector.0, 1, control.0, 24, 0, byte.0, 1].as_bytes())?;
    task.inject(Sysno::recvmsg, &[theirs, page.0])?;
    let received: u32 = task.read_value(control + 16)?;
    task.inject(Sysno::close, &[theirs])?;
    task.inject(Sysno::munmap, &[page.0, PAGE_SIZE])?;
    Ok(received.into())
}

/// Works across network namespaces, but containers refuse `pidfd_getfd`.
fn connect_by_pair(task: &mut Stopped, page: Addr) -> io::Result<(OwnedFd, u64)> {
    let process =
        pidfd_open(Pid::from_raw(task.task().0).ok_or(Errno::SRCH)?, PidfdFlags::empty())?;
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
    let name = format!("backspin-{}-{}", std::process::id(), task.task().0);
    let listener = net::socket(AddressFamily::UNIX, SocketType::STREAM, None)?;
    net::bind(&listener, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
    net::listen(&listener, 8)?;
    let address = [&(AF_UNIX as u16).to_ne_bytes()[..], &[0], name.as_bytes()].concat();
    task.write(page, &address)?;
    let theirs = task.inject(Sysno::socket, &[AF_UNIX.into(), SOCK_STREAM.into()])?;
    task.inject(Sysno::connect, &[theirs, page.0, address.len() as u64])?;
    loop {
        // Anyone can connect to such a name.
        let ours = net::accept(&listener)?;
        if net::sockopt::socket_peercred(&ours)?.pid.as_raw_pid() == task.task().0 {
            return Ok((ours, theirs));
        }
    }
}
