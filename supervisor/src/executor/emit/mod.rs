//! Translates a path into a block.
//!
//! Translated code never uses the program's stack, and keeps its flags by computing with `lea` and
//! testing with `jrcxz`. When it needs registers it borrows them, and the marks say which.

mod hooks;
mod instruction;
mod writer;

use iced_x86::{InstructionInfoFactory, OpAccess};
use trace_format::{Addr, Span};

pub use self::hooks::{Counted, Hooks, Skip};
use self::writer::{Cold, Writer};
pub use self::writer::{LOOKUP_REGISTERS, Link};
use super::assembler::{INT3, JMP_LENGTH};
use super::block::{Block, Ip, Mark, Role, State, Trap};
use super::layout::MAX_BLOCK_BYTES;
use super::path::{End, Path};
use super::probe::Site;
use super::verify;
use crate::tracee::Gpr::{self, Rcx};

pub struct Translation {
    pub block: Block,
    pub bytes: Vec<u8>,
    /// A `jmp` to `layout::MISS`, taken by an indirect branch that is meant for another block.
    pub wrong_target: Addr,
    pub links: Vec<Link>,
}

pub fn translate(start: Addr, path: &Path, at: Addr, hooks: &Hooks, skip: Skip) -> Translation {
    let mut out = Writer::new(at, path.steps.len());
    let wrong_target = out.indirect_entry(start);
    let entry = out.code.here();
    body(&mut out, hooks, path, skip);
    while let Some(cold) = out.cold.pop() {
        cold_code(&mut out, cold);
    }
    // Retiring the block writes a jump over its entry.
    while out.code.here() - entry < JMP_LENGTH as u64 {
        out.code.raw(&[INT3]);
    }

    let Writer { code, marks, links, .. } = out;
    let span = Span::between(at, code.here());
    assert!(span.length <= MAX_BLOCK_BYTES);
    let block = Block { start, sources: path.sources(), code: span, entry, marks };
    Translation { block, bytes: code.finish(), wrong_target, links }
}

fn body(out: &mut Writer, hooks: &Hooks, path: &Path, mut skip: Skip) {
    let info = &mut InstructionInfoFactory::new();
    let checks = verify::plan(&path.steps, info);
    for (done, (step, check)) in path.steps.iter().zip(checks).enumerate() {
        let state = State::new(Ip::At(step.fetched.address()), done as u8);
        out.mark(Role::Boundary, state);
        let differences = check.emit(&mut out.code);
        if !differences.is_empty() {
            out.cold.push(Cold::Stale(differences, state));
        }
        if step.repeats() {
            instruction::count_repetitions(out, state);
        }
        hooks.run_at(out, step.fetched.address(), state, skip);
        if !std::mem::take(&mut skip).watchpoints {
            hooks.check_accesses(out, info, step, state);
        }
        hooks.count(out, step);
        instruction::step(out, info, step, state);
        let used = info.info(&step.fetched.instruction).used_registers().iter();
        let written = used.filter(|it| !matches!(it.access(), OpAccess::Read | OpAccess::CondRead));
        out.code.outdate(written.filter_map(|it| Gpr::containing(it.register())));
    }
    let done = path.steps.len() as u8;
    let (address, trap) = match path.end {
        End::Indirect => return,
        End::Block(target) => return out.exit(target, done, true),
        End::Unlikely(target) => return out.exit(target, done, false),
        End::Syscall(address) => (address, Trap::Syscall),
        End::InPlace(address) => (address, Trap::InPlace),
    };
    let state = State::new(Ip::At(address), done);
    hooks.run_at(out, address, state, skip);
    out.trap(trap, state);
}

fn cold_code(out: &mut Writer, cold: Cold) {
    out.code.outdate(Gpr::ALL);
    match cold {
        Cold::Exit(branch, target, done) => {
            out.code.bind(branch);
            out.exit(target, done, true);
        }
        Cold::Stale(differences, state) => {
            differences.into_iter().for_each(|branch| out.code.bind(branch));
            verify::finish(&mut out.code);
            out.trap(Trap::Stale, state);
        }
        Cold::UnexpectedReturn(branch, step, before) => {
            out.code.bind(branch);
            out.code.restore(&[Rcx]);
            instruction::indirect(out, &step, before);
        }
        Cold::Probe(branch, back, state) => {
            out.code.bind(branch);
            Site::emit_rest(&mut out.code, back, |code| {
                let (role, state) = (Role::Trap(Trap::Probe), state.borrowing(&[Rcx]));
                out.marks.push(Mark { at: code.here(), role, state });
                code.raw(&[INT3]);
            });
        }
        Cold::Literal(reference, value) => {
            // The program may have set the flag that checks alignment.
            out.code.raw(&[INT3; 7][..out.code.here().0.wrapping_neg() as usize % 8]);
            out.code.bind(reference);
            out.code.raw(&value.0.to_le_bytes());
        }
    }
}
