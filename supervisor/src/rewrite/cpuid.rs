//! Tells `cpuid` and `xgetbv` from the same bytes inside other instructions or in data.

use iced_x86::{FlowControl, Instruction, Mnemonic, Register};
use memchr::memmem;
use trace_format::{Addr, Span};

use super::Code;
use super::branches::call_targets;
use super::decode::{LONGEST_INSTRUCTION, Reader, is_implausible, leading_to};
use super::elf::Elf;

pub const CPUID: &[u8] = &[0x0f, 0xa2];
pub const XGETBV: &[u8] = &[0x0f, 0x01, 0xd0];

/// Where no function is known, a `cpuid` must lie in a run of this many ordinary instructions. In
/// random data, about one instruction in five is not.
const ORDINARY_RUN: usize = 40;

/// One in a run of this many is left alone, but the CPU is asked to trap it.
const DOUBTFUL_RUN: usize = 24;

/// After this many ordinary instructions, decoding has as good as certainly fallen into step.
const LEADING_RUN: usize = 8;

/// How far back decoding starts. Data just before a function defeats the longer distances.
const LOOKBACKS: [u64; 3] = [192, 64, 32];

/// How many instructions before a `cpuid` its leaf may be chosen.
const LEAF_DISTANCE: usize = 8;

/// Finds `encoding`, which is [`CPUID`] or [`XGETBV`], where it starts in `part` of a segment. Also
/// says whether it has passed over one that may well be real.
pub fn find(elf: &Elf, segment: Code, part: Span, encoding: &[u8]) -> (Vec<Addr>, bool) {
    let part = segment.between(part.start, part.end() + (encoding.len() as u64 - 1));
    let selector = if encoding == XGETBV { Register::RCX } else { Register::RAX };
    let mut has_doubts = false;
    let is_real = |&address: &Addr| {
        let verdict = |function| starts_instruction(segment, function, address);
        (elf.indexed_function(address).and_then(verdict))
            .or_else(|| elf.listed_function(address).and_then(verdict))
            .unwrap_or_else(|| {
                let is_real =
                    looks_like_code(segment, address, selector) || is_called(segment, address);
                has_doubts |= !is_real && is_in_ordinary_run(segment, address, DOUBTFUL_RUN, None);
                is_real
            })
    };
    let candidates = memmem::find_iter(part.bytes, encoding).map(|at| part.start + at as u64);
    (candidates.filter(is_real).collect(), has_doubts)
}

/// Decodes from the start of the function. There is no answer if data gets in the way.
fn starts_instruction(segment: Code, function: Span, address: Addr) -> Option<bool> {
    let mut instructions = Reader::new(segment).sweep(function.start);
    Some(instructions.find(|instruction| instruction.next_ip() > address.0)?.ip() == address.0)
}

/// The judgement for code that nothing describes, such as a stripped Go program's. Changing data
/// would corrupt the program, so any doubt means no. `selector` holds the instruction's leaf.
pub fn looks_like_code(segment: Code, address: Addr, selector: Register) -> bool {
    is_in_ordinary_run(segment, address, ORDINARY_RUN, Some(selector))
}

/// The same judgement, for an encoding so long that data rarely has it.
pub fn is_among_code(segment: Code, address: Addr) -> bool {
    is_in_ordinary_run(segment, address, ORDINARY_RUN, None) && !is_inside_another(segment, address)
        || is_called(segment, address)
}

/// Whether it would be rash to take what is at `address` for data.
pub fn may_be_code(segment: Code, address: Addr) -> bool {
    let run = Reader::new(segment).sweep(address).take_while(|it| !is_implausible(it));
    run.take(DOUBTFUL_RUN).any(|it| it.flow_control() == FlowControl::Return)
        || is_in_ordinary_run(segment, address, DOUBTFUL_RUN, None)
}

/// Whether `address` is among the first instructions of something that is called, such as a helper
/// whose caller chooses the leaf.
fn is_called(segment: Code, address: Addr) -> bool {
    let leads_there = |start: &Addr| {
        let run = Reader::new(segment).sweep(*start).take(LEAF_DISTANCE);
        let is_plain = |it: &Instruction| it.flow_control() == FlowControl::Next;
        *start == address
            || run
                .take_while(|it| is_plain(it) && !is_implausible(it))
                .any(|it| it.next_ip() == address.0)
    };
    let first = segment.around(address, LOOKBACKS[2], 0).start;
    is_in_ordinary_run(segment, address, DOUBTFUL_RUN, None)
        && !is_inside_another(segment, address)
        && call_targets(segment, first..=address).iter().any(leads_there)
}

/// Whether ordinary code runs up to an instruction that has `address` in its middle. The end of a
/// displacement can read as an instruction of its own, and the code after it is then ordinary too.
fn is_inside_another(segment: Code, address: Addr) -> bool {
    // In code, one of any 15 consecutive addresses starts an instruction.
    let distances = LOOKBACKS.into_iter().flat_map(|it| it..it + LONGEST_INSTRUCTION);
    distances.map(|distance| segment.around(address, distance, 0).start).any(|start| {
        let before: Vec<_> =
            Reader::new(segment).sweep(start).take_while(|it| it.ip() < address.0).collect();
        before.last().is_some_and(|last| last.next_ip() > address.0)
            && before.iter().rev().take_while(|it| !is_implausible(it)).count() >= LEADING_RUN
    })
}

/// With a `selector`, the run must also set that register shortly before `address`.
fn is_in_ordinary_run(
    segment: Code,
    address: Addr,
    length: usize,
    selector: Option<Register>,
) -> bool {
    let is_ordinary = |instruction: &Instruction| !is_implausible(instruction);
    let after = Reader::new(segment).sweep(address).take(length);
    let after = after.take_while(is_ordinary).count();
    LOOKBACKS.into_iter().any(|distance| {
        let before = leading_to(segment.around(address, distance, 0), address);
        let before = before.into_iter().rev().take_while(is_ordinary);
        before.clone().count() + after >= length
            && selector.is_none_or(|selector| {
                before.take(LEAF_DISTANCE).any(|it| chooses_leaf(&it, selector))
            })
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
