//! The calls that the kernel cuts short when a signal is pending, and how each goes on.
//!
//! A call has a next piece only where it would natively have gone on too. Outputs go where the kernel
//! was writing them, which may be scratch space.
#![allow(non_upper_case_globals, reason = "they are the kernel's names")]

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use linux_raw_sys::general::*;
use linux_raw_sys::net::{MSG_ERRQUEUE, MSG_NOSIGNAL, MSG_OOB, MSG_PEEK, MSG_WAITALL};
use rustix::fs::{major, minor};
use trace_format::syscalls::{Args, MSG_WAITFORONE, Param, Wait};
use trace_format::{Addr, Span};
use zerocopy::IntoBytes;

use super::made::Call;
use super::sockets;
use crate::record::failure::refusable;
use crate::record::files;
use crate::tracee::Task;

/// The kernel moves no more than this in one call.
const LONGEST: u64 = 0x7fff_f000;
/// The major and minor numbers of `/dev/zero`, `/dev/full`, `/dev/random` and `/dev/urandom`.
const ENDLESS_DEVICES: [(u32, u32); 4] = [(1, 5), (1, 7), (1, 8), (1, 9)];

/// The kernel's `mmsghdr`, in words. A `msghdr` is all of it but the last.
type Message = [u64; 8];

pub struct Piece {
    pub number: u32,
    pub args: Args,
    /// Its result if nothing cuts it short.
    pub whole: u64,
}

/// For a call that has returned `done`, which is above zero.
pub fn next_piece(task: Task, call: &Call, done: u64) -> io::Result<Option<Piece>> {
    let transfer = Transfer { task, call, done };
    match call.number {
        __NR_getrandom => Ok(transfer.same_call(Some((0, 1)), 1, LONGEST)),
        __NR_getdents | __NR_getdents64 => Ok(transfer.same_call(Some((1, 1)), 2, LONGEST)),
        __NR_read | __NR_pread64 | __NR_readv | __NR_preadv | __NR_preadv2 => transfer.read(),
        __NR_recvfrom | __NR_recvmsg => transfer.receive(),
        __NR_recvmmsg | __NR_sendmmsg => transfer.messages(),
        __NR_sendfile | __NR_splice | __NR_copy_file_range => transfer.copy(),
        _ if call.wait == Wait::UntilWritable => transfer.write(),
        _ => Ok(None),
    }
}

/// Whether a call in which a thread sleeps may have moved some of its data.
pub fn may_be_cut_short(call: &Call) -> bool {
    match call.number {
        __NR_recvfrom => call.args[3] as u32 & MSG_WAITALL != 0,
        __NR_recvmsg => call.args[2] as u32 & MSG_WAITALL != 0,
        __NR_recvmmsg | __NR_sendmmsg | __NR_sendfile | __NR_splice | __NR_copy_file_range => true,
        _ => call.wait == Wait::UntilWritable,
    }
}

/// The address and the count of the `iovec`s of a call that follow its first `done` bytes.
pub fn vectors_after(task: Task, call: &Call, done: u64) -> io::Result<[u64; 2]> {
    let [_, pointer, count, ..] = call.kernel_args;
    let [array, count] = match call.number {
        __NR_readv | __NR_preadv | __NR_preadv2 | __NR_writev | __NR_pwritev2 | __NR_vmsplice => {
            [pointer, u64::from(count as u32)]
        }
        __NR_sendmsg | __NR_recvmsg => {
            let header = refusable(task.read_value::<[u64; 4]>(Addr(pointer)))?.unwrap_or_default();
            [header[2], header[3]]
        }
        _ => return Ok([0, 0]),
    };
    let (vectors, mut sum) = (Transfer { task, call, done }.vectors(array, count)?, 0u64);
    let mut moved = 0;
    while moved < vectors.len() && sum < done {
        (sum, moved) = (sum.saturating_add(vectors[moved].length), moved + 1);
    }
    let rest = if sum == done { vectors.len() - moved } else { 0 };
    Ok([array + 16 * moved as u64, rest as u64])
}

struct Transfer<'a> {
    task: Task,
    call: &'a Call,
    done: u64,
}

impl Transfer<'_> {
    /// The call again, for the rest of the count in argument `count`. `buffer` has the position of a
    /// pointer that moves on, and the size of what is counted.
    fn same_call(&self, buffer: Option<(usize, u64)>, count: usize, most: u64) -> Option<Piece> {
        let mut args = self.call.kernel_args;
        let is_narrow = self.call.row.params().get(count) == Some(&Param::Unsigned);
        let wanted = if is_narrow { u64::from(args[count] as u32) } else { args[count] };
        args[count] = wanted.min(most).checked_sub(self.done).filter(|left| *left != 0)?;
        if let Some((position, size)) = buffer {
            args[position] = args[position].wrapping_add(self.done * size);
        }
        Some(Piece { number: self.call.number, args, whole: args[count] })
    }

    /// A call for the first stretch of `spans` that has not been moved.
    fn stretch(&self, number: u32, spans: &[Span], flags: u32) -> Option<Piece> {
        let mut to_skip = self.done;
        let span = spans.iter().find(|span| {
            let is_moved = span.length <= to_skip;
            to_skip -= if is_moved { span.length } else { 0 };
            !is_moved
        })?;
        let whole = (span.length - to_skip).min(LONGEST.saturating_sub(self.done));
        let args = [self.call.args[0], (span.start + to_skip).0, whole, flags.into(), 0, 0];
        (whole != 0).then_some(Piece { number, args, whole })
    }

    fn write(&self) -> io::Result<Option<Piece>> {
        let whole = match self.call.row.params().get(1) {
            Some(Param::Sent) => self.call.args[2].min(LONGEST),
            _ => LONGEST,
        };
        let spans = self.call.sent(self.task, whole as i64)?;
        let Some(piece) = self.stretch(__NR_write, &spans, MSG_NOSIGNAL) else { return Ok(None) };
        let Some(file) = self.file(0).filter(|it| !it.is_file()) else { return Ok(None) };
        // A socket that has taken some bytes raises no signal when it takes no more.
        let number = if file.file_type().is_socket() { __NR_sendto } else { __NR_write };
        Ok(self.blocks(0)?.then_some(Piece { number, ..piece }))
    }

    fn read(&self) -> io::Result<Option<Piece>> {
        let [_, pointer, count, ..] = self.call.kernel_args;
        let is_endless = |file: &Metadata| {
            let numbers = (major(file.rdev()), minor(file.rdev()));
            file.file_type().is_char_device() && ENDLESS_DEVICES.contains(&numbers)
        };
        let spans = match self.call.number {
            __NR_read | __NR_pread64 => vec![Span { start: Addr(pointer), length: count }],
            _ => self.vectors(pointer, u64::from(count as u32))?,
        };
        let Some(piece) = self.stretch(__NR_read, &spans, 0) else { return Ok(None) };
        match self.file(0) {
            Some(file) if is_endless(&file) => Ok(Some(piece)),
            Some(file) if file.file_type().is_socket() => {
                self.up_to_least(Piece { number: __NR_recvfrom, ..piece })
            }
            Some(file) if file.file_type().is_char_device() => self.up_to_least(piece),
            _ => Ok(None),
        }
    }

    /// Cuts a piece down to what the call would still have waited for.
    fn up_to_least(&self, mut piece: Piece) -> io::Result<Option<Piece>> {
        let least = sockets::least_read(self.task, self.call.args[0] as u32).unwrap_or(0);
        piece.whole = piece.whole.min(least.saturating_sub(self.done));
        piece.args[2] = piece.whole;
        let waits = piece.whole != 0 && self.call.wait == Wait::UntilReadable && self.blocks(0)?;
        Ok(waits.then_some(piece))
    }

    fn receive(&self) -> io::Result<Option<Piece>> {
        let [fd, pointer, third, fourth, ..] = self.call.kernel_args;
        let flags = if self.call.number == __NR_recvfrom { fourth } else { third } as u32;
        if flags & (MSG_PEEK | MSG_OOB | MSG_ERRQUEUE) != 0
            || self.call.wait != Wait::UntilReadable
            || !sockets::is_stream(self.task, fd as u32)
            || !self.blocks(0)?
        {
            return Ok(None);
        }
        let spans = if self.call.number == __NR_recvfrom {
            vec![Span { start: Addr(pointer), length: third }]
        } else {
            // A piece would drop the control messages that came with it.
            match refusable(self.task.read_value::<[u64; 5]>(Addr(pointer)))? {
                Ok([_, _, array, count, 0]) => self.vectors(array, count)?,
                _ => return Ok(None),
            }
        };
        match self.stretch(__NR_recvfrom, &spans, flags) {
            Some(piece) if flags & MSG_WAITALL == 0 => self.up_to_least(piece),
            piece => Ok(piece),
        }
    }

    /// An interrupted `recvmmsg` also leaves an error on its socket, which the next piece takes away.
    fn messages(&self) -> io::Result<Option<Piece>> {
        let [_, array, _, flags, timeout, _] = self.call.kernel_args;
        let size = size_of::<Message>() as u64;
        let goes_on = if self.call.number == __NR_recvmmsg {
            let has_time = timeout == 0
                || refusable(self.task.read_value::<[u64; 2]>(Addr(timeout)))?
                    .is_ok_and(|it| it != [0, 0]);
            has_time && flags as u32 & MSG_WAITFORONE == 0
        } else {
            // On a stream, nothing may follow a message that has gone only in part.
            let last = Addr(array.wrapping_add((self.done - 1).wrapping_mul(size)));
            match refusable(self.task.read_value::<Message>(last))? {
                Ok([_, _, array, count, .., sent]) => {
                    let lengths = self.vectors(array, count)?.into_iter().map(|it| it.length);
                    lengths.fold(0, u64::saturating_add) == u64::from(sent as u32)
                }
                Err(_) => false,
            }
        };
        let piece = self.same_call(Some((1, size)), 2, UIO_MAXIOV.into());
        Ok(if goes_on && self.call.wait != Wait::Rarely && self.blocks(0)? { piece } else { None })
    }

    fn copy(&self) -> io::Result<Option<Piece>> {
        let (source, target, count) =
            if self.call.number == __NR_sendfile { (1, 0, 3) } else { (0, 2, 4) };
        let (Some(mut piece), Some(from), Some(to)) =
            (self.same_call(None, count, LONGEST), self.file(source), self.file(target))
        else {
            return Ok(None);
        };
        // A copy returns as soon as the pipe that it fills is full, or the one that it drains is empty.
        let drains_pipe = self.call.number == __NR_splice && from.file_type().is_fifo();
        if drains_pipe {
            piece.args[5] |= u64::from(SPLICE_F_NONBLOCK);
        }
        let goes_on = (drains_pipe || from.is_file())
            && !to.file_type().is_fifo()
            && (to.is_file() || self.blocks(target)?);
        Ok(goes_on.then_some(piece))
    }

    /// What an array of `iovec`s holds, which is nothing if it cannot be read.
    fn vectors(&self, array: u64, count: u64) -> io::Result<Vec<Span>> {
        let mut vectors = vec![[0u64; 2]; count.min(UIO_MAXIOV.into()) as usize];
        let is_read = refusable(self.task.read(Addr(array), vectors.as_mut_bytes()))?.is_ok();
        let spans = vectors.into_iter().map(|[start, length]| Span { start: Addr(start), length });
        Ok(spans.filter(|_| is_read).collect())
    }

    /// The file of the descriptor at this position. Another thread may have closed it.
    fn file(&self, position: usize) -> Option<Metadata> {
        fs::metadata(files::link(self.task, self.call.args[position] as u32)).ok()
    }

    fn blocks(&self, position: usize) -> io::Result<bool> {
        let info = refusable(self.task.proc().fd_info(self.call.args[position] as u32))?;
        Ok(info.is_ok_and(|info| info.flags & O_NONBLOCK == 0))
    }
}
