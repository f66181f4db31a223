//! The rows, by subject, and the index over them.

mod control;
mod descriptors;
mod files;
mod ioctl;
mod ipc;
mod memory;
mod processes;
mod rings;
mod signals;
mod sockets;
mod system;
mod time;

/// The words in which rows are written.
mod vocabulary {
    pub(super) use linux_raw_sys::errno::*;
    pub(super) use linux_raw_sys::general as kernel;
    pub(super) use syscalls::Sysno::*;

    pub(super) use crate::syscalls::param::{Param::*, *};
    pub(super) use crate::syscalls::row::{Timeout::*, *};
    pub(super) use crate::syscalls::{
        DescriptorCall, FileCall, FileChange, Handler, MemoryCall, SignalCall, SlowCall,
        TimerSetting, Wait,
    };
}

use syscalls::Sysno;

use super::row::UNKNOWN;
use super::{Args, Syscall};

const SUBJECTS: &[&[Syscall]] = &[
    control::ROWS,
    descriptors::ROWS,
    files::ROWS,
    ioctl::ROWS,
    ipc::ROWS,
    memory::ROWS,
    processes::ROWS,
    rings::ROWS,
    signals::ROWS,
    sockets::ROWS,
    system::ROWS,
    time::ROWS,
];

const NUMBERS: usize = Sysno::last().id() as usize + 1;

static BY_NUMBER: [Option<&Syscall>; NUMBERS] = {
    let mut index = [None; NUMBERS];
    let mut subjects = SUBJECTS;
    while let [subject, later_subjects @ ..] = subjects {
        let mut rows = *subject;
        while let [row, later_rows @ ..] = rows {
            let number = row.number.unwrap().id() as usize;
            assert!(index[number].is_none(), "a syscall has two rows");
            index[number] = Some(row);
            rows = later_rows;
        }
        subjects = later_subjects;
    }
    index
};

/// The row for a call with these arguments. What the table lacks gets a row that refuses it.
#[inline(always)]
pub fn describe(number: u32, args: &Args) -> &'static Syscall {
    match BY_NUMBER.get(number as usize) {
        Some(Some(row)) => row.resolve(args),
        _ => &UNKNOWN,
    }
}

/// The name of the call's [`Command`](super::Param::Command) argument, such as `TCGETS`.
pub fn command_name(number: u32, args: &Args) -> Option<&'static str> {
    BY_NUMBER.get(number as usize)?.as_ref()?.command_name(args)
}

/// Each syscall's number and row, before any of its [cases](Syscall::cases) is chosen.
pub fn rows() -> impl Iterator<Item = (u32, &'static Syscall)> {
    (0..).zip(&BY_NUMBER).filter_map(|(number, row)| Some((number, (*row)?)))
}
