//! Code that checks, just before they run, that instructions in writable or shared memory are still
//! the ones that were translated.

use iced_x86::{InstructionInfoFactory, OpAccess, Register};
use trace_format::Addr;

use super::assembler::{Assembler, Forward, JNE};
use super::path::{Kind, Step};
use crate::tracee::Gpr::{Rax, Rcx};

/// A check reaches past a conditional branch only while it is shorter than this, since what lies
/// beyond may never run.
const BYTES_WORTH_GUESSING: usize = 48;

/// Bytes that must be in memory.
#[derive(Default)]
pub struct Check(Vec<(Addr, Vec<u8>)>);

/// For each step, what to check ahead of it. A check holds until the program next stores.
pub fn plan(steps: &[Step], info: &mut InstructionInfoFactory) -> Vec<Check> {
    let mut checks: Vec<Check> = steps.iter().map(|_| Check::default()).collect();
    if steps.iter().all(|step| step.fetched.volatile_bytes().is_none()) {
        return checks;
    }
    let mut checked = Vec::new();
    let mut open = None;
    for (index, step) in steps.iter().enumerate() {
        let address = step.fetched.address();
        if let Some(bytes) = step.fetched.volatile_bytes()
            && !checked.contains(&address)
        {
            checked.push(address);
            checks[*open.get_or_insert(index)].add(address, bytes);
        }
        if may_change_code(step, info) {
            checked.clear();
            open = None;
        } else if step.kind == Kind::Conditional {
            open = open.filter(|open| checks[*open].length() < BYTES_WORTH_GUESSING);
        }
    }
    checks
}

/// Stores to the stack are ignored. Code can lie there, but only an indirect branch reaches it,
/// and that starts a new block with a new check.
fn may_change_code(step: &Step, info: &mut InstructionInfoFactory) -> bool {
    info.info(&step.fetched.instruction).used_memory().iter().any(|memory| {
        let only_reads =
            matches!(memory.access(), OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess);
        !only_reads && memory.base() != Register::RSP
    })
}

impl Check {
    fn add(&mut self, address: Addr, bytes: &[u8]) {
        match self.0.last_mut() {
            Some((start, run)) if *start + run.len() as u64 == address => run.extend(bytes),
            _ => self.0.push((address, bytes.to_vec())),
        }
    }

    fn length(&self) -> usize {
        self.0.iter().map(|(_, run)| run.len()).sum()
    }

    /// Returns the branches that are taken on a difference. They must lead to [`finish`].
    pub fn emit(&self, code: &mut Assembler) -> Vec<Forward> {
        let mut differences = Vec::new();
        if self.0.is_empty() {
            return differences;
        }
        code.save(&[Rax, Rcx]);
        code.flags_to_rax();
        for (start, run) in &self.0 {
            code.set(Rcx, start.0);
            let mut offset = 0;
            while offset < run.len() {
                // cmp dword, word or byte [rcx + offset], immediate
                // Each is aligned, since the program may have set the flag that checks for that.
                let (opcode, width): (&[u8], _) =
                    match ((start.0 + offset as u64) % 4, run.len() - offset) {
                        (0, 4..) => (&[0x81], 4),
                        (0 | 2, 2..) => (&[0x66, 0x81], 2),
                        _ => (&[0x80], 1),
                    };
                code.raw(opcode);
                if offset < 0x80 {
                    code.raw(&[0x79, offset as u8]);
                } else {
                    code.raw(&[0xb9]);
                    code.raw(&(offset as u32).to_le_bytes());
                }
                code.raw(&run[offset..offset + width]);
                differences.push(code.forward(JNE));
                offset += width;
            }
        }
        finish(code);
        differences
    }
}

/// Puts back the flags and registers that a check used.
pub fn finish(code: &mut Assembler) {
    code.flags_from_rax();
    code.restore(&[Rax, Rcx]);
}
