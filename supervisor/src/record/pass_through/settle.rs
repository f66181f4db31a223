//! One thread's part in a [detach](super::Detach): first it is *settled*, and then it is left.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::{__NR_restart_syscall, SYS_USER_DISPATCH};
use rrpage::layout::{IMAGE, PRIVATE};
use rrpage::record::Phase;
use syscalls::Sysno;
use trace_format::{Addr, Registers};

use super::release::Release;
use crate::procfs::ProcDir;
use crate::record::call::restart::{self, ERESTART_RESTARTBLOCK, ERESTARTNOHAND};
use crate::record::call::{Asleep, Call, annex, finisher, interrupted, is_in_syscall};
use crate::record::failure::refusable;
use crate::record::install;
use crate::record::model::Thread;
use crate::record::trapping::{backend_of, forced};
use crate::record::undo::{Entry, Position};
use crate::tracee::{Memory, Resume, Signal, Stop, Stopped, image};

/// Where a thread is shown a signal that it is to send itself again.
const STAGED_SIGNAL: Addr = PRIVATE.start.offset(256);

/// A stopped thread for which the undo log has been worked out: its outputs are in place, and every
/// signal that it has stopped for is owed.
pub struct Settled {
    stopped: Stopped,
    /// Those with which it is to go on, in the program's own code.
    registers: Registers,
    /// The call that it is on its way out of, and when that began.
    call: Option<(Call, u64)>,
    /// When the rest of its timeout was worked out.
    timed_at: Option<u64>,
}

/// What is known of a thread that has stopped.
pub struct Stopping<'a> {
    pub release: Release<'a>,
    pub entry: &'a Entry,
    pub thread: Option<&'a Thread>,
    pub asleep: Option<Asleep>,
}

impl Stopping<'_> {
    /// Gives `None` if the thread had to be resumed, and has yet to be stopped again.
    pub fn settle(&self, mut stopped: Stopped, stop: Stop) -> io::Result<Option<Settled>> {
        let (entry, task, live) = (self.entry, stopped.task(), stopped.registers()?);
        let is_in_call = matches!(*entry.position(), Position::InCall(_) | Position::Remainder(..));
        if stop == Stop::Seccomp && !stopped.stop_standing_in() {
            if !(is_in_call && live.ip() == image::INJECTED) {
                stopped.skip_syscall()?;
            }
            return stopped.resume(Resume::ToSyscallExit).map(|()| None);
        }
        // A trap that came before the interrupt is reported after it.
        if matches!(stop, Stop::Interrupted | Stop::GroupStop(_))
            && forced::is_pending(&stopped, Signal::FAULTS | Signal::SIGSYS.bit())?
        {
            return stopped.resume(Resume::Continue).map(|()| None);
        }
        if stop == Stop::Signal(Signal::SIGSYS)
            && stopped.signal_info()?.code() == SYS_USER_DISPATCH as i32
        {
            entry.signals().note_trap();
        }
        let is_entry = backend_of(entry).is_entry(&stopped, stop)?
            && is_in_syscall(&live)
            && !IMAGE.contains(live.ip());
        let was_carrier_sent = entry.signals().is_carrier_sent();
        match self.release.signal_for_program(&mut stopped, stop, &live, is_entry)? {
            Some((info, _)) if was_carrier_sent && !entry.signals().is_carrier_sent() => {
                entry.signals().owe_first(info)
            }
            Some((info, _)) => entry.signals().owe(info),
            None => {}
        }

        let fast = self
            .thread
            .filter(|_| matches!(*entry.position(), Position::Live) && IMAGE.contains(live.ip()));
        let has_begun = fast.is_some_and(|thread| thread.slot.phase() == Phase::Entered);
        let (mut registers, ended) = self.release.true_registers(stop, &live, is_entry)?;
        if restart::has_eintr(&registers) {
            registers.rax = ERESTARTNOHAND as u64;
        }
        // The kernel may have put a call back to its start, for a restart that has not begun yet.
        let earlier = entry.interrupted_call();
        let is_rewound = !is_in_syscall(&registers)
            && (has_begun && ended.is_none() && self.is_at_site(&registers)
                || earlier.as_ref().is_some_and(|call| call.registers.rip == registers.rip + 2));
        if is_rewound {
            let goes_on = registers.rax == u64::from(__NR_restart_syscall);
            let code = if goes_on { ERESTART_RESTARTBLOCK } else { ERESTARTNOHAND };
            let rip = registers.rip + 2;
            let call =
                earlier.clone().unwrap_or_else(|| Call::new(registers.rax as u32, &registers));
            if goes_on || restart::timeout_of(&call).is_some() {
                registers = Registers {
                    rip,
                    rcx: rip,
                    orig_rax: registers.rax,
                    rax: code as u64,
                    ..registers
                };
            }
        }
        let is_due = restart::is_due(&registers);
        let call = ended
            .or(earlier.filter(|_| is_due))
            .or_else(|| interrupted::call_of(task, &registers).filter(|_| is_due));
        let call = call.map(|call| {
            let mut began = self.beginning(&call, fast.is_some(), &stopped);
            if call.kernel_args != call.args || call.row.timeout(&call.args).is_some() {
                began =
                    interrupted::start_afresh(task, &call, &mut registers, [began, restart::now()]);
            }
            let mut call = call;
            call.kernel_args = call.args;
            (call, began)
        });
        entry.cancel_restart();
        registers.rip = entry.traps().patches().origin(registers.ip()).unwrap_or(registers.ip()).0;
        entry.move_to(&stopped, &registers)?;

        if entry.traps().patches().stub_areas().iter().any(|area| area.contains(registers.ip())) {
            // The stubs are about to go, and the way out of one is short.
            entry.signals().block_all(&stopped)?;
            entry.note_resumed();
            return stopped.resume(Resume::Continue).map(|()| None);
        }
        Ok(Some(Settled { stopped, registers, call, timed_at: None }))
    }

    /// Whether these registers are about to make the call with which the thread last entered `rrpage`.
    fn is_at_site(&self, registers: &Registers) -> bool {
        self.thread.is_some_and(|thread| thread.slot.saved.get().rip == registers.rip + 2)
    }

    fn beginning(&self, call: &Call, is_fast: bool, stopped: &Stopped) -> u64 {
        let noted = self.thread.map(|thread| thread.slot.wait_began.load(Relaxed));
        let began = match noted {
            // `rrpage` has read the clock of the thread's own time namespace.
            Some(noted) if is_fast && call.row.timeout(&call.args).is_some() => {
                let ahead = stopped.proc().monotonic_offset() - ProcDir::own().monotonic_offset();
                Some(noted.wrapping_sub(ahead as u64))
            }
            Some(noted) if !is_fast && noted != 0 => Some(noted),
            _ => self.asleep.and_then(|asleep| asleep.confirmed(stopped.task())),
        };
        began.unwrap_or_else(restart::now)
    }
}

impl Settled {
    pub fn ip(&self) -> Addr {
        self.registers.ip()
    }

    pub fn stopped(&mut self) -> &mut Stopped {
        &mut self.stopped
    }

    /// Works out how it goes on without a tracer. This needs the right to read its memory, which the
    /// program may have asked to take away.
    pub fn hand_over(&mut self, entry: &Entry, memory: &Memory) -> io::Result<()> {
        let (stopped, registers) = (&mut self.stopped, &mut self.registers);
        // It may have been through `exec` just now.
        if !install::has_image(memory) {
            install::map_image(stopped, memory)?;
        }
        if let Some(abort) =
            entry.rseq().and_then(|rseq| rseq.abort_address(stopped.task(), registers))
        {
            registers.rip = abort;
        }
        if let Some((call, began)) = self.call.take() {
            *registers = finisher::finish_transfer(stopped, memory, &call, *registers)?;
            if registers.rip == call.registers.rip {
                *registers = finisher::finish_wait(stopped, memory, &call, *registers, began)?;
                self.timed_at = annex::is_at(memory, registers.ip().page_down()).then(restart::now);
            }
        }
        Ok(())
    }

    /// Makes the calls that put its own settings back.
    pub fn restore_settings(&mut self, entry: &Entry, memory: &Memory) -> io::Result<()> {
        let stopped = &mut self.stopped;
        refusable(backend_of(entry).disarm(stopped))?.ok();
        // A detach can deliver one signal. Only the thread itself may queue the others with their senders.
        for info in entry.signals().take_later_ones() {
            memory.poke(STAGED_SIGNAL, &info.0)?;
            let ids = [stopped.inject(Sysno::getpid, &[])?, stopped.tid_in_own_namespace()?.into()];
            let args = [ids[0], ids[1], info.signal().0.into(), STAGED_SIGNAL.0];
            if refusable(stopped.inject(Sysno::rt_tgsigqueueinfo, &args))?.is_err() {
                stopped.send(info.signal())?;
            }
        }
        entry.pin(stopped.task(), None);
        entry.restore_settings(stopped)
    }

    /// Brings it to the stop from which it is left, and gives the signal that it is to get there.
    pub fn prepare_to_leave(&mut self, entry: &Entry) -> io::Result<Signal> {
        let (stopped, held, mut signal) = (&mut self.stopped, entry.signals(), Signal(0));
        let is_due = restart::is_due(&self.registers);
        let registers = if is_due { self.registers } else { self.registers.normalized() };
        stopped.set_registers(&registers.normalized())?;
        if held.owed() != 0 || held.is_carrier_sent() {
            held.send_carrier(stopped)?;
            let mut others = Vec::new();
            while held.is_carrier_sent() {
                match stopped.run(Resume::Continue)? {
                    Stop::Signal(_) => {
                        let info = stopped.signal_info()?;
                        match held.unload_carrier(stopped, &info)? {
                            Some(real) => signal = real.signal(),
                            None if held.is_carrier_sent() => others.push(info.signal()),
                            None => {}
                        }
                    }
                    Stop::Exiting => return Err(stopped.leave_exit_stop()),
                    _ => {}
                }
            }
            others.into_iter().try_for_each(|other| stopped.send(other))?;
        } else if is_due {
            stopped.return_to_pause(&registers)?;
        }
        held.restore_mask(stopped)?;
        stopped.set_registers(&registers).map(|()| signal)
    }

    pub fn leave(mut self, signal: Signal) -> io::Result<()> {
        // The detach itself has taken time. A process that is no longer dumpable has to do without it.
        let (task, registers) = (self.stopped.task(), self.registers);
        if let Some(since) = self.timed_at
            && let Some(call) = interrupted::call_of(task, &registers)
                .filter(|it| restart::timeout_of(it).is_some())
            && let Ok(memory) = Memory::open(task)
            && let Ok(registers) =
                finisher::finish_wait(&mut self.stopped, &memory, &call, registers, since)
        {
            self.stopped.set_registers(&registers)?;
        }
        self.stopped.detach_with(signal)
    }
}
