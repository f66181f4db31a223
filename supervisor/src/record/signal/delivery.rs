//! From a signal's arrival to the first instruction of its handler.

use std::time::Instant;

use anyhow::{Result, bail};
use linux_raw_sys::general::{SI_KERNEL, TRAP_TRACE};
use rrpage::layout::IMAGE;
use trace_format::{Addr, Bytes, Event, Registers, Span};

use super::disposition::Disposition;
use crate::record::model::{State, Thread};
use crate::record::recorder::Recorder;
use crate::tracee::{Resume, Signal, SignalInfo, Task, image};

impl Recorder {
    /// `string_end` is where the thread had a trap after a string instruction.
    pub fn on_signal(&mut self, thread: &mut Thread, string_end: Option<Addr>) -> Result<()> {
        let (info, registers) = (thread.task.signal_info()?, thread.task.registers()?);
        if !info.is_fault() {
            thread.process.signals_taken.update(|count| count + 1);
        }
        let at_rest = match thread.take_state() {
            // The kernel reports the step into a handler with this code.
            State::EnteringHandler(signal)
                if info.code() == i32::from(Signal::SIGTRAP.0)
                    && info.signal() == Signal::SIGTRAP =>
            {
                return self.on_handler_entry(thread, signal, registers);
            }
            // There was no room for the frame.
            State::EnteringHandler(_) => true,
            State::Remainder(remainder) => {
                let disposition = Disposition::of(info.signal(), thread.task)?;
                if disposition == Disposition::Ignore {
                    thread.state = State::Remainder(remainder);
                    return Ok(thread.task.resume(Resume::Continue)?);
                }
                self.relay.note_arrival(&info);
                thread.arrived = Some(info);
                return self.give_up_remainder(thread, *remainder);
            }
            _ => thread.has_not_run(&registers),
        };
        // A crash handler may queue itself a signal that looks like a fault. That comes in a syscall.
        if info.is_fault() && !at_rest && (registers.orig_rax as i32) < 0 {
            return self.on_fault(thread, info, registers, string_end);
        }
        // A trap's signal merges with one that was blocked and pending.
        if info.signal() == Signal::SIGSEGV
            && !at_rest
            && thread.blocks(Signal::SIGSEGV)
            && let Some(kind) = thread.instruction_at(registers.ip())
        {
            thread.undo_forced_sigsegv()?;
            thread.task.send(Signal::SIGSEGV)?;
            return self.on_instruction(thread, kind, registers);
        }

        self.stats.count_stop("signal");
        if let Some(info) = thread.unload_carrier(&info)? {
            return self.deliver(thread, info);
        }
        self.relay.note_arrival(&info);
        let disposition = Disposition::of(info.signal(), thread.task)?;
        thread.note_disposition_on_arrival(&info, disposition);
        match disposition {
            Disposition::Ignore => self.resume_undisturbed(thread, registers),
            Disposition::Stop => Ok(thread.task.resume_with(Resume::Continue, info.signal())?),
            Disposition::Handle | Disposition::Kill if IMAGE.contains(registers.ip()) => {
                thread.arrived = Some(info);
                self.take_over(thread, registers)
            }
            Disposition::Handle | Disposition::Kill => {
                if at_rest && !thread.would_starve(&info) {
                    return self.deliver(thread, info);
                }
                thread.defer(info, at_rest, Instant::now())?;
                self.update_fast_path(thread);
                self.clock.hurry();
                Ok(thread.task.resume(Resume::Continue)?)
            }
        }
    }

    fn on_fault(
        &mut self,
        thread: &mut Thread,
        info: SignalInfo,
        mut registers: Registers,
        string_end: Option<Addr>,
    ) -> Result<()> {
        let (signal, ip) = (info.signal(), registers.ip());
        if signal == Signal::SIGTRAP && info.code() == TRAP_TRACE as i32 {
            self.stop_recording("the program sets the trap flag");
            if ip == image::ENTRY {
                // Back to its own `syscall` instruction.
                registers.rip = registers.rcx - 2;
                thread.task.set_registers(&registers)?;
            }
            if ip == image::ENTRY || thread.space.layout.borrow().sites.is_stub(ip) {
                return Ok(thread.task.resume(Resume::Continue)?);
            }
        }
        if IMAGE.contains(ip) {
            self.stats.count_stop("bad pointer");
            match signal {
                Signal::SIGSEGV => thread.undo_forced_sigsegv()?,
                Signal::SIGBUS => {}
                _ => bail!(
                    "{signal} in rrpage, at {ip}; please report this, and record with -n meanwhile"
                ),
            }
            return self.take_over(thread, registers);
        }
        if signal == Signal::SIGSEGV && info.code() == SI_KERNEL as i32 {
            if string_end == Some(ip) {
                self.stats.count_stop("interrupt");
                thread.undo_forced_sigsegv()?;
                return self.name_point(thread, registers);
            }
            if let Some(hits) = self.spring_trap(thread, ip)? {
                return self.on_chaos_trap(thread, registers, hits);
            }
            if let Some(kind) = thread.instruction_at(ip) {
                return self.on_instruction(thread, kind, registers);
            }
        }

        self.stats.count_stop("fault");
        if let Some(origin) = thread.space.layout.borrow().sites.origin(ip) {
            registers.rip = origin.0;
            thread.task.set_registers(&registers)?;
        }
        thread.space.layout.borrow_mut().sites.note_resting_place(registers.ip());
        self.journal
            .log(thread, &Event::Fault { signal: signal.0, registers: registers.normalized() });
        self.deliver(thread, info)
    }

    /// Gives a signal to a thread that is at rest in a signal-delivery stop, with the baton.
    pub fn deliver(&mut self, thread: &mut Thread, info: SignalInfo) -> Result<()> {
        let (task, signal) = (thread.task, info.signal());
        let blocked = thread.restore_signal_mask()?.is_some_and(|mask| mask & signal.bit() != 0);
        // Only now is the disposition sure to stay as it is.
        let disposition = Disposition::of(signal, task)?;
        thread.space.slot.set_running(&thread.slot);
        self.update_fast_path(thread);
        let is_dropped = !blocked && thread.is_stale_tick(&info, disposition);
        if blocked || is_dropped || matches!(disposition, Disposition::Ignore | Disposition::Stop) {
            // No handler runs. The kernel queues a blocked signal again.
            thread.hold_signals_if_deferred()?;
            self.update_fast_path(thread);
            let passed = if is_dropped { Signal(0) } else { signal };
            return Ok(task.resume_with(Resume::Continue, passed)?);
        }

        let fatal = disposition == Disposition::Kill;
        self.journal.log_registers(thread, &task.registers()?);
        self.log_checksum(thread)?;
        self.journal.log(thread, &Event::Signal { signal: signal.0, fatal, info: Bytes(&info.0) });
        if fatal {
            thread.doomed = true;
            return Ok(task.resume_with(Resume::Continue, signal)?);
        }
        thread.restarting = false;
        thread.interrupted_call = None;
        thread.left_handler = false;
        thread.state = State::EnteringHandler(signal);
        Ok(task.resume_with(Resume::Step, signal)?)
    }

    fn on_handler_entry(
        &mut self,
        thread: &mut Thread,
        signal: Signal,
        registers: Registers,
    ) -> Result<()> {
        self.stats.count_stop("signal");
        let logged = frame(thread.task, Addr(registers.rsp))
            .and_then(|frame| Ok(self.journal.log_memory(thread, frame)?));
        self.for_the_trace(thread, logged)?;
        self.journal.log_all_registers(thread, &registers)?;
        thread.note_handler_entry(signal)?;
        thread.rest_with(&registers.normalized())?;
        self.proceed(thread)
    }
}

/// The extent of the signal frame at `rsp`: an `rt_sigframe`, and above it the saved FPU state.
fn frame(task: Task, rsp: Addr) -> Result<Span> {
    /// `rt_sigframe.uc.uc_mcontext.fpstate`.
    const FPSTATE: u64 = 8 + 40 + 184;
    /// `_fpstate.sw_reserved`, which holds a magic number and the state's whole size.
    const SOFTWARE_BYTES: u64 = 464;
    const XSTATE_MAGIC: u32 = 0x4650_5853;
    const FXSAVE_SIZE: u32 = 512;

    let state = Addr(task.read_value(rsp + FPSTATE)?);
    let [magic, size]: [u32; 2] = task.read_value(state + SOFTWARE_BYTES)?;
    let size = if magic == XSTATE_MAGIC { size } else { FXSAVE_SIZE };
    Ok(Span::between(rsp, state + size.into()))
}
