//! Instructions whose results are inputs: `rdtsc`, `rdtscp` and `cpuid`.

use std::arch::x86_64::__cpuid_count;

use anyhow::Result;
use trace_format::{Event, Instruction, Registers};

use super::model::Thread;
use super::recorder::Recorder;
use crate::sys;

const EAX: usize = 0;
const EBX: usize = 1;
const ECX: usize = 2;
const EDX: usize = 3;

/// Features that the program is not shown, as leaf, subleaf, register and bit.
#[rustfmt::skip]
const HIDDEN: &[(u32, Option<u32>, usize, u32)] = &[
    // Their results differ from run to run, and they do not trap.
    (1, None, ECX, 30),           // RDRAND
    (7, Some(0), EBX, 18),        // RDSEED
    (7, Some(0), ECX, 22),        // RDPID
    (7, Some(0), ECX, 5),         // WAITPKG
    (7, Some(0), EBX, 4),         // HLE
    (7, Some(0), EBX, 11),        // RTM
    (0x8000_0008, None, EBX, 4),  // RDPRU
    // These show which register sets the CPU happens to regard as in use.
    (0xd, Some(1), EAX, 0),       // XSAVEOPT
    (0xd, Some(1), EAX, 1),       // XSAVEC
    (0xd, Some(1), EAX, 2),       // XGETBV with ECX = 1
    // The permission to use AMX is refused.
    (7, Some(0), EDX, 22), (7, Some(0), EDX, 24), (7, Some(0), EDX, 25),
];

impl Recorder {
    /// Runs, for the thread, the instruction that it trapped at.
    pub fn on_instruction(
        &mut self,
        thread: &mut Thread,
        kind: Instruction,
        mut registers: Registers,
    ) -> Result<()> {
        self.stats.count_stop(if kind == Instruction::Cpuid { "cpuid" } else { "rdtsc" });
        thread.undo_forced_sigsegv()?;
        thread.left_handler = false;
        let values = emulate(kind, [registers.rax, registers.rbx, registers.rcx, registers.rdx]);
        self.journal.log(thread, &Event::Instruction { kind, address: registers.ip(), values });
        [registers.rax, registers.rbx, registers.rcx, registers.rdx] = values;
        registers.rip += kind.length();
        thread.rest_with(&registers.normalized())?;
        self.proceed(thread)
    }
}

/// Takes and gives `rax`, `rbx`, `rcx` and `rdx`.
pub fn emulate(kind: Instruction, [rax, rbx, rcx, _]: [u64; 4]) -> [u64; 4] {
    if kind == Instruction::Cpuid {
        return cpuid(rax as u32, rcx as u32).map(u64::from);
    }
    let (time, core) = sys::query::time_stamp();
    let rcx = if kind == Instruction::Rdtscp { core.into() } else { rcx };
    [time & 0xffff_ffff, rbx, rcx, time >> 32]
}

fn cpuid(leaf: u32, subleaf: u32) -> [u32; 4] {
    let real = __cpuid_count(leaf, subleaf);
    let mut values = [real.eax, real.ebx, real.ecx, real.edx];
    for &(hidden_leaf, hidden_subleaf, register, bit) in HIDDEN {
        if hidden_leaf == leaf && hidden_subleaf.is_none_or(|hidden| hidden == subleaf) {
            values[register] &= !(1 << bit);
        }
    }
    values
}
