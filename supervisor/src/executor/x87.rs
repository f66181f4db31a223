//! The x87 unit remembers where its last instruction was, and a program can store that address.
//! After running from the cache it has to be put right.

use std::io;

use iced_x86::{Instruction, Mnemonic};
use trace_format::Addr;

use crate::tracee::{ExtendedState, Stopped};

/// Where the address lies in an `xsave` area.
const INSTRUCTION_POINTER: std::ops::Range<usize> = 8..16;

/// Whether these are the bytes of an x87 instruction: prefixes, then an escape opcode.
pub fn is_x87(bytes: &[u8]) -> bool {
    let is_prefix = |byte: &u8| matches!(byte, 0x26 | 0x2e | 0x36 | 0x3e | 0x40..=0x4f | 0x64..=0x67 | 0xf0 | 0xf2 | 0xf3);
    matches!(bytes.iter().find(|byte| !is_prefix(byte)), Some(0xd8..=0xdf))
}

pub fn stores_instruction_pointer(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    matches!(
        instruction.mnemonic(),
        Fnstenv
            | Fnsave
            | Fxsave
            | Fxsave64
            | Xsave
            | Xsave64
            | Xsavec
            | Xsavec64
            | Xsaveopt
            | Xsaveopt64
    )
}

/// Replaces the remembered address with what `original` makes of it, if anything.
///
/// Some AMD CPUs save zero in its place. The live register can still hold an address in the cache,
/// which writing the state back clears, as any switch of tasks would.
pub fn fix_instruction_pointer(
    task: &Stopped,
    original: impl FnOnce(Addr) -> Option<Addr>,
) -> io::Result<()> {
    let mut area = task.extended_state()?.area().to_vec();
    let field = &mut area[INSTRUCTION_POINTER];
    let remembered = u64::from_le_bytes(std::array::from_fn(|index| field[index]));
    let address = original(Addr(remembered)).unwrap_or(Addr(remembered));
    field.copy_from_slice(&address.0.to_le_bytes());
    task.set_extended_state(&ExtendedState::from_area(area))
}
