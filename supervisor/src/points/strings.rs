//! Moments inside a long `rep stos` or `rep movs`, which can take a second to fill a heap.

use std::io;

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind};
use trace_format::{Addr, Registers};

use crate::tracee::{Memory, Stopped};

const DIRECTION_FLAG: u64 = 1 << 10;
/// A shorter one is left to run to its end.
const LEAST_BYTES_LEFT: u64 = 2 << 20;
/// More than any CPU stores ahead of what its registers show.
const SETTLING_BYTES: u64 = 8 << 10;

/// A repeated instruction that fills or copies memory upwards.
#[derive(Clone, Copy)]
pub struct LongString {
    /// The bytes of each repetition.
    pub size: u64,
    pub copies: bool,
}

/// The instruction at `ip`, if it is a string instruction that repeats.
pub fn repeated_at(memory: &Memory, ip: Addr) -> Option<Instruction> {
    let mut code = [0; 16];
    let length = memory.peek(ip, &mut code);
    let instruction = Decoder::new(64, &code[..length], DecoderOptions::NONE).decode();
    let repeats = instruction.has_rep_prefix() || instruction.has_repne_prefix();
    (repeats && instruction.is_string_instruction()).then_some(instruction)
}

impl LongString {
    /// The one that a thread with these registers is in, if there is one.
    pub fn at(memory: &Memory, registers: &Registers) -> Option<Self> {
        use Mnemonic::*;
        let instruction = repeated_at(memory, registers.ip())?;
        let copies = match instruction.mnemonic() {
            Stosb | Stosw | Stosd | Stosq => false,
            Movsb | Movsw | Movsd | Movsq => true,
            _ => return None,
        };
        let is_plain = instruction.op0_kind() == OpKind::MemoryESRDI
            && !instruction.has_segment_prefix()
            && registers.eflags & DIRECTION_FLAG == 0;
        is_plain.then_some(Self { size: instruction.memory_size().size() as u64, copies })
    }

    /// The registers after `repetitions` more.
    pub fn advance(self, mut registers: Registers, repetitions: u64) -> Registers {
        let bytes = repetitions.wrapping_mul(self.size);
        registers.rcx = registers.rcx.wrapping_sub(repetitions);
        registers.rdi = registers.rdi.wrapping_add(bytes);
        registers.rsi = registers.rsi.wrapping_add(if self.copies { bytes } else { 0 });
        registers
    }

    /// Makes the thread's memory agree exactly with its registers, and says whether it could. A CPU
    /// that is interrupted may have stored a little ahead of `rdi`, so this does some repetitions for it.
    pub fn settle(self, stopped: &Stopped, registers: Registers) -> io::Result<bool> {
        let overlaps = self.copies && registers.rdi.abs_diff(registers.rsi) < 2 * SETTLING_BYTES;
        if overlaps || registers.rcx < LEAST_BYTES_LEFT / self.size {
            return Ok(false);
        }
        let (repetitions, element) = (SETTLING_BYTES / self.size, registers.rax.to_le_bytes());
        let mut bytes = element[..self.size as usize].repeat(repetitions as usize);
        let read = if self.copies { stopped.read(Addr(registers.rsi), &mut bytes) } else { Ok(()) };
        match read.and_then(|()| stopped.write(Addr(registers.rdi), &bytes)) {
            Ok(()) => stopped.set_registers(&self.advance(registers, repetitions)).map(|()| true),
            // The instruction is about to fault, having stored the same bytes.
            Err(error) if error.raw_os_error().is_some() => Ok(false),
            Err(error) => Err(error),
        }
    }
}
