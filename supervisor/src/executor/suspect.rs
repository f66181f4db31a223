//! Works out exactly which memory an instruction touched, once a check has stopped the thread at it.

use std::arch::x86_64::__cpuid_count;
use std::io;

use iced_x86::{Instruction, InstructionInfoFactory, Register, UsedMemory};
use trace_format::{Addr, Registers, Span};

use super::watch::{Access, Watchpoint, has_far_bit, is_repeated};
use crate::tracee::{Gpr, Stopped};

/// The legacy region and the header, with which every `xsave` area starts.
const XSAVE_START: u64 = 576;

/// An instruction that is about to run.
pub struct Suspect {
    instruction: Instruction,
    before: Registers,
    /// The indices of a gather or a scatter.
    vector: [u8; 64],
}

impl Suspect {
    pub fn new(task: &Stopped, instruction: Instruction, before: Registers) -> io::Result<Self> {
        let index = instruction.memory_index();
        let vector = match index.is_vector_register() {
            true => task.extended_state()?.vector_register(index.number()),
            false => [0; 64],
        };
        Ok(Self { instruction, before, vector })
    }

    /// Once it has run: the index of the smallest watchpoint that it set off.
    pub fn culprit(&self, after: Registers, watchpoints: &[Watchpoint]) -> Option<usize> {
        let mut touched = Vec::new();
        for memory in InstructionInfoFactory::new().info(&self.instruction).used_memory() {
            let Some(access) = Access::of(memory) else { continue };
            let spans = (0..self.elements(memory)).filter_map(|it| self.span(memory, it, after));
            touched.extend(spans.filter(|span| span.length > 0).map(|span| (span, access)));
        }
        let is_hit = |watchpoint: &Watchpoint| {
            let mut all = touched.iter();
            all.any(|(span, how)| how.meets(watchpoint.access) && span.overlaps(watchpoint.range))
        };
        let hits = watchpoints.iter().enumerate().filter(|(_, watchpoint)| is_hit(watchpoint));
        hits.min_by_key(|(_, watchpoint)| watchpoint.range.length).map(|(index, _)| index)
    }

    fn elements(&self, memory: &UsedMemory) -> usize {
        if memory.vsib_size() == 0 {
            return 1;
        }
        let data =
            self.instruction.op0_register().size().max(self.instruction.op1_register().size());
        let indices = memory.index().size() / memory.vsib_size() as usize;
        indices.min(data / memory.memory_size().size().max(1))
    }

    fn span(&self, memory: &UsedMemory, element: usize, after: Registers) -> Option<Span> {
        let address = |registers| {
            let value = |register, element, size| self.value(registers, register, element, size);
            memory.virtual_address(element, value).map(Addr)
        };
        let (start, length) = (address(self.before)?, memory.memory_size().size() as u64);
        Some(if is_repeated(&self.instruction) {
            let (next, size) = (address(after)?, self.instruction.memory_size().size() as u64);
            match next < start {
                true => Span::between(next + size, start + size),
                false => Span::between(start, next),
            }
        } else if has_far_bit(&self.instruction) {
            let bit = self.value(self.before, self.instruction.op1_register(), 0, 0)?;
            let spare = 64 - 8 * length;
            let byte = ((bit << spare) as i64 >> spare >> 3) as u64;
            Span { start: Addr(start.0.wrapping_add(byte & !(length - 1))), length }
        } else if length == 0 && self.instruction.code().is_save_restore_instruction() {
            let parts = (2..32).filter(|part| self.before.rax >> part & 1 != 0);
            let sizes = parts.map(|part| u64::from(__cpuid_count(0xd, part).eax));
            Span { start, length: XSAVE_START + sizes.sum::<u64>() }
        } else {
            Span { start, length: length.max(1) }
        })
    }

    fn value(&self, at: Registers, register: Register, element: usize, size: usize) -> Option<u64> {
        match register {
            Register::FS => Some(at.fs_base),
            Register::GS => Some(at.gs_base),
            _ if register.is_segment_register() => Some(0),
            _ if register.is_vector_register() => {
                let bytes = self.vector.get(element * size..(element + 1) * size)?;
                Some(bytes.iter().rfold(0, |value, byte| value << 8 | u64::from(*byte)))
            }
            _ => Some(Gpr::containing(register)?.get(at) & u64::MAX >> (64 - 8 * register.size())),
        }
    }
}
