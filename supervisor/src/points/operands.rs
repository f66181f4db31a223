//! What an instruction takes from a thread's registers.

use iced_x86::{ConditionCode, Instruction, Register};
use trace_format::Registers;

use crate::tracee::Gpr;

/// What a register adds to an address.
pub fn address_term(registers: Registers, register: Register) -> Option<u64> {
    match register {
        Register::FS => Some(registers.fs_base),
        Register::GS => Some(registers.gs_base),
        Register::CS | Register::DS | Register::ES | Register::SS => Some(0),
        _ => Gpr::containing(register).map(|register| register.get(registers)),
    }
}

/// For an instruction that has a condition.
pub fn condition_holds(instruction: &Instruction, eflags: u64) -> bool {
    let code = instruction.condition_code() as u8 - ConditionCode::o as u8;
    trace_format::condition_holds(code, eflags)
}
