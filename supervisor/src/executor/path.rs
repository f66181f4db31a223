//! Chooses the instructions of a block.
//!
//! Counting costs a few cycles each time that a block is left, so a block is a likely path rather
//! than a straight line: it runs past conditional branches, round a loop that returns to its start,
//! and through short functions.

use iced_x86::{Code, FlowControl, Instruction, Mnemonic};
use rrpage::layout::ENTRY;
use trace_format::{Addr, Span};

use super::source::{Fetched, MAX_INSTRUCTION_LENGTH, Source};
use super::{watch, x87};

/// A longer function is not copied into its callers.
const MAX_INLINED_INSTRUCTIONS: usize = 24;

#[derive(Clone, Copy)]
pub struct Step {
    pub fetched: Fetched,
    pub kind: Kind,
    /// Where the path goes on. It is not used after an indirect branch.
    pub next: Addr,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Plain,
    Jump,
    Call,
    /// `jcc`, whose other way leaves the block.
    Conditional,
    /// `jrcxz` and `loop`, which reach only 127 bytes. The path does not take them.
    ShortConditional,
    /// A `ret` that is expected to undo a call in the same block.
    InlinedReturn,
    /// A `jmp`, `call` or `ret`, and the last step.
    Indirect,
}

/// What follows the last step.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum End {
    Indirect,
    Block(Addr),
    /// A block that will hardly be reached, since the last step always raises a signal.
    Unlikely(Addr),
    Syscall(Addr),
    /// An instruction that has to run at its own address, or that cannot be fetched.
    InPlace(Addr),
}

pub struct Path {
    pub steps: Vec<Step>,
    pub end: End,
}

impl Path {
    /// A path of at most `limit` instructions, which is at least one.
    pub fn choose(source: &mut Source, start: Addr, limit: usize) -> Self {
        let mut steps: Vec<Step> = Vec::new();
        // The steps that are calls and have not returned.
        let mut calls: Vec<usize> = Vec::new();
        let mut lap = None;
        let mut address = start;
        let end = loop {
            if address == start && !steps.is_empty() {
                lap.get_or_insert(steps.len());
            }
            let whole_laps_done =
                address == start && lap.is_some_and(|lap| steps.len() + lap > limit);
            let callee_too_long =
                calls.first().is_some_and(|call| steps.len() - call > MAX_INLINED_INSTRUCTIONS);
            if steps.len() == limit || whole_laps_done || callee_too_long {
                break End::Block(address);
            }
            let mut step = match Step::at(source, address) {
                Ok(step) => step,
                // Only the start of a block is checked for changes to such an instruction.
                Err(end) if steps.is_empty() => break end,
                Err(_) => break End::Block(address),
            };
            let instruction = &step.fetched.instruction;
            match step.kind {
                Kind::Call => calls.push(steps.len()),
                Kind::Conditional if instruction.near_branch_target() == start.0 => {
                    step.next = start;
                }
                Kind::Indirect if instruction.code() == Code::Retnq => {
                    if let Some(call) = calls.pop() {
                        (step.kind, step.next) = (Kind::InlinedReturn, steps[call].fetched.next());
                    }
                }
                _ => {}
            }
            steps.push(step);
            address = step.next;
            if step.kind == Kind::Indirect {
                break End::Indirect;
            } else if always_raises(&step.fetched.instruction) {
                break End::Unlikely(address);
            } else if joins_other_code(&step, start) {
                break End::Block(address);
            }
        };
        if let Some(&call) = calls.first() {
            steps.truncate(call + 1);
            return Self { end: End::Block(steps[call].next), steps };
        }
        Self { steps, end }
    }

    /// The memory that the path was read from.
    pub fn sources(&self) -> Vec<Span> {
        let mut spans: Vec<Span> = Vec::new();
        for Step { fetched, .. } in &self.steps {
            match spans.last_mut() {
                Some(last) if last.end() == fetched.address() => {
                    *last = Span::between(last.start, fetched.next());
                }
                _ => spans.push(Span::between(fetched.address(), fetched.next())),
            }
        }
        if let End::Syscall(start) | End::InPlace(start) = self.end {
            spans.push(Span { start, length: MAX_INSTRUCTION_LENGTH as u64 });
        }
        spans.sort_by_key(|span| span.start);
        spans.dedup();
        spans
    }
}

/// A call into the vsyscall page counts as a syscall.
const VSYSCALL_PAGE: Addr = Addr(0xffff_ffff_ff60_0000);

impl Step {
    /// The instruction at `address`, or why no block can hold it.
    pub fn at(source: &mut Source, address: Addr) -> Result<Self, End> {
        if address == ENTRY || address.page_down() == VSYSCALL_PAGE {
            return Err(End::Syscall(address));
        }
        let fetched = source.fetch(address).ok_or(End::InPlace(address))?;
        let instruction = &fetched.instruction;
        let kind = match instruction.code() {
            Code::Syscall | Code::Sysenter => return Err(End::Syscall(address)),
            Code::Int_imm8 if instruction.immediate8() == 0x80 => {
                return Err(End::Syscall(address));
            }
            Code::Jmp_rel8_64 | Code::Jmp_rel32_64 => Kind::Jump,
            Code::Call_rel32_64 => Kind::Call,
            Code::Jmp_rm64 | Code::Call_rm64 | Code::Retnq | Code::Retnq_imm16 => Kind::Indirect,
            _ if instruction.is_jcc_short_or_near() => Kind::Conditional,
            _ if instruction.is_jcx_short() || instruction.is_loop() || instruction.is_loopcc() => {
                Kind::ShortConditional
            }
            _ if x87::stores_instruction_pointer(instruction) => return Err(End::InPlace(address)),
            _ => match instruction.flow_control() {
                FlowControl::Next | FlowControl::Interrupt | FlowControl::Exception => Kind::Plain,
                _ => return Err(End::InPlace(address)),
            },
        };
        let next = match kind {
            Kind::Jump | Kind::Call => Addr(instruction.near_branch_target()),
            _ => fetched.next(),
        };
        Ok(Self { fetched, kind, next })
    }

    pub fn repeats(&self) -> bool {
        watch::is_repeated(&self.fetched.instruction)
    }
}

fn always_raises(instruction: &Instruction) -> bool {
    matches!(instruction.flow_control(), FlowControl::Interrupt | FlowControl::Exception)
        || instruction.mnemonic() == Mnemonic::Hlt
}

/// Whether the step jumps back to the head of a loop that is better off in a block of its own.
fn joins_other_code(step: &Step, start: Addr) -> bool {
    step.kind == Kind::Jump && step.next != start && step.next <= step.fetched.address()
}
