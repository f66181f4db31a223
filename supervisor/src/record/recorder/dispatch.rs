//! Finds the cause of a stop, and so its owner.

use std::time::Instant;

use linux_raw_sys::general::{SI_KERNEL, TRAP_HWBKPT, TRAP_TRACE};
use rrpage::layout::IMAGE;
use trace_format::{Addr, Event, Instruction, Registers};

use super::owners::{Foundation, Owners};
use crate::record::call::{before_instruction, is_in_rrpage, is_in_syscall};
use crate::record::failure::{Failure, Result};
use crate::record::instructions::instruction_at;
use crate::record::memory::Lap;
use crate::record::model::{AtRest, Continuation, Halted, Next, State, Thread, Turn};
use crate::record::seccomp::Trapped;
use crate::record::signals::Disposition;
use crate::record::trapping::{backend_of, forced};
use crate::record::undo::Position;
use crate::record::undo::TrapMethod;
use crate::tracee::{Signal, SignalInfo, Stop, image, unfiltered};

pub struct Dispatch<'a> {
    base: &'a Foundation,
    owners: &'a Owners,
}

impl<'a> Dispatch<'a> {
    pub fn new(base: &'a Foundation, owners: &'a Owners) -> Self {
        Self { base, owners }
    }

    /// `before` is the state that the thread was in until this stop.
    pub fn on_stop(&self, mut halted: Halted, stop: Stop, before: State) -> Result<Next> {
        let (Owners { syscalls, scheduler, execs, exits, .. }, thread) =
            (self.owners, &halted.thread());
        if stop == Stop::Exec {
            thread.undo.note_exec();
        }
        exits.settle_foreseen(thread, stop == Stop::Exec);
        if matches!(stop, Stop::Interrupted | Stop::GroupStop(_)) {
            return self.on_pause(halted, stop, before);
        }
        if let Stop::Signal(signal) = stop
            && forced::is_blocked(thread, signal)
            && !matches!(before, State::EnteringHandler(_))
            && forced::is_handed_over(&halted, signal)?
        {
            halted.resume_with(signal)?;
            return Ok(Next::Resumed);
        }
        let own_trap = thread.undo.remove_patch(&thread.space().memory)?;
        self.owners.points.note_trap_removed(thread, own_trap);
        if stop == Stop::Seccomp && unfiltered::is_chosen() {
            return Self::on_programs_filter(halted, before);
        }
        if stop == Stop::Seccomp
            && thread.undo.trap_method() != TrapMethod::Filter
            && Trapped::of(&halted)?.is_refused()
        {
            return Err(Failure::must_end("it made a syscall from the recorder's own code"));
        }
        let backend = backend_of(&thread.undo);
        if backend.is_entry(&halted, stop)? {
            if stop != Stop::Seccomp && !unfiltered::is_chosen() {
                self.base.counters.count_stop("other seccomp filter");
            }
            backend.enter(&mut halted, stop)?;
            return syscalls.on_entry(halted);
        }
        match stop {
            _ if backend.is_idle_stop(&halted, &thread.undo, stop)? => {
                Ok(scheduler.carry_on(halted)?)
            }
            Stop::SyscallExit => syscalls.on_exit(halted),
            Stop::Exec => {
                self.base.counters.count_stop("execve");
                syscalls.note_exec(thread);
                self.owners.tracers.note_exec(thread)?;
                execs.on_exec(halted)
            }
            _ => self.on_signal(halted, stop, before, own_trap),
        }
    }

    /// After an attach, only a filter of the program's makes seccomp stops. The program has no tracer of
    /// its own, so the call fails, unless the recorder has vouched for it.
    fn on_programs_filter(halted: Halted, before: State) -> Result<Next> {
        let is_in_call = before == State::InCall;
        if !(is_in_call && halted.registers()?.ip() == image::INJECTED) {
            halted.skip_syscall()?;
        }
        if is_in_call { halted.resume_in_call() } else { halted.resume() }?;
        Ok(Next::Resumed)
    }

    /// For the stops that the thread did not ask for: the recorder's interrupts, and job control.
    fn on_pause(&self, halted: Halted, stop: Stop, before: State) -> Result<Next> {
        let (Owners { syscalls, scheduler, signals, points, snapshots, .. }, thread) =
            (self.owners, &halted.thread());
        let job_stopped = stop != Stop::Interrupted;
        self.base.counters.count_stop(if job_stopped { "job control" } else { "interrupt" });
        if scheduler.note_job_control(thread, job_stopped) {
            self.base.parent.note_job_control(thread.process.pid, job_stopped);
        }
        let must_rest = job_stopped || scheduler.is_suspended(thread);
        let registers = halted.registers()?;
        if backend_of(&thread.undo).has_unreported_entry(&halted, &registers)? {
            return Next::resume(halted);
        }
        if syscalls.is_finishing_write(thread) {
            return if must_rest { syscalls.cut_write_short(halted) } else { Next::resume(halted) };
        }
        if before == State::JobStopped {
            let moved = || Failure::must_end("it moved while job control had stopped it");
            let at_rest = halted.still_at_rest(&registers).map_err(|_| moved())?;
            if job_stopped && !scheduler.is_suspended(thread) {
                at_rest.listen()?;
                return Ok(Next::Resumed);
            }
            return Ok(Next::WithBaton(Continuation::AtRest(at_rest)));
        }
        if !thread.undo.has_not_run(&registers) && forced::is_pending(&halted, Signal::FAULTS)? {
            return Next::resume(halted);
        }
        points.note_trap_removed(thread, thread.undo.remove_patch(&thread.space().memory)?);
        if is_in_fast_call(thread, &registers) {
            let is_tick_due = signals.is_tick_due(thread);
            if is_tick_due {
                signals.note_progress(thread);
            }
            // It may hold the baton or an output lock, which other processes need.
            return if must_rest || is_tick_due {
                syscalls.take_over(halted, &registers)
            } else if snapshots.is_gathering() {
                syscalls.take_over_undisturbed(halted, stop, registers)
            } else {
                syscalls.resume_undisturbed(halted, stop, registers)
            };
        }
        let turn = match Turn::of_running(halted)?.still_at_rest(&registers) {
            Ok(turn) => {
                if !job_stopped {
                    syscalls.undo_eintr(&turn, stop, registers)?;
                }
                return Ok(Next::Proceed(turn));
            }
            Err(turn) => turn,
        };
        let is_signal_due =
            !job_stopped && signals.deadline(thread).is_some_and(|due| due <= Instant::now());
        let is_due = scheduler.preempts(&turn, registers.ip())
            || is_signal_due
            || self.owners.completions.are_due(thread);
        let is_urgent = scheduler.is_suspended(thread)
            || self.base.parent.has_timed_out()
            || snapshots.is_gathering();
        if (is_urgent || is_due) && self.sends_on(&turn, &registers, job_stopped)? {
            return Next::resume(turn.keep());
        }
        if is_urgent
            || points.is_free(thread)
            || (is_due && (job_stopped || !points.postpones(thread, registers.ip())))
        {
            return self.name_point(turn, registers.ip());
        }
        Ok(scheduler.carry_on(turn.keep())?)
    }

    /// Whether a thread that is due to rest is to run on, to a place where that is possible or cheaper.
    fn sends_on(&self, turn: &Turn, registers: &Registers, job_stopped: bool) -> Result<bool> {
        let (points, sites, thread) =
            (&self.owners.points, self.owners.spaces.sites(), &turn.thread());
        if registers.is_in_32_bit_code() {
            return points.await_64_bit_code(thread).map(|()| true);
        }
        let is_counted = |site| sites.lap_counter_at(&thread.space(), site).is_some();
        if !job_stopped && points.awaits_lap(turn, registers, is_counted)? {
            return Ok(true);
        }
        // A loop around an `rdtsc` would hardly ever be found outside its stub.
        let in_stub = before_instruction(&thread.slot, registers).unwrap_or(*registers).ip();
        let out_of_the_way = || {
            let wants_room = !job_stopped && points.may_be_dear(thread);
            wants_room.then(|| sites.way_out_of_lap_sites(thread, registers.ip()))?
        };
        let Some(end) = sites.end_of_stub(&thread.space(), in_stub).or_else(out_of_the_way) else {
            return Ok(false);
        };
        points.trap_at(turn, end)?;
        Ok(true)
    }

    /// Brings a thread to rest between syscalls, here or very soon after.
    fn name_point(&self, turn: Turn, ip: Addr) -> Result<Next> {
        let (Owners { points, spaces, signals, .. }, thread) = (self.owners, &turn.thread());
        if IMAGE.contains(ip) || spaces.sites().is_stub(&thread.space(), ip) {
            // Even under job control: these few instructions are the way to a place to stop.
            return Next::resume(turn.keep());
        }
        signals.note_progress(thread);
        self.base.pauses.blame("naming a point");
        match spaces.sites().lap_counter_at(&thread.space(), ip) {
            Some(index) => points.name_lap(turn, index),
            None => points.name(turn, ip),
        }
    }

    /// `own_trap` is where the thread had a trap: after a string instruction or a stub, or at a counted site.
    fn on_signal(
        &self,
        mut halted: Halted,
        stop: Stop,
        before: State,
        own_trap: Option<Addr>,
    ) -> Result<Next> {
        let (Owners { syscalls, signals, .. }, thread) = (self.owners, &halted.thread());
        let (info, registers) = (halted.signal_info()?, halted.registers()?);
        if let (State::EnteringHandler(signal), true) = (before, info.is_handler_entry()) {
            self.base.counters.count_stop("signal");
            return Ok(Next::Proceed(signals.log_handler_entry(
                Turn::of_running(halted)?,
                signal,
                &registers,
            )?));
        }
        signals.count(thread, &info);
        // A thread that was to enter a handler has had no room for the frame.
        let has_run = !matches!(before, State::EnteringHandler(_) | State::InCall)
            && !thread.undo.has_not_run(&registers);
        // A step from a stop within a call, such as an injected one, first reports that call's end.
        if thread.undo.is_stepping() && info.ends_step() && !has_run {
            return Next::resume(halted);
        }
        // A crash handler may queue itself a signal that looks like a fault. That comes in a syscall.
        if info.is_fault() && has_run && !is_in_syscall(&registers) {
            return self.on_fault(halted, info, registers, own_trap);
        }
        // A trap's signal merges with one that was blocked and pending.
        if info.signal() == Signal::SIGSEGV
            && has_run
            && forced::is_blocked(thread, Signal::SIGSEGV)
            && let Some(kind) = instruction_at(thread, registers.ip())
        {
            forced::undo(&mut halted, thread, Signal::SIGSEGV)?;
            halted.send(Signal::SIGSEGV)?;
            return self.on_instruction(halted, kind, registers);
        }

        self.base.counters.count_stop("signal");
        if let Some(info) = signals.unload_carrier(&halted, &info)? {
            let moved = |_| Failure::must_end("it moved before its deferred signal came back");
            return Ok(signals.deliver(
                Turn::of_running(halted)?.still_at_rest(&registers).map_err(moved)?,
                info,
            )?);
        }
        let disposition = signals.note_arrival(thread, &info)?;
        // A tracer is to see every signal, and may put another in its place.
        match if thread.is_traced() { Disposition::Handle } else { disposition } {
            Disposition::Ignore if syscalls.is_finishing_write(thread) => Next::resume(halted),
            Disposition::Ignore => syscalls.resume_undisturbed(halted, stop, registers),
            _ if syscalls.is_finishing_write(thread) => {
                signals.keep_for_rest(thread, info);
                syscalls.cut_write_short(halted)
            }
            Disposition::Stop => {
                halted.resume_with(info.signal())?;
                Ok(Next::Resumed)
            }
            Disposition::Handle | Disposition::Kill if is_in_fast_call(thread, &registers) => {
                signals.keep_for_rest(thread, info);
                syscalls.take_over(halted, &registers)
            }
            Disposition::Handle | Disposition::Kill => {
                Ok(signals.receive(Turn::of_running(halted)?, info, &registers)?)
            }
        }
    }

    fn on_fault(
        &self,
        mut halted: Halted,
        info: SignalInfo,
        mut registers: Registers,
        own_trap: Option<Addr>,
    ) -> Result<Next> {
        let (Owners { syscalls, scheduler, signals, spaces, chaos_traps, .. }, thread) =
            (self.owners, &halted.thread());
        let (signal, ip, counters) = (info.signal(), registers.ip(), &self.base.counters);
        if signal == Signal::SIGTRAP && info.code() == TRAP_TRACE as i32 {
            if !thread.undo.is_stepping() {
                return Err(Failure::must_end("it sets the trap flag"));
            }
            counters.count_stop("step");
            thread.undo.signals().note_trap();
            if !self.owners.tracers.ends_step(&halted, &registers)? {
                return Next::resume(halted);
            }
            return self.owners.points.name_step(Turn::of_running(halted)?, ip);
        }
        if registers.is_in_32_bit_code() {
            return Err(Failure::must_end("it faults in 32-bit code"));
        }
        // Replay has no such watchpoint, so this is a signal like those from outside.
        if signal == Signal::SIGTRAP && info.code() == TRAP_HWBKPT as i32 {
            counters.count_stop("watchpoint");
            thread.undo.signals().note_trap();
            let mut turn = Turn::of_running(halted)?;
            signals.force(&mut turn, info, false)?;
            return self.name_point(turn, ip);
        }
        if is_in_rrpage(&registers) {
            counters.count_stop("bad pointer");
            match signal {
                Signal::SIGSEGV => forced::undo(&mut halted, thread, signal)?,
                Signal::SIGBUS => thread.undo.signals().note_trap(),
                _ => {
                    return Err(Failure::MustEnd(format!(
                        "{signal} in rrpage, at {ip}; please report this, and record with -n meanwhile"
                    )));
                }
            }
            return syscalls.take_over(halted, &registers);
        }
        if signal == Signal::SIGSEGV && info.code() == SI_KERNEL as i32 {
            if own_trap == Some(ip) {
                counters.count_stop("interrupt");
                forced::undo(&mut halted, thread, signal)?;
                return self.name_point(Turn::of_running(halted)?, ip);
            }
            if let Some(hits) = chaos_traps.spring(thread, ip)? {
                counters.count_stop("chaos");
                forced::undo(&mut halted, thread, signal)?;
                if scheduler.delays_at_trap(thread, hits) {
                    return self.name_point(Turn::of_running(halted)?, ip);
                }
                return Ok(scheduler.carry_on(halted)?);
            }
            if let Some(lap) = spaces.sites().spring_spin_trap(thread, registers) {
                return self.on_spin_trap(halted, lap, &registers);
            }
            if let Some(kind) = instruction_at(thread, ip) {
                return self.on_instruction(halted, kind, registers);
            }
        }

        if signal == Signal::SIGSEGV
            && let Some((copy, original)) = spaces.sites().copied_patch(thread, ip)
        {
            counters.count_stop("copied detour");
            forced::undo(&mut halted, thread, signal)?;
            let (turn, after) = (Turn::of_running(halted)?, Registers { rip: copy.0, ..registers });
            thread.undo.note(Position::At(after.normalized().into()));
            thread.space().memory.poke(copy, &original)?;
            let turn = self.owners.instructions.step_over(turn, &registers, &after)?;
            self.base.journal.poke(thread, copy, &original)?;
            return Ok(Next::Proceed(turn));
        }

        counters.count_stop("fault");
        registers.rip = spaces.sites().origin(&thread.space(), ip).unwrap_or(ip).0;
        let turn = Turn::of_running(halted)?.rest_with(&registers)?;
        self.base
            .journal
            .log(thread, &Event::Fault { signal: signal.0, registers: registers.normalized() });
        Ok(signals.deliver(self.abort_critical_section(turn)?, info)?)
    }

    /// Does for a thread that has come to rest between syscalls what the kernel would for its `rseq`.
    pub fn abort_critical_section(&self, turn: Turn<AtRest>) -> Result<Turn<AtRest>> {
        let thread = &turn.thread();
        let Some(rseq) = thread.undo.rseq() else { return Ok(turn) };
        let registers = turn.registers()?;
        let Some(rip) = rseq.abort_address(thread.task(), &registers) else {
            return Ok(turn);
        };
        let registers = Registers { rip, ..registers };
        self.base.journal.log_registers(thread, &registers);
        Ok(Turn::of_running(turn.keep().into_halted())?.rest_with(&registers)?)
    }

    fn on_spin_trap(&self, mut halted: Halted, lap: Lap, registers: &Registers) -> Result<Next> {
        let (Owners { instructions, points, scheduler, signals, spaces, .. }, thread) =
            (self.owners, &halted.thread());
        self.base.counters.count_stop("spinning");
        signals.note_progress(thread);
        points.samples().excuse(thread);
        forced::undo(&mut halted, thread, Signal::SIGSEGV)?;
        let mut turn =
            instructions.run_spin(Turn::of_running(halted)?, lap.instruction, registers)?;
        self.base.journal.recycle(&turn);
        spaces.sites().lift_idle_spin_traps(&turn)?;
        if let Some(spin) = lap.wants_stub
            && thread.may_use_fast_path()
            && !points.counts_branches()
        {
            spaces.sites().reroute_spin(&mut turn, spin)?;
        }
        if lap.waits {
            scheduler.yield_turn(&turn);
        }
        Ok(Next::Proceed(turn))
    }

    fn on_instruction(
        &self,
        halted: Halted,
        kind: Instruction,
        registers: Registers,
    ) -> Result<Next> {
        let (Owners { instructions, points, signals, spaces, .. }, thread) =
            (self.owners, &halted.thread());
        signals.note_progress(thread);
        let mut turn = Turn::of_running(halted)?;
        if let Instruction::Rdtsc | Instruction::Rdtscp = kind {
            points.samples().excuse(thread);
            if let Some(site) = spaces.sites().origin(&thread.space(), registers.ip()) {
                instructions.run_in_stub(&mut turn, kind, site, registers)?;
                return Next::resume(turn.keep());
            }
            forced::undo(&mut turn, thread, Signal::SIGSEGV)?;
            if thread.may_use_fast_path()
                && !points.counts_branches()
                && let Some(copy) = spaces.sites().reroute_time_stamp(&mut turn, registers.ip())?
            {
                self.base.counters.count_stop("new rdtsc site");
                thread.undo.move_to(&turn, &Registers { rip: copy.0, ..registers.normalized() })?;
                return Next::resume(turn.keep());
            }
        }
        Ok(Next::Proceed(instructions.run(turn, kind, registers)?))
    }
}

fn is_in_fast_call(thread: &Thread, registers: &Registers) -> bool {
    is_in_rrpage(registers) && before_instruction(&thread.slot, registers).is_none()
}
