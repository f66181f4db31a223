//! One traced thread, and which stop it makes next.

use std::collections::VecDeque;
use std::io;
use std::rc::{Rc, Weak};

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic};
use linux_raw_sys::general::{SI_USER, TRAP_TRACE};
use linux_raw_sys::ptrace::{
    PTRACE_EVENT_EXEC, PTRACE_EVENT_EXIT, PTRACE_EVENT_VFORK, PTRACE_O_EXITKILL,
};
use rrpage::layout::IMAGE;
use trace_format::syscalls::{Handler, SlowCall};
use trace_format::{Addr, Registers, ThreadId};

use super::stop::{Cause, Stop};
use crate::record::call::{Call, restart};
use crate::record::model::{Halted, Process, Thread};
use crate::record::schedule::Scheduler;
use crate::record::signals::{Disposition, STOPPING, Signals};
use crate::record::undo::Position;
use crate::tracee::{self, Signal, SignalInfo};

/// How its tracer last resumed it.
#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Continue,
    Syscall,
    Step,
    Listen,
    Detached,
}

pub struct Tracee {
    pub thread: Weak<Thread>,
    pub(super) process: Process,
    pub(super) tracer: (ThreadId, Process),
    /// As its tracer knows it.
    pub tid: i32,
    pub(super) is_leader: bool,
    /// Its process is a child of its tracer's.
    pub(super) is_own_child: bool,
    pub is_seized: bool,
    pub options: u32,
    pub stop: Option<Stop>,
    /// The stop that its tracer has ended, until the thread has taken over any changes.
    pub(super) ended: Option<Stop>,
    pub(super) mode: Mode,
    pub(super) queued: VecDeque<Cause>,
    pub(super) is_interrupted: bool,
    /// Its `wait` status, once it has died.
    pub(super) death: Option<i32>,
    /// The registers with which it entered a call whose end its tracer has yet to see.
    call: Option<Registers>,
    /// Where a step began, until the CPU reports its end.
    step_start: Option<Addr>,
    /// A signal that its tracer has given it, and is not to be shown again.
    pub(super) passed: Option<Signal>,
    was_job_stop_shown: bool,
}

impl Tracee {
    pub(super) fn new(thread: &Rc<Thread>, tid: i32, tracer: (ThreadId, Process)) -> Self {
        Self {
            thread: Rc::downgrade(thread),
            process: thread.process,
            tracer,
            tid,
            is_leader: thread.task().0 == thread.process.pid,
            is_own_child: false,
            is_seized: false,
            options: 0,
            stop: None,
            ended: None,
            mode: Mode::Continue,
            queued: VecDeque::new(),
            is_interrupted: false,
            death: None,
            call: None,
            step_start: None,
            passed: None,
            was_job_stop_shown: false,
        }
    }

    /// Whether its tracer has asked for a `PTRACE_EVENT_*`.
    pub(super) fn reports(&self, event: u32) -> bool {
        self.options & 1 << event != 0
    }

    pub(super) fn ask_to_stop(&mut self) {
        if self.is_seized {
            self.is_interrupted = true;
        } else {
            self.queued.push_back(Cause::notice(Signal::SIGSTOP, SI_USER));
        }
    }

    pub(super) fn lose_tracer(&self) {
        if let Some(thread) = self.thread.upgrade().filter(|_| self.death.is_none())
            && self.options & PTRACE_O_EXITKILL != 0
        {
            let _ = thread.task().send(Signal::SIGKILL);
        }
    }

    pub(super) fn queue_event(&mut self, event: u32, message: u64) {
        self.queued.extend(self.reports(event).then_some(Cause::Event(event, message)));
    }

    /// For a call that it has just entered, unless that only carries on the last one.
    pub(super) fn note_call(&mut self, call: &Call) {
        // Its tracer has not seen it interrupted, and so is not to see `restart_syscall` either.
        let orig_rax = self.call.unwrap_or(call.registers).orig_rax;
        if self.call.replace(Registers { orig_rax, ..call.registers }).is_some() {
            return;
        }
        if self.mode == Mode::Syscall {
            self.queued.push_front(Cause::Entry);
        }
        if matches!(call.row.handler(), Handler::Slow(SlowCall::Exit | SlowCall::ExitGroup)) {
            self.queue_event(PTRACE_EVENT_EXIT, (call.args[0] & 0xff) << 8);
        }
    }

    /// Takes the stop that its tracer has ended, if that has changed anything.
    pub(super) fn take_changed(&mut self, thread: &Thread) -> Option<Stop> {
        let mut stop = self.ended.take()?;
        let registers = stop.registers;
        match stop.cause {
            _ if registers == stop.first_registers && stop.vectors.is_none() => return None,
            // The call has gone on since this stop, so its registers are stale.
            Cause::Event(PTRACE_EVENT_VFORK, _) => return None,
            Cause::Entry => self.call = Some(Registers { rax: registers.orig_rax, ..registers }),
            _ if thread.undo.interrupted_call().is_none() => {
                restart::start_afresh(&mut stop.registers)
            }
            _ => {}
        }
        Some(stop)
    }

    /// `tid` is its leader's, which it has taken.
    pub(super) fn note_exec(&mut self, tid: i32) {
        let former = std::mem::replace(&mut self.tid, tid);
        self.is_leader = true;
        self.queue_event(PTRACE_EVENT_EXEC, former as u64);
        if !self.reports(PTRACE_EVENT_EXEC) && !self.is_seized {
            self.queued.push_back(Cause::notice(Signal::SIGTRAP, SI_USER));
        }
    }

    /// Ends its stop. A signal goes to the thread as the kind of stop has it.
    pub(super) fn resume(&mut self, mode: Mode, signal: Signal, signals: &Signals) {
        self.mode = mode;
        let (Some(stop), Some(thread)) = (self.stop.take(), self.thread.upgrade()) else { return };
        self.step_start = Some(stop.registers.ip());
        if stop.is_at_rest() && stop.registers != stop.first_registers {
            thread.undo.note(Position::At(stop.registers.into()));
        }
        let is_dropped = signal.0 == 0 || is_outdated(&thread, signal);
        match stop.cause {
            Cause::Signal(_) if is_dropped => thread.undo.signals().note_trap(),
            _ if is_dropped => {}
            Cause::Signal(info) => {
                let is_same = info.signal() == signal;
                let info = if is_same { info } else { SignalInfo::new(signal, SI_USER) };
                self.passed = Some(signal);
                signals.keep_for_rest(&thread, info);
                if Disposition::of(&info, thread.task()).is_ok_and(|it| it == Disposition::Kill) {
                    self.queue_event(PTRACE_EVENT_EXIT, signal.0.into());
                }
            }
            Cause::Notice(_) | Cause::Entry | Cause::Exit => {
                self.passed = matches!(stop.cause, Cause::Notice(_)).then_some(signal);
                // If it has been killed, its tracer will hear of that.
                let _ = thread.task().send(signal);
            }
            Cause::Event(..) | Cause::Job(_) => {}
        }
        self.ended = Some(stop);
    }

    /// The stop that a thread at rest is to make now, if any.
    pub(super) fn next_stop(
        &mut self,
        halted: &Halted,
        signals: &Signals,
        scheduler: &Scheduler,
    ) -> io::Result<Option<Stop>> {
        let (thread, mut registers) = (&halted.thread(), halted.registers()?);
        let is_job_stopped = scheduler.is_job_stopped(thread);
        // It is past its last stop.
        if signals.kept_fatal(thread).is_some() {
            return Ok(None);
        }
        let kept = signals.kept_unblocked(thread);
        if kept.is_some() && kept == self.passed {
            let exit =
                self.queued.pop_back_if(|it| matches!(it, Cause::Event(PTRACE_EVENT_EXIT, _)));
            return Ok(exit.map(|cause| Stop::new(cause, registers)));
        }
        if let Some(entered) = self.call {
            let is_rewound = (registers.rip, registers.rax) == (entered.rip - 2, entered.rax);
            let has_news = kept.is_some() || is_job_stopped || self.is_interrupted;
            // Only the recorder may have disturbed the call, which the tracer is not to see.
            if (is_rewound || restart::is_due(&registers)) && !has_news && self.queued.is_empty() {
                return Ok(None);
            }
            registers.orig_rax = entered.orig_rax;
        }
        let stop = |cause| Ok(Some(Stop::new(cause, registers)));
        if let Some(event) = self.queued.pop_front_if(|it| matches!(it, Cause::Event(..))) {
            return stop(event);
        }
        if self.call.take().is_some() && self.mode == Mode::Syscall {
            return stop(Cause::Exit);
        }
        if let Some(notice) = self.queued.pop_front() {
            return stop(notice);
        }
        if let Some(signal) = kept {
            // These are meant for the tracer, and must not reach the thread if the recorder goes.
            if matches!(signal, Signal::SIGSTOP | Signal::SIGTRAP) {
                thread.undo.signals().note_trap();
            }
            return signals.take_kept(thread).map_or(Ok(None), |info| stop(Cause::Signal(info)));
        }
        if self.mode == Mode::Step && self.step_start != Some(registers.ip()) {
            return stop(Cause::notice(Signal::SIGTRAP, TRAP_TRACE));
        }
        let was_shown = std::mem::replace(&mut self.was_job_stop_shown, is_job_stopped);
        let is_listening = self.mode == Mode::Listen;
        if is_job_stopped && (!was_shown || self.is_interrupted) {
            return stop(Cause::Job(match halted.reason()? {
                tracee::Stop::GroupStop(signal) => signal,
                _ => Signal::SIGSTOP,
            }));
        }
        if self.is_interrupted || (is_listening && !is_job_stopped) {
            return stop(Cause::Job(Signal::SIGTRAP));
        }
        if is_job_stopped && !is_listening {
            // A tracer can make a thread run while its process is stopped.
            scheduler.note_job_control(thread, false);
            self.was_job_stop_shown = false;
        }
        Ok(None)
    }

    /// Whether the CPU is to stop the thread after its next instruction. A syscall needs no such help, and
    /// would save the trap flag in `r11`.
    pub(super) fn needs_trap_flag(&self, halted: &Halted) -> io::Result<bool> {
        if self.mode != Mode::Step {
            return Ok(false);
        }
        let registers = halted.registers()?;
        let next = instruction_at(&halted.thread(), registers.ip()).mnemonic();
        Ok(!restart::is_due(&registers) && !matches!(next, Mnemonic::Syscall | Mnemonic::Int))
    }

    /// For a thread that the trap flag has stopped. Says whether replay can find this place.
    pub(super) fn note_trap(&mut self, halted: &Halted, now: &Registers) -> io::Result<bool> {
        let (thread, start) = (&halted.thread(), self.step_start.unwrap_or(Addr::NULL));
        let last = instruction_at(thread, start);
        if matches!(last.mnemonic(), Mnemonic::Pushf | Mnemonic::Pushfq) {
            let pushed: u16 = halted.read_value(Addr(now.rsp))?;
            halted.write(Addr(now.rsp), &(pushed & !Registers::TRAP_FLAG as u16).to_ne_bytes())?;
        }
        if IMAGE.contains(now.ip()) {
            thread.undo.set_stepping(false);
            return Ok(false);
        }
        let is_midway = now.ip() == start && last.is_string_instruction();
        self.step_start.take_if(|_| !is_midway);
        Ok(!is_midway)
    }
}

/// A `SIGCONT` calls off the stopping signals that came before it, which the kernel cannot do for one
/// that the recorder has deferred.
fn is_outdated(thread: &Thread, signal: Signal) -> bool {
    let is_continued = |[own, shared]: [u64; 2]| (own | shared) & Signal::SIGCONT.bit() != 0;
    signal.bit() & STOPPING != 0
        && thread.task().status_masks(["SigPnd", "ShdPnd"]).is_ok_and(is_continued)
}

fn instruction_at(thread: &Thread, ip: Addr) -> Instruction {
    let mut code = [0; 15];
    thread.space().memory.peek(ip, &mut code);
    Decoder::new(64, &code, DecoderOptions::NONE).decode()
}
