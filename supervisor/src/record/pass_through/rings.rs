//! The rings that were set up while the trace lasted. Their shadows cannot be taken back, so this loop
//! goes on carrying entries across: at every stop of a task that has any, and for those that poll, by the clock.

use std::io;
use std::time::{Duration, Instant};

use linux_raw_sys::general::{__NR_io_getevents, __NR_io_uring_register, __NR_mmap, __NR_munmap};
use rrpage::record::Phase;
use trace_format::syscalls::Wait;
use trace_format::{Addr, Registers};

use super::release::BELOW_RED_ZONE;
use crate::record::call::{Call, restart};
use crate::record::model::{State, Thread};
use crate::record::recorder::Foundation;
use crate::record::rings::Rings;
use crate::record::signals::Disposition;
use crate::record::undo::{Entry, Position};
use crate::tracee::{Resume, Stop, Stopped, Task};

/// How soon a task that polls a ring sees a completion.
pub const POLLING_INTERVAL: Duration = Duration::from_millis(1);

/// Waits until no fast path can be in the middle of changing a ring. None can begin to any more.
pub fn await_fast_paths(base: &Foundation) {
    let (Foundation { threads, rings, stops, .. }, began) = (base, Instant::now());
    let is_reaping =
        |thread: &Thread| thread.call_in_kernel().is_some_and(|it| it.number == __NR_io_getevents);
    let is_busy = |thread: &Thread| {
        let task = thread.task();
        thread.state() == State::Running
            && rings.is_used_by(task)
            && (matches!(thread.slot.phase(), Phase::Fresh | Phase::Returned)
                || thread.holds_baton() && (is_reaping(thread) || rings.is_unsettled(task)))
            && !stops.has_news_of(task)
    };
    while threads.find(is_busy).is_some() && began.elapsed() < Duration::from_secs(2) {
        std::thread::sleep(Duration::from_micros(100));
        let _ = stops.collect_all();
    }
}

/// For a new task. Either it or its parent may be heard of first.
pub fn adopt(rings: &Rings, child: Task) {
    if rings.tasks().is_empty() || child.is_zombie() {
        return;
    }
    let (Ok(process), Ok(parent)) = (child.proc().thread_group(), child.stat_field(4)) else {
        return;
    };
    let is_thread = process != child.0;
    let tasks =
        Task(if is_thread { process } else { parent as i32 }).proc().threads().unwrap_or_default();
    if let Some(relative) =
        tasks.into_iter().map(|tid| Task(tid as i32)).find(|it| rings.is_used_by(*it))
    {
        // A child whose memory is closed to the tracer cannot use its parent's rings.
        let _ = rings.inherit(relative, child, is_thread);
    }
}

pub fn concerns_ring(call: &Call) -> bool {
    call.row.handler().concerns_ring()
        || [__NR_io_uring_register, __NR_mmap, __NR_munmap].contains(&call.number)
}

/// The x86-64 call of a seccomp stop.
pub fn entered_call(stopped: &Stopped) -> io::Result<Option<Call>> {
    let live = stopped.registers()?;
    let call = || Call::new(live.orig_rax as u32, &Registers { rax: live.orig_rax, ..live });
    Ok((live.rcx == live.rip).then(call))
}

/// How to resume any other call. One that may learn of a completion must not return without that.
pub fn way_into(call: Option<&Call>) -> Resume {
    if call.is_some_and(|it| it.wait != Wait::Never) {
        Resume::ToSyscallExit
    } else {
        Resume::Continue
    }
}

/// Lets a released task make a call on a ring. If it is making that once more, it first did so at `began`.
pub fn enter(
    rings: &Rings,
    mut stopped: Stopped,
    mut call: Call,
    entry: &Entry,
    began: Option<u64>,
) -> io::Result<()> {
    let task = stopped.task();
    rings.enter(&mut stopped, &mut call, None)?;
    rings.release(&mut stopped, None)?;
    if let Some(began) = began {
        let spare = Addr(call.registers.rsp) - BELOW_RED_ZONE;
        let _ = restart::shorten_timeout(task, &mut call, began, spare);
    }
    let mut registers = stopped.registers()?;
    registers.set_syscall_args(call.kernel_args);
    stopped.set_registers(&registers)?;
    entry.note_restored();
    entry.cancel_restart();
    entry.note(Position::InCall(call.into()));
    stopped.resume(Resume::ToSyscallExit)
}

/// Gives the undo log the program's result, if the kernel has left a call on a ring.
pub fn leave(rings: &Rings, stopped: &mut Stopped, stop: Stop, entry: &Entry) -> io::Result<()> {
    let task = stopped.task();
    let position = rings.is_in_call(task).then(|| entry.position().clone());
    let (mut call, left) = match position.unwrap_or_default() {
        Position::InCall(call) if stop == Stop::SyscallExit => {
            let left = call.left(&stopped.registers()?);
            (call, left)
        }
        Position::Returned(call, left) => (call, *left),
        _ => return Ok(()),
    };
    if concerns_ring(&call) {
        let result = left.rax as i64;
        let was_woken = restart::has_eintr(&left) || rings.has_ended_early(task, &call, result);
        call.has_ended_early |= was_woken && Disposition::ignores_all_pending(task)?;
        let rax = rings.leave(stopped, &call, result, None)? as u64;
        entry.note(Position::Returned(call, Registers { rax, ..left }.into()));
    }
    Ok(())
}
