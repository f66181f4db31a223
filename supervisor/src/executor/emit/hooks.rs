//! The code that a block runs for the caller's sake, ahead of the program's own instructions.

use iced_x86::InstructionInfoFactory;
use trace_format::Addr;

use super::writer::{Cold, Writer};
use crate::executor::assembler::{INT3, QUESTION_REGISTERS};
use crate::executor::block::{Mark, Role, State, Trap};
use crate::executor::layout::{BRANCHES, COUNTER, LATEST_HIT};
use crate::executor::path::{Kind, Step};
use crate::executor::probe::Site;
use crate::executor::request::OnHit;
use crate::executor::watch::{self, Access};
use crate::tracee::Gpr::Rcx;

/// Where blocks do more than the program does.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Hooks {
    pub probe: Option<Site>,
    /// In order, each with the routine of its conditions.
    pub breakpoints: Vec<(Addr, Option<Addr>)>,
    pub watched: Option<Access>,
    pub on_hit: OnHit,
    pub counted: Option<Counted>,
}

/// What a count that names a point is of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Counted {
    /// Every `jcc`, `loop` and `jrcxz`, as a CPU's counter has them.
    Branches,
    /// The runs of one instruction.
    Laps(Addr),
}

/// The hooks that the first instruction goes without.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Skip {
    pub probe: bool,
    pub breakpoint: bool,
    pub watchpoints: bool,
}

impl Hooks {
    /// Emits the probe and the breakpoint that lie at `address`, if any do.
    pub fn run_at(&self, out: &mut Writer, address: Addr, state: State, skip: Skip) {
        if let Some(site) = self.probe.filter(|site| site.address == address && !skip.probe) {
            let (passed, back) = site.emit(&mut out.code);
            out.cold.push(Cold::Probe(passed, back, state));
        }
        let breakpoints = &self.breakpoints;
        if let Ok(index) = breakpoints.binary_search_by_key(&address, |(address, _)| *address)
            && !skip.breakpoint
        {
            self.breakpoint(out, breakpoints[index].1, state);
        }
    }

    fn breakpoint(&self, out: &mut Writer, conditions: Option<Addr>, state: State) {
        let borrowed = if conditions.is_some() { QUESTION_REGISTERS } else { &[Rcx] };
        out.code.save(borrowed);
        let missed = conditions.map(|routine| out.code.ask(routine));
        match self.on_hit {
            OnHit::Stop => out.trap(Trap::Breakpoint, state.borrowing(borrowed)),
            OnHit::Note => {
                out.code.load(Rcx, COUNTER);
                out.code.add(Rcx, state.uncounted.into());
                out.code.store(LATEST_HIT, Rcx);
            }
        }
        missed.into_iter().for_each(|missed| out.code.bind(missed));
        out.code.restore(borrowed);
    }

    pub fn check_accesses(
        &self,
        out: &mut Writer,
        info: &mut InstructionInfoFactory,
        step: &Step,
        state: State,
    ) {
        let Some(watched) = self.watched else { return };
        let (role, state) = (Role::Trap(Trap::Suspect), state.borrowing(QUESTION_REGISTERS));
        let instruction = &step.fetched.instruction;
        watch::emit_checks(&mut out.code, info, instruction, watched, |code| {
            out.marks.push(Mark { at: code.here(), role, state });
            code.raw(&[INT3]);
        });
    }

    /// Nothing can stop the thread between this and the instruction itself.
    pub fn count(&self, out: &mut Writer, step: &Step) {
        let counts = self.counted.is_some_and(|counted| match counted {
            Counted::Branches => matches!(step.kind, Kind::Conditional | Kind::ShortConditional),
            Counted::Laps(site) => step.fetched.address() == site,
        });
        if counts {
            out.code.save(&[Rcx]);
            out.code.load(Rcx, BRANCHES);
            out.code.add(Rcx, 1);
            out.code.store(BRANCHES, Rcx);
            out.code.restore(&[Rcx]);
        }
    }
}
