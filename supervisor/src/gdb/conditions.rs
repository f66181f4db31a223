//! Reads breakpoint conditions, which gdb sends as *agent expressions*: bytecode for a stack machine.

use trace_format::Addr;

use super::registers::RIP;
use crate::debugger::Sign::{Signed, Unsigned};
use crate::debugger::{Binary, Condition, Gpr, Operation, Unary};

/// The general registers, in the order of gdb's numbers for them.
const REGISTERS: [Gpr; 16] = {
    use Gpr::*;
    [Rax, Rbx, Rcx, Rdx, Rsi, Rdi, Rbp, Rsp, R8, R9, R10, R11, R12, R13, R14, R15]
};

/// The list is any number of `XLENGTH,BYTES`, with or without `;` between them. It fails unless all
/// of them can be compiled.
pub fn parse(breakpoint: Addr, list: &str) -> Option<Vec<Condition>> {
    let parse_one = |expression: &str| {
        let (_length, digits) = expression.trim_end_matches(';').split_once(',')?;
        decode(breakpoint, &hex::decode(digits).ok()?)
    };
    list.strip_prefix('X')?.split('X').map(parse_one).collect()
}

fn decode(breakpoint: Addr, bytecode: &[u8]) -> Option<Condition> {
    let (mut operations, mut offsets, mut rest) = (Vec::new(), Vec::new(), bytecode);
    while !rest.is_empty() {
        offsets.push(bytecode.len() - rest.len());
        operations.push(take_operation(breakpoint, &mut rest)?);
    }
    for operation in &mut operations {
        if let Operation::Jump(target) | Operation::JumpIf(target) = operation {
            *target = offsets.binary_search(target).ok()?;
        }
    }
    Condition::new(breakpoint, &operations)
}

/// A jump's target is left as an offset in bytes.
fn take_operation(breakpoint: Addr, rest: &mut &[u8]) -> Option<Operation> {
    let mut take = |length| {
        let bytes = rest.split_off(..length)?;
        Some(bytes.iter().fold(0, |value, byte| value << 8 | u64::from(*byte)))
    };
    let (unary, binary) = (Operation::Unary, Operation::Binary);
    Some(match take(1)? {
        0x02 => binary(Binary::Add),
        0x03 => binary(Binary::Subtract),
        0x04 => binary(Binary::Multiply),
        0x05 => binary(Binary::Divide(Signed)),
        0x06 => binary(Binary::Divide(Unsigned)),
        0x07 => binary(Binary::Remainder(Signed)),
        0x08 => binary(Binary::Remainder(Unsigned)),
        0x09 => binary(Binary::ShiftLeft),
        0x0a => binary(Binary::ShiftRight(Signed)),
        0x0b => binary(Binary::ShiftRight(Unsigned)),
        0x0e => unary(Unary::IsZero),
        0x0f => binary(Binary::And),
        0x10 => binary(Binary::Or),
        0x11 => binary(Binary::Xor),
        0x12 => unary(Unary::Not),
        0x13 => binary(Binary::Equal),
        0x14 => binary(Binary::Less(Signed)),
        0x15 => binary(Binary::Less(Unsigned)),
        0x16 => unary(Unary::SignExtend(take(1)? as u8)),
        0x17 => unary(Unary::Load8),
        0x18 => unary(Unary::Load16),
        0x19 => unary(Unary::Load32),
        0x1a => unary(Unary::Load64),
        0x20 => Operation::JumpIf(take(2)? as usize),
        0x21 => Operation::Jump(take(2)? as usize),
        opcode @ 0x22..=0x25 => Operation::Constant(take(1 << (opcode - 0x22))?),
        0x26 => match take(2)? as usize {
            RIP => Operation::Constant(breakpoint.0),
            register => Operation::Register(*REGISTERS.get(register)?),
        },
        0x27 => Operation::End,
        0x28 => Operation::Pick(0),
        0x29 => Operation::Pop,
        0x2a => unary(Unary::ZeroExtend(take(1)? as u8)),
        0x2b => Operation::Bury(1),
        0x32 => Operation::Pick(take(1)? as u8),
        0x33 => Operation::Bury(2),
        _ => return None,
    })
}
