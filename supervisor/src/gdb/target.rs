//! The debugged process as `gdbstub` sees it: threads, registers, memory and requests to run.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::num::NonZeroUsize;

use anyhow::{Result, anyhow};
use gdbstub::arch::{self, Arch};
use gdbstub::common::{Pid, Signal, Tid};
use gdbstub::target::ext::base::BaseOps;
use gdbstub::target::ext::base::multithread::*;
use gdbstub::target::ext::base::reverse_exec::*;
use gdbstub::target::ext::breakpoints::BreakpointsOps;
use gdbstub::target::ext::extended_mode::*;
use gdbstub::target::ext::host_io::HostIoOps;
use gdbstub::target::{Target, TargetError, TargetResult};
use trace_format::ThreadId;

use super::breakpoints::Inserted;
use super::commands::Checkpoints;
use super::files::Files;
use super::link::hex;
use super::registers::{RIP, RegisterTable};
use super::running::{Plan, Request};
use crate::cpu::this_cpu;
use crate::debugger::{Debugger, Direction, Options, Stop, StopReason};
use crate::trace::Trace;

pub struct Inferior {
    pub debugger: Debugger,
    pub files: Files,
    pub open_files: BTreeMap<u32, File>,
    pub register_table: RegisterTable,
    pub inserted: Inserted,
    pub plan: Plan,
    pub checkpoints: Checkpoints,
    /// The latest stop that the debugger was told of.
    pub stop: Stop,
    /// The thread that the debugger last showed an interest in.
    pub selected: ThreadId,
    /// Signals that the debugger would only resume from.
    pub passed_signals: HashSet<Signal>,
    /// Whether gdb seems about to call a function.
    pub expects_call: bool,
    /// False between the debugger's `kill` and its `run`.
    pub is_alive: bool,
    /// Whether the debugger names a thread by its process as well.
    pub multiprocess: bool,
}

impl Inferior {
    pub fn new(trace: &Trace, options: &Options) -> Result<Self> {
        let debugger = Debugger::new(trace, options)?;
        let thread = debugger.current_thread();
        Ok(Self {
            debugger,
            files: Files::new(trace.clone()),
            open_files: BTreeMap::new(),
            register_table: RegisterTable::new(&trace.header().cpu, &this_cpu()),
            inserted: Inserted::default(),
            plan: Plan::default(),
            checkpoints: Checkpoints::default(),
            stop: Stop { thread, reason: StopReason::Step },
            selected: thread,
            passed_signals: HashSet::new(),
            expects_call: false,
            is_alive: true,
            multiprocess: false,
        })
    }

    /// Leaves the replay where it is, for another debugger.
    pub fn forget_client(&mut self) -> Result<()> {
        self.remove_all_breakpoints();
        self.open_files.clear();
        self.passed_signals.clear();
        self.stop.reason = StopReason::Step;
        (self.plan, self.is_alive) = (Plan::default(), true);
        (self.multiprocess, self.files.client_is_gdb) = (false, false);
        self.abandon_calls()
    }

    pub fn thread_with(&self, tid: u64) -> Option<ThreadId> {
        self.debugger.threads().iter().find(|it| it.tid as u64 == tid).map(|thread| thread.id)
    }

    pub fn tid_of(&self, thread: ThreadId) -> Option<i32> {
        self.debugger.threads().iter().find(|it| it.id == thread).map(|thread| thread.tid)
    }

    /// In whole bytes, as `gdbstub` spells it, since some debuggers compare names as text.
    pub fn thread_name(&self, tid: i32) -> String {
        let spell = |id: i32| hex(&id.to_be_bytes()[(id.leading_zeros() as usize / 8).min(3)..]);
        match self.multiprocess {
            true => format!("p{}.{}", spell(self.debugger.pid()), spell(tid)),
            false => spell(tid),
        }
    }

    pub fn register_values(&mut self, thread: ThreadId) -> Result<Vec<Vec<u8>>> {
        let general = self.debugger.registers(thread)?;
        Ok(self.register_table.values(&general, self.debugger.extended_state(thread)?.area()))
    }

    fn thread(&self, tid: Tid) -> Result<ThreadId> {
        self.thread_with(tid.get() as u64).ok_or_else(|| anyhow!("there is no thread {tid}"))
    }
}

fn to_gdb_id(id: i32) -> NonZeroUsize {
    NonZeroUsize::new(id as u32 as usize).unwrap_or(NonZeroUsize::MAX)
}

pub enum X86_64 {}

impl Arch for X86_64 {
    type Usize = u64;
    type Registers = RegisterValues;
    type BreakpointKind = usize;
    type RegId = ();
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RegisterValues(Vec<Vec<u8>>);

impl arch::Registers for RegisterValues {
    type ProgramCounter = u64;

    fn pc(&self) -> u64 {
        self.0.get(RIP).and_then(|rip| rip.first_chunk()).map_or(0, |rip| u64::from_le_bytes(*rip))
    }

    fn gdb_serialize(&self, write_byte: impl FnMut(Option<u8>)) {
        self.0.iter().flatten().copied().map(Some).for_each(write_byte);
    }

    fn gdb_deserialize(&mut self, _: &[u8]) -> Result<(), ()> {
        Err(())
    }
}

/// Tells `gdbstub` that [`Inferior`] implements the traits behind these methods.
macro_rules! supports {
    ($($method:ident: $operations:ty),* $(,)?) => {
        $(fn $method(&mut self) -> Option<$operations> {
            Some(self)
        })*
    };
}
pub(super) use supports;

impl Target for Inferior {
    type Arch = X86_64;
    type Error = anyhow::Error;

    fn base_ops(&mut self) -> BaseOps<'_, X86_64, anyhow::Error> {
        BaseOps::MultiThread(self)
    }

    supports! {
        support_breakpoints: BreakpointsOps<'_, Self>,
        support_extended_mode: ExtendedModeOps<'_, Self>,
        support_host_io: HostIoOps<'_, Self>,
    }

    fn use_rle(&self) -> bool {
        false
    }

    fn use_fork_stop_reason(&self) -> bool {
        false
    }

    fn use_vfork_stop_reason(&self) -> bool {
        false
    }

    fn use_vforkdone_stop_reason(&self) -> bool {
        false
    }
}

impl MultiThreadBase for Inferior {
    fn read_registers(&mut self, values: &mut RegisterValues, tid: Tid) -> TargetResult<(), Self> {
        let thread = self.thread(tid).unwrap_or(self.selected);
        values.0 = self.register_values(thread).map_err(TargetError::Fatal)?;
        Ok(())
    }

    fn write_registers(&mut self, _: &RegisterValues, _: Tid) -> TargetResult<(), Self> {
        Err(TargetError::NonFatal)
    }

    /// The session reads and writes memory itself.
    fn read_addrs(&mut self, _: u64, _: &mut [u8], _: Tid) -> TargetResult<usize, Self> {
        Err(TargetError::NonFatal)
    }

    fn write_addrs(&mut self, _: u64, _: &[u8], _: Tid) -> TargetResult<(), Self> {
        Err(TargetError::NonFatal)
    }

    fn list_active_threads(&mut self, list: &mut dyn FnMut(Tid)) -> Result<()> {
        self.debugger.threads().iter().for_each(|thread| list(to_gdb_id(thread.tid)));
        Ok(())
    }

    supports!(support_resume: MultiThreadResumeOps<'_, Self>);
}

/// These only note what is asked. A signal that comes with a request is ignored: the recording
/// decides which are delivered.
impl MultiThreadResume for Inferior {
    fn clear_resume_actions(&mut self) -> Result<()> {
        self.plan.request = Request::new(Direction::Forward);
        Ok(())
    }

    fn set_resume_action_continue(&mut self, tid: Tid, _: Option<Signal>) -> Result<()> {
        self.plan.request.threads.extend(self.thread(tid).ok());
        Ok(())
    }

    fn resume(&mut self) -> Result<()> {
        Ok(())
    }

    supports! {
        support_single_step: MultiThreadSingleStepOps<'_, Self>,
        support_reverse_step: ReverseStepOps<'_, Tid, Self>,
        support_reverse_cont: ReverseContOps<'_, Tid, Self>,
        support_scheduler_locking: MultiThreadSchedulerLockingOps<'_, Self>,
    }
}

impl MultiThreadSingleStep for Inferior {
    fn set_resume_action_step(&mut self, tid: Tid, _: Option<Signal>) -> Result<()> {
        let thread = self.thread(tid)?;
        self.plan.request.threads.push(thread);
        self.plan.request.step = Some(thread);
        Ok(())
    }
}

impl MultiThreadSchedulerLocking for Inferior {
    fn set_resume_action_scheduler_lock(&mut self) -> Result<()> {
        self.plan.request.is_locked = true;
        Ok(())
    }
}

impl ReverseCont<Tid> for Inferior {
    fn reverse_cont(&mut self) -> Result<()> {
        self.plan.request = Request::backward(self.plan.sole_thread);
        Ok(())
    }
}

impl ReverseStep<Tid> for Inferior {
    /// `bs` names no thread, and gdb names one beforehand only if no other is to run. Otherwise it
    /// means the thread whose frames it has just read.
    fn reverse_step(&mut self, _: Tid) -> Result<()> {
        self.plan.request = Request::backward(self.plan.sole_thread);
        self.plan.request.step = Some(self.plan.sole_thread.unwrap_or(self.selected));
        Ok(())
    }
}

impl ExtendedMode for Inferior {
    fn run(&mut self, _: Option<&[u8]>, arguments: Args<'_, '_>) -> TargetResult<Pid, Self> {
        let words: Vec<_> = arguments.map(String::from_utf8_lossy).collect();
        self.start_at(words.join(" ").trim()).map_err(|_| TargetError::NonFatal)?;
        Ok(to_gdb_id(self.debugger.pid()))
    }

    fn restart(&mut self) -> Result<()> {
        self.start_at("")
    }

    fn attach(&mut self, _: Pid) -> TargetResult<(), Self> {
        Err(TargetError::NonFatal)
    }

    fn query_if_attached(&mut self, _: Pid) -> TargetResult<AttachKind, Self> {
        Ok(AttachKind::Run)
    }

    fn kill(&mut self, _: Option<Pid>) -> TargetResult<ShouldTerminate, Self> {
        self.is_alive = false;
        Ok(ShouldTerminate::No)
    }

    supports!(support_current_active_pid: CurrentActivePidOps<'_, Self>);
}

impl CurrentActivePid for Inferior {
    fn current_active_pid(&mut self) -> Result<Pid> {
        Ok(to_gdb_id(self.debugger.pid()))
    }
}
