//! A probe: tests of the program's state that run inside the process, whenever it reaches an address.

use iced_x86::{Code, Instruction, MemoryOperand, Register};
use trace_format::page_hash::{KEY_STEP, KEYS};
use trace_format::{Addr, PAGE_SIZE};

use super::assembler::{Assembler, Forward, JE, JMP, JMP_RCX, JNE, LEA_RCX};
use super::layout::{self, PATIENCE, PROBE, PROBE_BUFFER, ROUTINE_FLAGS, ROUTINE_RETURN};
use crate::tracee::Gpr::{self, R8, R9, R10, Rax, Rcx, Rdi, Rdx, Rsi};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Probe {
    pub address: Addr,
    /// The thread stops when all pass. They run in this order, and the first is the cheapest by
    /// far, so it should be the one most likely to fail. There may be [`Probe::MAX_TESTS`].
    pub tests: Vec<Test>,
    /// The thread also stops when later tests have failed this many times (at least one), so that
    /// the caller can choose a better order.
    pub patience: u64,
    /// Whether the moment at which the run starts is exempt.
    pub skip_start: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Test {
    pub place: Place,
    pub value: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Register(Gpr),
    /// The flags among [`Probe::FLAGS`].
    Flags,
    /// Where `rdi` will be after a string instruction that stores this many bytes `rcx` times.
    StringEnd {
        size: u8,
    },
    /// Eight readable bytes.
    Word(Addr),
    /// The `page_hash` of a readable page.
    Page(Addr),
    /// One of the words of a vector register, from the low end. The CPU must have it.
    Vector {
        register: u8,
        word: u8,
    },
    /// An AVX-512 mask register.
    Mask(u8),
    /// The four bytes at this offset in an `fxsave` area.
    Legacy {
        offset: u16,
    },
}

impl Probe {
    pub const MAX_TESTS: usize = 128;
    /// Carry, parity, adjust, zero, sign and overflow.
    pub const FLAGS: u64 = 0x8d5;

    pub(super) fn site(&self) -> Site {
        let is_quick = |test: &Test| !matches!(test.place, Place::Flags | Place::Page(_));
        Site { address: self.address, quick_test: self.tests.first().copied().filter(is_quick) }
    }

    /// The code for [`PROBE`]. It is entered with the program's `rcx` saved and the address to
    /// return to in that register. It returns one byte short of there to stop the thread.
    pub(super) fn routine(&self) -> Vec<u8> {
        assert!(self.tests.len() <= Self::MAX_TESTS);
        let mut code = Assembler::new(PROBE.start);
        code.store(ROUTINE_RETURN, Rcx);
        code.save(&[Rax]);
        code.flags_to_rax();
        code.store(ROUTINE_FLAGS, Rax);
        let failures: Vec<Forward> = self.tests.iter().map(|test| test.emit(&mut code)).collect();

        let stop = code.here();
        code.load(Rcx, ROUTINE_RETURN);
        code.add(Rcx, -1);
        leave(&mut code);

        failures.into_iter().for_each(|failure| code.bind(failure));
        // dec qword [PATIENCE]
        code.relative(&[0x48, 0xff, 0x0d], PATIENCE);
        code.relative(JE, stop);
        code.load(Rcx, ROUTINE_RETURN);
        leave(&mut code);
        code.finish()
    }
}

fn leave(code: &mut Assembler) {
    code.load(Rax, ROUTINE_FLAGS);
    code.flags_from_rax();
    code.restore(&[Rax]);
    code.raw(JMP_RCX);
}

/// As much of a probe as goes into the blocks themselves.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Site {
    pub address: Addr,
    quick_test: Option<Test>,
}

impl Site {
    /// Returns the branch that is taken if the quick test passes, and the place to come back to.
    pub fn emit(self, code: &mut Assembler) -> (Forward, Addr) {
        code.save(&[Rcx]);
        let passed = match self.quick_test {
            Some(test) => {
                test.emit_difference(code);
                code.branch_if_zero()
            }
            None => code.forward(JMP),
        };
        let back = code.here();
        code.restore(&[Rcx]);
        (passed, back)
    }

    /// Where that branch leads. `trap` must emit one `int3`, at which `rcx` is borrowed.
    pub fn emit_rest(code: &mut Assembler, back: Addr, trap: impl FnOnce(&mut Assembler)) {
        let failed = code.forward(LEA_RCX);
        code.relative(JMP, PROBE.start);
        trap(code);
        code.bind(failed);
        code.relative(JMP, back);
    }
}

impl Test {
    /// Makes `rcx` zero if the test passes, and changes nothing else.
    fn emit_difference(self, code: &mut Assembler) {
        match self.place {
            Place::Register(Rcx) => {}
            Place::Register(register) => return code.difference(register, self.value),
            place => place.emit_load(code),
        }
        code.subtract_from_rcx(self.value);
    }

    /// Returns the branch that is taken on failure. It may use `rax`, `rcx` and the flags.
    fn emit(self, code: &mut Assembler) -> Forward {
        self.place.emit_load(code);
        let value = match self.place {
            // As `lahf` and `seto` leave them.
            Place::Flags => (self.value & 0xd5) << 8 | (self.value >> 11) & 1,
            _ => self.value,
        };
        code.set(Rax, value);
        code.raw(&[0x48, 0x39, 0xc8]); // cmp rax, rcx
        code.forward(JNE)
    }
}

impl Place {
    /// Loads its value into `rcx`. The first four cases work only within the routine.
    fn emit_load(self, code: &mut Assembler) {
        let buffer = MemoryOperand::with_base_displ(Register::RIP, PROBE_BUFFER.0 as i64);
        match self {
            Self::Register(register @ (Rax | Rcx)) => code.load(Rcx, layout::saved(register)),
            Self::Register(register) => code.difference(register, 0),
            Self::Flags => {
                code.load(Rcx, ROUTINE_FLAGS);
                code.raw(&[0x81, 0xe1, 0x01, 0xd5, 0, 0]); // and ecx, 0xd501
            }
            Self::Page(address) => hash_page(code, address),
            Self::StringEnd { size } => {
                code.load(Rcx, layout::saved(Rcx));
                let end =
                    MemoryOperand::with_base_index_scale(Register::RDI, Register::RCX, size.into());
                code.encode(Instruction::with2(Code::Lea_r64_m, Register::RCX, end));
            }
            Self::Word(address) => {
                code.set(Rcx, address.0);
                code.load_through(Rcx, Rcx);
            }
            Self::Vector { register, word } => {
                let (store, first) = match (register, word) {
                    (..16, ..2) => (Code::Movups_xmmm128_xmm, Register::XMM0),
                    (..16, ..4) => (Code::VEX_Vmovups_ymmm256_ymm, Register::YMM0),
                    _ => (Code::EVEX_Vmovups_zmmm512_k1z_zmm, Register::ZMM0),
                };
                code.encode(Instruction::with2(store, buffer, first + u32::from(register)));
                code.load(Rcx, PROBE_BUFFER + 8 * u64::from(word));
            }
            Self::Mask(register) => {
                let mask = Register::K0 + u32::from(register);
                code.encode(Instruction::with2(Code::VEX_Kmovq_r64_kr, Register::RCX, mask));
            }
            Self::Legacy { offset } => {
                code.encode(Instruction::with1(Code::Fxsave64_m512byte, buffer));
                code.relative(&[0x8b, 0x0d], PROBE_BUFFER + offset.into()); // mov ecx, [...]
            }
        }
    }
}

/// Leaves the page's `page_hash` in `rcx`.
fn hash_page(code: &mut Assembler, page: Addr) {
    const BORROWED: &[Gpr] = &[Rdx, Rsi, Rdi, R8, R9, R10];
    code.save(BORROWED);
    code.set(Rsi, page.0 + PAGE_SIZE);
    code.set(Rcx, PAGE_SIZE.wrapping_neg());
    code.set(Rdi, 0);
    code.set(R8, KEYS[0]);
    code.set(R9, KEYS[1]);
    code.set(R10, KEY_STEP);
    let again = code.here();
    code.raw(&[0x48, 0x8b, 0x04, 0x0e]); // mov rax, [rsi + rcx]
    code.raw(&[0x48, 0x8b, 0x54, 0x0e, 0x08]); // mov rdx, [rsi + rcx + 8]
    code.raw(&[0x4c, 0x31, 0xc0]); // xor rax, r8
    code.raw(&[0x4c, 0x31, 0xca]); // xor rdx, r9
    code.raw(&[0x48, 0xf7, 0xe2]); // mul rdx
    code.raw(&[0x48, 0x31, 0xd0]); // xor rax, rdx
    code.raw(&[0x48, 0x01, 0xc7]); // add rdi, rax
    code.raw(&[0x4d, 0x01, 0xd0]); // add r8, r10
    code.raw(&[0x4d, 0x01, 0xd1]); // add r9, r10
    code.raw(&[0x48, 0x83, 0xc1, 0x10]); // add rcx, 16
    code.relative(JNE, again);
    code.raw(&[0x48, 0x89, 0xf9]); // mov rcx, rdi
    code.restore(BORROWED);
}
