//! `io_uring_register`.

use std::io;

use trace_format::syscalls::uring::*;
use trace_format::syscalls::{Handler, SlowCall, Wait};
use trace_format::{Addr, Span};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::home::Caller;
use super::uring::{Cancellation, Handle, Uring};
use crate::record::call::Call;

/// No kernel has this command.
const REFUSED: u64 = 0x7fff_ffff;
const IO_URING_OP_SUPPORTED: u8 = 1;

/// What is kept of such a call until it returns.
#[derive(Default)]
pub struct Registering {
    /// The part of the mirror that has its argument.
    pub busy: Option<Span>,
    /// The group, the home and the place of a ring of buffers.
    buffer_ring: Option<(u16, Span, u64)>,
    also_cancelled: i32,
}

/// `io_uring_buf_reg`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct BufferRegistration {
    address: u64,
    entries: u32,
    group: u16,
    flags: u16,
    rest: [u64; 3],
}

/// `io_uring_rsrc_register`, and `io_uring_rsrc_update` with what its longer form adds.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Resources {
    count_or_first: u32,
    flags: u32,
    update_data: u64,
}

fn command_of(call: &Call) -> u32 {
    call.args[1] as u32 & !REGISTER_USE_REGISTERED_RING
}

impl Registering {
    pub fn begin(
        caller: &mut Caller,
        ring: &Uring,
        handle: Handle,
        call: &mut Call,
    ) -> io::Result<Self> {
        let (argument, mut new) = (call.args[2], Self::default());
        let copy = match command_of(call) {
            // It is refused even once the trace has ended, as it might move the real ring.
            _ if matches!(call.row.handler(), Handler::Slow(SlowCall::Refuse { .. })) => {
                call.kernel_args[1] = REFUSED;
                return Ok(new);
            }
            REGISTER_SYNC_CANCEL => {
                let Some(mut words) = caller.home.read_value::<[u64; 8]>(argument) else {
                    return Ok(new);
                };
                let (fd, flags) = (words[1] as u32, (words[1] >> 32) as u32);
                let wanted =
                    Cancellation { user_data: words[0], fd, flags, opcode: words[4] as u8 };
                (words[0], new.also_cancelled) = ring.aim_cancellation(caller, handle, wanted)?;
                words.as_bytes().to_vec()
            }
            REGISTER_PBUF_RING if caller.witness.is_some() => {
                let Some(mut asked) = caller.home.read_value::<BufferRegistration>(argument) else {
                    return Ok(new);
                };
                let home = Span {
                    start: Addr(asked.address),
                    length: 16 * u64::from(asked.entries.min(1 << 16)),
                };
                if asked.flags != 0 {
                    caller.warn_of_refusal(format_args!(
                        "ring of buffers with the flags {:#x}",
                        asked.flags
                    ));
                    call.kernel_args[1] = REFUSED;
                    return Ok(new);
                }
                // The program's ring may be one that the kernel has already.
                if !ring.buffers.has_ring_at(home.start) {
                    caller.expose_copy(home.start.0, &[0; 16])?;
                }
                asked.address =
                    if caller.home.read(home.start, &mut [0]) { caller.expose(home)? } else { 0 };
                // No other thread may have that part of the mirror freed before it is known to be busy.
                call.wait = Wait::Never;
                new.buffer_ring = Some((asked.group, home, asked.address));
                asked.as_bytes().to_vec()
            }
            _ => return Ok(new),
        };
        call.kernel_args[2] = caller.expose_copy(argument, &copy)?;
        new.busy = Some(Span { start: Addr(argument), length: copy.len() as u64 });
        Ok(new)
    }

    /// For a call that has succeeded. Gives its result.
    pub fn finish(self, caller: &Caller, ring: &mut Uring, call: &Call, result: i64) -> i64 {
        let ([_, _, argument, count, ..], home) = (call.args, caller.home);
        let (Uring { registered, buffers, .. }, count) = (ring, count as u32);
        // The slots and the array that a registration or an update names.
        let resources = |is_update: bool| {
            let Resources { count_or_first, update_data, .. } = home.read_value(argument)?;
            Some(match is_update {
                true => (count_or_first, update_data, result as u32),
                false => (0, home.read_value(argument + 16)?, count_or_first),
            })
        };
        let group = || home.read_value::<BufferRegistration>(argument).map(|it| it.group);
        match command_of(call) {
            REGISTER_BUFFERS => registered.update_buffers(home, 0, argument, count),
            REGISTER_FILES => registered.update_files(caller, 0, argument, count),
            command @ (REGISTER_BUFFERS2 | REGISTER_BUFFERS_UPDATE) => {
                if let Some((first, array, count)) = resources(command == REGISTER_BUFFERS_UPDATE) {
                    registered.update_buffers(home, first, array, count);
                }
            }
            command @ (REGISTER_FILES2 | REGISTER_FILES_UPDATE | REGISTER_FILES_UPDATE2) => {
                if let Some((first, array, count)) = resources(command != REGISTER_FILES2) {
                    registered.update_files(caller, first, array, count);
                }
            }
            UNREGISTER_BUFFERS => registered.clear_buffers(),
            UNREGISTER_FILES => registered.clear_files(),
            REGISTER_PBUF_RING | UNREGISTER_PBUF_RING => match self.buffer_ring {
                Some((id, span, place)) => buffers.add_ring(id, home, span, place),
                None => group().into_iter().for_each(|id| buffers.remove(id)),
            },
            REGISTER_PROBE if caller.witness.is_some() => hide_unsupported(caller, Addr(argument)),
            _ => {}
        }
        result + i64::from(self.also_cancelled)
    }
}

/// An `io_uring_probe` has its length in its second byte, and from its 16th on the opcodes with their flags.
fn hide_unsupported(caller: &Caller, probe: Addr) {
    let length: u8 = caller.home.read_value(probe.0 + 1).unwrap_or(0);
    let mut entries = vec![[0u8; 8]; length.into()];
    if caller.home.read(probe + 16, entries.as_mut_bytes()) {
        entries
            .iter_mut()
            .filter(|it| !is_supported(it[0]))
            .for_each(|it| it[2] &= !IO_URING_OP_SUPPORTED);
        caller.home.write(probe + 16, entries.as_bytes(), caller.witness);
    }
}
