//! Recording: naming a moment by the conditional branches or the laps since the thread's last stop event.

use std::io;

use iced_x86::{Decoder, DecoderOptions, FlowControl, Mnemonic};
use trace_format::{Addr, Bytes, Event, Pairs, Point};

use crate::tracee::{Memory, Stopped};

const MOST_INSTRUCTIONS_TRIED: usize = 256;

/// Whether the code at `ip` is sure to pass a conditional branch before it is there again. Only
/// then does a count name one moment: the laps of `inc [x]; jmp` share count and registers, and
/// so may two calls of one function.
pub fn count_is_unique_at(memory: &Memory, mut ip: Addr) -> bool {
    for _ in 0..MOST_INSTRUCTIONS_TRIED {
        let mut code = [0; 15];
        let length = memory.peek(ip, &mut code);
        let next = Decoder::with_ip(64, &code[..length], ip.0, DecoderOptions::NONE).decode();
        ip = Addr(match next.flow_control() {
            FlowControl::ConditionalBranch => return true,
            // A `hlt` may be a trap of the recorder's, over part of another instruction.
            FlowControl::Next if next.mnemonic() != Mnemonic::Hlt => next.next_ip(),
            _ if next.is_jmp_short_or_near() || next.is_call_near() => next.near_branch_target(),
            _ => break,
        });
    }
    false
}

/// Emits the `count`, which is `Branches` or `Laps`, and a `Point`. The registers are there for replay to check.
pub fn name_by_count(
    task: &Stopped,
    count: &Event,
    cpu_nanoseconds: u64,
    emit: &mut dyn FnMut(&Event),
) -> io::Result<()> {
    let (registers, extended) = (task.registers()?.normalized(), task.extended_state()?);
    let (extended, witnesses) = (Bytes(extended.trimmed()), Pairs::default());
    emit(count);
    emit(&Event::Point(Point { registers, extended, witnesses, cpu_nanoseconds }));
    Ok(())
}
