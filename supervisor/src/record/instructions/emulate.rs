//! What the trapped instructions compute.

use std::io;

use iced_x86::{Mnemonic, Register};
use trace_format::{Instruction, Registers};

use crate::cpu::Shown;
use crate::sys;

const CARRY: u64 = 1;
const ZERO: u64 = 1 << 6;
const ARITHMETIC_FLAGS: u64 = 0x8d5;

/// Takes and gives `rax`, `rbx`, `rcx` and `rdx`.
pub fn emulate(cpu: Shown, kind: Instruction, [rax, rbx, rcx, rdx]: [u64; 4]) -> [u64; 4] {
    let in_halves = |value: u64, rcx| [value & 0xffff_ffff, rbx, rcx, value >> 32];
    match kind {
        Instruction::Cpuid => cpu.cpuid(rax as u32, rcx as u32).map(u64::from),
        Instruction::Other | Instruction::Spin(_) => [rax, rbx, rcx, rdx],
        Instruction::Xgetbv => in_halves(cpu.xcr0(), rcx),
        Instruction::Rdtsc => in_halves(sys::query::time_stamp().0, rcx),
        Instruction::Rdtscp => {
            let (time, core) = sys::query::time_stamp();
            in_halves(time, core.into())
        }
    }
}

/// The registers after an instruction that [`crate::rewrite::input_at`] has found.
pub fn emulate_other(
    cpu: Shown,
    instruction: &iced_x86::Instruction,
    mut registers: Registers,
) -> io::Result<Registers> {
    let (start, target) = (registers.rip, instruction.op0_register());
    registers.rip += instruction.len() as u64;
    let kind = match instruction.mnemonic() {
        Mnemonic::Cpuid => Instruction::Cpuid,
        Mnemonic::Rdtsc => Instruction::Rdtsc,
        Mnemonic::Rdtscp => Instruction::Rdtscp,
        Mnemonic::Rdpid => {
            assign(&mut registers, target, sys::query::time_stamp().1.into());
            return Ok(registers);
        }
        Mnemonic::Xbegin => {
            // Any transaction may abort, and a status of zero says that trying again is no use.
            registers.rip = start.wrapping_add(instruction.near_branch_target());
            registers.rax = 0;
            return Ok(registers);
        }
        Mnemonic::Lsl => {
            let selector = *general(&mut registers, instruction.op1_register()) as u16;
            registers.eflags &= !ZERO;
            if let Some(limit) = sys::query::segment_limit(selector) {
                assign(&mut registers, target, limit.into());
                registers.eflags |= ZERO;
            }
            return Ok(registers);
        }
        _ => {
            assign(&mut registers, target, sys::query::random()?);
            registers.eflags = registers.eflags & !ARITHMETIC_FLAGS | CARRY;
            return Ok(registers);
        }
    };
    let Registers { rax, rbx, rcx, rdx, .. } = &mut registers;
    [*rax, *rbx, *rcx, *rdx] = emulate(cpu, kind, [*rax, *rbx, *rcx, *rdx]);
    Ok(registers)
}

fn assign(registers: &mut Registers, target: Register, value: u64) {
    let whole = general(registers, target);
    *whole = match target.size() {
        2 => *whole & !0xffff | value & 0xffff,
        4 => value & 0xffff_ffff,
        _ => value,
    };
}

fn general(registers: &mut Registers, register: Register) -> &mut u64 {
    let Registers {
        rax,
        rcx,
        rdx,
        rbx,
        rsp,
        rbp,
        rsi,
        rdi,
        r8,
        r9,
        r10,
        r11,
        r12,
        r13,
        r14,
        r15,
        ..
    } = registers;
    let all = [rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15];
    all.into_iter().nth(register.full_register().number()).expect("there are sixteen")
}

#[cfg(test)]
mod tests {
    use iced_x86::Decoder;

    use super::*;

    /// Few CPUs still have the instruction, so no guest can be relied on to reach this.
    #[test]
    fn a_transaction_aborts_at_once() {
        let xbegin = Decoder::new(64, &[0xc7, 0xf8, 0xf0, 0xff, 0xff, 0xff], 0).decode();
        let before = Registers { rip: 0x1000, rax: u64::MAX, rbx: 7, ..Registers::default() };
        let after = emulate_other(Shown::default(), &xbegin, before).unwrap();
        assert_eq!(after, Registers { rip: 0x1000 + 6 - 16, rax: 0, ..before });
    }
}
