//! Tells `cpuid` instructions from the same two bytes inside other instructions or in data.

use iced_x86::{Instruction, Mnemonic, Register};
use memchr::memmem;
use trace_format::{Addr, Span};

use super::Code;
use super::decode::{Reader, is_implausible, leading_to};
use super::elf::Elf;

const CPUID: [u8; 2] = [0x0f, 0xa2];

/// Where no function is known, a `cpuid` must lie in a run of this many ordinary instructions. In
/// random data, about one instruction in five is not.
const ORDINARY_RUN: usize = 40;

/// How far back decoding starts. Data just before a function defeats the longer distances.
const LOOKBACKS: [u64; 3] = [192, 64, 32];

/// How many instructions before a `cpuid` its leaf may be chosen.
const LEAF_DISTANCE: usize = 8;

pub fn find(elf: &Elf, segment: Code) -> Vec<Addr> {
    let candidates = memmem::find_iter(segment.bytes, &CPUID).map(|at| segment.start + at as u64);
    candidates.filter(|&address| is_real(elf, segment, address)).collect()
}

fn is_real(elf: &Elf, segment: Code, address: Addr) -> bool {
    let verdict = |function| starts_instruction(segment, function, address);
    (elf.indexed_function(address).and_then(verdict))
        .or_else(|| elf.listed_function(address).and_then(verdict))
        .unwrap_or_else(|| looks_like_code(segment, address))
}

/// Decodes from the start of the function. There is no answer if data gets in the way.
fn starts_instruction(segment: Code, function: Span, address: Addr) -> Option<bool> {
    let mut instructions = Reader::new(segment).sweep(function.start);
    Some(instructions.find(|instruction| instruction.next_ip() > address.0)?.ip() == address.0)
}

/// The judgement for code that nothing describes, such as a stripped Go program's. Changing data
/// would corrupt the program, so any doubt means no.
pub fn looks_like_code(segment: Code, address: Addr) -> bool {
    let is_ordinary = |instruction: &Instruction| !is_implausible(instruction);
    let after = Reader::new(segment).sweep(address).take(ORDINARY_RUN);
    let after = after.take_while(is_ordinary).count();
    LOOKBACKS.into_iter().any(|distance| {
        let before = leading_to(segment.around(address, distance, 0), address);
        let before = before.into_iter().rev().take_while(is_ordinary);
        before.clone().count() + after >= ORDINARY_RUN
            && before.take(LEAF_DISTANCE).any(|instruction| chooses_leaf(&instruction))
    })
}

fn chooses_leaf(instruction: &Instruction) -> bool {
    matches!(instruction.op0_register(), Register::EAX | Register::RAX)
        && match instruction.mnemonic() {
            Mnemonic::Mov | Mnemonic::Lea => true,
            Mnemonic::Xor => instruction.op1_register() == instruction.op0_register(),
            _ => false,
        }
}
