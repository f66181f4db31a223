//! Finds the instructions before which a thread switch can matter.

use iced_x86::{FlowControl, Instruction, Mnemonic, OpKind, Register};
use object::elf::{SHT_DYNSYM, SHT_SYMTAB};
use trace_format::{Addr, Span};

use super::Code;
use super::decode::Reader;
use super::elf::{Elf, extent};

/// `mov rax, 15` and `syscall`.
const SIGRETURN: [u8; 9] = [0x48, 0xc7, 0xc0, 0x0f, 0, 0, 0, 0x0f, 0x05];

/// The instructions of `code` that may touch memory which other threads see, or call code that
/// does. `code` is what has become of `file` from `offset` on; only its known functions are read.
pub fn shared_accesses(file: &[u8], offset: u64, code: Code) -> Vec<Addr> {
    let Some(elf) = Elf::parse(file) else { return Vec::new() };
    let symbols = elf.symbols(SHT_SYMTAB).chain(elf.symbols(SHT_DYNSYM)).map(|(_, extent)| extent);
    let mut functions: Vec<Span> = elf.frames().iter().map(extent).chain(symbols).collect();
    functions.sort_by_key(|function| function.start);

    let mut accesses = Vec::new();
    for (segment_offset, segment) in elf.executable_segments() {
        let mut covered = segment.start;
        for function in &functions {
            if function.start < covered || function.end() > segment.end() {
                continue;
            }
            covered = function.end();
            let start = code.start
                + (segment_offset + (function.start - segment.start)).wrapping_sub(offset);
            if (code.start..code.end()).contains(&start) {
                let body = code.between(start, start + function.length);
                // The unwind entry of a signal's trampoline begins a byte early, in the padding.
                if body.bytes.get(1..).is_some_and(|rest| rest.starts_with(&SIGRETURN)) {
                    continue;
                }
                let instructions = Reader::new(body).sweep(start);
                accesses.extend(
                    instructions.filter(may_share).map(|instruction| Addr(instruction.ip())),
                );
            }
        }
    }
    accesses
}

fn may_share(instruction: &Instruction) -> bool {
    let calls = matches!(instruction.flow_control(), FlowControl::Call | FlowControl::IndirectCall);
    let has_operand = instruction.op_kinds().any(|kind| kind == OpKind::Memory)
        && !matches!(instruction.mnemonic(), Mnemonic::Lea | Mnemonic::Nop);
    let is_own = match instruction.memory_base() {
        Register::RSP => true,
        Register::RBP => (instruction.memory_displacement64() as i64) < 0,
        _ => instruction.memory_segment() == Register::FS,
    };
    (calls && instruction.mnemonic() != Mnemonic::Syscall) || (has_operand && !is_own)
}
