//! The rarer instructions whose results are inputs: `rdrand`, `rdseed`, `rdpid`, `lsl` and `xbegin`,
//! and any form of `cpuid` or `rdtsc` with a prefix.
//!
//! The trap goes over the first byte after the prefixes. The next byte tells what that was, so a
//! trapped instruction can still be decoded, wherever its code is moved.

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};
use memchr::memmem;
use trace_format::{Addr, HLT, Span};

use super::Code;
use super::cpuid::{CPUID, is_among_code, looks_like_code};
use super::decode::{LONGEST_INSTRUCTION, Reader};
use super::elf::Elf;
use crate::cpu;

/// `rdrand`, `rdseed` and `rdpid` share this one.
const RANDOM: &[u8] = &[0x0f, 0xc7];
const LSL: &[u8] = &[0x0f, 0x03];
const XBEGIN: &[u8] = &[0xc7, 0xf8];
const OPCODES: [&[u8]; 4] = [RANDOM, LSL, XBEGIN, CPUID];

/// Finds the opcodes that start in `part` of a segment. Each comes with its trap.
pub fn find(elf: &Elf, segment: Code, part: Span) -> Vec<(Addr, Vec<u8>)> {
    let (part, mut found) = (segment.between(part.start, part.end() + 1), Vec::new());
    for opcode in OPCODES.into_iter().filter(|it| *it != XBEGIN || cpu::has_xbegin()) {
        let candidates = memmem::find_iter(part.bytes, opcode).map(|at| part.start + at as u64);
        let real = candidates.filter(|address| is_real(elf, segment, *address));
        found.extend(real.map(|address| (address, vec![HLT, opcode[1]])));
    }
    found
}

/// Whether a trap of [`find`]'s is for an instruction that the answers of `cpuid` deny.
pub fn is_hidden_by_cpuid(trap: &[u8]) -> bool {
    trap.ends_with(&RANDOM[1..])
}

fn is_real(elf: &Elf, segment: Code, opcode: Addr) -> bool {
    let before = segment.around(opcode, LONGEST_INSTRUCTION, 0).bytes;
    let prefixes = before.iter().rev().take_while(|it| is_prefix(it)).count() as u64;
    // A `cpuid` with no prefix is found elsewhere, and has a shorter trap.
    let is_wanted =
        |it: &Instruction| is_input(it) && (it.ip() < opcode.0 || it.mnemonic() != Mnemonic::Cpuid);
    let mut reader = Reader::new(segment);
    let forms: Vec<_> =
        (0..=prefixes).filter_map(|count| reader.at(opcode - count)).filter(is_wanted).collect();
    if forms.is_empty() {
        return false;
    }
    let function = elf.function(opcode);
    match function.and_then(|it| reader.sweep(it.start).find(|it| it.next_ip() > opcode.0)) {
        Some(decoded) => forms.iter().any(|form| form.ip() == decoded.ip()),
        None => forms.iter().any(|form| match form.mnemonic() {
            // Two bytes are common enough in data to need more evidence.
            Mnemonic::Cpuid => looks_like_code(segment, Addr(form.ip()), Register::RAX),
            Mnemonic::Lsl => {
                looks_like_code(segment, Addr(form.ip()), form.op1_register().full_register())
            }
            _ => is_among_code(segment, Addr(form.ip())),
        }),
    }
}

/// The instruction that `code` starts with, trapped or not, if its result is an input.
pub fn input_at(code: &[u8]) -> Option<Instruction> {
    let mut code = code[..code.len().min(LONGEST_INSTRUCTION as usize)].to_vec();
    let start = count_prefixes(&code);
    if let [first @ HLT, second, ..] = &mut code[start..] {
        *first = untrapped(*second)?;
    }
    Some(Decoder::new(64, &code, DecoderOptions::NONE).decode()).filter(is_input)
}

/// The byte that a trap has replaced, given the one after it.
pub fn untrapped(second: u8) -> Option<u8> {
    OPCODES.iter().find(|opcode| opcode[1] == second).map(|opcode| opcode[0])
}

pub fn count_prefixes(code: &[u8]) -> usize {
    code.iter().take_while(|it| is_prefix(it)).count()
}

fn is_input(instruction: &Instruction) -> bool {
    match instruction.mnemonic() {
        Mnemonic::Cpuid | Mnemonic::Rdtsc | Mnemonic::Rdtscp => true,
        // On a CPU that lacks one, the program is to get its `SIGILL`.
        Mnemonic::Rdrand => is_x86_feature_detected!("rdrand"),
        Mnemonic::Rdseed => is_x86_feature_detected!("rdseed"),
        Mnemonic::Rdpid => cpu::has_rdpid(),
        Mnemonic::Xbegin => cpu::has_xbegin(),
        Mnemonic::Lsl => instruction.op1_kind() == OpKind::Register,
        _ => false,
    }
}

fn is_prefix(byte: &u8) -> bool {
    matches!(byte, 0x26 | 0x2e | 0x36 | 0x3e | 0x40..=0x4f | 0x64..=0x67 | 0xf2 | 0xf3)
}
