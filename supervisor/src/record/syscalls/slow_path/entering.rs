//! Takes a call from its trap into the kernel.

use std::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::{
    __NR_clock_nanosleep, __NR_exit, __NR_pause, __NR_restart_syscall, TIMER_ABSTIME,
};
use trace_format::syscalls::Wait;
use trace_format::{Addr, Event, Registers};

use super::Syscalls;
use crate::record::call::{Call, VSYSCALL_PAGE, is_in_syscall, restart, rewound};
use crate::record::failure::{Failure, Result};
use crate::record::model::{Continuation, Halted, Next, Turn};
use crate::record::seccomp::{Objection, vouch_for};
use crate::record::syscalls::family::{Deadline, Verdict};
use crate::record::syscalls::legacy;
use crate::record::syscalls::retry::Retry;
use crate::record::syscalls::stages::{Stage, Syscall};
use crate::record::undo::Position;
use crate::tracee::{Resume, image};

impl Syscalls {
    /// For a thread in a seccomp stop.
    pub fn on_entry(&self, mut halted: Halted) -> Result<Next> {
        let thread = &halted.thread();
        if let Some(Stage::Remainder(syscall, rest)) = self.stages.get(thread.id).as_deref() {
            self.timeouts.resume(&mut halted, &syscall.call)?;
            // The filters have allowed the call, and may not allow the one that makes the piece.
            halted.set_registers(&vouch_for(&rest.entering()))?;
            halted.resume_in_call()?;
            return Ok(Next::Resumed);
        }
        let live = halted.registers()?;
        if live.ip() == image::DOORBELL_RUNG {
            return self.on_doorbell(halted, &live);
        }
        let (mut turn, registers) =
            (Turn::of_running(halted)?, Registers { rax: live.orig_rax, ..live });
        let mut call = Call::new(registers.rax as u32, &registers);
        if registers.ip() < VSYSCALL_PAGE {
            thread.undo.note(Position::At(Box::new(rewound(&registers))));
        }
        call.restarted = thread.undo.take_restart();
        if call.restarted {
            if thread.undo.interrupted_call().is_some_and(|it| it.registers.rip != registers.rip) {
                return Err(Failure::must_end("the kernel did not restart an interrupted call"));
            }
            self.journal.log_registers(thread, &rewound(&registers));
        }
        if registers.is_in_32_bit_code() {
            return Err(Failure::must_end("it makes a syscall from 32-bit code"));
        }
        // Only the `syscall` instruction leaves the return address in `rcx`.
        if registers.rcx != registers.rip || registers.ip() >= VSYSCALL_PAGE {
            return self.on_legacy_entry(turn, &call);
        }
        if self.routing.try_fast_path(&mut turn, &call)? {
            return Next::resume(turn.keep());
        }
        self.counters.count_stop(call.row.name());
        self.journal.recycle(&turn);
        self.journal.log(thread, &call.enter_event());
        self.journal.log_inputs(thread, &call)?;
        self.points.samples().at_call(thread, Addr(registers.rsp));
        self.points.log_checksum(thread)?;
        if self.signals.go_before_call(thread) {
            return self.rewind(turn, &registers);
        }
        self.announce(turn, call)
    }

    fn on_legacy_entry(&self, mut turn: Turn, made: &Call) -> Result<Next> {
        self.counters.count_stop("legacy syscall");
        self.journal.recycle(&turn);
        if made.registers.ip() >= VSYSCALL_PAGE {
            self.journal.log(&turn.thread(), &made.enter_event());
            let call = legacy::leave_vsyscall_page(&mut turn, &made.registers)?;
            return self.announce(turn, call);
        }
        let call = legacy::translate(&self.journal, &turn, &made.registers)?;
        if self.signals.go_before_call(&turn.thread()) {
            return self.rewind(turn, &made.registers);
        }
        legacy::enter_equivalent(&mut turn, &call)?;
        self.announce(turn, call)
    }

    /// Ends a call that the thread has entered with `registers`, without the kernel's seeing it.
    fn skip(&self, turn: Turn, registers: &Registers, result: i64) -> Result<Next> {
        let thread = turn.thread();
        let turn = turn.rest_with(&Registers { rax: result as u64, ..*registers })?;
        thread.undo.cancel_restart();
        self.outputs.unlock(&thread);
        self.journal.log(&thread, &Event::Return(result));
        Ok(Next::Proceed(turn))
    }

    fn announce(&self, mut turn: Turn, call: Call) -> Result<Next> {
        if let Some(result) = self.filters.dispatch_to_user(&mut turn, &call)? {
            return self.skip(turn, &call.registers, result);
        }
        self.tracers.note_call(&turn.thread(), &call);
        self.show_to_tracer(turn, call)
    }

    fn show_to_tracer(&self, turn: Turn, call: Call) -> Result<Next> {
        let thread = &turn.thread();
        let Some(resumed) = self.tracers.hold_at_call(thread, &call) else {
            return self.judge(turn, call);
        };
        self.stages.set(thread.id, Stage::Traced(call.into()));
        Ok(Next::After(resumed, Continuation::Syscall(turn.release())))
    }

    /// The tracer may have put another call in this one's place, or none.
    pub(super) fn obey_tracer(&self, turn: Turn, call: Call) -> Result<Next> {
        let Some(changed) = self.tracers.take_changes(&turn)? else {
            return self.show_to_tracer(turn, call);
        };
        if !is_in_syscall(&changed) {
            return self.skip(turn, &changed, changed.rax as i64);
        }
        let registers = Registers { rax: changed.orig_rax, ..changed };
        turn.thread().undo.note(Position::At(rewound(&registers).into()));
        turn.set_registers(&registers)?;
        self.show_to_tracer(turn, Call::new(registers.rax as u32, &registers))
    }

    fn judge(&self, mut turn: Turn, mut call: Call) -> Result<Next> {
        let thread = &turn.thread();
        if matches!(call.wait, Wait::Always | Wait::UntilReadable) {
            // A signal must be able to end the wait.
            thread.undo.signals().restore_mask(&turn)?;
        }
        // The filters have allowed the call that this resumes.
        if call.number == __NR_restart_syscall {
            if let Some(mut interrupted) = thread.undo.interrupted_call() {
                interrupted.registers = call.registers;
                let halted = self.scheduler.enter_call(turn, &interrupted, false);
                return self.enter_kernel(halted, self.syscall(thread, interrupted));
            }
        } else if let Some(objection) = self.filters.judge(&mut turn, &call)? {
            match objection {
                Objection::Return(result) => return self.skip(turn, &call.registers, result),
                Objection::Killed => return Err(Failure::Died),
                Objection::Notify => {
                    return Err(Failure::must_end("its seccomp filter hands a call to a listener"));
                }
                Objection::KillThread => {
                    let exiting =
                        Registers { orig_rax: __NR_exit.into(), rdi: 0, ..call.registers };
                    turn.set_registers(&exiting)?;
                    call = Call::new(__NR_exit, &exiting);
                }
            }
        }
        self.begin(turn, self.syscall(thread, call))
    }

    pub(super) fn begin(&self, mut turn: Turn, mut syscall: Box<Syscall>) -> Result<Next> {
        let (thread, call) = (&turn.thread(), &mut syscall.call);
        self.families.completions().forward(&mut turn)?;
        match syscall.family.before(&mut turn, call)? {
            Verdict::Run => {}
            Verdict::Return(result) => return self.skip(turn, &call.registers, result),
            Verdict::Join(group) => {
                let halted = self.scheduler.groups().merge_into(turn, &group);
                return Ok(self.await_baton(halted, Stage::Entered(syscall)));
            }
            Verdict::Await(pending) => {
                self.stages.set(thread.id, Stage::Entered(syscall));
                return Ok(Next::After(pending, Continuation::Syscall(turn.release())));
            }
            Verdict::Hold(pending) => {
                self.stages.set(thread.id, Stage::Entered(syscall));
                return Ok(Next::After(pending, Continuation::Syscall(turn.keep())));
            }
            Verdict::Sleep(deadline) => return self.sleep(turn, syscall, deadline),
            Verdict::Later => {
                self.outputs.unlock(thread);
                let deadline = Retry::deadline(&turn)?;
                syscall.family = Box::new(Retry);
                return self.sleep(turn, syscall, Some(deadline));
            }
        }
        let space = thread.space();
        if call.wait != Wait::Never
            && (thread.group().size() > 1 || space.slot.maps_shared.load(Relaxed))
        {
            call.redirect_outputs(&mut turn, thread.slot.scratch(), &space.large_scratch)?;
        } else {
            call.leave_outputs_in_place(thread.task())?;
        }
        if call.restarted {
            self.timeouts.resume(&mut turn, call)?;
            let began = thread.slot.wait_began.load(Relaxed);
            restart::shorten_timeout(thread.task(), call, began, thread.slot.spare())?;
        } else {
            self.timeouts.start(thread);
            thread.slot.wait_began.store(restart::now(), Relaxed);
        }
        let needs_vouching = self.filters.needs_vouching(thread, call);
        if call.kernel_args != call.args || needs_vouching {
            let mut registers = call.registers;
            registers.set_syscall_args(call.kernel_args);
            turn.set_registers(&if needs_vouching { vouch_for(&registers) } else { registers })?;
        }
        let halted = self.scheduler.enter_call(turn, call, self.outputs.is_writing(thread));
        self.enter_kernel(halted, syscall)
    }

    fn sleep(
        &self,
        turn: Turn,
        mut syscall: Box<Syscall>,
        deadline: Option<Deadline>,
    ) -> Result<Next> {
        let (thread, call) = (&turn.thread(), &mut syscall.call);
        thread.undo.signals().restore_mask(&turn)?;
        (call.is_emulated, call.wait) = (true, Wait::Always);
        let mut registers = Registers { orig_rax: __NR_pause.into(), ..call.registers };
        if let Some(Deadline { clock, time }) = deadline {
            registers.orig_rax = __NR_clock_nanosleep.into();
            registers.set_syscall_args([clock.into(), TIMER_ABSTIME.into(), time.0, 0, 0, 0]);
        }
        turn.set_registers(&vouch_for(&registers))?;
        self.enter_kernel(turn.release(), syscall)
    }

    pub(super) fn enter_kernel(&self, halted: Halted, syscall: Box<Syscall>) -> Result<Next> {
        let thread = halted.thread();
        halted.resume_into(Resume::ToSyscallExit, Position::InCall(syscall.call.clone().into()))?;
        thread.undo.cancel_restart();
        let signals_before = self.signals.taken_in_space(&thread);
        self.stages.set(thread.id, Stage::InKernel(Syscall { signals_before, ..*syscall }.into()));
        Ok(Next::Resumed)
    }
}
