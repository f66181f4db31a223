//! Stops that the thread did not ask for: the clock's interrupts, and job control.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Result;
use iced_x86::{Decoder, DecoderOptions};
use rrpage::layout::IMAGE;
use trace_format::{Addr, Event, HLT, Registers};

use crate::points::name_by_count;
use crate::record::model::{Next, State, Thread};
use crate::record::recorder::Recorder;
use crate::rewrite::SYSCALL;
use crate::tracee::{Resume, Signal};

/// Waiting this many times the cost of a point before naming one keeps that to a tenth of run time.
const WAIT_PER_COST: u32 = 9;
/// What it takes to read and hash a page of another process, on a fast machine.
const LEAST_NANOSECONDS_PER_PAGE: u64 = 500;

impl Recorder {
    pub fn on_pause(&mut self, thread: &mut Thread, job_stopped: bool) -> Result<()> {
        self.stats.count_stop(if job_stopped { "job control" } else { "interrupt" });
        let was_job_stopped = std::mem::replace(&mut thread.job_stopped, job_stopped);
        if job_stopped != was_job_stopped && thread.process.pid == self.root.0 {
            self.relay.follow_job_control(job_stopped);
        }
        match thread.take_state() {
            State::JobStopped if !job_stopped => return self.with_baton(thread, Next::Proceed),
            State::Remainder(remainder) if job_stopped || thread.suspended => {
                return self.give_up_remainder(thread, *remainder);
            }
            state @ (State::JobStopped | State::Remainder(_)) => {
                thread.state = state;
                return Ok(thread.carry_on()?);
            }
            _ => {}
        }

        let mut registers = thread.task.registers()?;
        if !thread.has_not_run(&registers) && thread.has_unreported_fault()? {
            return Ok(thread.task.resume(Resume::Continue)?);
        }
        thread.remove_string_trap();
        if IMAGE.contains(registers.ip()) {
            if job_stopped || thread.suspended {
                // It may hold the baton or an output lock, which other processes need.
                return self.take_over(thread, registers);
            }
            return self.resume_undisturbed(thread, registers);
        }
        if thread.is_being_dispatched(&registers)? {
            return Ok(thread.task.resume(Resume::Continue)?);
        }
        if thread.has_not_run(&registers) {
            if !job_stopped && thread.restart_if_interrupted(&mut registers) {
                thread.restarting = true;
                thread.task.set_registers(&registers)?;
            }
            return self.proceed(thread);
        }
        let baton = &thread.group.baton;
        let signal_due =
            !job_stopped && thread.deferred.deadline().is_some_and(|due| due <= Instant::now());
        let must_yield = baton.has_waiters()
            && (thread.has_had_its_slice(self.slice_scale()) || thread.spins_at(registers.ip()));
        if must_yield {
            baton.overdue.store(true, Relaxed);
        }
        let is_urgent = thread.suspended || self.timed_out.is_some();
        let is_due = signal_due || must_yield;
        if is_urgent || (is_due && (job_stopped || !thread.postpones_point(registers.ip()))) {
            return self.name_point(thread, registers);
        }
        Ok(thread.carry_on()?)
    }

    /// Brings a thread to rest between syscalls, here or very soon after.
    pub fn name_point(&mut self, thread: &mut Thread, registers: Registers) -> Result<()> {
        let in_stub = thread.space.layout.borrow().sites.is_stub(registers.ip());
        // `rrpage` may have just declined this call, leaving registers that replay never has.
        let at_syscall = thread.task.read_value(registers.ip()).ok() == Some(SYSCALL);
        let is_recording = !self.journal.has_ended();
        if in_stub
            || at_syscall
            || (is_recording && thread.trap_after_string_instruction(registers.ip()))
        {
            // Even under job control: these few instructions are the way to a place to stop.
            return Ok(thread.task.resume(Resume::Continue)?);
        }
        let started = Instant::now();
        if is_recording {
            let logged = self.log_point(thread, registers.ip());
            self.for_the_trace(thread, logged)?;
        }
        thread.space.point_cost.set(started.elapsed());
        thread.left_handler = false;
        thread.rest_with(&thread.task.registers()?.normalized())?;
        self.proceed(thread)
    }

    fn log_point(&mut self, thread: &mut Thread, ip: Addr) -> Result<()> {
        let quiet = thread.group.quiet_for().as_nanos() as u64;
        let (space, branches) = (thread.space.clone(), self.branches_to(thread, ip));
        let mut log = |event: &Event| self.journal.log(thread, event);
        if let Some(branches) = branches {
            name_by_count(&thread.task.assume_stopped(), branches, quiet, &mut log)?;
            self.stats.counted_points += 1;
        } else {
            space.namer.borrow_mut().name(
                &mut thread.task.assume_stopped(),
                &space.memory,
                quiet,
                &mut log,
            )?;
            self.stats.points += 1;
        }
        Ok(())
    }
}

impl Thread {
    /// How long to wait for a syscall before naming a point.
    pub fn patience(&self, least: Duration) -> Duration {
        let cost = match self.space.point_cost.get() {
            // The first point hashes all memory.
            Duration::ZERO if !self.branches.are_counted() => {
                let pages = self.task.private_resident_pages().unwrap_or(0);
                Duration::from_nanos(pages * LEAST_NANOSECONDS_PER_PAGE)
            }
            cost => cost,
        };
        least + WAIT_PER_COST * cost
    }

    /// A pause is reported ahead of a fault that came first. That fault may be a trap of the
    /// recorder's, which would pass for the program's own if the thread were brought to rest.
    fn has_unreported_fault(&self) -> io::Result<bool> {
        let [pending, blocked] = self.task.status_masks(["SigPnd", "SigBlk"])?;
        Ok(pending & !blocked & Signal::FAULTS != 0)
    }

    /// A `rep` instruction's middle is no point that replay can find, so it has to finish first.
    fn trap_after_string_instruction(&mut self, ip: Addr) -> bool {
        let mut code = [0; 16];
        let length = self.space.memory.peek(ip, &mut code);
        let instruction = Decoder::new(64, &code[..length], DecoderOptions::NONE).decode();
        let repeats = instruction.has_rep_prefix() || instruction.has_repne_prefix();
        if !(repeats && instruction.is_string_instruction()) {
            return false;
        }
        let end = ip + instruction.len() as u64;
        if self.space.memory.poke(end, &[HLT]).is_ok() {
            self.string_trap = Some((end, code[instruction.len()]));
        }
        true
    }

    /// Returns where it was.
    pub fn remove_string_trap(&mut self) -> Option<Addr> {
        let (address, original) = self.string_trap.take()?;
        // The memory is gone only if the thread is.
        let _ = self.space.memory.poke(address, &[original]);
        Some(address)
    }
}
