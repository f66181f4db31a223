//! Moves the debugger about, and keeps track of the thread that is being followed.

use anyhow::{Result, ensure};
use iced_x86::Instruction;
use trace_format::{Addr, Registers, Span, ThreadId};

use super::code::{self, Activation, Code, Space};
use super::place::{Place, State};
use super::report::{Frame, Site};
use super::survey::{self, Mark, Survey, Visitor};
use crate::debugger::{
    Access, Binary, Bookmark, Condition, Debugger, Direction, Gpr, Interrupted, Motion, Operation,
    Sign, Stop, StopReason, Watchpoint,
};
use crate::trace::census::{Census, Position};

/// A backtrace has no more calls than this.
pub const DEEPEST_STACK: usize = 64;

pub struct Navigator<'a> {
    pub debugger: &'a mut Debugger,
    pub thread: ThreadId,
    pub survey: Survey,
    pub census: Census,
    pub code: Code,
    interrupted: &'a mut dyn FnMut() -> bool,
}

/// A moment to return to, and the thread that was followed there.
pub struct Spot {
    bookmark: Bookmark,
    thread: ThreadId,
}

#[derive(Clone)]
pub struct Breakpoint {
    address: Addr,
    condition: Option<Condition>,
}

impl Breakpoint {
    pub fn at(address: Addr) -> Self {
        Self { address, condition: None }
    }

    /// It is hit only while a register holds an address in `range`.
    pub fn when_in(address: Addr, register: Gpr, range: Span) -> Self {
        let operations = [
            Operation::Register(register),
            Operation::Constant(range.start.0),
            Operation::Binary(Binary::Subtract),
            Operation::Constant(range.length),
            Operation::Binary(Binary::Less(Sign::Unsigned)),
            Operation::End,
        ];
        Self { address, condition: Condition::new(address, &operations) }
    }

    pub fn when_equal(address: Addr, register: Gpr, value: u64) -> Self {
        Self::when_in(address, register, Span { start: Addr(value), length: 1 })
    }
}

impl<'a> Navigator<'a> {
    pub fn new(
        debugger: &'a mut Debugger,
        interrupted: &'a mut dyn FnMut() -> bool,
    ) -> Result<Self> {
        let trace = debugger.trace().clone();
        let (survey, census) = (Survey::take(&trace, interrupted)?, Census::take(&trace, None));
        let (thread, code) = (debugger.current_thread(), Code::new(&trace)?);
        Ok(Self { debugger, thread, survey, census, code, interrupted })
    }

    pub fn registers(&self) -> Result<Registers> {
        self.debugger.registers(self.thread)
    }

    pub fn state(&self) -> Result<State<'_>> {
        State::of(self.debugger, self.thread)
    }

    pub fn read(&self, place: Place) -> Result<Option<u64>> {
        Ok(self.state()?.read(place))
    }

    /// As many of these bytes as are mapped.
    pub fn read_bytes(&self, start: Addr, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        let length = self.debugger.read_memory(start, &mut bytes);
        bytes.truncate(length);
        bytes
    }

    /// The thread's next instruction, if there is one at its address.
    pub fn instruction(&self) -> Result<Option<Instruction>> {
        Ok(code::instruction_at(self.debugger, self.registers()?.ip()))
    }

    pub fn space(&mut self) -> Space {
        self.code.space(self.debugger)
    }

    pub fn stack(&self, space: &Space, limit: usize) -> Result<Vec<Activation>> {
        Ok(code::unwind(self.debugger, space, self.registers()?, limit))
    }

    pub fn frames(&mut self, limit: usize) -> Result<Vec<Frame>> {
        let space = self.space();
        let stack = code::with_tail_calls(self.debugger, &space, &self.stack(&space, limit)?);
        Ok(stack.into_iter().flat_map(|activation| self.code.frames(&space, activation)).collect())
    }

    pub fn site(&mut self) -> Result<Site> {
        let backtrace = self.frames(DEEPEST_STACK)?;
        let thread = self.debugger.threads().into_iter().find(|it| it.id == self.thread);
        let (thread, name) = thread.map_or((0, Vec::new()), |thread| (thread.tid, thread.name));
        let (event, pid) = (self.debugger.event_number(), self.debugger.pid());
        Ok(Site {
            event,
            pid,
            thread,
            thread_name: String::from_utf8_lossy(&name).into(),
            backtrace,
        })
    }

    pub fn spot(&mut self) -> Result<Spot> {
        Ok(Spot { bookmark: self.debugger.brief_bookmark()?, thread: self.thread })
    }

    pub fn return_to(&mut self, spot: &Spot) -> Result<()> {
        self.thread = spot.thread;
        self.debugger.go_to_bookmark(&spot.bookmark)
    }

    pub fn visit(&mut self, mark: Mark) -> Result<()> {
        self.heed_limit()?;
        self.thread = mark.thread;
        let goal = Position { index: mark.index, process: mark.process };
        self.debugger.visit(&mut self.census, goal, self.interrupted)
    }

    /// Reads the trace from its start, and moves nothing.
    pub fn walk(&mut self, visit: Visitor) -> Result<()> {
        match survey::walk(self.debugger.trace(), self.interrupted, visit) {
            // The survey has met the same damage, and the report ends with it.
            Err(error) if !error.is::<Interrupted>() && self.survey.damage.is_some() => Ok(()),
            outcome => outcome,
        }
    }

    /// Undoes one instruction of the thread, or the call that made it. It returns false at the start
    /// of a program.
    pub fn step_back(&mut self) -> Result<bool> {
        loop {
            if self.resume(Direction::Backward, Motion::Step(self.thread))?.reason
                != StopReason::Start
            {
                return Ok(true);
            }
            if !self.go_to_creator(self.thread)? {
                return Ok(false);
            }
        }
    }

    pub fn step_forward(&mut self) -> Result<()> {
        self.resume(Direction::Forward, Motion::Step(self.thread)).map(drop)
    }

    /// During `work`, [`Self::step_copy`] may take a copy of the process beyond the trace.
    pub fn in_copy<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let outcome = work(self);
        self.debugger.discard_copy().and(outcome)
    }

    /// Returns false if the instruction faults.
    pub fn step_copy(&mut self) -> Result<bool> {
        self.heed_limit()?;
        Ok(self.debugger.resume_copy(self.thread, true, self.interrupted)?.reason
            == StopReason::Step)
    }

    /// Goes from the start of a forked process to the call that made it.
    pub fn go_to_parent(&mut self) -> Result<bool> {
        self.go_to_creator(self.debugger.threads()[0].id)
    }

    fn go_to_creator(&mut self, thread: ThreadId) -> Result<bool> {
        let Some(call) = self.survey.threads.get(&thread).and_then(|life| life.creator) else {
            return Ok(false);
        };
        let now = self.debugger.event_index();
        let programs = self.census.processes.get(&self.debugger.process()).map(|it| &it.programs);
        if programs.into_iter().flatten().any(|it| (call.mark.index..now).contains(&it.index)) {
            return Ok(false);
        }
        self.visit(call.mark).map(|()| true)
    }

    /// Goes back to the last hit, in this process or in those that it was forked from, and follows
    /// the thread that made it. It returns false at the start of the program.
    pub fn run_back(&mut self, breakpoints: &[Breakpoint]) -> Result<bool> {
        while !self.run(Direction::Backward, breakpoints)? {
            if !self.go_to_parent()? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Goes to the nearest hit in this process's program, if there is one.
    pub fn run(&mut self, direction: Direction, breakpoints: &[Breakpoint]) -> Result<bool> {
        for Breakpoint { address, condition } in breakpoints {
            self.debugger.insert_breakpoint(*address, condition.iter().cloned().collect());
        }
        let outcome = self.run_to_trap(direction);
        breakpoints.iter().for_each(|it| self.debugger.remove_breakpoint(it.address));
        outcome
    }

    /// Goes to the nearest write to some memory: going backward, to just before it.
    pub fn watch(&mut self, direction: Direction, range: Span) -> Result<bool> {
        let watchpoint = Watchpoint { range, access: Access::Write };
        ensure!(
            self.debugger.insert_watchpoint(watchpoint),
            "no program has memory at {}",
            range.start
        );
        let outcome = self.run_to_trap(direction);
        self.debugger.remove_watchpoint(watchpoint);
        self.debugger.go_to_start_of_instruction()?;
        outcome
    }

    fn run_to_trap(&mut self, direction: Direction) -> Result<bool> {
        loop {
            let stop = self.resume(direction, Motion::Continue)?;
            self.thread = stop.thread;
            match stop.reason {
                StopReason::Breakpoint | StopReason::Watchpoint(_) => return Ok(true),
                StopReason::Start | StopReason::End { .. } | StopReason::Exec => return Ok(false),
                _ => {}
            }
        }
    }

    fn resume(&mut self, direction: Direction, motion: Motion) -> Result<Stop> {
        self.heed_limit()?;
        let stop = self.debugger.resume(direction, motion, self.interrupted)?;
        ensure!(stop.reason != StopReason::Interrupted, Interrupted);
        Ok(stop)
    }

    fn heed_limit(&mut self) -> Result<()> {
        ensure!(!(self.interrupted)(), Interrupted);
        Ok(())
    }
}
