//! What a function that a client has called gets in place of the kernel.
//!
//! It can print and allocate, and it is told its ids and the time as of the present moment. Nothing
//! else reaches the world outside.

use std::io::{self, Write};

use anyhow::Result;
use linux_raw_sys::auxvec::{AT_EGID, AT_EUID, AT_GID, AT_UID};
use linux_raw_sys::errno::{EFAULT, ENOSYS};
use linux_raw_sys::general::{
    FUTEX_CMD_MASK, FUTEX_WAKE, MAP_ANONYMOUS, MAP_NORESERVE, MAP_PRIVATE, MAP_STACK,
};
use syscalls::Sysno;
use trace_format::Addr;

use super::history::History;
use super::inspect::auxiliary_value;
use crate::replay::{AddressSpace, ReplayedThread};

/// The most that one `write` shows. The caller sends the rest again.
const LONGEST_WRITE: u64 = 1 << 16;
const NANOSECONDS: u64 = 1_000_000_000;

/// The result of the syscall that `thread` is about to make, after the event before `index`.
pub fn answer(
    thread: &ReplayedThread,
    space: &mut AddressSpace,
    history: &mut History,
    index: u64,
) -> Result<i64> {
    use Sysno::*;
    let (task, _) = space.host_to_change()?.parts();
    let Some(number) = Sysno::new(thread.registers.rax as u32 as usize) else {
        return Ok(-i64::from(ENOSYS));
    };
    let store = |to: u64, words: &[u64]| {
        let bytes: Vec<_> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        if to == 0 || task.task().write(Addr(to), &bytes).is_ok() { 0 } else { -i64::from(EFAULT) }
    };
    Ok(match (number, thread.registers.syscall_args()) {
        (write, [descriptor @ (1 | 2), start, length, ..]) => {
            let mut bytes = vec![0; length.min(LONGEST_WRITE) as usize];
            if task.read(Addr(start), &mut bytes).is_err() {
                return Ok(-i64::from(EFAULT));
            }
            let _ = match descriptor {
                1 => io::stdout().write_all(&bytes).and_then(|()| io::stdout().flush()),
                _ => io::stderr().write_all(&bytes),
            };
            bytes.len() as i64
        }
        (mmap, [_, length, protection, flags, ..])
            if flags as u32 & !(MAP_NORESERVE | MAP_STACK) == MAP_PRIVATE | MAP_ANONYMOUS =>
        {
            match task.inject(mmap, &[0, length, protection, flags, u64::MAX]) {
                Ok(start) => start as i64,
                Err(error) => -i64::from(error.raw_os_error().ok_or(error)?),
            }
        }
        // `brk` fails by returning a break below the one asked for.
        (brk, _) => 0,
        // The copy is soon gone, and no other thread runs in it.
        (munmap | sched_yield, _) => 0,
        (futex, [_, operation, ..]) if operation as i32 & FUTEX_CMD_MASK == FUTEX_WAKE as i32 => 0,

        (getpid, _) => thread.process.pid.into(),
        (gettid, _) => thread.tid.into(),
        (getppid | getpgrp | getuid | geteuid | getgid | getegid, _) => {
            id(number, thread, history.at(index)).unwrap_or(0)
        }
        (clock_gettime, [clock, to, ..]) => {
            let now = history.at(index).read_clock(clock as u32);
            store(to, &[now / NANOSECONDS, now % NANOSECONDS])
        }
        (clock_getres, [_, to, ..]) => store(to, &[0, 1]),
        (gettimeofday, [to, zone, ..]) => {
            let now = history.at(index).time();
            store(to, &[now / NANOSECONDS, now % NANOSECONDS / 1000]).min(store(zone, &[0]))
        }
        (time, [to, ..]) => match history.at(index).time() / NANOSECONDS {
            now if store(to, &[now]) == 0 => now as i64,
            _ => -i64::from(EFAULT),
        },
        _ => -i64::from(ENOSYS),
    })
}

/// The answer to a call such as `getuid`: the latest that the program got, or else what it began with.
fn id(call: Sysno, thread: &ReplayedThread, history: &History) -> Option<i64> {
    let facts = history.process(thread.process.id);
    let key = match call {
        Sysno::getppid if let Some(parent) = facts.parent_pid => return Some(parent.into()),
        _ if let Some(latest) = facts.ids.get(&call) => return Some(*latest),
        Sysno::getpgrp => return Some(thread.process.pid.into()),
        Sysno::getuid => AT_UID,
        Sysno::geteuid => AT_EUID,
        Sysno::getgid => AT_GID,
        Sysno::getegid => AT_EGID,
        _ => return None,
    };
    auxiliary_value(&thread.process.auxv, key).map(|id| id as i64)
}
