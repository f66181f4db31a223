//! Finds the calls that a thread is inside.

use std::collections::HashSet;

use iced_x86::{
    Code, Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register,
};
use trace_format::{Addr, Registers};

use super::{Space, instruction_at};
use crate::debug_info::tables::{Caller, Known, RIP, RSP};
use crate::debugger::{Debugger, Gpr};

/// The general registers, in the order of their DWARF numbers.
#[rustfmt::skip]
pub const DWARF_ORDER: [Gpr; 16] = {
    use Gpr::*;
    [Rax, Rdx, Rcx, Rbx, Rsi, Rdi, Rbp, Rsp, R8, R9, R10, R11, R12, R13, R14, R15]
};

/// What lies beyond these is start-up code, or is on another stack.
const OUTERMOST: [&str; 7] = [
    "main",
    "runtime.main",
    "runtime.goexit",
    "runtime.mcall",
    "runtime.morestack",
    "runtime.mstart",
    "runtime.systemstack",
];

/// How many instructions are read to find the `ret` of a function that has no unwind table.
const LONGEST_WAY_OUT: usize = 2000;

/// One call of a function, as the machine knows it: with no regard to inlining.
#[derive(Clone, Copy, Debug)]
pub struct Activation {
    /// The next instruction.
    pub ip: Addr,
    pub follows_call: bool,
    /// The stack pointer before the call, which tells this call from others of the same function.
    pub frame: Option<u64>,
}

impl Activation {
    /// An address in the instruction that the function is at.
    pub fn within(self) -> Addr {
        self.ip - u64::from(self.follows_call)
    }
}

/// Innermost first. It ends where the next caller cannot be known.
pub fn unwind(
    debugger: &Debugger,
    space: &Space,
    registers: Registers,
    limit: usize,
) -> Vec<Activation> {
    let read = |address| {
        let mut word = [0; 8];
        (debugger.read_memory(Addr(address), &mut word) == 8).then(|| u64::from_le_bytes(word))
    };
    let mut known: Known = std::array::from_fn(|number| {
        Some(DWARF_ORDER.get(number).map_or(registers.rip, |gpr| gpr.get(registers)))
    });
    let (mut stack, mut follows_call) = (Vec::new(), false);
    while let Some(ip) = known[RIP].map(Addr).filter(|_| stack.len() < limit) {
        let mut activation = Activation { ip, follows_call, frame: None };
        if !stack.is_empty() && !space.is_code(activation.within()) {
            break;
        }
        let image = space.image_at(activation.within());
        let caller = image.and_then(|image| {
            image.module.tables.caller(image.own(activation.within()), &known, &read)
        });
        let caller = caller.or_else(|| caller_by_reading(debugger, ip, known, &read));
        activation.frame = caller.as_ref().and_then(|caller| caller.registers[RSP]);
        stack.push(activation);
        let symbol = image.and_then(|image| image.module.symbol_at(image.own(activation.within())));
        let is_last =
            symbol.is_some_and(|it| OUTERMOST.contains(&it.name.trim_end_matches(".abi0")));
        match caller {
            Some(caller)
                if !is_last && (caller.was_interrupted || activation.frame > known[RSP]) =>
            {
                (known, follows_call) = (caller.registers, !caller.was_interrupted);
            }
            _ => break,
        }
    }
    stack
}

/// musl, the vDSO and generated code have no unwind tables. But the way from an instruction to a
/// `ret` shows what the function will take off the stack.
fn caller_by_reading(
    debugger: &Debugger,
    ip: Addr,
    known: Known,
    read: &dyn Fn(u64) -> Option<u64>,
) -> Option<Caller> {
    let (mut ways, mut seen) = (vec![(ip, known)], HashSet::new());
    while let Some((ip, mut known)) = ways.pop().filter(|_| seen.len() < LONGEST_WAY_OUT) {
        let Some(instruction) = instruction_at(debugger, ip).filter(|_| seen.insert(ip)) else {
            continue;
        };
        let (next, target) = (Addr(instruction.next_ip()), Addr(instruction.near_branch_target()));
        match instruction.flow_control() {
            FlowControl::Return => {
                known[RIP] = known[RSP].and_then(read);
                known[RSP] = known[RSP].map(|rsp| rsp.wrapping_add(8));
                if known[RIP].is_some_and(|address| follows_a_call(debugger, Addr(address))) {
                    return Some(Caller { registers: known, was_interrupted: false });
                }
            }
            FlowControl::UnconditionalBranch => ways.push((target, known)),
            FlowControl::ConditionalBranch => ways.extend([(target, known), (next, known)]),
            FlowControl::IndirectBranch => {}
            FlowControl::Call | FlowControl::IndirectCall => ways.push((next, known)),
            // Padding follows a call that never returns, and another function follows that.
            _ if instruction.mnemonic() == Mnemonic::Int3 => {}
            _ => {
                if move_stack(&instruction, &mut known, read).is_some() {
                    ways.push((next, known));
                }
            }
        }
    }
    None
}

/// Does to the registers what an instruction does to the stack pointer, if that can be known.
fn move_stack(
    instruction: &Instruction,
    known: &mut Known,
    read: &dyn Fn(u64) -> Option<u64>,
) -> Option<()> {
    const RBP: usize = 6;
    let number =
        |register| DWARF_ORDER.iter().position(|it| Some(*it) == Gpr::containing(register));
    let is_for_rsp =
        instruction.op0_kind() == OpKind::Register && instruction.op0_register() == Register::RSP;
    let rsp = known[RSP]?;
    known[RSP] = Some(match instruction.mnemonic() {
        Mnemonic::Pop => {
            known[number(instruction.op0_register())?] = read(rsp);
            rsp.wrapping_add(8)
        }
        Mnemonic::Leave => {
            let base = known[RBP]?;
            known[RBP] = read(base);
            base.wrapping_add(8)
        }
        _ if !is_for_rsp => rsp.wrapping_add_signed(instruction.stack_pointer_increment().into()),
        Mnemonic::Add => rsp.wrapping_add(instruction.try_immediate(1).ok()?),
        Mnemonic::Sub => rsp.wrapping_sub(instruction.try_immediate(1).ok()?),
        Mnemonic::Mov => known[number(instruction.op1_register())?]?,
        Mnemonic::Lea if instruction.memory_index() == Register::None => known
            [number(instruction.memory_base())?]?
        .wrapping_add(instruction.memory_displacement64()),
        _ => return None,
    });
    if instruction.mnemonic() == Mnemonic::Mov && instruction.op1_register() == Register::RSP {
        known[number(instruction.op0_register())?] = Some(rsp);
    }
    Some(())
}

fn follows_a_call(debugger: &Debugger, address: Addr) -> bool {
    let mut code = [0; 7];
    debugger.read_memory(address - 7, &mut code) == code.len()
        && (0..6).map(|start| &code[start..]).any(|bytes| {
            let call = Decoder::new(64, bytes, DecoderOptions::NONE).decode();
            call.len() == bytes.len()
                && matches!(call.code(), Code::Call_rel32_64 | Code::Call_rm64)
        })
}
