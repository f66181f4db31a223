//! The part of classic BPF that seccomp accepts.

use linux_raw_sys::ptrace::*;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// How many 32-bit words the kernel's description of a call has.
pub const WORDS: usize = size_of::<seccomp_data>() / 4;

/// The kernel's `sock_filter`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Encoded {
    code: u16,
    if_true: u8,
    if_false: u8,
    constant: u32,
}

#[derive(Clone, Copy)]
enum Place {
    Accumulator,
    Index,
    Memory(usize),
}

#[derive(Clone, Copy)]
enum Operand {
    Constant(u32),
    Word(usize),
    In(Place),
}

#[derive(Clone, Copy)]
enum Instruction {
    Move(Place, Operand),
    /// Gives `None` for a division by zero.
    Compute(fn(u32, u32) -> Option<u32>, Operand),
    /// Skips the first number of instructions if the test holds, else the second.
    Branch(fn(u32, u32) -> bool, Operand, [usize; 2]),
    Return(Operand),
}

impl From<&sock_filter> for Encoded {
    fn from(it: &sock_filter) -> Self {
        Self { code: it.code, if_true: it.jt, if_false: it.jf, constant: it.k }
    }
}

impl Encoded {
    fn decode(self) -> Option<Instruction> {
        use {Instruction::*, Operand::*, Place::*};

        let (code, constant) = (u32::from(u8::try_from(self.code).ok()?), self.constant);
        let (class, variant, operation) = (code & 7, code & !7, code & 0xf0);
        let operand = if code & BPF_X == 0 { Constant(constant) } else { In(Index) };
        let memory = (constant < BPF_MEMWORDS).then_some(Memory(constant as usize));
        let register = if matches!(class, BPF_LD | BPF_ST) { Accumulator } else { Index };
        Some(match (class, variant) {
            (BPF_LD, BPF_ABS) if constant.is_multiple_of(4) && constant / 4 < WORDS as u32 => {
                Move(register, Word(constant as usize / 4))
            }
            (BPF_LD | BPF_LDX, BPF_IMM) => Move(register, Constant(constant)),
            (BPF_LD | BPF_LDX, BPF_LEN) => Move(register, Constant(4 * WORDS as u32)),
            (BPF_LD | BPF_LDX, BPF_MEM) => Move(register, In(memory?)),
            (BPF_ST | BPF_STX, 0) => Move(memory?, In(register)),
            (BPF_MISC, BPF_TAX) => Move(Index, In(Accumulator)),
            (BPF_MISC, BPF_TXA) => Move(Accumulator, In(Index)),
            (BPF_RET, BPF_K) => Return(operand),
            (BPF_RET, BPF_A) => Return(In(Accumulator)),
            (BPF_ALU, BPF_NEG) => Compute(|a, _| Some(a.wrapping_neg()), operand),
            (BPF_ALU, BPF_DIV) if constant == 0 => return None,
            (BPF_ALU, BPF_LSH | BPF_RSH) if constant >= 32 => return None,
            (BPF_ALU, _) => Compute(arithmetic(operation)?, operand),
            (BPF_JMP, BPF_JA) => Branch(|_, _| true, operand, [constant as usize; 2]),
            (BPF_JMP, _) => {
                Branch(test(operation)?, operand, [self.if_true, self.if_false].map(usize::from))
            }
            _ => return None,
        })
    }
}

fn arithmetic(operation: u32) -> Option<fn(u32, u32) -> Option<u32>> {
    Some(match operation {
        BPF_ADD => |a, b| Some(a.wrapping_add(b)),
        BPF_SUB => |a, b| Some(a.wrapping_sub(b)),
        BPF_MUL => |a, b| Some(a.wrapping_mul(b)),
        BPF_DIV => u32::checked_div,
        BPF_AND => |a, b| Some(a & b),
        BPF_OR => |a, b| Some(a | b),
        BPF_XOR => |a, b| Some(a ^ b),
        BPF_LSH => |a, b| Some(a.wrapping_shl(b)),
        BPF_RSH => |a, b| Some(a.wrapping_shr(b)),
        _ => return None,
    })
}

fn test(operation: u32) -> Option<fn(u32, u32) -> bool> {
    Some(match operation {
        BPF_JEQ => |a, b| a == b,
        BPF_JGT => |a, b| a > b,
        BPF_JGE => |a, b| a >= b,
        BPF_JSET => |a, b| a & b != 0,
        _ => return None,
    })
}

pub struct Program(Vec<Instruction>);

impl Program {
    /// `None` for a program that the kernel would reject.
    pub fn new(encoded: &[Encoded]) -> Option<Self> {
        let code: Vec<_> = encoded.iter().map(|one| one.decode()).collect::<Option<_>>()?;
        // For each instruction, the words of memory that every jump to it has stored.
        let mut stored_by_jumps = vec![u16::MAX; code.len()];
        let mut stored = 0;
        for (position, instruction) in code.iter().enumerate() {
            stored &= stored_by_jumps[position];
            match *instruction {
                Instruction::Move(Place::Memory(word), _) => stored |= 1 << word,
                Instruction::Move(_, Operand::In(Place::Memory(word)))
                    if stored & 1 << word == 0 =>
                {
                    return None;
                }
                Instruction::Branch(_, _, skips) => {
                    for skip in skips {
                        *stored_by_jumps.get_mut(position + 1 + skip)? &= stored;
                    }
                    stored = u16::MAX;
                }
                _ => {}
            }
        }
        matches!(code.last(), Some(Instruction::Return(_))).then_some(Self(code))
    }

    /// Its verdict on a call whose description starts with `words`, unless it needs more of them.
    /// It sets a bit in `read` for each that it looks at.
    pub fn run(&self, words: &[u32], read: &mut u32) -> Option<u32> {
        let mut places = [0; 2 + BPF_MEMWORDS as usize];
        let at = |place| match place {
            Place::Accumulator => 0,
            Place::Index => 1,
            Place::Memory(word) => 2 + word,
        };
        let mut position = 0;
        loop {
            let accumulator = places[at(Place::Accumulator)];
            let mut value = |operand| match operand {
                Operand::Constant(constant) => Some(constant),
                Operand::Word(word) => {
                    *read |= 1 << word;
                    words.get(word).copied()
                }
                Operand::In(place) => Some(places[at(place)]),
            };
            match self.0[position] {
                Instruction::Move(to, from) => places[at(to)] = value(from)?,
                Instruction::Compute(compute, operand) => {
                    let Some(result) = compute(accumulator, value(operand)?) else {
                        return Some(0);
                    };
                    places[at(Place::Accumulator)] = result;
                }
                Instruction::Branch(test, operand, [if_true, if_false]) => {
                    position += if test(accumulator, value(operand)?) { if_true } else { if_false };
                }
                Instruction::Return(operand) => return value(operand),
            }
            position += 1;
        }
    }
}
