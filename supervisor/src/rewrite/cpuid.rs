//! Tells `cpuid` and `xgetbv` from the same bytes inside other instructions or in data.

use iced_x86::{Instruction, Mnemonic, Register};
use memchr::memmem;
use trace_format::{Addr, Span};

use super::Code;
use super::decode::{Reader, is_implausible, leading_to};
use super::elf::Elf;

pub const CPUID: &[u8] = &[0x0f, 0xa2];
pub const XGETBV: &[u8] = &[0x0f, 0x01, 0xd0];

/// Where no function is known, a `cpuid` must lie in a run of this many ordinary instructions. In
/// random data, about one instruction in five is not.
const ORDINARY_RUN: usize = 40;

/// How far back decoding starts. Data just before a function defeats the longer distances.
const LOOKBACKS: [u64; 3] = [192, 64, 32];

/// How many instructions before a `cpuid` its leaf may be chosen.
const LEAF_DISTANCE: usize = 8;

/// Finds `encoding`, which is [`CPUID`] or [`XGETBV`], where it starts in `part` of a segment.
pub fn find(elf: &Elf, segment: Code, part: Span, encoding: &[u8]) -> Vec<Addr> {
    let part = segment.between(part.start, part.end() + (encoding.len() as u64 - 1));
    let candidates = memmem::find_iter(part.bytes, encoding).map(|at| part.start + at as u64);
    candidates.filter(|&address| is_real(elf, segment, address, encoding)).collect()
}

fn is_real(elf: &Elf, segment: Code, address: Addr, encoding: &[u8]) -> bool {
    let verdict = |function| starts_instruction(segment, function, address);
    let selector = if encoding == XGETBV { Register::RCX } else { Register::RAX };
    (elf.indexed_function(address).and_then(verdict))
        .or_else(|| elf.listed_function(address).and_then(verdict))
        .unwrap_or_else(|| looks_like_code(segment, address, selector))
}

/// Decodes from the start of the function. There is no answer if data gets in the way.
fn starts_instruction(segment: Code, function: Span, address: Addr) -> Option<bool> {
    let mut instructions = Reader::new(segment).sweep(function.start);
    Some(instructions.find(|instruction| instruction.next_ip() > address.0)?.ip() == address.0)
}

/// The judgement for code that nothing describes, such as a stripped Go program's. Changing data
/// would corrupt the program, so any doubt means no. `selector` holds the instruction's leaf.
pub fn looks_like_code(segment: Code, address: Addr, selector: Register) -> bool {
    let is_ordinary = |instruction: &Instruction| !is_implausible(instruction);
    let after = Reader::new(segment).sweep(address).take(ORDINARY_RUN);
    let after = after.take_while(is_ordinary).count();
    LOOKBACKS.into_iter().any(|distance| {
        let before = leading_to(segment.around(address, distance, 0), address);
        let before = before.into_iter().rev().take_while(is_ordinary);
        before.clone().count() + after >= ORDINARY_RUN
            && before.take(LEAF_DISTANCE).any(|instruction| chooses_leaf(&instruction, selector))
    })
}

fn chooses_leaf(instruction: &Instruction, selector: Register) -> bool {
    [selector, selector.full_register32()].contains(&instruction.op0_register())
        && match instruction.mnemonic() {
            Mnemonic::Mov | Mnemonic::Lea => true,
            Mnemonic::Xor => instruction.op1_register() == instruction.op0_register(),
            _ => false,
        }
}
