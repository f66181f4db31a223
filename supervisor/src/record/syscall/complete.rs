//! From the kernel's finishing a syscall to the program's going on.

use std::fs;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, bail};
use linux_raw_sys::general::CLONE_FILES;
use linux_raw_sys::prctl::PR_TSC_SIGSEGV;
use rrpage::record::memory_change;
use trace_format::syscalls::Handler;
use trace_format::{Addr, Bytes, Event, Registers};

use super::Call;
use super::disturbed::{RESTART_CODES, was_interrupted};
use crate::record::model::{State, Thread, UNMOVED};
use crate::record::recorder::Recorder;
use crate::record::signal::Disposition;
use crate::tracee::Signal;

impl Recorder {
    pub fn on_syscall_exit(&mut self, thread: &mut Thread) -> Result<()> {
        let call = match thread.take_state() {
            State::InCall(call) => call,
            State::Remainder(remainder) => return self.on_remainder_written(thread, *remainder),
            _ => bail!("a syscall ended that had not begun"),
        };
        self.stats.count_stop(call.row.name());
        let mut registers = thread.task.registers()?;
        // This stop takes the place of the one that an interrupt asked for.
        if was_interrupted(&registers)
            && (thread.interrupt_sent
                || Disposition::ignores_all_pending(thread.task)?
                || self.sibling_took_signal(thread))
        {
            thread.restart_if_interrupted(&mut registers);
            // The kernel restarts a call only on its way through signal handling.
            thread.task.interrupt()?;
        }
        self.conclude(thread, call, registers)
    }

    /// Logs a call that the kernel has finished, for a thread that has the baton.
    pub fn complete(
        &mut self,
        thread: &mut Thread,
        mut call: Box<Call>,
        mut registers: Registers,
    ) -> Result<()> {
        if call.row.handler() == Handler::Sigreturn {
            self.journal.log_all_registers(thread, &registers)?;
            thread.note_signal_mask()?;
            thread.rest_with(&registers)?;
            thread.left_handler = true;
            return self.proceed(thread);
        }

        let mut result = registers.rax as i64;
        if call.row.handler() == Handler::GetAffinity && result > 0 {
            self.show_own_affinity(thread, call.args[0], Addr(call.args[2]), result as usize)?;
        }
        if call.row.handler() == Handler::AddressSpaceLimit && result == 0 {
            self.lower_old_limit(thread, &call)?;
        }
        result = self.collect_outputs(thread, &call, result)?;
        let logged = self.log_effects(thread, &call, result);
        self.for_the_trace(thread, logged)?;
        self.journal.log(thread, &Event::Return(result));
        self.unlock_output(thread);

        registers.rax = result as u64;
        registers.set_syscall_args(call.registers.syscall_args());
        if call.row.handler() == Handler::SetSegmentBase {
            self.journal.log_registers(thread, &registers);
        }
        thread.restarting = registers.orig_rax as i32 >= 0 && RESTART_CODES.contains(&result);
        if thread.restarting {
            registers.orig_rax = call.i386_number.map_or(registers.orig_rax, u64::from);
            thread.interrupted_call = Some(call);
        } else {
            call.release_scratch(thread);
            if !was_interrupted(&registers) {
                registers.orig_rax = UNMOVED;
            }
        }
        thread.task.set_registers(&registers)?;
        self.proceed(thread)
    }

    /// Does what the call's handler needs done afterwards.
    fn log_effects(&mut self, thread: &mut Thread, call: &Call, result: i64) -> Result<()> {
        let (handler, [first, ..]) = (call.row.handler(), call.args);
        if matches!(handler, Handler::Mprotect | Handler::Mmap) && result >= 0 {
            self.note_protection(thread, handler, &call.args);
        }
        let break_before = Addr(thread.slot.break_before_call.load(Relaxed));
        self.log_irregular_change(thread, call, result)?;
        if let Some(change) = memory_change(handler, &call.args, result, break_before) {
            self.journal.log(thread, &change);
            if let Event::Unmap(range) | Event::Map { range, .. } = change {
                thread.space.remove_views(range);
            }
            if handler != Handler::Brk {
                return Ok(());
            }
        }
        self.follow_descriptors(thread, call, result)?;
        match handler {
            Handler::Sigprocmask => thread.note_signal_mask()?,
            Handler::Clone => call.clone.iter().try_for_each(|clone| clone.restore(thread.task))?,
            Handler::Exec if call.frees_rdtsc => thread.set_rdtsc_mode(PR_TSC_SIGSEGV)?,
            _ if (-4095..0).contains(&result) => {}
            Handler::ChangeFile { change, .. } => {
                self.log_output(thread, call, change, result)?;
                self.log_remote_write(thread, call, result as u64)?;
                self.log_file_change(thread, call, Some(change), result)?;
            }
            Handler::ResizePath { .. } => self.log_file_change(thread, call, None, result)?,
            Handler::Mmap => self.log_mmap(thread, &call.args, Addr(result as u64))?,
            Handler::Mremap => self.log_mremap(thread, &call.args, Addr(result as u64)),
            Handler::Shmat => self.log_shmat(thread, first as u32, Addr(result as u64))?,
            Handler::Shmdt => self.log_shmdt(thread, Addr(first)),
            Handler::Brk => thread.space.slot.program_break.store(result as u64, Relaxed),
            Handler::ProcessVmWritev => self.log_remote_write(thread, call, result as u64)?,
            Handler::Plain if call.row.is_guess() => self.journal.warn(format!(
                "ioctl {:#x} is unknown to Backspin; replay will diverge if it writes more than its number declares",
                call.args[1] as u32
            )),
            Handler::SetLimit => self.log_stack_room(thread)?,
            Handler::SetTidAddress => thread.clear_child_tid = Addr(first),
            Handler::SetAffinity => self.note_new_affinity(thread, first),
            Handler::Unshare if first & u64::from(CLONE_FILES) != 0 => {
                self.unshare_descriptors(thread)?
            }
            Handler::Sigaction => call
                .trap_action
                .into_iter()
                .for_each(|action| thread.note_action(Signal(first as u8), action)),
            Handler::SetName => {
                let name = fs::read(thread.task.proc_path("comm"))?;
                self.journal.log(thread, &Event::ThreadName(Bytes(name.trim_ascii_end())));
            }
            _ => {}
        }
        Ok(())
    }
}
