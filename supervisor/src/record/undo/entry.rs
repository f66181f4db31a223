//! What the recorder has changed in one task.

use std::cell::{Cell, Ref, RefCell};
use std::io;
use std::rc::Rc;

use linux_raw_sys::general::{CLONE_CLEAR_SIGHAND, CLONE_THREAD, CLONE_VM};
use linux_raw_sys::prctl::{PR_SET_DUMPABLE, PR_SET_TSC, PR_TSC_ENABLE, PR_TSC_SIGSEGV};
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use syscalls::Sysno;
use trace_format::syscalls::Args;
use trace_format::{Addr, Registers};

use super::process::ProcessSettings;
use super::rseq::Rseq;
use super::signals::HeldSignals;
use super::traps::Traps;
use super::user_dispatch::UserDispatch;
use crate::record::call::{
    Call, CloneRequest, Remainder, UNMOVED, is_in_rrpage, is_in_syscall, restart,
};
use crate::record::failure::refusable;
use crate::sys::cpu::ARCH_SET_CPUID;
use crate::tracee::{Memory, Stopped, Task};

/// Where a thread is, as the program should see it.
#[derive(Clone, Default)]
pub enum Position {
    /// Its registers and the kind of its stop say so.
    #[default]
    Live,
    /// It is to go on with these registers, whichever it has now.
    At(Box<Registers>),
    /// It is new, and has the arguments that the kernel got in place of these.
    Newborn(Args),
    /// It is in the kernel for this call, and will stop at its end.
    InCall(Box<Call>),
    /// The kernel has left this call with these registers. The outputs may not be in place.
    Returned(Box<Call>, Box<Registers>),
    /// It is writing a further piece for this call.
    Remainder(Box<Call>, Box<Remainder>),
}

/// What makes a thread's syscalls stop it.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum TrapMethod {
    #[default]
    Filter,
    Dispatch,
    SyscallStops,
}

/// The instructions that the CPU traps for a thread.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Faulting {
    pub cpuid: bool,
    pub rdtsc: bool,
}

#[derive(Default)]
pub struct Entry {
    position: RefCell<Position>,
    /// The kernel will restart its last call unless a handler runs first.
    restarting: Cell<bool>,
    /// That call. If it goes on as `restart_syscall`, the kernel remembers where its outputs go.
    interrupted_call: RefCell<Option<Call>>,
    /// The recorder has interrupted it, which may yet disturb a syscall.
    interrupt_sent: Cell<bool>,
    /// The result of the emulated call that it sleeps in, once another thread has decided that.
    promised: Cell<Option<i64>>,
    /// The program's own setting, which the kernel is not given while the trace lasts.
    user_dispatch: Cell<Option<UserDispatch>>,
    /// It is resumed for one instruction at a time, for a tracer within the recording.
    is_stepping: Cell<bool>,
    signals: HeldSignals,
    /// The affinity that the program sees, while the real one is a single core.
    affinity: Cell<Option<CpuSet>>,
    faulting: Cell<Faulting>,
    trap_method: Cell<TrapMethod>,
    rseq: Cell<Option<Rseq>>,
    /// Its instructions and its calls no longer trap, other than by the filter.
    is_restored: Cell<bool>,
    /// The child of the call that it is in has an entry already.
    has_named_child: Cell<bool>,
    /// Code that is changed for this thread and for a moment, with the bytes that belong there.
    patch: RefCell<Option<(Addr, Vec<u8>)>>,
    traps: RefCell<Rc<Traps>>,
    process: Rc<ProcessSettings>,
    /// Its stop, if the recorder has dropped that without resuming it.
    stranded: Cell<Option<Stopped>>,
}

impl Entry {
    pub(super) fn for_child(&self, call: &Call, request: &CloneRequest) -> Self {
        let traps =
            if request.has(CLONE_VM) { self.traps() } else { Rc::new((*self.traps()).clone()) };
        let process = if request.has(CLONE_THREAD) {
            self.process.clone()
        } else {
            Rc::new((*self.process).clone())
        };
        if request.has(CLONE_CLEAR_SIGHAND) {
            process.clear_handlers();
        }
        self.has_named_child.set(true);
        Self {
            position: Position::Newborn(call.registers.syscall_args()).into(),
            signals: self.signals.for_child(),
            affinity: self.affinity.clone(),
            faulting: self.faulting.clone(),
            trap_method: self.trap_method.clone(),
            rseq: self.rseq().filter(|_| !request.has(CLONE_VM)).into(),
            traps: traps.into(),
            process,
            ..Self::default()
        }
    }

    /// For a thread that was running in the same process when the recorder came.
    pub(super) fn for_sibling(&self) -> Self {
        Self { traps: self.traps.clone(), process: self.process.clone(), ..Self::default() }
    }

    /// Forgets what a successful `exec` has thrown away.
    pub fn note_exec(&self) {
        self.note(Position::Live);
        self.faulting.update(|it| Faulting { cpuid: false, ..it });
        self.user_dispatch.take();
        self.traps.take();
        self.rseq.take();
        self.process.set_predates_trace(false);
        self.process.clear_handlers();
        self.process.set_dumpable(true);
    }

    pub fn signals(&self) -> &HeldSignals {
        &self.signals
    }

    pub fn traps(&self) -> Rc<Traps> {
        self.traps.borrow().clone()
    }

    pub fn process(&self) -> &ProcessSettings {
        &self.process
    }

    pub fn position(&self) -> Ref<'_, Position> {
        self.position.borrow()
    }

    /// For a call that the recorder has carried out itself, and that must not be made again.
    pub fn note_result(&self, call: &Call, result: i64) {
        let registers = Registers { rax: result as u64, orig_rax: UNMOVED, ..call.registers };
        self.note(Position::At(registers.into()));
    }

    /// For a call that has returned, and whose result the recorder has changed in a way that it cannot repeat.
    pub fn amend_result(&self, result: i64) {
        if let Position::Returned(_, registers) = &mut *self.position.borrow_mut() {
            registers.rax = result as u64;
        }
    }

    pub fn note(&self, position: Position) {
        self.position.replace(position);
        self.has_named_child.set(false);
    }

    pub fn has_named_child(&self) -> bool {
        self.has_named_child.get()
    }

    /// The slow call that it is in the kernel for.
    pub fn call_in_kernel(&self) -> Option<Ref<'_, Call>> {
        Ref::filter_map(self.position(), |position| match position {
            Position::InCall(call) => Some(&**call),
            _ => None,
        })
        .ok()
    }

    /// Gives a thread the registers with which it is to go on.
    pub fn move_to(&self, stopped: &Stopped, registers: &Registers) -> io::Result<()> {
        self.note(Position::At(Box::new(*registers)));
        stopped.set_registers(registers)
    }

    /// Notes that it has left its stop, and says whether it is in a call that will stop it again.
    pub fn note_resumed(&self) -> bool {
        self.signals.note_resumed();
        let is_in_call = matches!(*self.position(), Position::InCall(_) | Position::Remainder(..));
        if !is_in_call {
            self.note(Position::Live);
        }
        is_in_call
    }

    /// Whether a thread that has stopped with these registers has run none of the program's
    /// instructions since it was last at rest.
    pub fn has_not_run(&self, registers: &Registers) -> bool {
        !is_in_rrpage(registers)
            && (self.restarting.get() || is_in_syscall(registers) || registers.orig_rax == UNMOVED)
    }

    /// The registers with which a call ends. The call is kept if the kernel may yet restart it.
    pub fn end_call(&self, call: Call, left: &Registers, result: i64) -> Registers {
        let mut registers = call.returning(left, result);
        self.promised.take();
        self.restarting.set(restart::is_due(&registers));
        if self.restarting.get() {
            registers.orig_rax = call.i386_number.map_or(registers.orig_rax, u64::from);
            self.interrupted_call.replace(Some(call));
        } else if !restart::has_eintr(&registers) {
            registers.orig_rax = UNMOVED;
        }
        registers
    }

    pub fn is_stepping(&self) -> bool {
        self.is_stepping.get()
    }

    pub fn set_stepping(&self, is_stepping: bool) {
        self.is_stepping.set(is_stepping);
    }

    pub fn promise(&self, result: i64) {
        self.promised.set(Some(result));
    }

    pub fn promised(&self) -> Option<i64> {
        self.promised.get()
    }

    pub fn user_dispatch(&self) -> Option<UserDispatch> {
        self.user_dispatch.get()
    }

    pub fn note_user_dispatch(&self, setting: Option<UserDispatch>) {
        self.user_dispatch.set(setting);
    }

    /// For a thread that was found with these registers, on its way out of `call` if it has one.
    pub fn note_found(&self, call: Option<Call>, registers: &Registers) {
        self.cancel_restart();
        self.restarting.set(restart::is_due(registers));
        match call {
            Some(call) if self.restarting.get() => {
                self.interrupted_call.replace(Some(call));
                self.note(Position::At(Box::new(*registers)));
            }
            // It may be a transfer with more to do.
            Some(call) => self.note(Position::Returned(call.into(), Box::new(*registers))),
            None => self.note(Position::At(Box::new(*registers))),
        }
    }

    pub fn expect_restart(&self) {
        self.restarting.set(true);
    }

    /// Whether the call that it has just entered is one that the kernel has restarted.
    pub fn take_restart(&self) -> bool {
        self.restarting.take()
    }

    pub fn is_restarting(&self) -> bool {
        self.restarting.get()
    }

    pub fn interrupted_call(&self) -> Option<Call> {
        self.interrupted_call.borrow().clone()
    }

    /// A handler is about to run, or another call has begun.
    pub fn cancel_restart(&self) {
        self.restarting.set(false);
        self.interrupted_call.take();
    }

    pub fn interrupt(&self, task: Task) {
        self.note_woken();
        // If it has been killed, a stop is on its way just the same.
        let _ = crate::faults::uncounted(|| task.interrupt());
    }

    /// Something that the program would not have noticed natively has woken it.
    pub fn note_woken(&self) {
        self.interrupt_sent.set(true);
    }

    pub fn take_woken(&self) -> bool {
        self.interrupt_sent.take()
    }

    pub fn own_affinity(&self) -> Option<CpuSet> {
        self.affinity.get()
    }

    /// Keeps it on one core, or gives it its own affinity back. A request that fails is no error: it
    /// costs speed, or at worst a replay that reports a divergence.
    pub fn pin(&self, task: Task, core: Option<usize>) {
        let pid = Pid::from_raw(task.0);
        let real = match core {
            Some(core) => {
                self.affinity.update(|own| own.or_else(|| sched_getaffinity(pid).ok()));
                let mut pinned = CpuSet::new();
                pinned.set(core);
                Some(pinned)
            }
            None => self.affinity.take(),
        };
        if let Some(real) = real {
            let _ = sched_setaffinity(pid, &real);
        }
    }

    /// The program has set its affinity, so the real one is its own again.
    pub fn note_new_affinity(&self) {
        self.affinity.set(None);
    }

    pub fn faulting(&self) -> Faulting {
        self.faulting.get()
    }

    pub fn set_faulting(&self, stopped: &mut Stopped, wanted: Faulting) -> io::Result<()> {
        if wanted.cpuid != self.faulting().cpuid {
            stopped.inject(Sysno::arch_prctl, &[ARCH_SET_CPUID, (!wanted.cpuid).into()])?;
            self.faulting.update(|it| Faulting { cpuid: wanted.cpuid, ..it });
        }
        if wanted.rdtsc != self.faulting().rdtsc {
            let mode = if wanted.rdtsc { PR_TSC_SIGSEGV } else { PR_TSC_ENABLE };
            stopped.inject(Sysno::prctl, &[PR_SET_TSC.into(), mode.into()])?;
        }
        self.faulting.set(wanted);
        Ok(())
    }

    pub fn trap_method(&self) -> TrapMethod {
        self.trap_method.get()
    }

    pub fn note_trap_method(&self, method: TrapMethod) {
        self.trap_method.set(method);
    }

    pub fn rseq(&self) -> Option<Rseq> {
        self.rseq.get()
    }

    /// For a registration that the program believes to have made or ended.
    pub fn note_rseq(&self, rseq: Option<Rseq>) {
        self.rseq.set(rseq);
    }

    pub fn suspend_rseq(
        &self,
        stopped: &mut Stopped,
        memory: &Memory,
        rseq: Rseq,
    ) -> io::Result<()> {
        self.note_rseq(Some(rseq));
        rseq.suspend(stopped, memory)
    }

    pub fn is_restored(&self) -> bool {
        self.is_restored.get()
    }

    pub fn note_restored(&self) {
        self.is_restored.set(true);
        self.trap_method.take();
    }

    /// Puts back the settings that only the task itself can change.
    pub fn restore_settings(&self, stopped: &mut Stopped) -> io::Result<()> {
        if let Some(rseq) = self.rseq.take() {
            refusable(rseq.register(stopped))?.ok();
        }
        let mut calls = vec![(Sysno::prctl, [PR_SET_TSC.into(), PR_TSC_ENABLE.into()])];
        calls
            .extend(self.faulting.take().cpuid.then_some((Sysno::arch_prctl, [ARCH_SET_CPUID, 1])));
        if !self.process.is_dumpable() {
            calls.push((Sysno::prctl, [PR_SET_DUMPABLE.into(), 0]));
        }
        for (call, args) in calls {
            refusable(stopped.inject(call, &args))?.ok();
        }
        // This comes last, and rings no doorbell, which it might divert.
        if let Some(setting) = self.user_dispatch.take() {
            stopped.run_instead(Sysno::prctl, setting.arguments())?;
        }
        Ok(())
    }

    /// Writes `code` over `original` until [`Self::remove_patch`].
    pub fn patch(&self, memory: &Memory, at: Addr, original: &[u8], code: &[u8]) -> io::Result<()> {
        memory.poke(at, code)?;
        self.patch.replace(Some((at, original.into())));
        Ok(())
    }

    /// Returns where it was.
    pub fn remove_patch(&self, memory: &Memory) -> io::Result<Option<Addr>> {
        if let Some((address, original)) = &*self.patch.borrow() {
            memory.poke(*address, original)?;
        }
        Ok(self.patch.take().map(|(address, _)| address))
    }

    pub fn strand(&self, stopped: Stopped) {
        self.stranded.set(Some(stopped));
    }

    pub fn take_stranded(&self) -> Option<Stopped> {
        self.stranded.take()
    }
}
