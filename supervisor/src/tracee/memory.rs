//! A tracee's memory.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;

use linux_raw_sys::errno::EFAULT;
use trace_format::Addr;
use zerocopy::{FromBytes, IntoBytes};

use super::task::Task;
use crate::faults;
use crate::procfs::maps;
use crate::sys::ptrace;

/// One address space, whatever the protection of its pages. The handle outlives the task that it
/// was opened through, for as long as any task uses the space.
pub struct Memory(File);

impl Memory {
    pub fn open(task: Task) -> io::Result<Self> {
        faults::check()?;
        File::options().read(true).write(true).open(task.proc_path("mem")).map(Self)
    }

    /// Reads up to the first unmapped page, and returns how much that was.
    pub fn peek(&self, address: Addr, into: &mut [u8]) -> usize {
        self.0.read_at(into, address.0).unwrap_or(0)
    }

    /// Fails on shared mappings that are not writable.
    pub fn poke(&self, address: Addr, bytes: &[u8]) -> io::Result<()> {
        faults::check()?;
        self.0.write_all_at(bytes, address.0)
    }
}

impl AsFd for Memory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Access with the program's own rights, which is also the faster kind.
impl Task {
    /// Reads up to the first unreadable page, and returns how much that was.
    pub fn read_some(self, address: Addr, into: &mut [u8]) -> io::Result<usize> {
        let mut done = 0;
        while done < into.len() {
            done += match ptrace::read_memory(self.0, (address + done as u64).0, &mut into[done..])
            {
                Err(error) if error.raw_os_error() == Some(EFAULT as i32) => 0,
                result => result?,
            };
            match self.read_without_right(address + done as u64, &mut into[done..])? {
                0 => break,
                more => done += more,
            }
        }
        Ok(done)
    }

    /// The CPU lets a program read a mapping that has any protection at all, and so do its syscalls,
    /// but `process_vm_readv` insists on `PROT_READ`. This reads within one such mapping.
    fn read_without_right(self, address: Addr, into: &mut [u8]) -> io::Result<usize> {
        if into.is_empty() {
            return Ok(0);
        }
        let memory = Memory::open(self)?;
        if memory.peek(address, &mut [0]) == 0 {
            return Ok(0);
        }
        let mappings = maps::read(self)?;
        let mapping = mappings.iter().find(|it| it.range.contains(address) && it.protection != 0);
        let length = mapping.map_or(0, |it| it.range.end() - address).min(into.len() as u64);
        Ok(memory.peek(address, &mut into[..length as usize]))
    }

    pub fn read(self, address: Addr, into: &mut [u8]) -> io::Result<()> {
        whole(self.read_some(address, into)?, into.len())
    }

    pub fn read_value<T: FromBytes + IntoBytes>(self, address: Addr) -> io::Result<T> {
        let mut value = T::new_zeroed();
        self.read(address, value.as_mut_bytes())?;
        Ok(value)
    }

    pub fn write(self, address: Addr, bytes: &[u8]) -> io::Result<()> {
        whole(ptrace::write_memory(self.0, address.0, bytes)?, bytes.len())
    }
}

fn whole(done: usize, wanted: usize) -> io::Result<()> {
    if done == wanted { Ok(()) } else { Err(io::Error::from_raw_os_error(EFAULT as i32)) }
}
