//! Translates a path into a block.
//!
//! Translated code never uses the program's stack, and keeps its flags by computing with `lea` and
//! testing with `jrcxz`. When it needs registers it borrows them, and the marks say which.

use iced_x86::{Code, Instruction, InstructionInfoFactory, OpAccess, OpKind, Register};
use trace_format::{Addr, Span};

use super::Gpr::{self, Rax, Rbp, Rbx, Rcx, Rdi, Rdx, Rsi, Rsp};
use super::assembler::*;
use super::block::{Block, Ip, Mark, Role, State, Trap};
use super::layout::{
    BRANCHES, COUNTER, LATEST_HIT, MAX_BLOCK_BYTES, MISS, REPETITIONS, TABLE, TARGET,
};
use super::path::{End, Kind, Path, Step};
use super::probe::Site;
use super::{Access, OnHit, verify, watch};

/// What an indirect branch borrows until it has arrived.
pub const LOOKUP_REGISTERS: &[Gpr] = &[Rax, Rcx];

/// Where blocks do more than the program does.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Hooks {
    pub probe: Option<Site>,
    /// In order, each with the routine of its conditions.
    pub breakpoints: Vec<(Addr, Option<Addr>)>,
    pub watched: Option<Access>,
    pub on_hit: OnHit,
    pub counts_branches: bool,
}

/// The hooks that the first instruction goes without.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Skip {
    pub probe: bool,
    pub breakpoint: bool,
    pub watchpoints: bool,
}

pub struct Translation {
    pub block: Block,
    pub bytes: Vec<u8>,
    /// A `jmp` to [`MISS`], taken by an indirect branch that is meant for another block.
    pub wrong_target: Addr,
    /// Traps that are to become jumps.
    pub links: Vec<Link>,
}

#[derive(Clone, Copy)]
pub struct Link {
    pub at: Addr,
    pub target: Addr,
    pub likely: bool,
}

/// Code that is rarely run, and so goes at the end of the block.
enum Cold {
    Exit(Forward, Addr, u8),
    Stale(Vec<Forward>, State),
    UnexpectedReturn(Forward, Box<Step>, State),
    Literal(Forward, Addr),
    Probe(Forward, Addr, State),
}

struct Emitter<'a> {
    code: Assembler,
    hooks: &'a Hooks,
    info: InstructionInfoFactory,
    marks: Vec<Mark>,
    links: Vec<Link>,
    cold: Vec<Cold>,
}

pub fn translate(start: Addr, path: &Path, at: Addr, hooks: &Hooks, skip: Skip) -> Translation {
    let mut emitter = Emitter {
        code: Assembler::new(at),
        hooks,
        info: InstructionInfoFactory::new(),
        marks: Vec::with_capacity(2 * path.steps.len()),
        links: Vec::new(),
        cold: Vec::new(),
    };
    let wrong_target = emitter.indirect_entry(start);
    let entry = emitter.code.here();
    emitter.body(path, skip);
    while let Some(cold) = emitter.cold.pop() {
        emitter.cold_code(cold);
    }
    // Retiring the block writes a jump over its entry.
    while emitter.code.here() - entry < JMP_LENGTH as u64 {
        emitter.code.raw(&[INT3]);
    }

    let Emitter { code, marks, links, .. } = emitter;
    let span = Span::between(at, code.here());
    assert!(span.length <= MAX_BLOCK_BYTES);
    let block = Block { start, sources: path.sources(), code: span, entry, marks };
    Translation { block, bytes: code.finish(), wrong_target, links }
}

impl Emitter<'_> {
    fn mark(&mut self, role: Role, state: State) {
        self.marks.push(Mark { at: self.code.here(), role, state });
    }

    fn trap(&mut self, trap: Trap, state: State) {
        self.mark(Role::Trap(trap), state);
        self.code.raw(&[INT3]);
    }

    /// Where indirect branches arrive, with their target in `rax`.
    fn indirect_entry(&mut self, start: Addr) -> Addr {
        self.code.load(Rax, TARGET);
        self.code.difference(Rax, start.0);
        let right_target = self.code.forward_short(JRCXZ);
        let wrong_target = self.code.here();
        self.code.relative(JMP, MISS);
        self.code.bind(right_target);
        self.code.restore(LOOKUP_REGISTERS);
        wrong_target
    }

    fn body(&mut self, path: &Path, mut skip: Skip) {
        let checks = verify::plan(&path.steps, &mut self.info);
        for (done, (step, check)) in path.steps.iter().zip(checks).enumerate() {
            let state = State::new(Ip::At(step.fetched.address()), done as u8);
            self.mark(Role::Boundary, state);
            let differences = check.emit(&mut self.code);
            if !differences.is_empty() {
                self.cold.push(Cold::Stale(differences, state));
            }
            if step.repeats() {
                self.count_repetitions(state);
            }
            self.run_hooks(step.fetched.address(), state, skip);
            if !std::mem::take(&mut skip).watchpoints {
                self.check_accesses(step, state);
            }
            self.count_branch(step);
            self.step(step, state);
            let used = self.info.info(&step.fetched.instruction).used_registers().iter();
            let written =
                used.filter(|it| !matches!(it.access(), OpAccess::Read | OpAccess::CondRead));
            self.code.outdate(written.filter_map(|it| Gpr::containing(it.register())));
        }
        let done = path.steps.len() as u8;
        let (address, trap) = match path.end {
            End::Indirect => return,
            End::Block(target) => return self.exit(target, done, true),
            End::Unlikely(target) => return self.exit(target, done, false),
            End::Syscall(address) => (address, Trap::Syscall),
            End::InPlace(address) => (address, Trap::InPlace),
        };
        let state = State::new(Ip::At(address), done);
        self.run_hooks(address, state, skip);
        self.trap(trap, state);
    }

    fn run_hooks(&mut self, address: Addr, state: State, skip: Skip) {
        if let Some(site) = self.hooks.probe.filter(|site| site.address == address && !skip.probe) {
            let (passed, back) = site.emit(&mut self.code);
            self.cold.push(Cold::Probe(passed, back, state));
        }
        let breakpoints = &self.hooks.breakpoints;
        if let Ok(index) = breakpoints.binary_search_by_key(&address, |(address, _)| *address)
            && !skip.breakpoint
        {
            self.breakpoint(breakpoints[index].1, state);
        }
    }

    fn breakpoint(&mut self, conditions: Option<Addr>, state: State) {
        let borrowed = if conditions.is_some() { QUESTION_REGISTERS } else { &[Rcx] };
        self.code.save(borrowed);
        let missed = conditions.map(|routine| self.code.ask(routine));
        match self.hooks.on_hit {
            OnHit::Stop => self.trap(Trap::Breakpoint, state.borrowing(borrowed)),
            OnHit::Note => {
                self.code.load(Rcx, COUNTER);
                self.code.add(Rcx, state.uncounted.into());
                self.code.store(LATEST_HIT, Rcx);
            }
        }
        missed.into_iter().for_each(|missed| self.code.bind(missed));
        self.code.restore(borrowed);
    }

    fn check_accesses(&mut self, step: &Step, state: State) {
        let Some(watched) = self.hooks.watched else { return };
        let (role, state) = (Role::Trap(Trap::Suspect), state.borrowing(QUESTION_REGISTERS));
        let instruction = &step.fetched.instruction;
        watch::emit_checks(&mut self.code, &mut self.info, instruction, watched, |code| {
            self.marks.push(Mark { at: code.here(), role, state });
            code.raw(&[INT3]);
        });
    }

    /// Nothing can stop the thread between this and the branch itself.
    fn count_branch(&mut self, step: &Step) {
        let is_conditional = matches!(step.kind, Kind::Conditional | Kind::ShortConditional);
        if is_conditional && self.hooks.counts_branches {
            self.code.save(&[Rcx]);
            self.code.load(Rcx, BRANCHES);
            self.code.add(Rcx, 1);
            self.code.store(BRANCHES, Rcx);
            self.code.restore(&[Rcx]);
        }
    }

    fn step(&mut self, step: &Step, before: State) {
        let instruction = &step.fetched.instruction;
        let done = before.uncounted + 1;
        match step.kind {
            Kind::Plain => self.plain(step, before),
            Kind::Jump => {}
            Kind::Call => self.push_return_address(step, before),
            Kind::Conditional => {
                let taken = Addr(instruction.near_branch_target());
                // iced numbers the conditions from 1, in the order of their opcodes.
                let opcode = 0x80 | (instruction.condition_code() as u8 - 1);
                let (opcode, other) = match step.next == taken {
                    true => (opcode ^ 1, step.fetched.next()),
                    false => (opcode, taken),
                };
                let branch = self.code.forward(&[0x0f, opcode]);
                self.cold.push(Cold::Exit(branch, other, done));
            }
            Kind::ShortConditional => {
                let opcode = &step.fetched.bytes()[..instruction.len() - 1];
                let taken = self.code.forward_short(opcode);
                let not_taken = self.code.forward_short(JMP_SHORT);
                self.code.bind(taken);
                let branch = self.code.forward(JMP);
                self.cold.push(Cold::Exit(branch, Addr(instruction.near_branch_target()), done));
                self.code.bind(not_taken);
            }
            Kind::InlinedReturn => {
                self.code.save(&[Rcx]);
                self.mark(Role::Inside, before.borrowing(&[Rcx]));
                self.code.load_through(Rcx, Rsp);
                self.mark(Role::Inside, before.borrowing(&[Rcx]));
                self.code.subtract_from_rcx(step.next.0);
                let expected = self.code.forward_short(JRCXZ);
                let branch = self.code.forward(JMP);
                self.cold.push(Cold::UnexpectedReturn(branch, Box::new(*step), before));
                self.code.bind(expected);
                self.code.restore(&[Rcx]);
                self.code.add(Rsp, 8);
            }
            Kind::Indirect => self.indirect(step, before),
        }
    }

    fn plain(&mut self, step: &Step, before: State) {
        let instruction = &step.fetched.instruction;
        if instruction.is_ip_rel_memory_operand() {
            return self.relocated(step, before);
        }
        if step.repeats() {
            self.mark(Role::Repeating, before);
        } else if self.marks.last().is_none_or(|last| last.at != self.code.here()) {
            self.mark(Role::Inside, before);
        }
        self.code.raw(step.fetched.bytes());
    }

    /// An instruction with a RIP-relative operand, which is out of reach from the cache.
    fn relocated(&mut self, step: &Step, before: State) {
        let instruction = step.fetched.instruction;
        let address = instruction.ip_rel_memory_address();
        if instruction.code() == Code::Lea_r64_m
            && let Some(destination) = Gpr::containing(instruction.op0_register())
        {
            return self.code.set(destination, address);
        }
        let used = self.info.info(&instruction).used_registers();
        let is_free =
            |gpr: &Gpr| used.iter().all(|used| Gpr::containing(used.register()) != Some(*gpr));
        // These need no REX prefix, which would rule out `ah` and its like as other operands.
        let base = [Rsi, Rdi, Rbx, Rdx, Rbp].into_iter().find(is_free);
        let base = base.expect("no instruction uses five of these and has a memory operand");
        self.code.save(&[base]);
        self.code.set(base, address);
        self.mark(Role::Inside, before.borrowing(&[base]));
        self.code.encode(Ok(based_on(instruction, base)));
        let after = State::new(Ip::At(step.next), before.uncounted + 1);
        self.mark(Role::Boundary, after.borrowing(&[base]));
        self.code.restore(&[base]);
    }

    fn push_return_address(&mut self, step: &Step, before: State) {
        self.mark(Role::Inside, before);
        let literal = self.code.forward(PUSH_FROM);
        self.cold.push(Cold::Literal(literal, step.fetched.next()));
    }

    fn indirect(&mut self, step: &Step, before: State) {
        let instruction = &step.fetched.instruction;
        let is_return = matches!(instruction.code(), Code::Retnq | Code::Retnq_imm16);
        let before = before.borrowing(LOOKUP_REGISTERS);
        self.code.save(LOOKUP_REGISTERS);
        if instruction.is_ip_rel_memory_operand() {
            self.code.set(Rax, instruction.ip_rel_memory_address());
        }
        self.mark(Role::Inside, before);
        match is_return {
            true => self.code.load_through(Rax, Rsp),
            false => self.code.encode(Ok(load_of_target(instruction))),
        }
        // A branch to a non-canonical address faults before it has had any effect.
        self.mark(Role::TargetCheck, before);
        self.code.raw(&[0x0f, 0xb6, 0x08]); // movzx ecx, byte [rax]
        self.code.store(TARGET, Rax);
        if is_return {
            self.code.add(Rsp, instruction.stack_pointer_increment());
        } else if instruction.code() == Code::Call_rm64 {
            self.push_return_address(step, before);
        }

        let arrived = |uncounted| State::new(Ip::Target, uncounted).borrowing(LOOKUP_REGISTERS);
        self.mark(Role::Boundary, arrived(before.uncounted + 1));
        let spent = self.count(before.uncounted + 1);
        self.code.raw(&[0x0f, 0xb7, 0xc8]); // movzx ecx, ax
        self.code.relative(LEA_RAX, MISS);
        self.code.raw(&[0x8b, 0x8c, 0x88]); // mov ecx, [rax + 4 * rcx + distance]
        self.code.raw(&((TABLE.start - MISS) as u32).to_le_bytes());
        self.code.raw(ADD_RAX_TO_RCX);
        self.code.raw(JMP_RCX);
        self.code.bind(spent);
        self.trap(Trap::Leave, arrived(0));
    }

    /// Leaves for another block.
    fn exit(&mut self, target: Addr, done: u8, likely: bool) {
        let arrived = |uncounted| State::new(Ip::At(target), uncounted);
        self.mark(Role::Boundary, arrived(done));
        self.code.save(&[Rcx]);
        let spent = self.count(done);
        self.code.restore(&[Rcx]);
        self.links.push(Link { at: self.code.here(), target, likely });
        self.trap(Trap::Link, arrived(0));
        self.code.raw(&[INT3; JMP_LENGTH - 1]);
        self.code.bind(spent);
        self.trap(Trap::Leave, arrived(0).borrowing(&[Rcx]));
    }

    /// Adds to the counter through `rcx`, and returns the branch that is taken when it has run out.
    fn count(&mut self, done: u8) -> Forward {
        self.code.load(Rcx, COUNTER);
        self.code.add(Rcx, done.into());
        self.code.store(COUNTER, Rcx);
        self.code.branch_if_spent()
    }

    /// Leaves if earlier string instructions have repeated enough, and else adds this one's count.
    /// It also keeps the boundary before it apart from the place where it may stop half done.
    fn count_repetitions(&mut self, before: State) {
        self.code.save(&[Rax, Rcx]);
        self.code.load(Rax, REPETITIONS);
        self.code.raw(ADD_RAX_TO_RCX);
        self.code.store(REPETITIONS, Rcx);
        self.code.difference(Rax, 0);
        let spent = self.code.branch_if_spent();
        let not_spent = self.code.forward_short(JMP_SHORT);
        self.code.bind(spent);
        self.trap(Trap::Leave, before.borrowing(&[Rax, Rcx]));
        self.code.bind(not_spent);
        self.code.restore(&[Rax, Rcx]);
    }

    fn cold_code(&mut self, cold: Cold) {
        self.code.outdate(Gpr::ALL);
        match cold {
            Cold::Exit(branch, target, done) => {
                self.code.bind(branch);
                self.exit(target, done, true);
            }
            Cold::Stale(differences, state) => {
                differences.into_iter().for_each(|branch| self.code.bind(branch));
                verify::finish(&mut self.code);
                self.trap(Trap::Stale, state);
            }
            Cold::UnexpectedReturn(branch, step, before) => {
                self.code.bind(branch);
                self.code.restore(&[Rcx]);
                self.indirect(&step, before);
            }
            Cold::Probe(branch, back, state) => {
                self.code.bind(branch);
                Site::emit_rest(&mut self.code, back, |code| {
                    let (role, state) = (Role::Trap(Trap::Probe), state.borrowing(&[Rcx]));
                    self.marks.push(Mark { at: code.here(), role, state });
                    code.raw(&[INT3]);
                });
            }
            Cold::Literal(reference, value) => {
                // The program may have set the flag that checks alignment.
                self.code.raw(&[INT3; 7][..self.code.here().0.wrapping_neg() as usize % 8]);
                self.code.bind(reference);
                self.code.raw(&value.0.to_le_bytes());
            }
        }
    }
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
