//! Just enough of classic BPF. Its jumps only go forward, so binding a label resolves them all.

use core::mem::offset_of;

use linux_raw_sys::ptrace::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_IMM, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W,
    seccomp_data, sock_filter,
};

use crate::Program;

/// A 32-bit word of the kernel's description of a syscall.
#[derive(Clone, Copy)]
pub enum Field {
    Number,
    Architecture,
    /// Half of the address just after the syscall instruction.
    AddressLow,
    AddressHigh,
    /// Half of the argument at this position.
    ArgumentLow(usize),
    ArgumentHigh(usize),
}

#[derive(Clone, Copy, PartialEq)]
pub struct Label(u8);

struct Jump {
    from: usize,
    to: Label,
    branch: Branch,
}

#[derive(Clone, Copy)]
enum Branch {
    IfEqual,
    UnlessEqual,
    Always,
}

#[derive(Default)]
pub struct Assembler {
    program: Program,
    labels: u8,
    unresolved: heapless::Vec<Jump, 48>,
}

impl Assembler {
    pub fn label(&mut self) -> Label {
        self.labels += 1;
        Label(self.labels)
    }

    /// Makes the jumps to `label` lead to the next instruction.
    pub fn bind(&mut self, label: Label) {
        let here = self.program.len();
        for jump in self.unresolved.iter().filter(|jump| jump.to == label) {
            let instruction = &mut self.program[jump.from];
            let skip = (here - jump.from - 1) as u8;
            match jump.branch {
                Branch::IfEqual => instruction.jt = skip,
                Branch::UnlessEqual => instruction.jf = skip,
                Branch::Always => (instruction.jt, instruction.jf) = (skip, skip),
            }
        }
        self.unresolved.retain(|jump| jump.to != label);
    }

    pub fn load(&mut self, field: Field) {
        let offset = match field {
            Field::Number => offset_of!(seccomp_data, nr),
            Field::Architecture => offset_of!(seccomp_data, arch),
            Field::ArgumentLow(position) => offset_of!(seccomp_data, args) + 8 * position,
            Field::ArgumentHigh(position) => offset_of!(seccomp_data, args) + 8 * position + 4,
            Field::AddressLow => offset_of!(seccomp_data, instruction_pointer),
            Field::AddressHigh => offset_of!(seccomp_data, instruction_pointer) + 4,
        };
        self.emit(BPF_LD | BPF_W | BPF_ABS, offset as u32);
    }

    pub fn load_constant(&mut self, value: u32) {
        self.emit(BPF_LD | BPF_IMM, value);
    }

    pub fn and(&mut self, mask: u32) {
        self.emit(BPF_ALU | BPF_AND | BPF_K, mask);
    }

    pub fn jump_if_equal(&mut self, value: u32, to: Label) {
        self.jump(value, to, Branch::IfEqual);
    }

    pub fn jump_unless_equal(&mut self, value: u32, to: Label) {
        self.jump(value, to, Branch::UnlessEqual);
    }

    pub fn jump_always(&mut self, to: Label) {
        self.jump(0, to, Branch::Always);
    }

    pub fn give(&mut self, verdict: u32) {
        self.emit(BPF_RET | BPF_K, verdict);
    }

    pub fn finish(self) -> Program {
        assert!(self.unresolved.is_empty(), "a jump leads backwards or nowhere");
        self.program
    }

    fn jump(&mut self, value: u32, to: Label, branch: Branch) {
        let jump = Jump { from: self.program.len(), to, branch };
        assert!(self.unresolved.push(jump).is_ok(), "too many open jumps");
        self.emit(BPF_JMP | BPF_JEQ | BPF_K, value);
    }

    fn emit(&mut self, code: u32, k: u32) {
        let instruction = sock_filter { code: code as u16, jt: 0, jf: 0, k };
        assert!(self.program.push(instruction).is_ok(), "the program is too long");
    }
}
