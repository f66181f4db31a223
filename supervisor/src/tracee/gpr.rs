//! The general registers, as instructions number them.

use iced_x86::Register;
use trace_format::Registers;

/// A general register, by its number in an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[rustfmt::skip]
pub enum Gpr { Rax, Rcx, Rdx, Rbx, Rsp, Rbp, Rsi, Rdi, R8, R9, R10, R11, R12, R13, R14, R15 }

use Gpr::*;

impl Gpr {
    pub const ALL: [Self; 16] =
        [Rax, Rcx, Rdx, Rbx, Rsp, Rbp, Rsi, Rdi, R8, R9, R10, R11, R12, R13, R14, R15];

    /// The register of which `part` is all or some.
    pub fn containing(part: Register) -> Option<Self> {
        part.is_gpr().then(|| Self::ALL[part.full_register().number()])
    }

    pub fn get(self, mut registers: Registers) -> u64 {
        *self.field(&mut registers)
    }

    pub fn field(self, registers: &mut Registers) -> &mut u64 {
        match self {
            Rax => &mut registers.rax,
            Rcx => &mut registers.rcx,
            Rdx => &mut registers.rdx,
            Rbx => &mut registers.rbx,
            Rsp => &mut registers.rsp,
            Rbp => &mut registers.rbp,
            Rsi => &mut registers.rsi,
            Rdi => &mut registers.rdi,
            R8 => &mut registers.r8,
            R9 => &mut registers.r9,
            R10 => &mut registers.r10,
            R11 => &mut registers.r11,
            R12 => &mut registers.r12,
            R13 => &mut registers.r13,
            R14 => &mut registers.r14,
            R15 => &mut registers.r15,
        }
    }
}
