//! Running a thread until it is in the state that a point names.
//!
//! A probe at the point's address rejects most moments without a stop. When it lets a wrong moment
//! through, the differences show what else it should test, and what it should test first.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use rustix::time::{ClockId, clock_gettime};
use trace_format::{Addr, Point, Registers};

use super::expected::{PageHashes, Sweep};
use super::extrapolate;
use super::target::{Mismatch, Target};
use crate::executor::{
    BRANCHES, Breakpoints, Executor, Outcome, Place, Probe, Reason, Request, Test,
};
use crate::points::pages::PAGE;
use crate::points::strings::LongString;
use crate::tracee::{Gpr, Memory, Stopped, Task};

/// No CPU completes this many instructions in a nanosecond, so the point is not beyond them.
const INSTRUCTIONS_PER_NANOSECOND: u64 = 64;
const SPARE_INSTRUCTIONS: u64 = 50_000_000;
/// A second bound, for slow laps. Code that rewrites itself in every lap is slowed the most.
const MAX_SLOWDOWN: u32 = 1000;
const SPARE_TIME: Duration = Duration::from_secs(5);

/// A stop costs about as much as this many failures of a probe's later tests.
const PATIENCE: u64 = 8192;
/// The first order of tests is only a guess.
const FIRST_PATIENCE: u64 = 256;
const TESTS_LEARNED_AT_ONCE: usize = 4;
const WORD_TESTS: usize = 64;
const PAGE_TESTS: usize = 4;
/// How often a search tries to [`extrapolate`], and over how many laps at most.
const EXTRAPOLATIONS: u8 = 4;
const MOST_LAPS_EXTRAPOLATED: u64 = 1 << 28;

/// The search for one point. It may take several runs, and can be cloned between them.
#[derive(Clone)]
pub struct Search {
    target: Arc<Target>,
    probe: Probe,
    /// The executor's count of branches at the point, if that names it.
    branches: Option<u64>,
    /// Whether the point is part of the way through a string instruction.
    is_in_string: bool,
    sweep: Sweep,
    /// A page that differed one lap ago, with what it held then.
    last_lap: Option<(Test, Vec<u8>)>,
    extrapolations_left: u8,
    /// No lap takes less than a nanosecond.
    most_laps: u64,
    /// For each test that has failed at a stop, how often.
    failures: Vec<(Test, u32)>,
    executed: u64,
    max_executed: u64,
    time_left: Duration,
    /// The moment most like the point so far, and how many instructions led to it.
    nearest: Option<(u64, Mismatch)>,
}

#[derive(Debug, thiserror::Error)]
pub enum SearchError {
    #[error(transparent)]
    NotFound(Box<NotFound>),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// The replay has diverged.
#[derive(Debug, thiserror::Error)]
pub struct NotFound {
    address: Addr,
    executed: u64,
    /// Why the thread could not go on, and where.
    ended: (Reason, Addr),
    nearest: Option<(u64, Mismatch)>,
    /// For a counted point: the count that names it, and the count that was reached.
    branches: Option<(u64, u64)>,
}

impl Search {
    pub fn new(point: &Point, hashes: PageHashes) -> Self {
        let target = Target::new(point, hashes);
        let (address, tests) = (target.registers.ip(), target.register_tests());
        let instructions = point.cpu_nanoseconds.saturating_mul(INSTRUCTIONS_PER_NANOSECOND);
        let time = Duration::from_nanos(point.cpu_nanoseconds).saturating_mul(MAX_SLOWDOWN);
        Self {
            target: Arc::new(target),
            probe: Probe { address, tests, patience: FIRST_PATIENCE, skip_start: false },
            branches: None,
            is_in_string: false,
            sweep: Sweep::default(),
            last_lap: None,
            extrapolations_left: EXTRAPOLATIONS,
            most_laps: point.cpu_nanoseconds.min(MOST_LAPS_EXTRAPOLATED),
            failures: Vec::new(),
            executed: 0,
            max_executed: instructions.saturating_add(SPARE_INSTRUCTIONS),
            time_left: time.saturating_add(SPARE_TIME),
            nearest: None,
        }
    }

    /// Makes it a search for the one moment at the point's address at which the executor has counted
    /// `branches`. The rest of the state must then match.
    pub fn by_count(mut self, branches: u64) -> Self {
        self.probe.tests = vec![Test { place: Place::Word(BRANCHES), value: branches }];
        Self { branches: Some(branches), ..self }
    }

    /// Lets it find a point that is part of the way through a string instruction. The repetitions up
    /// to each moment that might be the point count as one instruction.
    pub fn also_inside_strings(mut self, memory: &Memory) -> Self {
        let registers = self.target.registers;
        if let Some(string) = LongString::at(memory, &registers) {
            self.is_in_string = true;
            let moves =
                |gpr| matches!(gpr, Gpr::Rcx | Gpr::Rdi) || gpr == Gpr::Rsi && string.copies;
            self.probe
                .tests
                .retain(|test| !matches!(test.place, Place::Register(gpr) if moves(gpr)));
            let place = Place::StringEnd { size: string.size as u8 };
            let value = string.advance(registers, registers.rcx).rdi;
            self.probe.tests.insert(0, Test { place, value });
            self.probe.patience = u64::MAX;
        }
        self
    }

    /// Like [`Executor::run`], where [`Reason::Probe`] means that the thread is at the point. After
    /// any other reason, call it again to go on. Meeting a syscall or a fault is an error.
    pub fn run(
        &mut self,
        executor: &mut Executor,
        stopped: &mut Stopped,
        memory: &Memory,
        request: Request,
    ) -> Result<Outcome, SearchError> {
        let task = stopped.task();
        let deadline = cpu_time(task).saturating_add(self.time_left);
        let result = self.run_until(deadline, executor, stopped, memory, request);
        self.time_left = deadline.saturating_sub(cpu_time(task));
        result
    }

    fn run_until(
        &mut self,
        deadline: Duration,
        executor: &mut Executor,
        stopped: &mut Stopped,
        memory: &Memory,
        request: Request,
    ) -> Result<Outcome, SearchError> {
        let (task, branches) = (stopped.task(), self.branches);
        let is_past = |goal| task.read_value::<u64>(BRANCHES).is_ok_and(|count| count > goal);
        let is_late = || branches.is_some_and(is_past) || cpu_time(task) > deadline;
        let interrupt = || is_late() || request.interrupt.is_some_and(|interrupt| interrupt());
        let mut total = Outcome { executed: 0, reason: Reason::Budget, latest_hit: None };
        self.probe.skip_start = false;
        loop {
            let wanted = request.budget.map_or(u64::MAX, |budget| budget - total.executed);
            let skip_start = request.breakpoints.skip_start && total.executed == 0;
            let next = Request {
                budget: Some(wanted.min(self.max_executed - self.executed)),
                breakpoints: Breakpoints { skip_start, ..request.breakpoints },
                probe: Some(&self.probe),
                interrupt: Some(&interrupt),
                ..request
            };
            let Outcome { mut executed, mut reason, mut latest_hit } =
                executor.run(stopped, memory, next)?;
            if self.is_in_string && reason == Reason::Probe {
                let skip_start = skip_start && executed == 0;
                let breakpoints = Breakpoints { skip_start, ..request.breakpoints };
                let request = Request { budget: Some(1), breakpoints, interrupt: None, ..request };
                let part = self.run_part(executor, stopped, memory, request)?;
                latest_hit = part.latest_hit.map(|_| executed).or(latest_hit);
                (executed, reason) = (executed + part.executed, part.reason);
            }
            total = Outcome {
                executed: total.executed + executed,
                reason,
                latest_hit: latest_hit.map(|hit| total.executed + hit).or(total.latest_hit),
            };
            self.executed += executed;
            if reason == Reason::Probe {
                let Some(mismatch) = self.target.compare(stopped, memory, &mut self.sweep)? else {
                    return Ok(total);
                };
                self.learn(mismatch, memory);
                if self.branches.is_none() {
                    if !interrupt() {
                        continue;
                    }
                    total.reason = Reason::Interrupted;
                }
            }
            let is_lost = match total.reason {
                Reason::Syscall | Reason::Fault(_) | Reason::Probe => true,
                Reason::Budget => executed < wanted,
                Reason::Interrupted => is_late(),
                Reason::Breakpoint | Reason::Watchpoint { .. } | Reason::Access { .. } => false,
            };
            if !is_lost {
                return Ok(total);
            }
            return Err(SearchError::NotFound(Box::new(NotFound {
                address: self.probe.address,
                executed: self.executed,
                ended: (total.reason, stopped.registers()?.ip()),
                nearest: self.nearest.clone(),
                branches: self.branches.map(|goal| (goal, executor.branches())),
            })));
        }
    }

    /// Takes a thread that is about to run the point's string instruction as far through it as the point is, if it is not past that.
    fn run_part(
        &self,
        executor: &mut Executor,
        stopped: &mut Stopped,
        memory: &Memory,
        request: Request,
    ) -> io::Result<Outcome> {
        let (start, left) = (stopped.registers()?, self.target.registers.rcx);
        if start.rcx <= left {
            return Ok(Outcome { executed: 0, reason: Reason::Probe, latest_hit: None });
        }
        stopped.set_registers(&Registers { rcx: start.rcx - left, ..start })?;
        let outcome = executor.run(stopped, memory, request)?;
        let end = stopped.registers()?;
        stopped.set_registers(&Registers { rcx: end.rcx + left, rip: start.rip, ..end })?;
        let reason = if outcome.reason == Reason::Budget { Reason::Probe } else { outcome.reason };
        Ok(Outcome { reason, ..outcome })
    }

    fn learn(&mut self, mut mismatch: Mismatch, memory: &Memory) {
        self.probe.skip_start = true;
        if !self.is_in_string {
            let counters = self.extrapolate(&mismatch, memory);
            mismatch.tests.splice(..0, counters);
            self.reorder_tests(&mismatch);
            self.probe.patience = if self.last_lap.is_some() { 1 } else { PATIENCE };
        }
        if self.nearest.as_ref().is_none_or(|(_, best)| mismatch.distance() < best.distance()) {
            self.nearest = Some((self.executed, mismatch));
        }
    }

    /// Where only pages differ, looks at one of them in two laps, and gives tests for its counters.
    fn extrapolate(&mut self, mismatch: &Mismatch, memory: &Memory) -> Vec<Test> {
        let read = |test: &Test| {
            let (Place::Page(page), mut bytes) = (test.place, vec![0; PAGE]) else { return None };
            (memory.peek(page, &mut bytes) == PAGE).then_some((page, bytes))
        };
        if let Some((test, before)) = self.last_lap.take() {
            let counters = read(&test).and_then(|(page, now)| {
                extrapolate::counters(page, [&before, &now], test.value, self.most_laps)
            });
            return counters.unwrap_or_default();
        }
        let pages = mismatch.tests.iter().filter(|test| is_page(test));
        if self.extrapolations_left > 0
            && let Some(test) = pages.cycle().nth(self.extrapolations_left.into())
        {
            self.extrapolations_left -= 1;
            self.last_lap = read(test).map(|(_, bytes)| (*test, bytes));
        }
        Vec::new()
    }

    /// Moves tests that would have rejected this moment to the front, most reliable first.
    fn reorder_tests(&mut self, mismatch: &Mismatch) {
        let mut failed: Vec<(u32, Test)> = Vec::new();
        for test in &mismatch.tests {
            // Any page will do: each is wrong until the program has written to it for the last time.
            let count = if is_page(test) { 0 } else { self.count_failure(*test) };
            failed.push((count, *test));
        }
        failed.sort_by_key(|(count, _)| std::cmp::Reverse(*count));
        let mut tests: Vec<Test> =
            failed.into_iter().map(|(_, test)| test).take(TESTS_LEARNED_AT_ONCE).collect();
        let learned = tests.clone();
        tests.extend(self.probe.tests.iter().filter(|test| !learned.contains(test)));
        let words = tests.iter().filter(|test| !is_page(test)).take(WORD_TESTS);
        let pages = tests.iter().filter(|test| is_page(test)).take(PAGE_TESTS);
        self.probe.tests = words.chain(pages).copied().collect();
    }

    fn count_failure(&mut self, test: Test) -> u32 {
        let index = self.failures.iter().position(|(known, _)| *known == test);
        let index = index.unwrap_or_else(|| {
            self.failures.push((test, 0));
            self.failures.len() - 1
        });
        self.failures[index].1 += 1;
        self.failures[index].1
    }
}

fn is_page(test: &Test) -> bool {
    matches!(test.place, Place::Page(_))
}

/// What the task and this thread have used between them. A busy machine does not add to it.
fn cpu_time(task: Task) -> Duration {
    let own = Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    own + task.proc().cpu_time().unwrap_or_default()
}

impl fmt::Display for NotFound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { address, executed, ended: (reason, end), nearest, branches } = self;
        write!(f, "the thread never reached its recorded state at {address}: ")?;
        match reason {
            Reason::Syscall => write!(f, "it came to a syscall at {end}")?,
            Reason::Fault(signal) => write!(f, "it got {signal} at {end}")?,
            Reason::Probe => write!(f, "it was there in another state")?,
            _ => write!(f, "the search gave up")?,
        }
        if let Some((goal, reached)) = branches {
            write!(f, " after {reached} of {goal} branches or laps")?;
            return nearest.iter().try_for_each(|(_, mismatch)| write!(f, ", where {mismatch}"));
        }
        write!(f, " after {executed} instructions")?;
        match nearest {
            Some((at, mismatch)) => write!(f, "; it came nearest after {at}, where {mismatch}"),
            None => write!(f, ", and was never there with the right registers"),
        }
    }
}
