//! A block while it is being written: its code, the marks in it, and its ways in and out.

use trace_format::Addr;

use crate::executor::assembler::*;
use crate::executor::block::{Ip, Mark, Role, State, Trap};
use crate::executor::layout::{COUNTER, MISS, TARGET};
use crate::executor::path::Step;
use crate::tracee::Gpr::{self, Rax, Rcx};

/// What an indirect branch borrows until it has arrived.
pub const LOOKUP_REGISTERS: &[Gpr] = &[Rax, Rcx];

/// A trap that is to become a jump, once its target has a block.
#[derive(Clone, Copy)]
pub struct Link {
    pub at: Addr,
    pub target: Addr,
    pub likely: bool,
}

/// Code that is rarely run, and so goes at the end of the block.
pub enum Cold {
    Exit(Forward, Addr, u8),
    Stale(Vec<Forward>, State),
    UnexpectedReturn(Forward, Box<Step>, State),
    Literal(Forward, Addr),
    Probe(Forward, Addr, State),
}

pub struct Writer {
    pub code: Assembler,
    pub marks: Vec<Mark>,
    pub links: Vec<Link>,
    pub cold: Vec<Cold>,
}

impl Writer {
    pub fn new(at: Addr, steps: usize) -> Self {
        let marks = Vec::with_capacity(2 * steps);
        Self { code: Assembler::new(at), marks, links: Vec::new(), cold: Vec::new() }
    }

    pub fn mark(&mut self, role: Role, state: State) {
        self.marks.push(Mark { at: self.code.here(), role, state });
    }

    pub fn trap(&mut self, trap: Trap, state: State) {
        self.mark(Role::Trap(trap), state);
        self.code.raw(&[INT3]);
    }

    /// Where indirect branches arrive, with their target in `rax`.
    pub fn indirect_entry(&mut self, start: Addr) -> Addr {
        self.code.load(Rax, TARGET);
        self.code.difference(Rax, start.0);
        let right_target = self.code.forward_short(JRCXZ);
        let wrong_target = self.code.here();
        self.code.relative(JMP, MISS);
        self.code.bind(right_target);
        self.code.restore(LOOKUP_REGISTERS);
        wrong_target
    }

    /// Leaves for another block.
    pub fn exit(&mut self, target: Addr, done: u8, likely: bool) {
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
    pub fn count(&mut self, done: u8) -> Forward {
        self.code.load(Rcx, COUNTER);
        self.code.add(Rcx, done.into());
        self.code.store(COUNTER, Rcx);
        self.code.branch_if_spent()
    }
}
