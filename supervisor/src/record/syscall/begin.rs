//! From the trap at a syscall to the kernel's starting on it.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use anyhow::Result;
use linux_raw_sys::errno::EINVAL;
use linux_raw_sys::general::MADV_FREE;
use linux_raw_sys::prctl::PR_GET_DUMPABLE;
use rrpage::record::{TRAP_SIGNALS, has_fast_path, kernel_advice, reaches_reserved};
use trace_format::syscalls::{Handler, Wait};
use trace_format::{Addr, Event, Registers};

use super::Call;
use crate::record::mapping::limits;
use crate::record::model::{Next, State, Thread};
use crate::record::recorder::Recorder;
use crate::tracee::{Resume, Task, image};

const RETRY_DELAY: Duration = Duration::from_millis(2);

/// What is to become of a call that the thread has entered.
pub enum Verdict {
    Run,
    /// It returns this without reaching the kernel.
    Return(i64),
    /// The thread has moved to another group, whose baton it needs first.
    AwaitBaton,
    AwaitOutputLock,
    /// It needs a thread that it has attached to to come to rest.
    AwaitStop(Task),
    /// It would block with the baton held, so the thread is to make it again in a while.
    Later,
}

impl Verdict {
    pub fn fail(errno: u32) -> Self {
        Self::Return(-i64::from(errno))
    }
}

impl Recorder {
    pub fn on_syscall(&mut self, thread: &mut Thread) -> Result<()> {
        if let State::Remainder(_) = thread.state {
            return Ok(thread.task.resume(Resume::ToSyscallExit)?);
        }
        let mut registers = thread.task.registers()?;
        if registers.ip() == image::DOORBELL_RUNG {
            if thread.slot.needs_help.swap(false, SeqCst) {
                self.stats.count_stop("full log");
                return self.take_over(thread, registers);
            }
            // It has passed the baton to a held thread, which the main loop now finds.
            self.stats.count_stop("handoff");
            return Ok(thread.task.resume(Resume::Continue)?);
        }

        registers.rax = registers.orig_rax;
        let restarted = std::mem::take(&mut thread.restarting);
        if restarted {
            if thread.interrupted_call.as_ref().is_some_and(|it| it.registers.rip != registers.rip)
            {
                self.stop_recording("the kernel did not restart an interrupted call");
            }
            self.journal.log_registers(thread, &Registers { rip: registers.rip - 2, ..registers });
        }
        // Only the `syscall` instruction leaves the return address in `rcx`.
        if registers.rcx != registers.rip {
            return self.on_legacy_call(thread, registers);
        }
        let mut call = Call::new(registers.rax as u32, &registers);
        call.restarted = restarted;
        let wants_fast_path = !restarted
            && !self.has_strays
            && registers.eflags & Registers::TRAP_FLAG == 0
            && !thread.slot.declines.load(Relaxed)
            && has_fast_path(call.row.handler(), &call.args);
        let was_declined = thread.slot.has_declined.swap(false, Relaxed);
        let rerouted =
            if wants_fast_path { self.reroute_site(thread, registers.ip() - 2) } else { Ok(false) };
        let is_new = self.for_the_trace(thread, rerouted)? == Some(true);
        // Even from a site with no detour, the way through `rrpage` spares the second stop.
        if is_new || (wants_fast_path && !was_declined) {
            self.stats.count_stop(if is_new { "new call site" } else { "site with no detour" });
            registers =
                Registers { rip: image::ENTRY.0, orig_rax: Registers::NO_SYSCALL, ..registers };
            thread.task.set_registers(&registers)?;
            return Ok(thread.task.resume(Resume::Continue)?);
        }

        self.stats.count_stop(call.row.name());
        self.journal.recycle(&thread.group);
        self.journal.log(thread, &call.enter_event());
        self.log_checksum(thread)?;
        let signals_go_first = thread.signals_go_before(&call)?;
        thread.left_handler = false;
        if signals_go_first {
            return self.rewind(thread, registers);
        }
        self.begin(thread, call)
    }

    /// Puts a thread that has the baton back before the call that it has entered.
    pub fn rewind(&mut self, thread: &mut Thread, mut registers: Registers) -> Result<()> {
        registers.rip -= 2;
        thread.slot.has_declined.store(true, Relaxed);
        self.journal.log_registers(thread, &registers);
        thread.rest_with(&registers)?;
        self.proceed(thread)
    }

    /// For a thread that has entered `call` and has the baton.
    pub fn begin(&mut self, thread: &mut Thread, mut call: Box<Call>) -> Result<()> {
        if let Some(verdict) = thread.objection_to(&call) {
            return self.enforce(thread, &call, verdict);
        }
        let mut interrupted = thread.interrupted_call.take();
        if call.row.handler() == Handler::RestartSyscall
            && let Some(mut interrupted) = interrupted.take()
        {
            // The kernel remembers where that call's outputs go.
            interrupted.registers = call.registers;
            return self.run_in_kernel(thread, interrupted);
        }
        interrupted.iter_mut().for_each(|call| call.release_scratch(thread));

        match self.judge(thread, &mut call)? {
            Verdict::Run => {}
            Verdict::Return(result) => return self.skip_call(thread, &call.registers, result),
            Verdict::AwaitBaton => return self.with_baton(thread, Next::Begin(call)),
            Verdict::AwaitOutputLock => {
                call.holds_output_lock = true;
                self.hold_without_baton(thread, State::WantsOutput(call));
                return Ok(());
            }
            Verdict::Later => {
                thread.delay = Some(RETRY_DELAY);
                return self.rewind(thread, call.registers);
            }
            Verdict::AwaitStop(task) => {
                self.hold_without_baton(thread, State::WantsStop(call, task));
                return Ok(());
            }
        }

        let mut kernel_args = call.prepare(thread);
        thread.keep_deadline(&call, call.restarted, &mut kernel_args)?;
        match call.row.handler() {
            Handler::Madvise => kernel_args[2] = kernel_advice(kernel_args[2]),
            Handler::AddressSpaceLimit => self.raise_new_limit(thread, &call, &mut kernel_args)?,
            Handler::Clone => call
                .clone
                .iter()
                .try_for_each(|clone| clone.keep_traced(thread.task, &mut kernel_args))?,
            _ => {}
        }
        if kernel_args != call.args {
            let mut registers = call.registers;
            registers.set_syscall_args(kernel_args);
            thread.task.set_registers(&registers)?;
        }
        self.run_in_kernel(thread, call)
    }

    /// Ends a call that the thread has entered with `registers`, without the kernel's seeing it.
    pub fn skip_call(
        &mut self,
        thread: &mut Thread,
        registers: &Registers,
        result: i64,
    ) -> Result<()> {
        self.unlock_output(thread);
        self.journal.log(thread, &Event::Return(result));
        thread.rest_with(&Registers { rax: result as u64, ..*registers })?;
        self.proceed(thread)
    }

    pub fn run_in_kernel(&mut self, thread: &mut Thread, call: Box<Call>) -> Result<()> {
        let baton = &thread.group.baton;
        let wanted = baton.has_waiters() && !baton.overdue.load(Relaxed);
        match call.wait {
            Wait::Never => {}
            Wait::Rarely if wanted => baton.make_revocable(thread.slot.index),
            Wait::UntilWritable if wanted && call.output.is_some() => {
                baton.make_revocable(thread.slot.index)
            }
            _ => self.release_baton(thread),
        }
        thread.signals_before_call = thread.process.signals_taken.get();
        thread.state = State::InCall(call);
        Ok(thread.task.resume(Resume::ToSyscallExit)?)
    }

    /// Does what the call's handler needs done beforehand.
    fn judge(&mut self, thread: &mut Thread, call: &mut Call) -> Result<Verdict> {
        let [first, second, third, ..] = call.args;
        match call.row.handler() {
            Handler::Refuse { errno, reason, quiet } => {
                if !quiet {
                    self.warn_of_refusal(call, reason);
                }
                return Ok(Verdict::fail(errno));
            }
            handler if reaches_reserved(handler, &call.args) => {
                return self.judge_reserved(thread, call);
            }
            Handler::Mmap => return Ok(self.judge_mmap(thread, call)),
            Handler::ChangeFile { fd, change } => {
                let verdict = self.judge_file_change(thread, call, fd, change);
                return Ok(self.for_the_trace(thread, verdict)?.unwrap_or(Verdict::Run));
            }
            Handler::ResizePath { directory, path } => {
                return self.judge_resize(thread, call, directory, path);
            }
            Handler::Close => thread.descriptors.set(first as u32, rrpage::record::Class::Unknown),
            Handler::Brk => thread
                .slot
                .break_before_call
                .store(thread.space.slot.program_break.load(Relaxed), Relaxed),
            Handler::Clone => return Ok(call.read_clone_request(thread.task)),
            Handler::Exec => {
                self.foresee_exec(thread, call)?;
                thread.spare_unreadable_program(call)?;
            }
            Handler::Sigaction if TRAP_SIGNALS.contains(&(first as u32)) && second != 0 => {
                call.trap_action = thread.task.read_value(Addr(second)).ok();
            }
            Handler::Dumpable if first as u32 == PR_GET_DUMPABLE => {
                return Ok(Verdict::Return(thread.process.dumpable.get().into()));
            }
            Handler::Dumpable if second > 1 => return Ok(Verdict::fail(EINVAL)),
            Handler::Dumpable => {
                thread.process.dumpable.set(second == 1);
                if second == 0 {
                    return Ok(Verdict::Return(0));
                }
            }
            Handler::Seccomp => return self.judge_seccomp(thread, call),
            Handler::Ptrace => return self.judge_ptrace(thread, call),
            Handler::Plain if !thread.attached.is_empty() => return self.judge_wait(thread, call),
            Handler::ProcessVmWritev => {
                return Ok(self.judge_remote_write(thread, call, first as i32));
            }
            Handler::Madvise if third as u32 == MADV_FREE => return self.judge_free(thread, call),
            Handler::LockAll => return limits::lock_all(thread, first as u32),
            _ => {}
        }
        Ok(Verdict::Run)
    }

    pub fn warn_of_refusal(&mut self, call: &Call, reason: &str) {
        let (name, number) = (call.row.name(), call.number);
        self.journal.warn(format!("refused the program's {name} (syscall {number}): {reason}"));
    }

    /// Tells `rrpage` whether this thread may use the fast path.
    pub fn update_fast_path(&self, thread: &Thread) {
        thread.slot.declines.store(
            self.options.no_syscall_buffer
                || !thread.attached.is_empty()
                || thread.lacks_cpuid_faulting()
                || thread.deferred.program_mask().is_some(),
            SeqCst,
        );
    }

    pub fn log_checksum(&mut self, thread: &Thread) -> Result<()> {
        if self.options.checksum && !self.journal.has_ended() {
            let logged = crate::points::checksum(thread.task, &thread.space.memory, &mut |event| {
                self.journal.log(thread, event)
            });
            self.for_the_trace(thread, logged)?;
        }
        Ok(())
    }
}
