//! Puts back on a stack the functions that left it by a jump.
//!
//! An optimised `void drop(T *p) { free(p); }` jumps to `free`, so its frame is gone when the block is
//! freed. But its caller's `call` still names it, and its own code shows the jump.

use iced_x86::{Code, Instruction, Mnemonic};
use trace_format::{Addr, Span};

use super::{Activation, Space, instruction_at, instructions_in};
use crate::debugger::Debugger;

/// No more jumps than this are looked for between a call and the function that is running.
const MOST_JUMPS: usize = 3;

/// Both stacks are innermost first.
pub fn with_tail_calls(
    debugger: &Debugger,
    space: &Space,
    stack: &[Activation],
) -> Vec<Activation> {
    let (code, mut whole) = (Functions { debugger, space }, Vec::new());
    for (depth, callee) in stack.iter().enumerate() {
        whole.push(*callee);
        let between = stack.get(depth + 1).and_then(|caller| code.between(*caller, *callee));
        whole.extend(between.into_iter().flatten().rev());
    }
    whole
}

struct Functions<'a> {
    debugger: &'a Debugger,
    space: &'a Space,
}

impl Functions<'_> {
    /// Outermost first.
    fn between(&self, caller: Activation, callee: Activation) -> Option<Vec<Activation>> {
        // Go has no tail calls, and its runtime fakes calls from the middle of a function.
        if !caller.follows_call || self.space.image_at(caller.within())?.module.is_go {
            return None;
        }
        let (called, running) = (self.called_at(caller.ip)?, callee.within());
        if self.may_be_in(running, called) {
            return None;
        }
        let at = |ip, follows_call| Activation { ip, follows_call, frame: None };
        let exits = self.exits(called);
        match &self.ways(called, running, MOST_JUMPS)[..] {
            [only] => Some(only.iter().map(|next| at(*next, true)).collect()),
            [] if !exits.iter().any(|jump| jump.is_jmp_near_indirect()) => None,
            // The function was entered, but which jump left it is not known.
            _ => Some(vec![at(called.start, false)]),
        }
    }

    fn called_at(&self, return_address: Addr) -> Option<Span> {
        let call = |length: u64| {
            let call = instruction_at(self.debugger, return_address - length)?;
            let is_call = matches!(call.code(), Code::Call_rel32_64 | Code::Call_rm64);
            let target =
                self.target(&call).filter(|_| is_call && call.next_ip() == return_address.0)?;
            self.space.function_at(target).filter(|function| function.start == target)
        };
        call(5).or_else(|| call(6))
    }

    /// Each series of jumps that leads from a function to the one at `to`, as the addresses after them.
    fn ways(&self, from: Span, to: Addr, most: usize) -> Vec<Vec<Addr>> {
        let mut ways = Vec::new();
        for jump in self.exits(from) {
            let after = Addr(jump.next_ip());
            match self.target(&jump).and_then(|target| self.space.function_at(target)) {
                Some(next) if self.may_be_in(to, next) => ways.push(vec![after]),
                Some(next) if most > 1 && !self.are_one(next, from) => {
                    let onward = self.ways(next, to, most - 1).into_iter();
                    ways.extend(onward.map(|rest| [vec![after], rest].concat()));
                }
                _ => {}
            }
        }
        ways
    }

    fn exits(&self, function: Span) -> Vec<Instruction> {
        let mut code = instructions_in(self.debugger, function).unwrap_or_default();
        code.retain(|it| {
            let is_direct = it.is_jmp_short_or_near() || it.is_jcc_short_or_near();
            it.is_jmp_near_indirect()
                || is_direct && !function.contains(Addr(it.near_branch_target()))
        });
        code
    }

    /// Where a call or a jump leads, beyond any linkage table. It is `None` if that depends on a register.
    fn target(&self, branch: &Instruction) -> Option<Addr> {
        if branch.is_ip_rel_memory_operand() {
            let (slot, mut word) = (Addr(branch.ip_rel_memory_address()), [0; 8]);
            // A variable may have led elsewhere at the time of the call.
            let is_fixed = self.space.variable_at(slot).is_none();
            let is_read = is_fixed && self.debugger.read_memory(slot, &mut word) == word.len();
            return is_read.then(|| Addr(u64::from_le_bytes(word)));
        }
        let target = Addr(branch.near_branch_target());
        if self.space.function_at(target).is_some() {
            return Some(target);
        }
        let first = instruction_at(self.debugger, target)?;
        let jump = match first.mnemonic() {
            Mnemonic::Endbr64 => instruction_at(self.debugger, Addr(first.next_ip()))?,
            _ => first,
        };
        (jump.is_jmp_near_indirect() && jump.is_ip_rel_memory_operand())
            .then(|| self.target(&jump))?
    }

    /// A stripped library with no unwind tables, such as musl, shows only which module an address is in.
    fn may_be_in(&self, address: Addr, function: Span) -> bool {
        let image = |address| self.space.image_at(address).map(std::ptr::from_ref);
        match self.space.function_at(address) {
            Some(known) => self.are_one(known, function),
            None => image(address) == image(function.start),
        }
    }

    /// Compilers set parts of a function apart, under names such as `parse.cold`.
    fn are_one(&self, a: Span, b: Span) -> bool {
        let stem = |function: Span| {
            let image = self.space.image_at(function.start)?;
            let name = &image.module.symbol_at(image.own(function.start))?.name;
            [".cold", ".part."].iter().find_map(|it| Some(name.split_once(it)?.0)).or(Some(name))
        };
        a == b || stem(a).is_some_and(|name| Some(name) == stem(b))
    }
}
