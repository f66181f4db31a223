//! Syscalls that only tracing has interrupted.
//!
//! Natively an ignored signal is dropped as it is sent. A traced thread is woken for it, as it is
//! for the clock's interrupts. The kernel restarts most calls by itself, but some fail with `EINTR`,
//! and a write that has made progress returns short. This makes them go on.

use std::fs;
use std::io;
use std::os::unix::fs::FileTypeExt;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Result;
use linux_raw_sys::errno::EINTR;
use linux_raw_sys::general::{
    __NR_close, __NR_restart_syscall, __NR_sendto, __NR_write, O_NONBLOCK,
};
use linux_raw_sys::net::MSG_NOSIGNAL;
use rrpage::layout::IMAGE;
use rustix::time::{ClockId, clock_gettime};
use trace_format::syscalls::{self, Args, Timeout, Wait};
use trace_format::{Addr, Registers, Span};
use zerocopy::IntoBytes;

use super::Call;
use super::scratch::TaskMemory;
use crate::record::mapping::files;
use crate::record::model::{Next, State, Thread, UNMOVED};
use crate::record::recorder::Recorder;
use crate::tracee::{OldStop as Stop, Resume, image};

/// The results with which the kernel asks itself to restart a call once signals are dealt with.
pub const RESTART_CODES: [i64; 4] = [-512, -513, RESTART_UNLESS_HANDLED, -516];
const RESTART_UNLESS_HANDLED: i64 = -514;
/// The kernel writes no more than this in one call.
const LONGEST_WRITE: i64 = 0x7fff_f000;

/// A write that is being finished by further calls.
pub struct Remainder {
    pub(super) call: Box<Call>,
    /// The registers with which it would return now.
    pub(super) registers: Registers,
}

impl Thread {
    /// Makes the kernel restart a call that failed with `EINTR`, unless a handler runs after all.
    pub fn restart_if_interrupted(&mut self, registers: &mut Registers) -> bool {
        self.interrupt_sent = false;
        let interrupted = was_interrupted(registers);
        if interrupted {
            registers.rax = RESTART_UNLESS_HANDLED as u64;
        }
        interrupted
    }

    /// Notes when a wait begins, or shortens one that is starting again.
    pub fn keep_deadline(
        &self,
        call: &Call,
        restarted: bool,
        kernel_args: &mut Args,
    ) -> io::Result<()> {
        let Some(timeout) = call.row.timeout(&call.args) else { return Ok(()) };
        let now = clock_gettime(ClockId::Monotonic);
        if !restarted {
            self.slot
                .wait_began
                .store(now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64, Relaxed);
            return Ok(());
        }
        let now = Duration::new(now.tv_sec as u64, now.tv_nsec as u32);
        let waited = now.saturating_sub(Duration::from_nanos(self.slot.wait_began.load(Relaxed)));
        match timeout {
            Timeout::Milliseconds(position) => {
                let whole = u64::from(call.argument(position) as u32);
                kernel_args[usize::from(position)] =
                    whole.saturating_sub(waited.as_millis() as u64);
            }
            Timeout::Timespec(position) => {
                let Ok([seconds, nanoseconds]) =
                    self.task.read_value::<[u64; 2]>(Addr(call.argument(position)))
                else {
                    return Ok(());
                };
                let whole =
                    Duration::from_secs(seconds).saturating_add(Duration::from_nanos(nanoseconds));
                let (left, address) = (whole.saturating_sub(waited), self.slot.spare.address());
                self.task
                    .write(address, [left.as_secs(), left.subsec_nanos().into()].as_bytes())?;
                kernel_args[usize::from(position)] = address.0;
            }
        }
        Ok(())
    }

    /// The next piece of a write that was cut short by a wake-up, if it was.
    fn unwritten(&self, call: &Call, result: i64) -> Option<Span> {
        if call.wait != Wait::UntilWritable || result <= 0 {
            return None;
        }
        let (mut to_skip, mut rest) = (result as u64, None);
        let mut note = |piece: Span| {
            if rest.is_none() && piece.length > to_skip {
                rest = Some(Span::between(piece.start + to_skip, piece.end()));
            }
            to_skip = to_skip.saturating_sub(piece.length);
        };
        let whole = match call.row.params().get(1) {
            Some(syscalls::Param::Sent) => (call.args[2] as i64).min(LONGEST_WRITE),
            _ => LONGEST_WRITE,
        };
        syscalls::sent(call.row, &call.args, whole, &mut TaskMemory::new(self.task), &mut note)
            .ok()?;
        let rest = rest?;
        let (_, flags) = files::position_and_flags(self.task, call.args[0] as u32).ok()?;
        let is_file = fs::metadata(files::link(self.task, call.args[0] as u32)).ok()?.is_file();
        (flags & O_NONBLOCK == 0 && !is_file).then_some(rest)
    }

    fn has_pending_signal(&self) -> bool {
        let pending = self.task.status_masks(["SigPnd", "ShdPnd", "SigBlk"]);
        pending.is_ok_and(|[own, shared, blocked]| (own | shared) & !blocked != 0)
    }
}

impl Recorder {
    fn was_woken(&mut self, thread: &Thread) -> bool {
        thread.interrupt_sent || thread.has_pending_signal() || self.sibling_took_signal(thread)
    }

    /// The kernel wakes one thread for a process's signal, but any that comes by may take it.
    pub fn sibling_took_signal(&mut self, thread: &Thread) -> bool {
        // The main loop meets any failure again.
        let _ = self.collect_stops();
        let is_sibling = |task| {
            self.threads.get(task).is_some_and(|other| Rc::ptr_eq(&other.process, &thread.process))
        };
        let mut stops = self.backlog.iter();
        thread.signals_before_call != thread.process.signals_taken.get()
            || stops.any(|(task, stop)| matches!(stop, Stop::Signal(_)) && is_sibling(task))
    }

    /// Lets a thread go on from a stop that it would not have had natively.
    pub fn resume_undisturbed(
        &mut self,
        thread: &mut Thread,
        mut registers: Registers,
    ) -> Result<()> {
        if registers.ip() == image::RECORD_RETURNED && registers.orig_rax as i32 >= 0 {
            let call = thread.fast_call();
            if thread.unwritten(&call, registers.rax as i64).is_some() {
                thread.interrupt_sent = true;
                return self.take_over(thread, registers);
            }
            if was_interrupted(&registers) {
                let mut kernel_args = registers.syscall_args();
                thread.keep_deadline(&call, true, &mut kernel_args)?;
                registers.set_syscall_args(kernel_args);
            }
        }
        if thread.restart_if_interrupted(&mut registers) {
            thread.restarting = !IMAGE.contains(registers.ip());
            thread.task.set_registers(&registers)?;
        }
        Ok(thread.task.resume(Resume::Continue)?)
    }

    /// Completes a call that the kernel has left with these registers, or goes on with it first.
    pub fn conclude(
        &mut self,
        thread: &mut Thread,
        call: Box<Call>,
        registers: Registers,
    ) -> Result<()> {
        let may_go_on =
            thread.arrived.is_none() && !thread.job_stopped && thread.deferred.deadline().is_none();
        if may_go_on
            && thread.unwritten(&call, registers.rax as i64).is_some()
            && self.was_woken(thread)
        {
            return self.write_more(thread, Remainder { call, registers });
        }
        thread.interrupt_sent = false;
        self.with_baton(thread, Next::Complete(call, Box::new(registers)))
    }

    /// Sends the thread through its `syscall` instruction again, for the next piece.
    fn write_more(&mut self, thread: &mut Thread, remainder: Remainder) -> Result<()> {
        thread.interrupt_sent = false;
        let Remainder { call, registers } = &remainder;
        let Some(rest) = thread.unwritten(call, registers.rax as i64) else {
            return self.give_up_remainder(thread, remainder);
        };
        let status = fs::metadata(files::link(thread.task, call.args[0] as u32))?;
        // A socket that has taken some bytes raises no signal when it takes no more.
        let number = if status.file_type().is_socket() { __NR_sendto } else { __NR_write };
        let mut again =
            Registers { rip: registers.rip - 2, rax: number.into(), ..registers.normalized() };
        again.set_syscall_args([
            call.args[0],
            rest.start.0,
            rest.length,
            MSG_NOSIGNAL.into(),
            0,
            0,
        ]);
        thread.task.set_registers(&again)?;
        thread.signals_before_call = thread.process.signals_taken.get();
        thread.state = State::Remainder(Box::new(remainder));
        Ok(thread.task.resume(Resume::Continue)?)
    }

    pub fn on_remainder_written(
        &mut self,
        thread: &mut Thread,
        mut remainder: Remainder,
    ) -> Result<()> {
        let piece = thread.task.registers()?;
        let written = piece.rax as i64;
        remainder.registers.rax += written.max(0) as u64;
        if piece.rax == piece.rdx
            || RESTART_CODES.contains(&written)
            || (written > 0 && self.was_woken(thread))
        {
            return self.write_more(thread, remainder);
        }
        self.give_up_remainder(thread, remainder)
    }

    /// Returns what has been written so far.
    pub fn give_up_remainder(&mut self, thread: &mut Thread, remainder: Remainder) -> Result<()> {
        let registers = Registers { orig_rax: UNMOVED, ..remainder.registers };
        self.with_baton(thread, Next::Complete(remainder.call, Box::new(registers)))
    }
}

pub fn was_interrupted(registers: &Registers) -> bool {
    // An interrupted `close` has closed the descriptor all the same, and `restart_syscall` fails
    // only once a handler has run.
    let repeatable = registers.orig_rax as i32 >= 0
        && ![__NR_close, __NR_restart_syscall].contains(&(registers.orig_rax as u32));
    repeatable && registers.rax as i64 == -i64::from(EINTR)
}
