//! Works out which operand made an instruction fault.

use anyhow::Result;
use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, UsedMemory};
use trace_format::Addr;

use super::code::Space;
use super::flow;
use super::navigator::Navigator;
use super::place::{Place, State};
use super::report::Role;
use crate::debugger::{Signal, SignalInfo};

/// An access this near the stack pointer that faults has run off the stack.
const NEAR_STACK: u64 = 1 << 16;

pub struct Fault {
    pub signal: Signal,
    /// It is the thread's next one.
    pub instruction: Option<Instruction>,
    pub description: Option<String>,
    pub address: Option<Addr>,
    pub culprit: Culprit,
}

#[derive(Clone, Copy)]
pub enum Culprit {
    Operand(Role, Place),
    /// The instruction always faults, so the program meant to stop.
    Deliberate,
    None,
}

/// The thread has just faulted. If it had jumped to where there is no code, it goes back to the jump.
pub fn examine(nav: &mut Navigator) -> Result<Fault> {
    let life = nav.survey.threads.get(&nav.thread);
    let signal = life.and_then(|life| life.fault).map_or(Signal::SIGSEGV, |(_, signal, _)| signal);
    let reported = life.and_then(|life| life.fault_info).map(address_in).filter(|it| !it.is_null());
    let (space, ip) = (nav.space(), nav.registers()?.ip());
    let has_jumped = !space.is_code(ip) && nav.step_back()?;
    let (instruction, state) = (nav.instruction()?, nav.state()?);
    let mut fault =
        Fault { signal, instruction, description: None, address: None, culprit: Culprit::None };
    let Some(it) = instruction else { return Ok(fault) };

    let target = match it.flow_control() {
        FlowControl::Return => Some(Place::memory(Addr(state.registers.rsp), 8)),
        FlowControl::IndirectCall | FlowControl::IndirectBranch => flow::operand(&it, &state, 0),
        _ => None,
    };
    let target = target.and_then(|place| Some((place, Addr(state.read(place)?))));
    let is_trap = matches!(it.mnemonic(), Mnemonic::Ud2 | Mnemonic::Ud1 | Mnemonic::Hlt);
    match target.filter(|(_, target)| !space.is_code(*target)) {
        Some((place, target)) => {
            let verb = if it.flow_control() == FlowControl::Return { "return" } else { "jump" };
            (fault.description, fault.address) =
                (Some(format!("{verb} to {target}")), Some(target));
            fault.culprit = Culprit::Operand(Role::JumpTarget, place);
        }
        None if has_jumped => {
            (fault.description, fault.address) = (Some(format!("jump to {ip}")), Some(ip))
        }
        None if is_trap || signal == Signal::SIGTRAP => fault.culprit = Culprit::Deliberate,
        None if signal == Signal::SIGFPE
            && matches!(it.mnemonic(), Mnemonic::Div | Mnemonic::Idiv) =>
        {
            let divisor = flow::operand(&it, &state, 0);
            let is_zero = divisor.and_then(|divisor| state.read(divisor)) == Some(0);
            fault.description =
                Some(if is_zero { "division by zero" } else { "the quotient does not fit" }.into());
            fault.culprit =
                divisor.map_or(Culprit::None, |place| Culprit::Operand(Role::Divisor, place));
        }
        None if matches!(signal, Signal::SIGSEGV | Signal::SIGBUS) => {
            blame_access(&mut fault, &it, &state, &space, reported)
        }
        None => {}
    }
    Ok(fault)
}

fn address_in(info: SignalInfo) -> Addr {
    Addr(u64::from_le_bytes(std::array::from_fn(|at| info.0[16 + at])))
}

/// The kernel reports no address if it is not canonical, or if the access is not aligned.
fn blame_access(
    fault: &mut Fault,
    it: &Instruction,
    state: &State,
    space: &Space,
    reported: Option<Addr>,
) {
    let is_usable =
        |address: Addr| space.mapping_at(address).is_some_and(|mapping| mapping.protection != 0);
    let mut factory = InstructionInfoFactory::new();
    let operands = factory.info(it).used_memory().iter().filter_map(|operand| {
        Some((operand, Addr(operand.virtual_address(0, |register, _, _| state.term(register))?)))
    });
    let distance = |&(_, start): &(&UsedMemory, Addr)| match reported {
        Some(address) => address - start,
        None => is_usable(start).into(),
    };
    let Some((operand, start)) = operands.min_by_key(distance) else { return };
    let address = reported.unwrap_or(start);
    let verb = if matches!(operand.access(), OpAccess::Read | OpAccess::CondRead) {
        "read of"
    } else {
        "write to"
    };
    fault.address = Some(address);
    if !is_usable(address) && address.0.abs_diff(state.registers.rsp) < NEAR_STACK {
        fault.description = Some(format!("{verb} {address}, beyond the end of the stack"));
        return;
    }
    let remark = if reported.is_some() && is_usable(address) {
        ", which is mapped, but not for that"
    } else {
        ""
    };
    fault.description = Some(format!("{verb} {address}{remark}"));
    let (base, index) = (operand.base(), operand.index());
    let leads_to_memory =
        |register| state.term(register).is_some_and(|value| is_usable(Addr(value)));
    let is_base_sound = !base.is_gpr() || leads_to_memory(base) && !is_usable(address);
    fault.culprit = match index.is_gpr() && is_base_sound {
        true => Culprit::Operand(Role::Index, Place::register(index)),
        false if base.is_gpr() => Culprit::Operand(Role::Pointer, Place::register(base)),
        false => Culprit::None,
    };
}
