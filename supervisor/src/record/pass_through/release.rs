//! Puts back what the undo log lists for one task. That may take several of its stops.

use std::io;
use std::rc::Rc;

use linux_raw_sys::general::__NR_restart_syscall;
use rrpage::layout::IMAGE;
use trace_format::{Addr, Registers};

use super::filters::may_have_own_filter;
use crate::record::call::{
    Abandoned, Call, HandleMemory, Remainder, VSYSCALL_PAGE, abandon, is_in_rrpage, is_in_syscall,
    restart, rewound, sockets, undo_reaping,
};
use crate::record::install;
use crate::record::model::Thread;
use crate::record::recorder::Foundation;
use crate::record::signals::Disposition;
use crate::record::trapping::{backend_of, forced};
use crate::record::undo::{Entry, Position};
use crate::tracee::{Memory, Resume, Signal, SignalInfo, Stop, Stopped, Task, is_gone};

/// How far below the stack pointer a timeout can lie: past the red zone, where a signal's frame would.
pub const BELOW_RED_ZONE: u64 = 128 + 48;

pub struct Release<'a> {
    task: Task,
    entry: &'a Entry,
    /// A task that the recorder never adopted has none, and has never run.
    thread: Option<Rc<Thread>>,
}

impl<'a> Release<'a> {
    pub fn new(base: &'a Foundation, task: Task, entry: &'a Entry) -> Self {
        Self { task, entry, thread: base.threads.get(task) }
    }

    /// Puts back what needs no stop: the task's affinity and its code.
    pub fn restore_surroundings(&self) {
        self.entry.pin(self.task, None);
        // These fail only if the task is gone, or has no `rrpage` and so nothing to put back.
        let _ = self.with_memory(|memory| {
            self.entry.remove_patch(memory)?;
            self.entry.traps().lift_all(memory)?;
            install::close_fast_path(memory)
        });
    }

    /// Resumes the task, and says whether nothing is left to do. Its last call was entered at `began`.
    pub fn on_stop(&self, mut stopped: Stopped, stop: Stop, began: u64) -> io::Result<bool> {
        let entry = self.entry;
        if stop == Stop::Exec {
            entry.note_exec();
            if entry.is_restored() || stopped.is_32_bit()? {
                entry.signals().restore_mask(&stopped)?;
                return stopped.resume(Resume::Continue).map(|()| true);
            }
        }
        if self.thread.is_none() && !entry.is_restored() {
            self.restore_surroundings();
        }
        if let Stop::Signal(signal) = stop
            && !entry.signals().is_at_trap()
            && forced::is_handed_over(&stopped, signal)?
        {
            return stopped.resume_with(Resume::Continue, signal).map(|()| false);
        }
        let live = stopped.registers()?;
        let is_entry = backend_of(self.entry).is_entry(&stopped, stop)?
            && is_in_syscall(&live)
            && !IMAGE.contains(live.ip());
        if let Some(how) = self.way_past(&stopped, stop, &live, is_entry)? {
            return stopped.resume(how).map(|()| false);
        }
        if is_entry && entry.is_restored() && !matches!(stop, Stop::Signal(_)) {
            return self.run_restarted(stopped, &live, began);
        }
        let signal = self.signal_for_program(&mut stopped, stop, &live, is_entry)?;
        let (mut registers, ended) = self.true_registers(stop, &live, is_entry)?;
        if let Some(call) = ended.as_ref().filter(|_| restart::has_eintr(&registers))
            && let Some(timeout) = sockets::peek_timeout(self.task, call)
            && u128::from(restart::now().saturating_sub(began)) >= timeout.as_nanos()
        {
            registers.rax = sockets::timed_out(self.task, call);
        }
        if restart::undo_eintr(self.task, stop, &mut registers)?
            || entry.interrupted_call().is_some()
        {
            entry.expect_restart();
        }
        entry.move_to(&stopped, &registers)?;

        if let Some((info, disposition)) = signal {
            entry.signals().restore_mask(&stopped)?;
            if disposition == Disposition::Handle {
                entry.cancel_restart();
            }
            // The next stop is then at the handler's first instruction.
            stopped.interrupt()?;
            return self.resume(stopped, info.signal()).map(|()| false);
        }
        // An injected call would take the restart out of the kernel's hands.
        if !restart::is_due(&registers) && !entry.is_restored() {
            entry.move_to(&stopped, &Registers { orig_rax: Registers::NO_SYSCALL, ..registers })?;
            self.restore_settings(&mut stopped)?;
        }
        if entry.signals().owed() != 0 {
            entry.signals().send_carrier(&stopped)?;
            return self.resume(stopped, Signal(0)).map(|()| false);
        }
        entry.signals().restore_mask(&stopped)?;
        if let Some(call) = ended
            && let Ok(Some((remainder, piece))) = Remainder::of(self.task, &call, &registers)
            && (piece.rax == u64::from(call.number) || !may_have_own_filter(self.task))
        {
            stopped.set_registers(&piece)?;
            entry.note(Position::Remainder(call.into(), remainder.into()));
            return self.resume(stopped, Signal(0)).map(|()| false);
        }
        self.resume(stopped, Signal(0))?;
        Ok(entry.is_restored() && !entry.is_restarting())
    }

    /// How to resume from a stop that is no place to change anything, if this is one.
    fn way_past(
        &self,
        stopped: &Stopped,
        stop: Stop,
        live: &Registers,
        is_entry: bool,
    ) -> io::Result<Option<Resume>> {
        let is_in_call =
            matches!(*self.entry.position(), Position::InCall(_) | Position::Remainder(..));
        Ok(match stop {
            Stop::GroupStop(_) => Some(Resume::Listen),
            Stop::Interrupted
                if forced::is_pending(stopped, Signal::FAULTS | Signal::SIGSYS.bit())? =>
            {
                Some(Resume::Continue)
            }
            Stop::Seccomp | Stop::SyscallExit if is_entry && is_in_call => {
                Some(Resume::ToSyscallExit)
            }
            // The kernel kills a thread that is moved from here.
            Stop::Seccomp if live.ip() >= VSYSCALL_PAGE && is_entry => {
                stopped.interrupt()?;
                Some(Resume::Continue)
            }
            _ => None,
        })
    }

    /// The signal that the task has stopped for, if the program is to get it.
    pub(super) fn signal_for_program(
        &self,
        stopped: &mut Stopped,
        stop: Stop,
        live: &Registers,
        is_entry: bool,
    ) -> io::Result<Option<(SignalInfo, Disposition)>> {
        let (Stop::Signal(signal), held) = (stop, self.entry.signals()) else { return Ok(None) };
        let info = stopped.signal_info()?;
        // A fault that is the program's own comes again, as its instruction has not run.
        let faults_again = info.is_fault()
            && signal != Signal::SIGTRAP
            && !self.entry.has_not_run(live)
            && !is_in_syscall(live);
        if !self.entry.is_restored() && (held.is_at_trap() || is_entry || faults_again) {
            if let (Some(thread), Signal::SIGSEGV | Signal::SIGSYS) = (&self.thread, signal) {
                forced::undo(stopped, thread, signal)?;
            }
            return Ok(None);
        }
        if info.is_handler_entry() || self.entry.is_stepping() && info.ends_step() {
            return Ok(None);
        }
        let info = held.unload_carrier(stopped, &info)?.unwrap_or(info);
        let disposition = Disposition::of(&info, self.task)?;
        Ok((disposition != Disposition::Ignore).then_some((info, disposition)))
    }

    /// The registers that the program should have, once any outputs are in place. With them comes the
    /// call that has just ended, if it may be a transfer with more to do.
    pub(super) fn true_registers(
        &self,
        stop: Stop,
        live: &Registers,
        is_entry: bool,
    ) -> io::Result<(Registers, Option<Call>)> {
        let (position, mut may_go_on) = (self.entry.position().clone(), true);
        let (call, left) = match position {
            Position::At(registers) => return Ok((*registers, None)),
            // The kernel takes over from the supervisor, unless that has decided the result.
            Position::InCall(call) | Position::Returned(call, _) if call.is_emulated => {
                let returned = |it| Registers { rax: it as u64, ..call.registers.normalized() };
                return Ok((
                    self.entry.promised().map_or(rewound(&call.registers), returned),
                    None,
                ));
            }
            Position::Newborn(args) => {
                let mut registers = *live;
                registers.set_syscall_args(args);
                return Ok((registers, None));
            }
            Position::InCall(call) if call.number == linux_raw_sys::general::__NR_rt_sigreturn => {
                return Ok((*live, None));
            }
            Position::InCall(call) => {
                let left = call.left(live);
                (*call, left)
            }
            Position::Returned(call, left) => (*call, *left),
            Position::Remainder(call, rest) if stop == Stop::SyscallExit => {
                may_go_on = rest.is_unhindered(live) || live.rax as i64 > 0;
                (*call, rest.with_piece(live))
            }
            Position::Remainder(call, rest) => (*call, rest.without_piece()),
            Position::Live if stop == Stop::Exec => {
                return Ok((Registers { rax: 0, ..live.normalized() }, None));
            }
            Position::Live if is_entry => {
                return Ok((rewound(&Registers { rax: live.orig_rax, ..*live }), None));
            }
            Position::Live => match self.thread.as_ref().filter(|_| is_in_rrpage(live)) {
                Some(thread) => match abandon(&thread.slot, &thread.space().slot.log, live) {
                    Abandoned::Returned(call, left)
                        if is_in_syscall(&left)
                            || !restart::has_eintr(&Registers {
                                orig_rax: call.number.into(),
                                ..left
                            }) =>
                    {
                        (call, left)
                    }
                    Abandoned::Entered(call) => {
                        undo_reaping(&thread.slot, &call, &thread.space().memory)?;
                        return Ok((rewound(&call.registers), None));
                    }
                    Abandoned::Fresh(call) | Abandoned::Returned(call, _) => {
                        return Ok((rewound(&call.registers), None));
                    }
                    Abandoned::Done(registers) | Abandoned::Yielded(registers) => {
                        return Ok((registers, None));
                    }
                },
                // Only a `syscall` instruction that has just returned leaves `rcx` like this.
                None if is_in_syscall(live)
                    && live.rcx == live.rip
                    && !self.entry.is_restarting() =>
                {
                    (Call::new(live.orig_rax as u32, live), *live)
                }
                None => return Ok((*live, None)),
            },
        };
        let mut result = left.rax as i64;
        if call.has_redirected_outputs() {
            result = self.with_memory(|memory| {
                Ok(call.deliver_outputs(result, &mut HandleMemory(memory)).1)
            })?;
        }
        Ok((self.entry.end_call(call.clone(), &left, result), may_go_on.then_some(call)))
    }

    /// For a task that enters a call, with nothing left to put back but what a restart needs.
    fn run_restarted(&self, stopped: Stopped, live: &Registers, began: u64) -> io::Result<bool> {
        let (registers, entry) = (Registers { rax: live.orig_rax, ..*live }, self.entry);
        let (is_restart, interrupted) = (entry.is_restarting(), entry.interrupted_call());
        entry.cancel_restart();
        if !is_restart || live.rcx != live.rip {
            return stopped.resume(Resume::Continue).map(|()| true);
        }
        let mut call = Call::new(registers.rax as u32, &registers);
        call.restarted = true;
        if let Some(interrupted) = interrupted.filter(|_| call.number == __NR_restart_syscall) {
            call = interrupted;
            call.registers = registers;
        } else if restart::shorten_timeout(
            self.task,
            &mut call,
            began,
            Addr(live.rsp) - BELOW_RED_ZONE,
        )
        .is_ok()
        {
            let mut shortened = *live;
            shortened.set_syscall_args(call.kernel_args);
            stopped.set_registers(&shortened)?;
        }
        entry.note(Position::InCall(call.into()));
        stopped.resume(Resume::ToSyscallExit).map(|()| false)
    }

    /// If that cannot be done, its instructions still trap, and the loop runs them for it.
    fn restore_settings(&self, stopped: &mut Stopped) -> io::Result<()> {
        let restored = self.with_memory(|memory| {
            if !install::has_image(memory) {
                install::map_image(stopped, memory)?;
            }
            backend_of(self.entry).disarm(stopped)?;
            self.entry.restore_settings(stopped)
        });
        self.entry.note_restored();
        // Injecting has taken it out of any job-control stop, which the kernel now reports again.
        stopped.interrupt()?;
        restored.or_else(|error| if is_gone(&error) { Err(error) } else { Ok(()) })
    }

    fn resume(&self, stopped: Stopped, signal: Signal) -> io::Result<()> {
        self.entry.note_resumed();
        stopped.resume_with(Resume::Continue, signal)
    }

    /// The recorder's own handle may be that of the program before an `exec`, so a new one is tried first.
    pub(super) fn with_memory<T>(
        &self,
        work: impl FnOnce(&Memory) -> io::Result<T>,
    ) -> io::Result<T> {
        match (Memory::open(self.task), &self.thread) {
            (Ok(memory), _) => work(&memory),
            (Err(_), Some(thread)) => work(&thread.space().memory),
            (Err(error), None) => Err(error),
        }
    }
}
