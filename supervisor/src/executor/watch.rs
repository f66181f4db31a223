//! Watchpoints with no debug registers: translated code checks each access before it makes it.
//!
//! A check looks up the address's low 16 bits in a filter, and then, if need be, asks a routine
//! that has the ranges. It errs towards stopping: `suspect.rs` has the last word.

use iced_x86::{
    Code, CodeSize, Instruction, InstructionInfoFactory, MemoryOperand, Mnemonic, OpAccess, OpKind,
    Register, UsedMemory,
};
use trace_format::{Addr, Span};
use zerocopy::IntoBytes;

use super::assembler::*;
use super::layout::{
    ACCESS_ADDRESS, ACCESS_KIND, ACCESS_LENGTH, FS_BASE, GS_BASE, WATCH_FILTER, WATCH_RANGES,
    WATCH_ROUTINE,
};
use crate::tracee::Gpr::{Rax, Rcx, Rdx};

/// The filter serves accesses of up to this many bytes.
const LONGEST_ACCESS: u64 = 64;

/// Each row of [`WATCH_RANGES`] is a start, a length and an [`Access`]. A row of zeros is the last.
type Row = [u64; 3];
const MAX_ROWS: usize = WATCH_RANGES.length as usize / size_of::<Row>() - 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Watchpoint {
    pub range: Span,
    pub access: Access,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Write = 1,
    Read = 2,
    ReadOrWrite = 3,
}

impl Access {
    pub(super) fn of(memory: &UsedMemory) -> Option<Self> {
        match memory.access() {
            OpAccess::Read | OpAccess::CondRead => Some(Self::Read),
            OpAccess::Write | OpAccess::CondWrite => Some(Self::Write),
            OpAccess::ReadWrite | OpAccess::ReadCondWrite => Some(Self::ReadOrWrite),
            _ => None,
        }
    }

    pub(super) fn meets(self, other: Self) -> bool {
        self as u8 & other as u8 != 0
    }

    /// What has to be checked for all of these.
    pub(super) fn among(watchpoints: &[Watchpoint]) -> Option<Self> {
        let all = watchpoints.iter().map(|watchpoint| watchpoint.access);
        all.reduce(|one, other| if one == other { one } else { Self::ReadOrWrite })
    }
}

/// What the cache must hold, and where, for the checks to find these.
pub(super) fn tables(watchpoints: &[Watchpoint]) -> [(Addr, Vec<u8>); 3] {
    let mut filter = vec![0; WATCH_FILTER.length as usize];
    for Watchpoint { range, .. } in watchpoints {
        let first = usize::from(range.start.0.wrapping_sub(LONGEST_ACCESS) as u16);
        let count = range.length.saturating_add(LONGEST_ACCESS).min(WATCH_FILTER.length) as usize;
        let wrapped = (first + count).saturating_sub(filter.len());
        filter[first..first + count - wrapped].fill(1);
        filter[..wrapped].fill(1);
    }
    let row = |it: &Watchpoint| [it.range.start.0, it.range.length, it.access as u64];
    let mut rows: Vec<Row> = watchpoints.iter().take(MAX_ROWS).map(row).collect();
    if watchpoints.len() > MAX_ROWS {
        rows.push([0, u64::MAX, Access::ReadOrWrite as u64]);
    }
    rows.push([0; 3]);
    let rows = rows.as_bytes().to_vec();
    [(WATCH_FILTER.start, filter), (WATCH_RANGES.start, rows), (WATCH_ROUTINE, routine())]
}

/// Answers whether the access that the variables describe overlaps a row. It counts modulo 2⁶⁴.
fn routine() -> Vec<u8> {
    let mut code = Assembler::new(WATCH_ROUTINE);
    code.begin_question();
    code.relative(&[0x48, 0x8d, 0x15], WATCH_RANGES.start - size_of::<Row>() as u64); // lea rdx
    let again = code.here();
    code.add(Rdx, size_of::<Row>() as i32);
    code.raw(&[0x48, 0x8b, 0x42, 16]); // mov rax, [rdx + 16]
    code.raw(&[0x48, 0x85, 0xc0]); // test rax, rax
    let none = code.forward(JE);
    code.relative(&[0x48, 0x85, 0x05], ACCESS_KIND); // test [...], rax
    code.relative(JE, again);
    code.load(Rax, ACCESS_ADDRESS);
    code.raw(&[0x48, 0x2b, 0x02]); // sub rax, [rdx]
    code.raw(&[0x48, 0x3b, 0x42, 8]); // cmp rax, [rdx + 8]
    let starts_inside = code.forward(JB);
    code.raw(&[0x48, 0xf7, 0xd8]); // neg rax
    code.relative(&[0x48, 0x3b, 0x05], ACCESS_LENGTH); // cmp rax, [...]
    code.relative(JAE, again);
    code.bind(starts_inside);
    code.answer(true);
    code.bind(none);
    code.answer(false);
    code.finish()
}

/// Emits the checks of an instruction's accesses of the `watched` kind. `trap` must emit one `int3`,
/// at which [`QUESTION_REGISTERS`] are borrowed.
pub(super) fn emit_checks(
    code: &mut Assembler,
    info: &mut InstructionInfoFactory,
    instruction: &Instruction,
    watched: Access,
    mut trap: impl FnMut(&mut Assembler),
) {
    // An instruction that changes a segment base has to stop, so that the checks' copy of it is
    // renewed. `enter` stops because it makes up to 62 accesses.
    if matches!(instruction.mnemonic(), Mnemonic::Wrfsbase | Mnemonic::Wrgsbase | Mnemonic::Enter) {
        code.save(QUESTION_REGISTERS);
        return trap(code);
    }
    for memory in info.info(instruction).used_memory() {
        let Some(access) = Access::of(memory).filter(|access| access.meets(watched)) else {
            continue;
        };
        code.save(QUESTION_REGISTERS);
        let Some(size) = plain_size(instruction, memory) else { return trap(code) };
        load_address(code, memory);
        let passed = if is_repeated(instruction) {
            describe_repetitions(code, size);
            None
        } else {
            code.store(ACCESS_ADDRESS, Rax);
            code.raw(&[0x0f, 0xb7, 0xc8]); // movzx ecx, ax
            code.relative(LEA_RAX, WATCH_FILTER.start);
            code.raw(&[0x0f, 0xb6, 0x0c, 0x08]); // movzx ecx, byte [rax + rcx]
            let passed = code.forward_short(JRCXZ);
            code.set(Rcx, size);
            Some(passed)
        };
        code.store(ACCESS_LENGTH, Rcx);
        code.set(Rcx, access as u64);
        code.store(ACCESS_KIND, Rcx);
        let missed = code.ask(WATCH_ROUTINE);
        trap(code);
        passed.into_iter().chain([missed]).for_each(|branch| code.bind(branch));
        code.restore(QUESTION_REGISTERS);
    }
}

pub(super) fn is_repeated(instruction: &Instruction) -> bool {
    instruction.is_string_instruction()
        && (instruction.has_rep_prefix() || instruction.has_repne_prefix())
}

/// Whether it is a `bt` or its like, whose bit may lie any distance from its memory operand.
pub(super) fn has_far_bit(instruction: &Instruction) -> bool {
    use Mnemonic::{Bt, Btc, Btr, Bts};
    matches!(instruction.mnemonic(), Bt | Btc | Btr | Bts)
        && instruction.op1_kind() == OpKind::Register
}

/// The size of an access, or of each repetition, if `lea` can tell where it is.
fn plain_size(instruction: &Instruction, memory: &UsedMemory) -> Option<u64> {
    let size = match is_repeated(instruction) {
        true => instruction.memory_size().size(),
        false => memory.memory_size().size(),
    };
    let is_plain = memory.address_size() == CodeSize::Code64
        && (memory.index() == Register::None || memory.index().is_gpr64())
        && !has_far_bit(instruction);
    Some(size as u64).filter(|size| is_plain && (1..=LONGEST_ACCESS).contains(size))
}

/// Computes the address of an access into `rax`. It may change `rcx`.
fn load_address(code: &mut Assembler, memory: &UsedMemory) {
    let (base, index, offset) = (memory.base(), memory.index(), memory.displacement());
    if (base, index) == (Register::None, Register::None) {
        code.set(Rax, offset);
    } else {
        let (scale, offset) = (memory.scale(), offset as i64);
        let operand =
            MemoryOperand::with_base_index_scale_displ_size(base, index, scale, offset, 8);
        code.encode(Instruction::with2(Code::Lea_r64_m, Register::RAX, operand));
    }
    match memory.segment() {
        Register::FS => code.load(Rcx, FS_BASE),
        Register::GS => code.load(Rcx, GS_BASE),
        _ => return,
    }
    code.raw(ADD_RCX_TO_RAX);
}

/// Given a string's address in `rax`, stores a start and leaves a length in `rcx` that cover its
/// repetitions in either direction. A count of 2³² or more covers half of all addresses.
fn describe_repetitions(code: &mut Assembler, size: u64) {
    code.restore(&[Rcx]);
    code.raw(BSWAP_RCX);
    code.raw(&[0x89, 0xc9]); // mov ecx, ecx
    let is_small = code.forward_short(JRCXZ);
    code.set(Rcx, 1 << 62);
    let is_huge = code.forward_short(JMP_SHORT);
    code.bind(is_small);
    code.restore(&[Rcx]);
    let scale = (size.ilog2() as u8) << 6;
    code.raw(&[0x48, 0x8d, 0x0c, scale | 0x0d, 0, 0, 0, 0]); // lea rcx, [size * rcx]
    code.bind(is_huge);
    const NOT_RCX: &[u8] = &[0x48, 0xf7, 0xd1];
    code.raw(NOT_RCX);
    code.raw(ADD_RCX_TO_RAX);
    code.store(ACCESS_ADDRESS, Rax);
    code.raw(NOT_RCX);
    code.raw(&[0x48, 0x8d, 0x4c, 0x09, 1]); // lea rcx, [rcx + rcx + 1]
}
