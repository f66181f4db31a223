//! Finds instruction boundaries.

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic};
use trace_format::Addr;

use super::Code;
use super::inputs::input_at;
use crate::sys::process::spawn_without_signals;

pub const LONGEST_INSTRUCTION: u64 = 15;

/// Has another thread build the decoder's tables, which takes as long as starting a program.
pub fn prepare_decoder() {
    let _ = spawn_without_signals("decoder-tables", || Decoder::new(64, &[], 0).decode());
}

/// Decodes the instruction at any address of some code.
pub struct Reader<'a> {
    code: Code<'a>,
    decoder: Decoder<'a>,
}

impl<'a> Reader<'a> {
    pub fn new(code: Code<'a>) -> Self {
        Self { code, decoder: Decoder::new(64, code.bytes, DecoderOptions::NONE) }
    }

    pub fn at(&mut self, address: Addr) -> Option<Instruction> {
        let offset = (address - self.code.start) as usize;
        self.decoder.set_position(offset).ok()?;
        self.decoder.set_ip(address.0);
        let mut instruction = self.decoder.decode();
        // A trapped instruction is still as long as it was.
        if instruction.mnemonic() == Mnemonic::Hlt
            && let code = &self.code.bytes[offset..]
            && let Some(length) = (trace_format::Instruction::decode(code).map(|it| it.length()))
                .or_else(|| input_at(code).map(|it| it.len() as u64))
        {
            instruction.set_len(length as usize);
            instruction.set_next_ip(address.0 + length);
        }
        (!instruction.is_invalid()).then_some(instruction)
    }

    /// The instructions from `address` on, up to the first bytes that are none.
    pub fn sweep(mut self, mut address: Addr) -> impl Iterator<Item = Instruction> {
        std::iter::from_fn(move || {
            let instruction = self.at(address)?;
            address = Addr(instruction.next_ip());
            Some(instruction)
        })
    }
}

/// The instructions that certainly lead up to `end`, given that `code` holds only instructions.
///
/// One of any 15 consecutive addresses starts an instruction. This decodes from all 15 at once;
/// wrong chains die or merge with the right one, and what follows the last merge is proven. The
/// result is empty if the chains do not agree that an instruction ends at `end`.
pub fn leading_to(code: Code, end: Addr) -> Vec<Instruction> {
    let mut reader = Reader::new(code);
    let mut proven = Vec::with_capacity(64);
    let mut address = code.start;
    // Bit N is set if some chain has an instruction at `address + N`.
    let mut chains: u32 = (1 << LONGEST_INSTRUCTION) - 1;
    while address < end && chains != 0 {
        let alone = chains == 1;
        chains &= !1;
        if let Some(instruction) = reader.at(address) {
            chains |= 1 << instruction.len();
            proven.extend(alone.then_some(instruction));
        }
        let step = chains.trailing_zeros() % u32::BITS;
        chains >>= step;
        address = address + u64::from(step);
    }
    if address != end || chains != 1 {
        proven.clear();
    }
    proven
}

/// Whether this is more likely data read as an instruction than something a program would run.
pub fn is_implausible(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    let zero_byte = instruction.code() == iced_x86::Code::Add_rm8_r8;
    let obsolete = matches!(
        instruction.mnemonic(),
        Retf | Iret | Iretd | Iretq | Int | Int1 | Enter | Xlatb | Lahf | Sahf | Cmc | Std | Wait
    ) || matches!(instruction.mnemonic(), Loop | Loope | Loopne | Rcl | Rcr)
        || instruction.is_call_far_indirect()
        || instruction.is_jmp_far_indirect();
    // `hlt` is a common way to crash.
    let privileged = instruction.is_privileged() && instruction.mnemonic() != Hlt;
    zero_byte || obsolete || privileged
}
