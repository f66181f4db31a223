//! Takes over the call of a thread that has stopped inside `rrpage`, or has been killed in a call.

use std::io;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use linux_raw_sys::errno::EINTR;
use trace_format::Registers;
use trace_format::syscalls::Wait;

use super::Syscalls;
use crate::procfs::ProcDir;
use crate::record::call::{
    Abandoned, Remainder, abandon, before_instruction, is_in_rrpage, is_in_syscall, last_fast_call,
    restart, sockets, undo_reaping, writable_start,
};
use crate::record::failure::{Failure, Result};
use crate::record::model::{Continuation, Halted, Next, Thread, Turn};
use crate::record::syscalls::stages::Stage;
use crate::record::undo::Position;
use crate::tracee::{Stop, image};

impl Syscalls {
    /// Moves a thread that has stopped in `rrpage` back to the program's site, and brings it to rest
    /// before or after its call. It stays in the stop that it is in.
    pub fn take_over(&self, mut halted: Halted, live: &Registers) -> Result<Next> {
        let (thread, group) = (&halted.thread(), halted.thread().group());
        if before_instruction(&thread.slot, live).is_some() {
            return Err(Failure::must_end("it has faulted in the stand-in for an instruction"));
        }
        thread.slot.needs_help.store(false, SeqCst);
        group.wake_holder();
        self.timeouts.take_over(thread);
        let abandoned = abandon(&thread.slot, &thread.space().slot.log, live);
        if !matches!(abandoned, Abandoned::Returned(..)) {
            self.outputs.unlock(thread);
        }
        let submitted = if let Abandoned::Returned(_, left) = &abandoned { left.rax } else { 0 };
        self.families.completions().rings().withdraw_fast(
            thread.task(),
            &thread.slot,
            submitted as i64,
        );
        match abandoned {
            Abandoned::Fresh(call) => {
                let turn = Turn::of_running(halted)?;
                self.journal.log(thread, &call.enter_event());
                self.rewind(turn, &call.registers)
            }
            Abandoned::Entered(call) => {
                if let Some(room) = undo_reaping(&thread.slot, &call, &thread.space().memory)? {
                    self.journal.log_memory(thread, writable_start(thread.task(), room)?)?;
                }
                Ok(self.await_baton(halted, Stage::Abandoned(call.registers.into())))
            }
            // No signal has stopped it, so a sibling took the one that woke it. Skipping the doorbell's
            // call takes it to an exit stop, where that is undone as for a slow call.
            Abandoned::Returned(call, registers)
                if live.ip() == image::DOORBELL_RUNG
                    && registers.rax as i64 == -i64::from(EINTR)
                    && is_in_syscall(live) =>
            {
                thread.undo.note(Position::Returned(call.clone().into(), registers.into()));
                thread.undo.note_woken();
                halted.set_registers(&registers)?;
                if halted.stop_standing_in() {
                    self.stages.set(thread.id, Stage::InKernel(self.syscall(thread, call)));
                    return self.on_exit(halted);
                }
                self.enter_kernel(halted, self.syscall(thread, call))
            }
            Abandoned::Returned(call, registers) => {
                let mut syscall = self.syscall(thread, call);
                if syscall.call.wait != Wait::Never {
                    syscall.signals_before = thread.slot.signals_before.load(Relaxed);
                }
                self.conclude(halted, syscall, registers)
            }
            Abandoned::Yielded(registers) => {
                Ok(Next::WithBaton(Continuation::AtRest(halted.rest_with(&registers)?)))
            }
            Abandoned::Done(registers) => {
                Ok(Next::Proceed(Turn::of_running(halted)?.rest_with(&registers)?))
            }
        }
    }

    /// Like [`Self::take_over`], for a thread that the recorder has interrupted. A call that this has
    /// cut short goes on afterwards.
    pub fn take_over_undisturbed(
        &self,
        halted: Halted,
        stop: Stop,
        mut live: Registers,
    ) -> Result<Next> {
        if live.ip() == image::RECORD_RETURNED {
            halted.thread().undo.note_woken();
            restart::undo_eintr(halted.task(), stop, &mut live)?;
        }
        self.take_over(halted, &live)
    }

    /// Lets a thread go on from a stop that it would not have had natively.
    pub fn resume_undisturbed(
        &self,
        halted: Halted,
        stop: Stop,
        mut live: Registers,
    ) -> Result<Next> {
        let thread = &halted.thread();
        thread.undo.take_woken();
        if live.ip() == image::RECORD_RETURNED && is_in_syscall(&live) {
            let mut call = last_fast_call(&thread.slot);
            call.kernel_args = live.syscall_args();
            if Remainder::of(thread.task(), &call, &live)?.is_some()
                || self.has_ended_early(thread, &call, &live)
            {
                thread.undo.note_woken();
                return self.take_over(halted, &live);
            }
            if restart::has_eintr(&live) && sockets::timeout_of(thread.task(), &call).is_some() {
                // Only on the slow path can the wait be ended on time.
                restart::undo_eintr(thread.task(), stop, &mut live)?;
                return self.take_over(halted, &live);
            }
            if restart::has_eintr(&live) {
                // `rrpage` has read the clock of the thread's own time namespace.
                let ahead =
                    thread.task().proc().monotonic_offset() - ProcDir::own().monotonic_offset();
                let began = thread.slot.wait_began.load(Relaxed).wrapping_sub(ahead as u64);
                restart::shorten_timeout(thread.task(), &mut call, began, thread.slot.spare())?;
                live.set_syscall_args(call.kernel_args);
            }
        }
        self.undo_eintr(&halted, stop, live)?;
        Next::resume(halted)
    }

    /// For a thread that the recorder's interrupt or an ignored signal has stopped outside any slow call.
    pub fn undo_eintr(&self, halted: &Halted, stop: Stop, mut live: Registers) -> io::Result<()> {
        let thread = halted.thread();
        thread.undo.take_woken();
        if restart::undo_eintr(thread.task(), stop, &mut live)? {
            halted.set_registers(&live)?;
            if !is_in_rrpage(&live) {
                thread.undo.expect_restart();
            }
        }
        Ok(())
    }

    /// For the call in which a thread was killed. It never returns, but the kernel may have done its work.
    /// `is_watched` says that it has the baton, and shares memory with a process that lives on. Returns
    /// whether replay will make all the stores that it has made.
    pub fn log_last_call(&self, halted: &Halted, is_watched: bool) -> Result<bool> {
        let (thread, live) = (&halted.thread(), halted.registers()?);
        let mut is_replayed = false;
        let unlogged = match self.stages.remove(thread.id) {
            Some(Stage::Returned(syscall, registers)) => Some((syscall, *registers)),
            Some(Stage::InKernel(syscall)) => Some((syscall, live)),
            Some(Stage::Remainder(syscall, rest)) if is_in_syscall(&live) => {
                Some((syscall, rest.with_piece(&live)))
            }
            Some(Stage::Remainder(syscall, rest)) => Some((syscall, rest.without_piece())),
            Some(Stage::Traced(_) | Stage::Entered(_) | Stage::Abandoned(_)) => None,
            None => {
                let returned = match &*thread.undo.position() {
                    // It was killed while the recorder was dealing with the call's end.
                    Position::Returned(call, registers) => Some(((**call).clone(), **registers)),
                    Position::InCall(call) => Some(((**call).clone(), live)),
                    _ if !is_in_rrpage(&live) => None,
                    _ => {
                        let abandoned = abandon(&thread.slot, &thread.space().slot.log, &live);
                        is_replayed = is_watched && self.catch_up(thread, &abandoned)?;
                        match abandoned {
                            Abandoned::Returned(call, registers) => Some((call, registers)),
                            _ => None,
                        }
                    }
                };
                returned.map(|(call, registers)| (self.syscall(thread, call), registers))
            }
        };
        if let Some((mut syscall, registers)) = unlogged.filter(|(_, it)| it.rax as i64 >= 0) {
            syscall.family.after_death(halted, &syscall.call, registers.rax)?;
        }
        self.outputs.unlock(thread);
        Ok(is_replayed)
    }

    /// Logs what a fast call has done to memory before its thread was killed, if that is known.
    fn catch_up(&self, thread: &Thread, abandoned: &Abandoned) -> io::Result<bool> {
        match abandoned {
            Abandoned::Fresh(call) => self.journal.log(thread, &call.enter_event()),
            // One that fails may have written part of its outputs in place.
            Abandoned::Returned(_, registers) if (registers.rax as i64) < 0 => return Ok(false),
            Abandoned::Returned(call, registers) => {
                self.collect_outputs(thread, call, registers.rax as i64)?;
            }
            Abandoned::Entered(_) | Abandoned::Done(_) | Abandoned::Yielded(_) => {}
        }
        Ok(true)
    }

    pub(super) fn on_doorbell(&self, halted: Halted, live: &Registers) -> Result<Next> {
        if halted.thread().slot.needs_help.load(SeqCst) {
            self.counters.count_stop("full log");
            return self.take_over(halted, live);
        }
        // It has passed the baton to a stopped thread, which the main loop now finds.
        self.counters.count_stop("handoff");
        Next::resume(halted)
    }
}
