//! Hands the rest of an interrupted call to the [finisher](rrpage::finisher) in the process's annex.
//!
//! Each function takes the registers with which the kernel has left the call, and gives those with which
//! the thread is to go on. They ask the kernel for a restart, so a handled signal still ends the call.

use std::io;
use std::mem::offset_of;
use std::time::Duration;

use linux_raw_sys::general::{__NR_poll, POLLIN, POLLOUT};
use rrpage::finisher::Frame;
use rustix::net::sockopt::Timeout as Direction;
use trace_format::syscalls::Args;
use trace_format::{Addr, Registers};
use zerocopy::IntoBytes;

use super::made::Call;
use super::pieces::{next_piece, vectors_after};
use super::restart::{self, ERESTART_RESTARTBLOCK, ERESTARTNOHAND};
use super::{annex, sockets};
use crate::record::failure::refusable;
use crate::tracee::{Memory, Stopped, image};

const RED_ZONE: u64 = 128;
/// Where the finisher has its second `syscall` instruction. The first is at its start.
const POLL: u64 = image::FINISH_POLL.0 - image::FINISH_CALL.0;

/// For a transfer that may have been cut short.
pub fn finish_transfer(
    stopped: &mut Stopped,
    memory: &Memory,
    call: &Call,
    left: Registers,
) -> io::Result<Registers> {
    let (task, done) = (stopped.task(), left.rax);
    let is_short = done as i64 > 0 && call.i386_number.is_none();
    let Some(piece) = is_short.then(|| next_piece(task, call, done)).transpose()?.flatten() else {
        return Ok(left);
    };
    let (whole, number) = (piece.whole, piece.number.into());
    let vectors = vectors_after(task, call, done + whole)?;
    let frame = Frame { done, whole, vectors, number, ..frame_for(&left) };
    send(stopped, memory, left, (frame, 0), (piece.number, piece.args))
}

/// For a wait that the kernel is about to make again from its start, though it began at `began`.
pub fn finish_wait(
    stopped: &mut Stopped,
    memory: &Memory,
    call: &Call,
    left: Registers,
    began: u64,
) -> io::Result<Registers> {
    if !restart::is_due(&left)
        || left.rax as i64 == ERESTART_RESTARTBLOCK
        || call.i386_number.is_some()
    {
        return Ok(left);
    }
    let (task, mut call) = (stopped.task(), call.clone());
    // One that the finisher has already needs no second frame, however often this is done to it.
    let is_finishing = annex::is_at(memory, left.ip().page_down());
    let place = if is_finishing { Addr(left.rsp) } else { place_of_frame(&left) };
    let spare = place + offset_of!(Frame, spare) as u64;
    if restart::timeout_of(&call).is_some() {
        if refusable(restart::shorten_timeout(task, &mut call, began, spare))?.is_err() {
            return Ok(left);
        }
        if is_finishing {
            let mut registers = left;
            registers.set_syscall_args(call.kernel_args);
            return Ok(registers);
        }
        let frame = Frame { spare: task.read_value(spare).unwrap_or_default(), ..frame_for(&left) };
        return send(stopped, memory, left, (frame, 0), (call.number, call.kernel_args));
    }

    let Some(direction) = sockets::timeout_of(task, &call) else { return Ok(left) };
    let place = place_of_frame(&left);
    let timeout = if annex::has_image(memory) {
        refusable(sockets::ask_timeout(stopped, &call, place))?.unwrap_or(None)
    } else {
        sockets::peek_timeout(task, &call)
    };
    let Some(timeout) = timeout else { return Ok(left) };
    let rest = timeout.saturating_sub(Duration::from_nanos(restart::now().saturating_sub(began)));
    let milliseconds = rest.as_nanos().div_ceil(1_000_000).min(i32::MAX as u128) as u64;
    let events = if matches!(direction, Direction::Recv) { POLLIN } else { POLLOUT };
    let frame = Frame {
        number: call.number.into(),
        timed_out: sockets::timed_out(task, &call),
        spare: [u64::from(call.args[0] as u32) | u64::from(events) << 32, 0],
        ..frame_for(&left)
    };
    let args = [place.0 + offset_of!(Frame, spare) as u64, 1, milliseconds, 0, 0, 0];
    send(stopped, memory, left, (frame, POLL), (__NR_poll, args))
}

fn frame_for(registers: &Registers) -> Frame {
    let Registers { rip, eflags, rsp, .. } = registers.normalized();
    Frame { args: registers.syscall_args(), rip, eflags, rsp, ..Frame::default() }
}

fn place_of_frame(registers: &Registers) -> Addr {
    Addr(registers.rsp.wrapping_sub(RED_ZONE + size_of::<Frame>() as u64) & !15)
}

/// `entry` is the offset of the finisher's `syscall` instruction that is to make the call. With no room
/// for the frame or for the annex, the thread goes on as the kernel has left it.
fn send(
    stopped: &mut Stopped,
    memory: &Memory,
    left: Registers,
    (frame, entry): (Frame, u64),
    (number, args): (u32, Args),
) -> io::Result<Registers> {
    let place = place_of_frame(&left);
    let is_placed = refusable(stopped.write(place, frame.words().as_bytes()))?.is_ok();
    let annex = match is_placed.then(|| annex::find_or_map(stopped, memory)) {
        Some(Ok(annex)) => annex,
        Some(Err(error)) if crate::tracee::is_gone(&error) => return Err(error),
        _ => return Ok(left),
    };
    let rip = annex.0 + entry + 2;
    let mut registers = Registers {
        rip,
        rcx: rip,
        rsp: place.0,
        rax: ERESTARTNOHAND as u64,
        orig_rax: number.into(),
        ..left
    };
    registers.set_syscall_args(args);
    Ok(registers)
}
