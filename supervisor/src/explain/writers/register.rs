//! Finds the last instruction of a thread that wrote a register.
//!
//! Stepping back is exact, but a value can sit in a register for a billion instructions. So the search
//! *leaps*: it puts breakpoints on those instructions of the present function that can write the
//! register, and on the ways into the function, and runs back to the last of them. A leap counts only
//! if the register then has the value that it should. Otherwise the search returns, and steps.

use anyhow::Result;
use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Register};
use trace_format::{Addr, Span};

use super::{Writer, older_than_trace};
use crate::debugger::Gpr;
use crate::explain::allocator::Allocator;
use crate::explain::code::{self, DWARF_ORDER, Space};
use crate::explain::flow::{self, Flow};
use crate::explain::navigator::{Breakpoint, Navigator};
use crate::explain::place::{Cell, Place};

/// The search gives up after this many steps with no leap.
const MOST_STEPS: u32 = 5000;

/// The System V ABI has a function leave these as it found them. Go's has none such.
const PRESERVED: [Register; 6] =
    [Register::RBX, Register::RBP, Register::R12, Register::R13, Register::R14, Register::R15];

enum Leap {
    To(Writer),
    /// It has come to an earlier instruction, which does not write the place.
    Landed,
    /// The next instruction is itself a way in, so what came before takes a step.
    Needless,
    Failed,
}

pub fn last_writer(
    nav: &mut Navigator,
    allocator: &Allocator,
    place: Place,
    value: u64,
) -> Result<Writer> {
    let (mut steps, mut unleapable) = (0, None::<Span>);
    while steps < MOST_STEPS {
        steps += 1;
        if !nav.step_back()? {
            return Ok(Writer::Nothing(older_than_trace(nav)));
        }
        let ip = nav.registers()?.ip();
        if allocator.result_at(ip).is_some_and(|result| place.start == Cell::of(result, 0)) {
            return Ok(Writer::Allocator);
        }
        if let Some(writer) = next_instruction_if_it_writes(nav, place)? {
            return Ok(writer);
        }
        if nav.read(place)? != Some(value) {
            return Ok(Writer::Lost(format!("the kernel set {place}, as it does for a signal")));
        }
        let Cell::Register(whole, _) = place.start else { continue };
        if unleapable.is_some_and(|function| function.contains(ip)) {
            continue;
        }
        let space = nav.space();
        match leap(nav, &space, whole, place, value)? {
            Leap::To(writer) => return Ok(writer),
            Leap::Landed => steps = 0,
            Leap::Needless => {}
            Leap::Failed => unleapable = space.function_at(ip),
        }
    }
    Ok(Writer::Lost(format!(
        "{place} kept it for {MOST_STEPS} instructions, in code whose functions are not known"
    )))
}

fn next_instruction_if_it_writes(nav: &Navigator, place: Place) -> Result<Option<Writer>> {
    let Some(instruction) = nav.instruction()? else { return Ok(None) };
    let write = flow::write_to(&instruction, &nav.state()?, place);
    Ok(write.map(|write| Writer::Instruction(instruction, write)))
}

fn leap(
    nav: &mut Navigator,
    space: &Space,
    whole: Register,
    place: Place,
    value: u64,
) -> Result<Leap> {
    let ip = nav.registers()?.ip();
    let (Some(function), &[own, caller]) =
        (Function::at(nav, space, ip), &nav.stack(space, 2)?[..])
    else {
        return Ok(Leap::Failed);
    };
    let Some(frame) = own.frame else { return Ok(Leap::Failed) };
    let call = caller.follows_call.then(|| call_before(nav, space, caller.ip)).flatten();
    let is_go = space.image_at(ip).is_some_and(|image| image.module.is_go);
    let may_skip_calls = PRESERVED.contains(&whole) && !is_go;

    let start = nav.spot()?;
    for skips_calls in [true, false].into_iter().filter(|skips| may_skip_calls || !skips) {
        let mut stops = function.ways_in(skips_calls);
        if stops.contains(&ip) {
            return Ok(Leap::Needless);
        }
        stops.extend(function.writers_of(whole));
        if run_back_within(nav, space, frame, &stops, call)? {
            match next_instruction_if_it_writes(nav, place)? {
                Some(writer) if yields(nav, &writer, place, value)? => return Ok(Leap::To(writer)),
                None if nav.read(place)? == Some(value) => return Ok(Leap::Landed),
                _ => {}
            }
        }
        nav.return_to(&start)?;
    }
    Ok(Leap::Failed)
}

/// Goes back to the last of `stops` that the call with this frame passed. It returns false if it
/// comes first to `call`, which began it: the function was then entered by some other way.
fn run_back_within(
    nav: &mut Navigator,
    space: &Space,
    frame: u64,
    stops: &[Addr],
    call: Option<Addr>,
) -> Result<bool> {
    let mut breakpoints: Vec<_> = stops.iter().copied().chain(call).map(Breakpoint::at).collect();
    let mut is_exact = false;
    while nav.run_back(&breakpoints)? {
        let registers = nav.registers()?;
        if Some(registers.ip()) == call && registers.rsp == frame {
            return Ok(false);
        }
        if stops.contains(&registers.ip()) && nav.stack(space, 1)?[0].frame == Some(frame) {
            return Ok(true);
        }
        // Recursion and other threads pass the same places. Conditions cost more, so they wait for that.
        if !std::mem::replace(&mut is_exact, true) {
            let call = call.filter(|call| !stops.contains(call));
            let at_call = call.map(|call| Breakpoint::when_equal(call, Gpr::Rsp, frame));
            breakpoints =
                stops.iter().map(|at| in_frame(space, *at, frame)).chain(at_call).collect();
        }
    }
    Ok(false)
}

fn in_frame(space: &Space, address: Addr, frame: u64) -> Breakpoint {
    let rule = space.image_at(address).and_then(|it| it.module.tables.frame_rule(it.own(address)));
    match rule.and_then(|(register, offset)| Some((*DWARF_ORDER.get(register)?, offset))) {
        Some((base, offset)) => {
            Breakpoint::when_equal(address, base, frame.wrapping_sub(offset as u64))
        }
        None => Breakpoint::at(address),
    }
}

/// Whether the next instruction gives the place the value that it was found with.
fn yields(nav: &mut Navigator, writer: &Writer, place: Place, value: u64) -> Result<bool> {
    let Writer::Instruction(_, write) = writer else { return Ok(false) };
    let result = match write.flow {
        Flow::Copy(source) => nav.read(source)?,
        Flow::Input => return Ok(true),
        _ => {
            let before = nav.spot()?;
            nav.step_forward()?;
            let result = nav.read(write.part)?;
            nav.return_to(&before)?;
            result
        }
    };
    Ok(result == Some(place.part_of(value, write.part)))
}

/// The address of the call instruction that returns to `next`.
pub fn call_before(nav: &Navigator, space: &Space, next: Addr) -> Option<Addr> {
    let instructions = code::instructions_in(nav.debugger, space.function_at(next - 1)?)?;
    instructions.iter().find(|it| is_call(it) && it.next_ip() == next.0).map(|call| Addr(call.ip()))
}

fn is_call(instruction: &Instruction) -> bool {
    instruction.is_call_near() || instruction.is_call_near_indirect()
}

/// A function, with the parts that it jumps to, such as the cold code that compilers set apart.
struct Function {
    parts: Vec<Span>,
    instructions: Vec<Instruction>,
}

impl Function {
    fn at(nav: &Navigator, space: &Space, address: Addr) -> Option<Self> {
        let mut parts = vec![space.function_at(address)?];
        let mut instructions = code::instructions_in(nav.debugger, parts[0])?;
        let jumps = instructions.iter().filter(|it| {
            matches!(
                it.flow_control(),
                FlowControl::ConditionalBranch | FlowControl::UnconditionalBranch
            )
        });
        for target in jumps.map(|jump| Addr(jump.near_branch_target())) {
            if !parts.iter().any(|part| part.contains(target)) {
                parts.extend(space.function_at(target));
            }
        }
        for part in &parts[1..] {
            instructions.extend(code::instructions_in(nav.debugger, *part)?);
        }
        Some(Self { parts, instructions })
    }

    fn ways_in(&self, skips_calls: bool) -> Vec<Addr> {
        let calls = self.instructions.iter().filter(|it| !skips_calls && is_call(it));
        let returns = calls.map(|call| Addr(call.next_ip()));
        let returns = returns.filter(|next| self.parts.iter().any(|part| part.contains(*next)));
        self.parts.iter().map(|part| part.start).chain(returns).collect()
    }

    fn writers_of(&self, whole: Register) -> impl Iterator<Item = Addr> {
        let mut factory = InstructionInfoFactory::new();
        let writers =
            self.instructions.iter().filter(move |it| flow::may_write(&mut factory, it, whole));
        writers.map(|writer| Addr(writer.ip()))
    }
}
