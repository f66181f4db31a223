//! Instructions whose results are inputs: `rdtsc`, `rdtscp`, `cpuid` and `xgetbv`.

use std::io;

use anyhow::Result;
use linux_raw_sys::auxvec::{AT_HWCAP2, AT_NULL};
use trace_format::{Addr, Event, Instruction, Registers};

use super::model::Thread;
use super::recorder::Recorder;
use crate::cpu::Shown;
use crate::sys;
use crate::tracee::Task;

impl Recorder {
    /// Runs, for the thread, the instruction that it trapped at.
    pub fn on_instruction(
        &mut self,
        thread: &mut Thread,
        kind: Instruction,
        mut registers: Registers,
    ) -> Result<()> {
        self.stats.count_stop(match kind {
            Instruction::Cpuid | Instruction::Xgetbv => "cpuid",
            Instruction::Rdtsc | Instruction::Rdtscp => "rdtsc",
        });
        thread.undo_forced_sigsegv()?;
        thread.left_handler = false;
        let values = emulate(
            self.options.cpu(),
            kind,
            [registers.rax, registers.rbx, registers.rcx, registers.rdx],
        );
        self.journal.log(thread, &Event::Instruction { kind, address: registers.ip(), values });
        [registers.rax, registers.rbx, registers.rcx, registers.rdx] = values;
        registers.rip += kind.length();
        thread.rest_with(&registers.normalized())?;
        self.proceed(thread)
    }
}

impl Thread {
    pub fn instruction_at(&self, ip: Addr) -> Option<Instruction> {
        let mut code = [0; 3];
        self.space.memory.peek(ip, &mut code);
        Instruction::decode(&code)
    }
}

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

/// Takes `AT_HWCAP2`'s features out of the auxiliary vector on a new program's stack. No level
/// has any of them.
pub fn hide_kernel_features(task: Task, rsp: Addr) -> io::Result<()> {
    let word = |address: Addr| task.read_value::<u64>(address);
    // The count of arguments, the arguments and a null, then the environment and a null.
    let mut at = rsp + 8 * (word(rsp)? + 2);
    while word(at)? != 0 {
        at = at + 8;
    }
    at = at + 8;
    loop {
        match word(at)? as u32 {
            AT_NULL => return Ok(()),
            AT_HWCAP2 => return task.write(at + 8, &[0; 8]),
            _ => at = at + 16,
        }
    }
}
