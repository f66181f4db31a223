//! Raw `ptrace` requests, and access to another process's memory.

use std::io;

use linux_raw_sys::ptrace as request;
use syscalls::{Sysno, syscall};
use trace_format::Registers;

use super::checked;
use crate::faults;

pub const PTRACE_GETREGS: u32 = 12;
pub const PTRACE_SETREGS: u32 = 13;
pub const PTRACE_GETFPREGS: u32 = 14;
pub const PTRACE_SETFPREGS: u32 = 15;

/// A request that takes only numbers.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Command {
    Seize = request::PTRACE_SEIZE,
    Continue = request::PTRACE_CONT,
    Syscall = request::PTRACE_SYSCALL,
    Step = request::PTRACE_SINGLESTEP,
    Listen = request::PTRACE_LISTEN,
    Detach = request::PTRACE_DETACH,
    Interrupt = request::PTRACE_INTERRUPT,
    SetOptions = request::PTRACE_SETOPTIONS,
    PokeUser = request::PTRACE_POKEUSR,
}

pub fn command(command: Command, tid: i32, address: usize, data: usize) -> io::Result<()> {
    faults::check()?;
    // SAFETY: none of these requests treats an argument as a pointer into this process.
    checked(unsafe { syscall!(Sysno::ptrace, command as u32, tid, address, data) }).map(drop)
}

/// A part of a stopped thread's state that has a fixed size.
#[derive(Clone, Copy)]
pub enum Item {
    /// In their 64-bit layout, whatever code the thread runs.
    Registers,
    SignalInfo,
    SignalMask,
    EventMessage,
    /// Linux 5.13 added this, and 6.4 the next.
    Rseq,
    SyscallUserDispatch,
    /// The word at this offset in `struct user`.
    UserWord(usize),
}

impl Item {
    /// The requests that get and set it, their address argument, and its size.
    fn requests(self) -> (u32, Option<u32>, usize, usize) {
        match self {
            Self::Registers => (PTRACE_GETREGS, Some(PTRACE_SETREGS), 0, size_of::<Registers>()),
            Self::SignalInfo => {
                (request::PTRACE_GETSIGINFO, Some(request::PTRACE_SETSIGINFO), 0, 128)
            }
            Self::SignalMask => {
                (request::PTRACE_GETSIGMASK, Some(request::PTRACE_SETSIGMASK), 8, 8)
            }
            Self::EventMessage => (request::PTRACE_GETEVENTMSG, None, 0, 8),
            Self::Rseq => (request::PTRACE_GET_RSEQ_CONFIGURATION, None, 24, 24),
            Self::SyscallUserDispatch => {
                (request::PTRACE_GET_SYSCALL_USER_DISPATCH_CONFIG, None, 32, 32)
            }
            Self::UserWord(offset) => (request::PTRACE_PEEKUSR, None, offset, 8),
        }
    }
}

pub fn get(item: Item, tid: i32, into: &mut [u8]) -> io::Result<()> {
    faults::check()?;
    let (get, _, address, size) = item.requests();
    assert_eq!(into.len(), size);
    // SAFETY: the kernel writes `size` bytes, which is the buffer's length.
    checked(unsafe { syscall!(Sysno::ptrace, get, tid, address, into.as_mut_ptr()) }).map(drop)
}

pub fn set(item: Item, tid: i32, from: &[u8]) -> io::Result<()> {
    faults::check()?;
    let (_, set, address, size) = item.requests();
    let set = set.ok_or(io::ErrorKind::Unsupported)?;
    assert_eq!(from.len(), size);
    // SAFETY: the kernel only reads, and no more than the buffer's length.
    checked(unsafe { syscall!(Sysno::ptrace, set, tid, address, from.as_ptr()) }).map(drop)
}

/// The instructions of one of a stopped thread's seccomp filters. Past the last, it fails with `ENOENT`.
pub fn seccomp_filter(tid: i32, index: usize) -> io::Result<Vec<u64>> {
    let mut code = vec![0u64; request::BPF_MAXINSNS as usize];
    // SAFETY: the kernel writes one word for each instruction, and no filter has more than these.
    let length = checked(unsafe {
        syscall!(Sysno::ptrace, request::PTRACE_SECCOMP_GET_FILTER, tid, index, code.as_mut_ptr())
    })?;
    code.truncate(length);
    Ok(code)
}

/// Fills `into` from a register set, and returns how many bytes that took.
pub fn get_register_set(set: u32, tid: i32, into: &mut [u8]) -> io::Result<usize> {
    faults::check()?;
    let mut vector = [into.as_mut_ptr() as usize, into.len()];
    // SAFETY: the kernel writes within the buffer that `vector` describes, and to `vector` itself.
    checked(unsafe {
        syscall!(Sysno::ptrace, request::PTRACE_GETREGSET, tid, set, &raw mut vector)
    })?;
    Ok(vector[1])
}

pub fn set_register_set(set: u32, tid: i32, from: &[u8]) -> io::Result<()> {
    faults::check()?;
    let mut vector = [from.as_ptr() as usize, from.len()];
    // SAFETY: the kernel reads the buffer that `vector` describes, and writes only to `vector`.
    checked(unsafe {
        syscall!(Sysno::ptrace, request::PTRACE_SETREGSET, tid, set, &raw mut vector)
    })
    .map(drop)
}

/// Reads up to the first page that the process could not read itself.
pub fn read_memory(tid: i32, address: u64, into: &mut [u8]) -> io::Result<usize> {
    faults::check()?;
    let local = [into.as_mut_ptr() as usize, into.len()];
    let remote = [address as usize, into.len()];
    // SAFETY: in this process, the kernel writes only within `into`.
    checked(unsafe {
        syscall!(Sysno::process_vm_readv, tid, &raw const local, 1, &raw const remote, 1, 0)
    })
}

/// Writes up to the first page that the process could not write itself.
pub fn write_memory(tid: i32, address: u64, from: &[u8]) -> io::Result<usize> {
    faults::check()?;
    assert_ne!(tid, rustix::process::getpid().as_raw_pid());
    let local = [from.as_ptr() as usize, from.len()];
    let remote = [address as usize, from.len()];
    // SAFETY: the target is another process; in this one, the kernel only reads `from`.
    checked(unsafe {
        syscall!(Sysno::process_vm_writev, tid, &raw const local, 1, &raw const remote, 1, 0)
    })
}
