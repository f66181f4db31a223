//! One run: entering the cache again and again, and making sense of each stop, until one of them is
//! the caller's business.

use std::io;
use std::time::{Duration, Instant};

use linux_raw_sys::general::{SI_KERNEL, TRAP_HWBKPT, TRAP_TRACE};
use trace_format::{Addr, Registers};
use zerocopy::IntoBytes;

use super::block::{Ip, Role, State, Trap};
use super::cache::Cache;
use super::emit::Skip;
use super::layout::{CONDITIONS, MAX_BLOCK_INSTRUCTIONS, VARIABLES, Variables};
use super::path::{End, Step};
use super::request::{Outcome, Reason, Request};
use super::source::Source;
use super::suspect::Suspect;
use super::{condition, x87};
use crate::tracee::{Gpr, Memory, Resume, Signal, SignalInfo, Stop, Stopped};

/// The thread stops by itself after a slice of instructions, so that nothing ever has to interrupt
/// it at a place with no mark. Slices grow and shrink to take about this long.
const SLICE_TIME: Duration = Duration::from_millis(4);
const MIN_SLICE: u64 = 1 << 17;
const MAX_SLICE: u64 = 1 << 24;
const REPETITIONS_PER_SLICE: i64 = 1 << 26;

const NO_HIT: i64 = i64::MAX;
const DEBUG_STATUS: usize = 6;

struct Run<'a> {
    cache: &'a mut Cache,
    task: &'a mut Stopped,
    memory: &'a Memory,
    request: Request<'a>,
    /// The program's own registers, between visits to the cache.
    registers: Registers,
    executed: u64,
    latest_hit: Option<u64>,
    patience: u64,
    slice: u64,
    /// Whether an indirect branch to the next instruction did not find it in the table.
    missed: bool,
    /// Watchpoints that the next instruction has set off without being complete.
    half_done: Option<u8>,
    /// The next instruction, if it may touch watched memory.
    suspect: Option<Suspect>,
}

pub fn run<'a>(
    cache: &'a mut Cache,
    task: &'a mut Stopped,
    memory: &'a Memory,
    request: Request<'a>,
) -> io::Result<Outcome> {
    cache.set_hooks(&request);
    let registers = task.registers()?.normalized();
    let mut run = Run {
        cache,
        task,
        memory,
        request,
        registers,
        executed: 0,
        latest_hit: None,
        patience: request.probe.map_or(0, |probe| probe.patience),
        slice: MIN_SLICE,
        missed: false,
        half_done: None,
        suspect: None,
    };
    let reason = run.until_reason()?;
    run.task.set_registers(&run.registers.normalized())?;
    Ok(Outcome { executed: run.executed, reason, latest_hit: run.latest_hit })
}

impl<'a> Run<'a> {
    fn until_reason(&mut self) -> io::Result<Reason> {
        let mut asked = Instant::now();
        loop {
            let left = self.request.budget.map_or(u64::MAX, |budget| budget - self.executed);
            if left == 0 {
                return Ok(Reason::Budget);
            }
            let (before, began) = (self.executed, Instant::now());
            if let Some(reason) = self.visit(left)? {
                return Ok(reason);
            }
            let now = Instant::now();
            if now - began > SLICE_TIME {
                self.slice = (self.slice / 2).max(MIN_SLICE);
            } else if self.executed - before >= self.slice {
                self.slice = (self.slice * 2).min(MAX_SLICE);
            }
            if now - asked >= SLICE_TIME / 4 && !self.is_inside_instruction() && self.executed > 0 {
                asked = now;
                if self.request.interrupt.is_some_and(|interrupt| interrupt()) {
                    return Ok(Reason::Interrupted);
                }
            }
        }
    }

    /// Runs at most `left` instructions from the cache.
    fn visit(&mut self, left: u64) -> io::Result<Option<Reason>> {
        self.cache.prepare(self.task, &self.request)?;
        let (entry, allowance) = self.choose_entry(left)?;
        let counter = -(allowance as i64);
        let variables = Variables {
            counter,
            repetitions: -REPETITIONS_PER_SLICE,
            latest_hit: NO_HIT,
            patience: self.patience,
            branches: self.cache.branches.unwrap_or(0),
            fs_base: self.registers.fs_base,
            gs_base: self.registers.gs_base,
            ..Default::default()
        };
        self.cache.write(VARIABLES, variables.as_bytes());
        self.cache.flush(self.task.task())?;
        self.task.set_registers(&Registers { rip: entry.0, ..self.registers.normalized() })?;

        let (place, registers, state, mut event) = self.wait_for_event()?;
        let variables: Variables = self.task.read_value(VARIABLES)?;
        let before = self.executed;
        let count_at = |now: i64| before + now.wrapping_sub(counter) as u64;
        if variables.latest_hit != NO_HIT {
            self.latest_hit = Some(count_at(variables.latest_hit));
        }
        self.executed = count_at(variables.counter) + u64::from(state.uncounted);
        self.patience = variables.patience;
        self.cache.branches = self.cache.branches.and(Some(variables.branches));
        self.registers = state.recover(registers, &variables);
        if self.cache.has_x87_code() {
            x87::fix_instruction_pointer(self.task, |place| {
                match self.cache.marks_at(place).last()?.state.ip {
                    Ip::At(address) => Some(address),
                    Ip::Target => None,
                }
            })?;
        }

        // What it did before the fault is a step of its own, which can set off a watchpoint.
        if let Event::Fault(_) = event
            && self.cache.marks_at(place).any(|mark| mark.role == Role::Repeating)
            && (self.half_done.is_some() || registers.rcx != variables.saved[Gpr::Rcx as usize])
        {
            self.executed += 1;
            event = Event::Trap(Trap::Leave);
        }
        if self.executed > before {
            let slots = self.half_done.map(|slots| Reason::Watchpoint { slots });
            if let Some(reason) = slots.or_else(|| self.judge_suspect()) {
                return Ok(Some(reason));
            }
        }
        self.respond(place, event)
    }

    /// Whether the next instruction has passed its hooks, and is to run alone.
    fn is_inside_instruction(&self) -> bool {
        self.half_done.is_some() || self.suspect.is_some()
    }

    fn note_suspect(&mut self) -> io::Result<()> {
        let fetched = self.source()?.fetch(self.registers.ip());
        let suspect = fetched.map(|it| Suspect::new(self.task, it.instruction, self.registers));
        self.suspect = suspect.transpose()?;
        Ok(())
    }

    fn judge_suspect(&mut self) -> Option<Reason> {
        let watchpoint = self.suspect.take()?.culprit(self.registers, self.request.watchpoints)?;
        Some(Reason::Access { watchpoint })
    }

    /// Where to enter the cache, and after how many instructions blocks are to stop chaining.
    fn choose_entry(&mut self, left: u64) -> io::Result<(Addr, u64)> {
        let address = self.registers.ip();
        // The block that uses up the allowance runs to its end.
        let allowance = left.saturating_sub(MAX_BLOCK_INSTRUCTIONS as u64).min(self.slice);
        let skip = self.skip();
        let missed = std::mem::take(&mut self.missed);
        let (limit, allowance) = match allowance {
            _ if self.is_inside_instruction() => (1, 0),
            0 => (left as usize, 0),
            _ if skip != Skip::default() => (1, allowance),
            _ => {
                let entry = match self.cache.entry(address) {
                    Some(entry) => entry,
                    None => {
                        let mut source = self.source()?;
                        self.cache.translate(&mut source, address)
                    }
                };
                if missed {
                    self.cache.list(address);
                }
                return Ok((entry, allowance));
            }
        };
        let mut source = self.source()?;
        Ok((self.cache.one_off(&mut source, address, limit, skip), allowance))
    }

    fn skip(&self) -> Skip {
        if self.is_inside_instruction() {
            return Skip { probe: true, breakpoint: true, watchpoints: true };
        }
        let Request { probe, breakpoints, .. } = self.request;
        let (at_start, ip) = (self.executed == 0, self.registers.ip());
        Skip {
            probe: at_start && probe.is_some_and(|probe| probe.skip_start && probe.address == ip),
            breakpoint: at_start && breakpoints.skip_start && breakpoints.addresses.contains(&ip),
            watchpoints: false,
        }
    }

    /// Resumes the thread until it stops at a mark. Returns where that is, with its registers.
    fn wait_for_event(&mut self) -> io::Result<(Addr, Registers, State, Event)> {
        loop {
            let info = self.resume(Resume::Continue)?;
            let registers = self.task.registers()?;
            let (signal, place) = (info.signal(), registers.ip());
            let trap_code = (signal == Signal::SIGTRAP).then_some(info.code() as u32);
            if trap_code == Some(SI_KERNEL)
                && let Some((trap, state)) = self.cache.trap_at(place - 1)
            {
                return Ok((place - 1, registers, state, Event::Trap(trap)));
            }
            if CONDITIONS.contains(place) && trap_code.is_none() {
                self.task.set_registers(&Registers { rip: condition::HOLDS.0, ..registers })?;
                continue;
            }
            let mut marks = self.cache.marks_at(place);
            let mark = if signal == Signal::SIGTRAP { marks.next() } else { marks.last() };
            let event = if trap_code == Some(TRAP_HWBKPT) {
                // With no mark, it was a probe, a condition or a check that read the memory.
                let Some(mark) = mark else { continue };
                let slots = self.watchpoint_slots()?;
                match (&mut self.half_done, mark.role) {
                    (Some(earlier), _) => {
                        *earlier |= slots;
                        continue;
                    }
                    (None, role) => Event::Watchpoint { slots, complete: role == Role::Boundary },
                }
            } else if mark.is_some_and(|mark| mark.role == Role::TargetCheck) {
                Event::BadTarget
            } else {
                Event::Fault(signal)
            };
            let mark = mark.ok_or_else(|| {
                io::Error::other(format!("the executor's own code got {signal} at {place}"))
            })?;
            return Ok((place, registers, mark.state, event));
        }
    }

    fn respond(&mut self, place: Addr, event: Event) -> io::Result<Option<Reason>> {
        Ok(match event {
            Event::Trap(Trap::Leave | Trap::Link) => None,
            Event::Trap(Trap::Miss) => {
                self.missed = true;
                None
            }
            Event::Trap(Trap::Stale) => {
                if let Some(start) = self.cache.block_at(place).map(|block| block.start) {
                    self.cache.retire(start);
                }
                None
            }
            Event::Trap(Trap::Probe) => Some(Reason::Probe),
            Event::Trap(Trap::Breakpoint) => Some(Reason::Breakpoint),
            Event::Trap(Trap::Suspect) => {
                self.note_suspect()?;
                None
            }
            // These blocks do not check their bytes, so look at what is there now.
            Event::Trap(Trap::Syscall | Trap::InPlace) => {
                let address = self.registers.ip();
                match Step::at(&mut self.source()?, address) {
                    Err(End::Syscall(_)) => Some(Reason::Syscall),
                    Err(_) => self.step_in_place()?,
                    Ok(_) => {
                        self.cache.retire(address);
                        None
                    }
                }
            }
            Event::BadTarget => self.step_in_place()?,
            Event::Fault(signal) => Some(Reason::Fault(signal)),
            Event::Watchpoint { slots, complete: true } => Some(Reason::Watchpoint { slots }),
            Event::Watchpoint { slots, complete: false } => {
                self.half_done = Some(slots);
                None
            }
        })
    }

    /// Has the CPU itself run the next instruction, or refuse to.
    fn step_in_place(&mut self) -> io::Result<Option<Reason>> {
        if !self.request.watchpoints.is_empty() {
            self.note_suspect()?;
        }
        self.task.set_registers(&self.registers.normalized())?;
        let info = self.resume(Resume::Step)?;
        self.registers = self.task.registers()?;
        if info.signal() != Signal::SIGTRAP || info.code() as u32 != TRAP_TRACE {
            return Ok(Some(Reason::Fault(info.signal())));
        }
        self.executed += 1;
        let slots = self.watchpoint_slots()? | self.half_done.unwrap_or(0);
        Ok(if slots == 0 { self.judge_suspect() } else { Some(Reason::Watchpoint { slots }) })
    }

    /// Resumes the thread until one of its instructions raises a signal.
    fn resume(&mut self, how: Resume) -> io::Result<SignalInfo> {
        loop {
            match self.task.run(how)? {
                Stop::Signal(_) => match self.task.signal_info()? {
                    info if info.is_fault() => return Ok(info),
                    _ => {}
                },
                Stop::Interrupted | Stop::GroupStop(_) => {}
                stop => {
                    let message = format!("the replayed process stopped unexpectedly: {stop:?}");
                    return Err(io::Error::other(message));
                }
            }
        }
    }

    fn watchpoint_slots(&self) -> io::Result<u8> {
        Ok(self.task.debug_register(DEBUG_STATUS)? as u8 & 0xf)
    }

    fn source(&mut self) -> io::Result<Source<'a>> {
        self.cache.source(self.task.task(), self.memory, &self.request, self.registers.ip())
    }
}

/// Why the thread stopped in the cache.
enum Event {
    Trap(Trap),
    Fault(Signal),
    /// An indirect branch leads to memory that cannot be read.
    BadTarget,
    Watchpoint {
        slots: u8,
        complete: bool,
    },
}
