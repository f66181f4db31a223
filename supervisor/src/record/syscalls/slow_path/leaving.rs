//! Takes a call from the kernel back to the program.

use std::io;

use linux_raw_sys::errno::EFAULT;
use rrpage::layout::RESERVED;
use trace_format::{Event, Registers};

use super::Syscalls;
use crate::record::call::{
    Call, Remainder, TaskMemory, is_in_syscall, restart, sockets, writable_start,
};
use crate::record::failure::{Failure, Result};
use crate::record::model::{Halted, Next, Thread, Turn};
use crate::record::signals::Disposition;
use crate::record::syscalls::family::Ending;
use crate::record::syscalls::stages::{Stage, Syscall};
use crate::record::undo::Position;
use crate::tracee::{Resume, Stop};

impl Syscalls {
    /// For a thread in a syscall-exit stop.
    pub fn on_exit(&self, halted: Halted) -> Result<Next> {
        let (thread, mut live) = (&halted.thread(), halted.registers()?);
        match self.stages.remove(thread.id) {
            Some(Stage::InKernel(syscall)) => {
                self.counters.count_stop(syscall.call.row.name());
                if syscall.family.ending() == Ending::AllRegisters {
                    thread.undo.note(Position::Live);
                    return Ok(self.await_baton(halted, Stage::Returned(syscall, live.into())));
                }
                live = syscall.call.left(&live);
                if restart::has_eintr(&live)
                    && self.was_woken(thread, &syscall, Disposition::ignores_all_pending)?
                {
                    if self.timeouts.is_over(thread) {
                        live.rax = sockets::timed_out(thread.task(), &syscall.call);
                    }
                    restart::undo_eintr(thread.task(), Stop::SyscallExit, &mut live)?;
                }
                self.conclude(halted, syscall, live)
            }
            Some(Stage::Remainder(syscall, remainder)) => {
                let sum = remainder.with_piece(&live);
                if live.rax as i64 > 0 {
                    self.timeouts.start(thread);
                }
                if remainder.is_unhindered(&live)
                    || restart::has_eintr(&live) && !self.timeouts.is_over(thread)
                {
                    thread.undo.note_woken();
                } else if live.rax as i64 <= 0 {
                    return Ok(self.await_completion(halted, syscall, sum));
                }
                self.conclude(halted, syscall, sum)
            }
            _ => Err(Failure::UnknownState(
                thread.task(),
                "a syscall ended that had not begun".into(),
            )),
        }
    }

    pub fn is_finishing_write(&self, thread: &Thread) -> bool {
        self.stages.get(thread.id).is_some_and(|stage| matches!(*stage, Stage::Remainder(..)))
    }

    /// Makes a write that was being finished return what it has written so far.
    pub fn cut_write_short(&self, halted: Halted) -> Result<Next> {
        match self.stages.remove(halted.thread().id) {
            Some(Stage::Remainder(syscall, rest)) => {
                Ok(self.await_completion(halted, syscall, rest.without_piece()))
            }
            _ => Err(Failure::must_end("it was finishing no write")),
        }
    }

    /// Completes a call that the kernel has left with these registers, or writes more of it first.
    pub(super) fn conclude(
        &self,
        halted: Halted,
        mut syscall: Box<Syscall>,
        left: Registers,
    ) -> Result<Next> {
        let (thread, call) = (&halted.thread(), Box::new(syscall.call.clone()));
        thread.undo.note(Position::Returned(call.clone(), left.into()));
        let must_rest = self.signals.awaits_rest(thread) || self.scheduler.is_job_stopped(thread);
        if !must_rest
            && let Some((remainder, piece)) = Remainder::of(thread.task(), &call, &left)?
            && self.was_woken(thread, &syscall, Disposition::has_pending)?
            && self.filters.allow(thread, &call)
        {
            halted.set_registers(&piece)?;
            halted.resume_into(
                Resume::Continue,
                Position::Remainder(call, remainder.clone().into()),
            )?;
            syscall.signals_before = self.signals.taken_in_space(thread);
            self.stages.set(thread.id, Stage::Remainder(syscall, remainder.into()));
            return Ok(Next::Resumed);
        }
        syscall.call.has_ended_early = !must_rest
            && self.has_ended_early(thread, &call, &left)
            && self.was_woken(thread, &syscall, Disposition::ignores_all_pending)?;
        Ok(self.await_completion(halted, syscall, left))
    }

    /// A wait for a ring's completions has no error to show for it when it is woken.
    pub(super) fn has_ended_early(&self, thread: &Thread, call: &Call, left: &Registers) -> bool {
        let rings = self.families.completions().rings();
        is_in_syscall(left) && rings.has_ended_early(thread.task(), call, left.rax as i64)
    }

    /// Whether it is only tracing that has woken a thread in its call. `by_signals` says whether the
    /// signals that are pending for it show so.
    fn was_woken(
        &self,
        thread: &Thread,
        syscall: &Syscall,
        by_signals: fn(crate::tracee::Task) -> io::Result<bool>,
    ) -> io::Result<bool> {
        Ok(thread.undo.take_woken()
            || by_signals(thread.task())?
            || self.signals.sibling_took_one(thread, syscall.signals_before)?)
    }

    fn await_completion(&self, halted: Halted, syscall: Box<Syscall>, left: Registers) -> Next {
        let undo = &halted.thread().undo;
        undo.take_woken();
        undo.note(Position::Returned(syscall.call.clone().into(), left.into()));
        self.await_baton(halted, Stage::Returned(syscall, left.into()))
    }

    pub(super) fn complete(
        &self,
        mut turn: Turn,
        syscall: Syscall,
        left: &Registers,
    ) -> Result<Next> {
        let (thread, Syscall { call, mut family, .. }) = (&turn.thread(), syscall);
        if family.ending() == Ending::AllRegisters {
            family.after(&mut turn, &call, 0)?;
            self.journal.log_all_registers(&turn, left)?;
            return Ok(Next::Proceed(turn.rest_with(left)?));
        }
        let result = self.collect_outputs(thread, &call, left.rax as i64)?;
        let result = match thread.undo.promised() {
            Some(promised) => promised,
            None => family.amend(&mut turn, &call, result)?,
        };
        family.after(&mut turn, &call, result)?;
        if !self.outputs.is_writing(thread) {
            self.journal.log_sent(thread, &call, result)?;
        }
        self.journal.log(thread, &Event::Return(result));
        self.outputs.unlock(thread);
        if family.ending() == Ending::ResultAndRegisters {
            self.journal.log_registers(thread, &call.returning(left, result));
        }
        let lease = call.large_scratch();
        let mut turn = turn.rest_after_call(&thread.undo.end_call(call, left, result))?;
        // Until now, a failure would have had the outputs delivered again.
        if let Some((lease, bytes)) = lease.zip(u64::try_from(result).ok()) {
            lease.finish(&mut turn, bytes)?;
        }
        Ok(Next::Proceed(turn))
    }

    /// Puts a finished call's outputs in place and logs them. Returns the result for the program.
    pub(super) fn collect_outputs(
        &self,
        thread: &Thread,
        call: &Call,
        kernel_result: i64,
    ) -> io::Result<i64> {
        let mut memory = TaskMemory::new(thread.task());
        let (mut spans, result) = call.deliver_outputs(kernel_result, &mut memory);
        let tried = memory.finish()?;
        let faulted = result == -i64::from(EFAULT);
        if faulted {
            spans.extend(tried.into_iter().filter(|span| !RESERVED.contains(span.start)));
        }
        for span in spans {
            let span = if faulted { writable_start(thread.task(), span)? } else { span };
            self.journal.log_memory(thread, span)?;
        }
        Ok(result)
    }
}
