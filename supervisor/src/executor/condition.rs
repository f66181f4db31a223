//! Breakpoint conditions, compiled to routines that run inside the process.

use iced_x86::{Code, Instruction, Register};
use trace_format::Addr;

use super::assembler::{Assembler, Forward, JAE, JMP, JNE};
use super::layout::{self, CONDITIONS, STACK_DEPTH, stack_slot};
use crate::tracee::Gpr::{self, Rax, Rcx, Rdx};

const TEST_RAX: &[u8] = &[0x48, 0x85, 0xc0];
const RAX_TO_RCX: &[u8] = &[0x48, 0x89, 0xc1];

/// A program for a machine with a stack of 64-bit words. A breakpoint with conditions is hit only
/// where one of them holds. A condition that faults or divides by zero is taken to hold.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Condition {
    address: Addr,
    /// Each operation goes with the depth of the stack before it, unless it cannot be reached.
    operations: Vec<(Operation, Option<u8>)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Constant(u64),
    Register(Gpr),
    /// Pushes a copy of the word that is this far below the top.
    Pick(u8),
    Pop,
    /// Moves the top word down past this many others.
    Bury(u8),
    Unary(Unary),
    /// The top word is its right operand.
    Binary(Binary),
    /// Jumps forward to the operation with this index.
    Jump(usize),
    /// The same, if the word that it pops is not zero.
    JumpIf(usize),
    /// The condition holds if the top word is not zero.
    End,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unary {
    Load8,
    Load16,
    Load32,
    Load64,
    /// Extends the sign of this many low bits.
    SignExtend(u8),
    ZeroExtend(u8),
    IsZero,
    Not,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binary {
    Add,
    Subtract,
    Multiply,
    Divide(Sign),
    Remainder(Sign),
    ShiftLeft,
    ShiftRight(Sign),
    And,
    Or,
    Xor,
    Equal,
    Less(Sign),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sign {
    Signed,
    Unsigned,
}

impl Operation {
    /// How many words it needs on the stack, and how many it leaves in their place.
    fn stack_effect(self) -> (u16, u16) {
        match self {
            Self::Constant(_) | Self::Register(_) => (0, 1),
            Self::Pick(below) => (u16::from(below) + 1, u16::from(below) + 2),
            Self::Bury(others) => (u16::from(others) + 1, u16::from(others) + 1),
            Self::Pop | Self::JumpIf(_) | Self::End => (1, 0),
            Self::Unary(_) => (1, 1),
            Self::Binary(_) => (2, 1),
            Self::Jump(_) => (0, 0),
        }
    }
}

impl Condition {
    /// Fails unless every way through ends, and the stack's depth at each step is known and small.
    pub fn new(address: Addr, operations: &[Operation]) -> Option<Self> {
        let mut depths = vec![None; operations.len()];
        *depths.first_mut()? = Some(0);
        for (index, operation) in operations.iter().enumerate() {
            let Some(before) = depths[index] else { continue };
            let (needed, left) = operation.stack_effect();
            let after = u8::try_from(u16::from(before).checked_sub(needed)? + left).ok();
            let after = after.filter(|depth| *depth < STACK_DEPTH)?;
            let successors = match *operation {
                Operation::End => [None, None],
                Operation::Jump(target) => [Some(target), None],
                Operation::JumpIf(target) => [Some(target), Some(index + 1)],
                Operation::Unary(Unary::SignExtend(0) | Unary::ZeroExtend(0)) => return None,
                _ => [Some(index + 1), None],
            };
            for next in successors.into_iter().flatten() {
                (next > index && *depths.get_mut(next)?.get_or_insert(after) == after)
                    .then_some(())?;
            }
        }
        Some(Self { address, operations: operations.iter().copied().zip(depths).collect() })
    }

    /// The address of its breakpoint.
    pub fn address(&self) -> Addr {
        self.address
    }

    /// The code falls through if the condition does not hold. The top of the stack is in `rax`.
    fn emit(&self, code: &mut Assembler) {
        let end = self.operations.len();
        let mut jumps: Vec<(usize, Forward)> = Vec::new();
        for (index, &(operation, depth)) in self.operations.iter().enumerate() {
            jumps.extract_if(.., |it| it.0 == index).for_each(|(_, jump)| code.bind(jump));
            let Some(depth) = depth else { continue };
            let below = |distance: u8| stack_slot(depth - distance);
            if let Operation::Constant(_) | Operation::Register(_) | Operation::Pick(_) = operation
            {
                code.store(below(0), Rax);
            }
            match operation {
                Operation::Constant(value) => code.set(Rax, value),
                Operation::Register(it @ (Rax | Rcx | Rdx)) => code.load(Rax, layout::saved(it)),
                Operation::Register(register) => {
                    let register = register.operand();
                    code.encode(Instruction::with2(Code::Mov_r64_rm64, Register::RAX, register));
                }
                Operation::Pick(distance) => code.load(Rax, below(distance)),
                Operation::Pop => code.load(Rax, below(1)),
                Operation::Bury(others) => {
                    for distance in (1..=others).rev() {
                        code.raw(RAX_TO_RCX);
                        code.load(Rax, below(distance));
                        code.store(below(distance), Rcx);
                    }
                }
                Operation::Unary(unary) => unary.emit(code),
                Operation::Binary(binary) => {
                    code.raw(RAX_TO_RCX);
                    code.load(Rax, below(1));
                    binary.emit(code);
                }
                Operation::Jump(target) => jumps.push((target, code.forward(JMP))),
                Operation::JumpIf(target) => {
                    code.raw(TEST_RAX);
                    code.load(Rax, below(1));
                    jumps.push((target, code.forward(JNE)));
                }
                Operation::End => {
                    code.raw(TEST_RAX);
                    code.relative(JNE, HOLDS);
                    jumps.push((end, code.forward(JMP)));
                }
            }
        }
        jumps.into_iter().for_each(|(_, jump)| code.bind(jump));
    }
}

impl Unary {
    fn emit(self, code: &mut Assembler) {
        let mut extend = |bits: u8, shift_right: u8| {
            let spare = 64u8.saturating_sub(bits);
            code.raw(&[0x48, 0xc1, 0xe0, spare, 0x48, 0xc1, shift_right, spare]);
        };
        match self {
            Self::SignExtend(bits) => extend(bits, 0xf8), // shl rax; sar rax
            Self::ZeroExtend(bits) => extend(bits, 0xe8), // shl rax; shr rax
            Self::Load8 => code.raw(&[0x0f, 0xb6, 0x00]), // movzx eax, byte [rax]
            Self::Load16 => code.raw(&[0x0f, 0xb7, 0x00]), // movzx eax, word [rax]
            Self::Load32 => code.raw(&[0x8b, 0x00]),      // mov eax, [rax]
            Self::Load64 => code.load_through(Rax, Rax),
            Self::Not => code.raw(&[0x48, 0xf7, 0xd0]),
            Self::IsZero => {
                code.raw(TEST_RAX);
                code.raw(&[0x0f, 0x94, 0xc0, 0x0f, 0xb6, 0xc0]); // sete al; movzx eax, al
            }
        }
    }
}

impl Binary {
    /// Combines `rax` and `rcx` into `rax`.
    fn emit(self, code: &mut Assembler) {
        if let Self::ShiftLeft | Self::ShiftRight(_) = self {
            // A shift by 64 or more makes the condition hold, so that the client decides.
            code.raw(&[0x48, 0x83, 0xf9, 64]); // cmp rcx, 64
            code.relative(JAE, HOLDS);
        }
        // cmp rax, rcx; setcc al; movzx eax, al
        let compare = |setcc: u8| [0x48, 0x39, 0xc8, 0x0f, setcc, 0xc0, 0x0f, 0xb6, 0xc0];
        let divide = |sign| match sign {
            Sign::Signed => [0x48, 0x99, 0x48, 0xf7, 0xf9], // cqo; idiv rcx
            Sign::Unsigned => [0x31, 0xd2, 0x48, 0xf7, 0xf1], // xor edx, edx; div rcx
        };
        match self {
            Self::Add => code.raw(&[0x48, 0x01, 0xc8]),
            Self::Subtract => code.raw(&[0x48, 0x29, 0xc8]),
            Self::Multiply => code.raw(&[0x48, 0x0f, 0xaf, 0xc1]),
            Self::Divide(sign) => code.raw(&divide(sign)),
            Self::Remainder(sign) => {
                code.raw(&divide(sign));
                code.raw(&[0x48, 0x89, 0xd0]); // mov rax, rdx
            }
            Self::ShiftLeft => code.raw(&[0x48, 0xd3, 0xe0]),
            Self::ShiftRight(Sign::Signed) => code.raw(&[0x48, 0xd3, 0xf8]),
            Self::ShiftRight(Sign::Unsigned) => code.raw(&[0x48, 0xd3, 0xe8]),
            Self::And => code.raw(&[0x48, 0x21, 0xc8]),
            Self::Or => code.raw(&[0x48, 0x09, 0xc8]),
            Self::Xor => code.raw(&[0x48, 0x31, 0xc8]),
            Self::Equal => code.raw(&compare(0x94)),
            Self::Less(Sign::Signed) => code.raw(&compare(0x9c)),
            Self::Less(Sign::Unsigned) => code.raw(&compare(0x92)),
        }
    }
}

/// Where any routine goes once a condition holds, and where one that faults is resumed.
pub(super) const HOLDS: Addr = CONDITIONS.start;

/// The code for [`CONDITIONS`], and the routine of each breakpoint that has one. A breakpoint that
/// finds no room is always hit.
pub(super) fn compile(conditions: &[Condition]) -> (Vec<u8>, Vec<(Addr, Addr)>) {
    let mut code = Assembler::new(HOLDS);
    code.answer(true);
    let mut sorted: Vec<_> = conditions.iter().collect();
    sorted.sort_by_key(|condition| condition.address);
    let mut routines = Vec::new();
    for alternatives in sorted.chunk_by(|a, b| a.address == b.address) {
        let mut routine = Assembler::new(code.here());
        routine.begin_question();
        alternatives.iter().for_each(|condition| condition.emit(&mut routine));
        routine.answer(false);
        if routine.here() <= CONDITIONS.end() {
            routines.push((alternatives[0].address, code.here()));
            code.raw(&routine.finish());
        }
    }
    (code.finish(), routines)
}
