//! Assembles the code that enters `rrpage` in place of a `syscall`.

use iced_x86::{ConditionCode, Decoder, DecoderOptions, Instruction};
use rrpage::layout::{ENTRY, INSTRUCTION_ENTRY_WORD};
use trace_format::Addr;

use super::Code;

/// No stub is longer.
pub const MAX_STUB: u64 = 192;

pub const JUMP_LENGTH: usize = 5;
pub const SYSCALL: [u8; 2] = [0x0f, 0x05];
pub const INT3: u8 = 0xcc;

/// The length of what [`Assembler::enter_rrpage`] emits.
pub const ENTER_LENGTH: u64 = 20;

/// Code under construction. Methods return `None` if a displacement does not fit in 32 bits.
pub struct Assembler {
    start: Addr,
    pub bytes: Vec<u8>,
}

impl Assembler {
    pub fn new(start: Addr) -> Self {
        Self { start, bytes: Vec::with_capacity(MAX_STUB as usize) }
    }

    pub fn here(&self) -> Addr {
        self.start + self.bytes.len() as u64
    }

    pub fn emit(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    pub fn jump(&mut self, target: Addr) -> Option<()> {
        self.relative(&[0xe9], target)
    }

    pub fn jump_if(&mut self, condition: ConditionCode, target: Addr) -> Option<()> {
        self.relative(&[0x0f, 0x80 | (condition as u8 - ConditionCode::o as u8)], target)
    }

    /// Stands in for a `syscall` that ends at `resume`. Like one, it clobbers only `rcx` and `r11`.
    pub fn enter_rrpage(&mut self, resume: Addr) -> Option<()> {
        self.relative(&[0x48, 0x8d, 0x0d], resume)?; // lea rcx, [resume]
        self.emit(&jump_to_entry());
        Some(())
    }

    /// Stands in for a trapped instruction, in the way that `rrpage` expects, which reads `data`. It clobbers
    /// `rax` and `rdx`. Returns the address of the copy, which is to come next.
    pub fn enter_for_instruction(&mut self, data: &[Addr]) -> Addr {
        self.emit(&[0x48, 0x8d, 0x15, 12 + 8 * data.len() as u8, 0, 0, 0]); // lea rdx, [copy]
        self.load_rax(INSTRUCTION_ENTRY_WORD);
        self.emit(&[0xff, 0xe0]); // jmp rax
        data.iter().for_each(|word| self.emit(&word.0.to_le_bytes()));
        self.here()
    }

    pub fn load_rax(&mut self, from: Addr) {
        self.emit(&[&[0x48, 0xa1][..], &from.0.to_le_bytes()].concat());
    }

    pub fn store_rax(&mut self, to: Addr) {
        self.emit(&[&[0x48, 0xa3][..], &to.0.to_le_bytes()].concat());
    }

    /// Repeats an instruction of `code`: a conditional jump, or one that does not branch.
    pub fn relocate(&mut self, instruction: &Instruction, code: Code) -> Option<()> {
        if instruction.is_jcc_short_or_near() {
            return self
                .jump_if(instruction.condition_code(), Addr(instruction.near_branch_target()));
        }
        let original = code.between(Addr(instruction.ip()), Addr(instruction.next_ip())).bytes;
        let start = self.bytes.len();
        self.emit(original);
        if instruction.is_ip_rel_memory_operand() {
            let mut decoder = Decoder::new(64, original, DecoderOptions::NONE);
            let decoded = decoder.decode();
            let field = start + decoder.get_constant_offsets(&decoded).displacement_offset();
            let target = Addr(instruction.ip_rel_memory_address());
            let displacement = displacement(self.here(), target)?;
            self.bytes[field..field + 4].copy_from_slice(&displacement);
        }
        Some(())
    }

    fn relative(&mut self, opcode: &[u8], target: Addr) -> Option<()> {
        self.emit(opcode);
        self.emit(&displacement(self.here() + 4, target)?);
        Some(())
    }
}

/// `mov r11, ENTRY; jmp r11`.
pub fn jump_to_entry() -> Vec<u8> {
    [&[0x49, 0xbb][..], &ENTRY.0.to_le_bytes(), &[0x41, 0xff, 0xe3]].concat()
}

/// Finds what [`Assembler::enter_rrpage`] has emitted in the code at `start`. For each, it gives where
/// the address of `rrpage`'s entry stands, and the address at which the program resumes.
pub fn entries(start: Addr, code: &[u8]) -> Vec<(Addr, Addr)> {
    let entry = |at: usize| {
        let [0x48, 0x8d, 0x0d, distance @ ..] = *code[..at].last_chunk::<7>()? else { return None };
        let here = start + at as u64;
        Some((here + 2, here + i64::from(i32::from_le_bytes(distance)) as u64))
    };
    memchr::memmem::find_iter(code, &jump_to_entry()).filter_map(entry).collect()
}

fn displacement(next_instruction: Addr, target: Addr) -> Option<[u8; 4]> {
    i32::try_from((target - next_instruction) as i64).ok().map(i32::to_le_bytes)
}
