//! What the trapped instructions compute.

use trace_format::Instruction;

use crate::cpu::Shown;
use crate::sys;

/// Takes and gives `rax`, `rbx`, `rcx` and `rdx`.
pub fn emulate(cpu: Shown, kind: Instruction, [rax, rbx, rcx, _]: [u64; 4]) -> [u64; 4] {
    let in_halves = |value: u64, rcx| [value & 0xffff_ffff, rbx, rcx, value >> 32];
    match kind {
        Instruction::Cpuid => cpu.cpuid(rax as u32, rcx as u32).map(u64::from),
        Instruction::Xgetbv => in_halves(cpu.xcr0(), rcx),
        Instruction::Rdtsc => in_halves(sys::query::time_stamp().0, rcx),
        Instruction::Rdtscp => {
            let (time, core) = sys::query::time_stamp();
            in_halves(time, core.into())
        }
    }
}
