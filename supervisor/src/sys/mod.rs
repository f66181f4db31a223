//! Kernel interfaces that `rustix` lacks or leaves unsafe. The supervisor's `unsafe` lives here.
#![allow(unsafe_code)]

pub mod affinity;
pub mod arena;
pub mod blank;
pub mod cpu;
pub mod descriptor;
pub mod heap;
pub mod pagemap;
pub mod perf;
pub mod process;
pub mod ptrace;
pub mod query;
pub mod scatter;
pub mod standby;
pub mod userfaultfd;
pub mod words;

use std::io;

fn checked(result: Result<usize, syscalls::Errno>) -> io::Result<usize> {
    result.map_err(|errno| io::Error::from_raw_os_error(errno.into_raw()))
}
