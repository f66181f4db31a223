//! The code that stands for one of the program's instructions.

use iced_x86::{Code, Instruction, InstructionInfoFactory, OpKind, Register};
use trace_format::Addr;

use super::writer::{Cold, LOOKUP_REGISTERS, Writer};
use crate::executor::assembler::*;
use crate::executor::block::{Ip, Role, State, Trap};
use crate::executor::layout::{MISS, REPETITIONS, TABLE, TARGET};
use crate::executor::path::{Kind, Step};
use crate::tracee::Gpr::{self, Rax, Rbp, Rbx, Rcx, Rdi, Rdx, Rsi, Rsp};

pub fn step(out: &mut Writer, info: &mut InstructionInfoFactory, step: &Step, before: State) {
    let instruction = &step.fetched.instruction;
    let done = before.uncounted + 1;
    match step.kind {
        Kind::Plain => plain(out, info, step, before),
        Kind::Jump => {}
        Kind::Call => push_return_address(out, step, before),
        Kind::Conditional => {
            let taken = Addr(instruction.near_branch_target());
            // iced numbers the conditions from 1, in the order of their opcodes.
            let opcode = 0x80 | (instruction.condition_code() as u8 - 1);
            let (opcode, other) = match step.next == taken {
                true => (opcode ^ 1, step.fetched.next()),
                false => (opcode, taken),
            };
            let branch = out.code.forward(&[0x0f, opcode]);
            out.cold.push(Cold::Exit(branch, other, done));
        }
        Kind::ShortConditional => {
            let opcode = &step.fetched.bytes()[..instruction.len() - 1];
            let taken = out.code.forward_short(opcode);
            let not_taken = out.code.forward_short(JMP_SHORT);
            out.code.bind(taken);
            let branch = out.code.forward(JMP);
            out.cold.push(Cold::Exit(branch, Addr(instruction.near_branch_target()), done));
            out.code.bind(not_taken);
        }
        Kind::InlinedReturn => {
            out.code.save(&[Rcx]);
            out.mark(Role::Inside, before.borrowing(&[Rcx]));
            out.code.load_through(Rcx, Rsp);
            out.mark(Role::Inside, before.borrowing(&[Rcx]));
            out.code.subtract_from_rcx(step.next.0);
            let expected = out.code.forward_short(JRCXZ);
            let branch = out.code.forward(JMP);
            out.cold.push(Cold::UnexpectedReturn(branch, Box::new(*step), before));
            out.code.bind(expected);
            out.code.restore(&[Rcx]);
            out.code.add(Rsp, 8);
        }
        Kind::Indirect => indirect(out, step, before),
    }
}

fn plain(out: &mut Writer, info: &mut InstructionInfoFactory, step: &Step, before: State) {
    let instruction = &step.fetched.instruction;
    if instruction.is_ip_rel_memory_operand() {
        return relocated(out, info, step, before);
    }
    if step.repeats() {
        out.mark(Role::Repeating, before);
    } else if out.marks.last().is_none_or(|last| last.at != out.code.here()) {
        out.mark(Role::Inside, before);
    }
    out.code.raw(step.fetched.bytes());
}

/// An instruction with a RIP-relative operand, which is out of reach from the cache.
fn relocated(out: &mut Writer, info: &mut InstructionInfoFactory, step: &Step, before: State) {
    let instruction = step.fetched.instruction;
    let address = instruction.ip_rel_memory_address();
    if instruction.code() == Code::Lea_r64_m
        && let Some(destination) = Gpr::containing(instruction.op0_register())
    {
        return out.code.set(destination, address);
    }
    let used = info.info(&instruction).used_registers();
    let is_free =
        |gpr: &Gpr| used.iter().all(|used| Gpr::containing(used.register()) != Some(*gpr));
    // These need no REX prefix, which would rule out `ah` and its like as other operands.
    let base = [Rsi, Rdi, Rbx, Rdx, Rbp].into_iter().find(is_free);
    let base = base.expect("no instruction uses five of these and has a memory operand");
    out.code.save(&[base]);
    out.code.set(base, address);
    out.mark(Role::Inside, before.borrowing(&[base]));
    out.code.encode(Ok(based_on(instruction, base)));
    let after = State::new(Ip::At(step.next), before.uncounted + 1);
    out.mark(Role::Boundary, after.borrowing(&[base]));
    out.code.restore(&[base]);
}

fn push_return_address(out: &mut Writer, step: &Step, before: State) {
    out.mark(Role::Inside, before);
    let literal = out.code.forward(PUSH_FROM);
    out.cold.push(Cold::Literal(literal, step.fetched.next()));
}

pub fn indirect(out: &mut Writer, step: &Step, before: State) {
    let instruction = &step.fetched.instruction;
    let is_return = matches!(instruction.code(), Code::Retnq | Code::Retnq_imm16);
    let before = before.borrowing(LOOKUP_REGISTERS);
    out.code.save(LOOKUP_REGISTERS);
    if instruction.is_ip_rel_memory_operand() {
        out.code.set(Rax, instruction.ip_rel_memory_address());
    }
    out.mark(Role::Inside, before);
    match is_return {
        true => out.code.load_through(Rax, Rsp),
        false => out.code.encode(Ok(load_of_target(instruction))),
    }
    // A branch to a non-canonical address faults before it has had any effect.
    out.mark(Role::TargetCheck, before);
    out.code.raw(&[0x0f, 0xb6, 0x08]); // movzx ecx, byte [rax]
    out.code.store(TARGET, Rax);
    if is_return {
        out.code.add(Rsp, instruction.stack_pointer_increment());
    } else if instruction.code() == Code::Call_rm64 {
        push_return_address(out, step, before);
    }

    let arrived = |uncounted| State::new(Ip::Target, uncounted).borrowing(LOOKUP_REGISTERS);
    out.mark(Role::Boundary, arrived(before.uncounted + 1));
    let spent = out.count(before.uncounted + 1);
    out.code.raw(&[0x0f, 0xb7, 0xc8]); // movzx ecx, ax
    out.code.relative(LEA_RAX, MISS);
    out.code.raw(&[0x8b, 0x8c, 0x88]); // mov ecx, [rax + 4 * rcx + distance]
    out.code.raw(&((TABLE.start - MISS) as u32).to_le_bytes());
    out.code.raw(ADD_RAX_TO_RCX);
    out.code.raw(JMP_RCX);
    out.code.bind(spent);
    out.trap(Trap::Leave, arrived(0));
}

/// Leaves if earlier string instructions have repeated enough, and else adds this one's count.
/// It also keeps the boundary before it apart from the place where it may stop half done.
pub fn count_repetitions(out: &mut Writer, before: State) {
    out.code.save(&[Rax, Rcx]);
    out.code.load(Rax, REPETITIONS);
    out.code.raw(ADD_RAX_TO_RCX);
    out.code.store(REPETITIONS, Rcx);
    out.code.difference(Rax, 0);
    let spent = out.code.branch_if_spent();
    let not_spent = out.code.forward_short(JMP_SHORT);
    out.code.bind(spent);
    out.trap(Trap::Leave, before.borrowing(&[Rax, Rcx]));
    out.code.bind(not_spent);
    out.code.restore(&[Rax, Rcx]);
}

/// The same instruction, with `[base]` as its memory operand.
fn based_on(mut instruction: Instruction, base: Gpr) -> Instruction {
    instruction.set_memory_base(base.operand());
    instruction.set_memory_displacement64(0);
    instruction.set_memory_displ_size(0);
    instruction
}

/// A `mov` of an indirect branch's target to `rax`, which for a RIP-relative one holds its address.
fn load_of_target(branch: &Instruction) -> Instruction {
    let mut load = *branch;
    load.set_code(Code::Mov_r64_rm64);
    load.set_has_repne_prefix(false);
    load.set_op1_kind(branch.op0_kind());
    load.set_op1_register(branch.op0_register());
    load.set_op0_kind(OpKind::Register);
    load.set_op0_register(Register::RAX);
    if branch.is_ip_rel_memory_operand() { based_on(load, Rax) } else { load }
}
