//! Just enough of an assembler for the executor's own instructions. Unless its comment says so,
//! nothing here changes the flags.

use iced_x86::{Encoder, IcedError, Instruction, Register};
use trace_format::Addr;

use super::layout::{self, ROUTINE_FLAGS, ROUTINE_RETURN};
use crate::tracee::Gpr::{self, *};

impl Gpr {
    pub(super) fn operand(self) -> Register {
        Register::RAX + self as u32
    }

    fn high_bit(self) -> u8 {
        self as u8 >> 3
    }

    fn low_bits(self) -> u8 {
        self as u8 & 7
    }
}

pub const INT3: u8 = 0xcc;
pub const BSWAP_RCX: &[u8] = &[0x48, 0x0f, 0xc9];
/// `lea rcx, [rax + rcx]`.
pub const ADD_RAX_TO_RCX: &[u8] = &[0x48, 0x8d, 0x0c, 0x08];
/// `lea rax, [rax + rcx]`.
pub const ADD_RCX_TO_RAX: &[u8] = &[0x48, 0x8d, 0x04, 0x08];
pub const JMP_RCX: &[u8] = &[0xff, 0xe1];

/// Opcodes that a 32-bit distance follows.
pub const JMP: &[u8] = &[0xe9];
pub const JB: &[u8] = &[0x0f, 0x82];
pub const JAE: &[u8] = &[0x0f, 0x83];
pub const JE: &[u8] = &[0x0f, 0x84];
pub const JNE: &[u8] = &[0x0f, 0x85];
const JMP_THROUGH: &[u8] = &[0xff, 0x25];
pub const PUSH_FROM: &[u8] = &[0xff, 0x35];
pub const LEA_RAX: &[u8] = &[0x48, 0x8d, 0x05];
pub const LEA_RCX: &[u8] = &[0x48, 0x8d, 0x0d];

/// Opcodes that an 8-bit distance follows.
pub const JMP_SHORT: &[u8] = &[0xeb];
pub const JRCXZ: &[u8] = &[0xe3];

pub const JMP_LENGTH: usize = 5;

/// What a block saves before it [asks](Assembler::ask) a routine, and restores afterwards.
pub const QUESTION_REGISTERS: &[Gpr] = &[Rax, Rcx];

/// A distance that [`Assembler::bind`] will fill in.
#[must_use]
pub struct Forward {
    end: usize,
    width: usize,
}

pub struct Assembler {
    origin: Addr,
    bytes: Vec<u8>,
    /// A bit for each register whose saved value is still the program's.
    saved: u16,
}

/// A `jmp` to be written at `from`.
pub fn jump(from: Addr, to: Addr) -> [u8; JMP_LENGTH] {
    let [a, b, c, d] = ((to - from.offset(JMP_LENGTH as u64)) as u32).to_le_bytes();
    [JMP[0], a, b, c, d]
}

impl Assembler {
    pub fn new(origin: Addr) -> Self {
        Self { origin, bytes: Vec::with_capacity(1024), saved: 0 }
    }

    pub fn finish(self) -> Vec<u8> {
        self.bytes
    }

    pub fn here(&self) -> Addr {
        self.origin + self.bytes.len() as u64
    }

    pub fn raw(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    pub fn encode(&mut self, instruction: Result<Instruction, IcedError>) {
        let mut encoder = Encoder::new(64);
        let result = instruction.and_then(|it| encoder.encode(&it, self.here().0));
        result.expect("the executor's instructions are valid");
        self.raw(&encoder.take_buffer());
    }

    /// An instruction that ends with the distance to `target`, which is in the cache.
    pub fn relative(&mut self, opcode: &[u8], target: Addr) {
        self.raw(opcode);
        let distance = target - self.here().offset(4);
        self.raw(&(distance as u32).to_le_bytes());
    }

    pub fn forward(&mut self, opcode: &[u8]) -> Forward {
        self.unbound(opcode, 4)
    }

    pub fn forward_short(&mut self, opcode: &[u8]) -> Forward {
        self.unbound(opcode, 1)
    }

    fn unbound(&mut self, opcode: &[u8], width: usize) -> Forward {
        self.raw(opcode);
        self.raw(&[0; 4][..width]);
        Forward { end: self.bytes.len(), width }
    }

    pub fn bind(&mut self, Forward { end, width }: Forward) {
        let distance = self.bytes.len() - end;
        assert!(distance < 1 << (8 * width - 1));
        self.bytes[end - width..end].copy_from_slice(&distance.to_le_bytes()[..width]);
    }

    /// An instruction on a register and a word in the cache.
    fn with_variable(&mut self, opcode: u8, register: Gpr, variable: Addr) {
        let rex = 0x48 | register.high_bit() << 2;
        self.relative(&[rex, opcode, register.low_bits() << 3 | 5], variable);
    }

    pub fn store(&mut self, variable: Addr, register: Gpr) {
        self.with_variable(0x89, register, variable);
    }

    pub fn load(&mut self, register: Gpr, variable: Addr) {
        self.with_variable(0x8b, register, variable);
    }

    /// Stores only those that have changed since they were last saved. Storing what has just been
    /// restored would chain every lap of a loop to the one before, at several cycles a link.
    pub fn save(&mut self, registers: &[Gpr]) {
        for &register in registers {
            if self.saved & 1 << register as u16 == 0 {
                self.store(layout::saved(register), register);
            }
            self.saved |= 1 << register as u16;
        }
    }

    /// Notes that the program may have changed these since [`Self::save`].
    pub fn outdate(&mut self, registers: impl IntoIterator<Item = Gpr>) {
        registers.into_iter().for_each(|register| self.saved &= !(1 << register as u16));
    }

    pub fn restore(&mut self, registers: &[Gpr]) {
        registers.iter().for_each(|register| self.load(*register, layout::saved(*register)));
    }

    pub fn set(&mut self, register: Gpr, value: u64) {
        self.raw(&[0x48 | register.high_bit(), 0xb8 | register.low_bits()]);
        self.raw(&value.to_le_bytes());
    }

    /// `mov register, [base]`.
    pub fn load_through(&mut self, register: Gpr, base: Gpr) {
        self.based(0x8b, register, base, 0);
    }

    /// `lea register, [register + amount]`.
    pub fn add(&mut self, register: Gpr, amount: i32) {
        self.based(0x8d, register, register, amount);
    }

    fn based(&mut self, opcode: u8, register: Gpr, base: Gpr, offset: i32) {
        let short = i8::try_from(offset).is_ok();
        let rex = 0x48 | register.high_bit() << 2 | base.high_bit();
        let mode = if short { 0x40 } else { 0x80 };
        self.raw(&[rex, opcode, mode | register.low_bits() << 3 | base.low_bits()]);
        if base.low_bits() == Rsp.low_bits() {
            self.raw(&[0x24]);
        }
        self.raw(&offset.to_le_bytes()[..if short { 1 } else { 4 }]);
    }

    /// Sets `rcx` to `register - value`, for a `jrcxz` to test. `register` cannot be `rcx`.
    pub fn difference(&mut self, register: Gpr, value: u64) {
        assert_ne!(register, Rcx);
        self.set(Rcx, value.wrapping_neg());
        // lea rcx, [register + rcx]
        self.raw(&[0x48 | register.high_bit(), 0x8d, 0x4c, 0x08 | register.low_bits(), 0]);
    }

    /// Makes `rcx` zero if it holds `value`, and otherwise not, with no second register: the low
    /// half is subtracted first, and the high half once reversing the bytes has brought it down.
    pub fn subtract_from_rcx(&mut self, value: u64) {
        let low = i64::from(value as i32);
        self.add_in_steps(Rcx, -low);
        let high = value.wrapping_sub(low as u64);
        if high != 0 {
            self.raw(BSWAP_RCX);
            self.add_in_steps(Rcx, -(high.swap_bytes() as i64));
        }
    }

    fn add_in_steps(&mut self, register: Gpr, mut amount: i64) {
        while amount != 0 {
            let step = amount.clamp(i32::MIN.into(), i32::MAX.into());
            self.add(register, step as i32);
            amount -= step;
        }
    }

    /// Returns a branch of any length that is taken if `rcx` is zero. Its `jmp` lies inside a `nop`,
    /// so that the other way takes no branch at all.
    pub fn branch_if_zero(&mut self) -> Forward {
        const LONG_NOP: &[u8] = &[0x0f, 0x1f, 0x84];
        let zero = self.forward_short(JRCXZ);
        self.raw(LONG_NOP);
        self.bind(zero);
        self.forward(JMP)
    }

    /// Returns a branch that is taken if the top byte of `rcx` is zero, which is how a count up
    /// from below zero ends. It changes `rcx`.
    pub fn branch_if_spent(&mut self) -> Forward {
        self.raw(BSWAP_RCX);
        self.raw(&[0x0f, 0xb6, 0xc9]); // movzx ecx, cl
        self.forward_short(JRCXZ)
    }

    /// `lahf; seto al`.
    pub fn flags_to_rax(&mut self) {
        self.raw(&[0x9f, 0x0f, 0x90, 0xc0]);
    }

    /// `add al, 127; sahf`, which undoes whatever came after [`Self::flags_to_rax`].
    pub fn flags_from_rax(&mut self) {
        self.raw(&[0x04, 0x7f, 0x9e]);
    }

    /// Calls a routine that answers yes or no, and returns a short branch that is taken for no.
    pub fn ask(&mut self, routine: Addr) -> Forward {
        let back = self.forward(LEA_RCX);
        self.relative(JMP, routine);
        self.bind(back);
        self.forward_short(JRCXZ)
    }

    /// Starts such a routine, which may then use `rax`, `rcx`, `rdx` and the flags.
    pub fn begin_question(&mut self) {
        self.store(ROUTINE_RETURN, Rcx);
        self.flags_to_rax();
        self.store(ROUTINE_FLAGS, Rax);
        self.save(&[Rdx]);
    }

    /// Returns from it.
    pub fn answer(&mut self, is_yes: bool) {
        self.restore(&[Rdx]);
        self.load(Rax, ROUTINE_FLAGS);
        self.flags_from_rax();
        self.set(Rcx, is_yes.into());
        self.relative(JMP_THROUGH, ROUTINE_RETURN);
    }
}
