//! Makes the instructions trap, and logs them when they do.

use std::io;
use std::rc::Rc;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use linux_raw_sys::auxvec::{AT_HWCAP2, AT_NULL};
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu};
use trace_format::{Addr, Event, Instruction, Registers};

use super::emulate::{emulate, emulate_other};
use crate::cpu::{Shown, core_identity};
use crate::record::call::UNMOVED;
use crate::record::journal::Journal;
use crate::record::model::{AtRest, SlowPath, Thread, Threads, Turn};
use crate::record::schedule::Groups;
use crate::record::stats::Counters;
use crate::record::trapping::forced;
use crate::record::undo::Faulting;
use crate::rewrite::input_at;
use crate::sys::affinity::Pinned;
use crate::sys::cpu::probe_cpuid_faulting;
use crate::tracee::{Signal, Task};

static CPUID_CAN_FAULT: LazyLock<bool> = LazyLock::new(|| probe_cpuid_faulting().is_ok());

pub struct Instructions {
    cpu: Shown,
    threads: Rc<Threads>,
    journal: Rc<Journal>,
    groups: Rc<Groups>,
    counters: Rc<Counters>,
}

impl Instructions {
    pub fn new(
        cpu: Shown,
        threads: Rc<Threads>,
        journal: Rc<Journal>,
        groups: Rc<Groups>,
        counters: Rc<Counters>,
    ) -> Self {
        Self { cpu, threads, journal, groups, counters }
    }

    pub fn cpu(&self) -> Shown {
        self.cpu
    }

    /// Runs, for the thread, the instruction that it trapped at.
    pub fn run(
        &self,
        mut turn: Turn,
        kind: Instruction,
        mut registers: Registers,
    ) -> io::Result<Turn<AtRest>> {
        self.counters.count_stop(match kind {
            Instruction::Cpuid | Instruction::Xgetbv => "cpuid",
            Instruction::Rdtsc | Instruction::Rdtscp => "rdtsc",
            Instruction::Other | Instruction::Spin(_) => "other instruction",
        });
        let thread = turn.thread();
        forced::undo(&mut turn, &thread, Signal::SIGSEGV)?;
        let Registers { rax, rbx, rcx, rdx, .. } = registers;
        let _pinned = (kind != Instruction::Rdtsc).then(|| move_to_core_of(&thread));
        if let Some(instruction) = (kind == Instruction::Other)
            .then(|| input_at(&code_at(&thread, registers.ip())))
            .flatten()
        {
            let after = emulate_other(self.cpu, &instruction, registers)?;
            return self.step_over(turn, &registers, &after);
        }
        let values = emulate(self.cpu, kind, [rax, rbx, rcx, rdx]);
        self.journal.log(&thread, &Event::Instruction { kind, address: registers.ip(), values });
        [registers.rax, registers.rbx, registers.rcx, registers.rdx] = values;
        registers.rip += kind.length();
        // A jump may yet cover this place, which is given up as soon as the thread runs on.
        turn.rest_after_call(&Registers { orig_rax: UNMOVED, ..registers.normalized() })
    }

    /// Runs a stub's copy of the `rdtsc` at `site`, which `rrpage` has declined. The thread is to run on.
    pub fn run_in_stub(
        &self,
        turn: &mut Turn,
        kind: Instruction,
        site: Addr,
        mut registers: Registers,
    ) -> io::Result<()> {
        self.counters.count_stop("rdtsc");
        let thread = turn.thread();
        forced::undo(turn, &thread, Signal::SIGSEGV)?;
        let _pinned = (kind != Instruction::Rdtsc).then(|| move_to_core_of(&thread));
        let values = emulate(self.cpu, kind, [0, registers.rbx, registers.rcx, 0]);
        self.journal.recycle(turn);
        self.journal.log(&thread, &Event::Instruction { kind, address: site, values });
        thread.space().slot.laps.begin_stretch();
        [registers.rax, registers.rbx, registers.rcx, registers.rdx] = values;
        registers.rip += kind.length();
        thread.undo.move_to(turn, &registers.normalized())
    }

    /// Runs, for the thread, the instruction under the trap of a loop that spins.
    pub fn run_spin(
        &self,
        turn: Turn,
        kind: Instruction,
        at: &Registers,
    ) -> io::Result<Turn<AtRest>> {
        let (address, values) = (at.ip(), [at.rax, at.rbx, at.rcx, at.rdx]);
        self.journal.log(&turn.thread(), &Event::Instruction { kind, address, values });
        turn.rest_with(&Registers { rip: at.rip.wrapping_add(kind.length()), ..at.normalized() })
    }

    /// Takes a thread past a `SIGSEGV` that is the recorder's doing, and that replay meets too.
    pub fn step_over(
        &self,
        turn: Turn,
        at: &Registers,
        after: &Registers,
    ) -> io::Result<Turn<AtRest>> {
        let (thread, address, values) = (turn.thread(), at.ip(), [at.rax, at.rbx, at.rcx, at.rdx]);
        self.journal
            .log(&thread, &Event::Instruction { kind: Instruction::Other, address, values });
        self.journal.log_registers(&thread, after);
        turn.rest_with(&after.normalized())
    }

    /// For a thread whose address space runs no code meanwhile.
    pub fn expect_generated_code(&self, thread: &Thread) {
        if thread.space().slot.generates_code.swap(true, Relaxed) {
            return;
        }
        self.threads.expect_unknown_time_stamps(thread);
        if *CPUID_CAN_FAULT {
            // The setting is a thread's own, so each has to pass through the supervisor's hands.
            return self.threads.recall_sharers(thread);
        }
        let core = self.groups.bind_to_core(thread);
        match core.and_then(|core| Some((core as u32, core_identity(core)?))) {
            Some((core, identity)) => {
                self.journal.log(thread, &Event::BindToCore { core, identity })
            }
            None => self.journal.warn(
                "cannot keep generated code on one core; if it runs cpuid, replay may diverge",
            ),
        }
    }

    /// For the child of a fork.
    pub fn inherit(&self, parent: &Thread, child: &Thread) {
        if parent.space().slot.generates_code.load(Relaxed) {
            self.expect_generated_code(child);
        }
    }

    /// Makes the thread's `cpuid` and `rdtsc` fault as far as they have to, before the thread runs.
    pub fn prepare_to_run(&self, at_rest: &mut AtRest) -> io::Result<()> {
        let (thread, space) = (at_rest.thread(), at_rest.thread().space());
        let wanted = Faulting {
            cpuid: space.slot.generates_code.load(Relaxed) && *CPUID_CAN_FAULT,
            rdtsc: space.has_unknown_time_stamps(),
        };
        // An interrupted call is still the kernel's. Its restart or its signal's handler comes next.
        if thread.undo.faulting() != wanted && at_rest.registers()?.orig_rax == UNMOVED {
            thread.undo.set_faulting(at_rest, wanted)?;
            thread.slot.needs_help.store(false, SeqCst);
        }
        thread.set_slow_path(SlowPath::LacksFaulting, thread.undo.faulting() != wanted);
        thread.slot.may_read_time_stamp.store(!thread.undo.faulting().rdtsc, Relaxed);
        Ok(())
    }

    /// Under `--cpu`, takes `AT_HWCAP2`'s features out of the auxiliary vector on a new program's
    /// stack. No level has any of them.
    pub fn hide_kernel_features(&self, task: Task, rsp: Addr) -> io::Result<()> {
        if self.cpu.0.is_none() {
            return Ok(());
        }
        let word = |address: Addr| task.read_value::<u64>(address);
        // The count of arguments, the arguments and a null, then the environment and a null.
        let mut at = rsp + 8 * (word(rsp)? + 2);
        while word(at)? != 0 {
            at = at + 8;
        }
        at = at + 8;
        loop {
            match word(at)? as u32 {
                AT_NULL => return Ok(()),
                AT_HWCAP2 => return task.write(at + 8, &[0; 8]),
                _ => at = at + 16,
            }
        }
    }
}

pub fn instruction_at(thread: &Thread, ip: Addr) -> Option<Instruction> {
    let mut code = code_at(thread, ip);
    thread.undo.traps().hide_time_stamps(ip, &mut code);
    Instruction::decode(&code).or_else(|| input_at(&code).map(|_| Instruction::Other))
}

fn code_at(thread: &Thread, ip: Addr) -> [u8; 15] {
    let mut code = [0; _];
    thread.space().memory.peek(ip, &mut code);
    code
}

/// Most answers name the core, so they have to come from one that the thread is allowed.
fn move_to_core_of(thread: &Thread) -> Option<Pinned> {
    let real = || sched_getaffinity(Pid::from_raw(thread.task().0)).ok();
    let allowed = thread.undo.own_affinity().or_else(real)?;
    static OWN: LazyLock<Option<CpuSet>> = LazyLock::new(|| sched_getaffinity(None).ok());
    if (*OWN)? == allowed {
        return None;
    }
    let mut cores = [sched_getcpu()].into_iter().chain(0..CpuSet::MAX_CPU);
    cores.find(|core| allowed.is_set(*core)).map(Pinned::to)
}
