//! As much of `ptrace` as it takes to stop one's own threads and read their registers, which is
//! what LeakSanitizer's helper does.
//!
//! A thread can have only one tracer, so the supervisor plays the kernel's part: an attached thread
//! is brought to rest, and held there without the baton.

use std::rc::Rc;

use anyhow::Result;
use linux_raw_sys::elf_uapi::{NT_PRFPREG, NT_PRSTATUS};
use linux_raw_sys::errno::{EFAULT, EINVAL, EPERM, ESRCH};
use linux_raw_sys::general::{__NR_wait4, WNOHANG};
use linux_raw_sys::ptrace::{PTRACE_ATTACH, PTRACE_DETACH, PTRACE_GETREGSET};
use trace_format::{Addr, Registers, Span};
use zerocopy::IntoBytes;

use super::{Call, Verdict, writable_start};
use crate::record::model::{State, Thread};
use crate::record::recorder::Recorder;
use crate::sys;
use crate::tracee::{ExtendedState, Signal, Task};

const PTRACE_GETREGS: u32 = 12;
const PTRACE_GETFPREGS: u32 = 14;
/// What `wait` gives for a thread that attaching has stopped.
const STOPPED: u32 = (Signal::SIGSTOP.0 as u32) << 8 | 0x7f;

/// A thread that another has attached to.
pub struct Attached {
    task: Task,
    /// As the tracer knows it.
    tid: i32,
    /// The tracer has waited for its stop.
    reported: bool,
}

impl Recorder {
    pub fn judge_ptrace(&mut self, tracer: &mut Thread, call: &Call) -> Result<Verdict> {
        let [request, tid, address, data, ..] = call.args;
        let (request, tid) = (request as u32, tid as i32);
        let stopped = tracer.attached.iter().find(|it| it.tid == tid).map(|it| it.task);
        let stopped = stopped.filter(|task| self.is_held_still(*task) == Some(true));
        Ok(match (request, stopped) {
            (PTRACE_ATTACH, _) => self.attach(tracer, call, tid),
            (PTRACE_DETACH | PTRACE_GETREGS | PTRACE_GETFPREGS | PTRACE_GETREGSET, None) => {
                Verdict::fail(ESRCH)
            }
            (PTRACE_DETACH, Some(task)) => {
                tracer.attached.retain(|it| it.task != task);
                self.let_go(task);
                Verdict::Return(0)
            }
            (PTRACE_GETREGS | PTRACE_GETFPREGS, Some(task)) => {
                let set = if request == PTRACE_GETREGS { NT_PRSTATUS } else { NT_PRFPREG };
                self.give(tracer, Addr(data), &register_set(task, set)?)?
            }
            (PTRACE_GETREGSET, Some(task)) => {
                let Ok([buffer, room]) = tracer.task.read_value::<[u64; 2]>(Addr(data)) else {
                    return Ok(Verdict::fail(EFAULT));
                };
                let Ok(mut bytes) = register_set(task, address as u32) else {
                    return Ok(Verdict::fail(EINVAL));
                };
                bytes.truncate(room as usize);
                match self.give(tracer, Addr(buffer), &bytes)? {
                    Verdict::Return(0) => {
                        self.give(tracer, Addr(data) + 8, bytes.len().as_bytes())?
                    }
                    failure => failure,
                }
            }
            _ => self.refuse_ptrace(call),
        })
    }

    fn attach(&mut self, tracer: &mut Thread, call: &Call, tid: i32) -> Verdict {
        let target = self.find_task(tracer, tid).and_then(|task| self.threads.get_mut(&task));
        match target {
            Some(target) if target.suspended || Rc::ptr_eq(&target.process, &tracer.process) => {
                Verdict::fail(EPERM)
            }
            Some(target) if Rc::ptr_eq(&target.space, &tracer.space) => {
                target.suspended = true;
                if target.is_on_the_move() {
                    target.interrupt();
                }
                tracer.attached.push(Attached { task: target.task, tid, reported: false });
                self.clock.hurry();
                Verdict::Return(0)
            }
            None if Task(tid).is_zombie() => Verdict::fail(ESRCH),
            _ => self.refuse_ptrace(call),
        }
    }

    fn refuse_ptrace(&mut self, call: &Call) -> Verdict {
        self.warn_of_refusal(call, "a process can have only one tracer");
        Verdict::fail(EPERM)
    }

    /// Answers a `wait4` for the stop of a thread that the caller has attached to.
    pub fn judge_wait(&mut self, tracer: &mut Thread, call: &Call) -> Result<Verdict> {
        let [pid, status, options, ..] = call.args;
        tracer.attached.retain(|it| self.threads.contains_key(&it.task));
        let wanted = |it: &&mut Attached| !it.reported && [-1, it.tid].contains(&(pid as i32));
        let attached = tracer.attached.iter_mut().find(wanted);
        let Some(attached) = attached.filter(|_| call.number == __NR_wait4) else {
            return Ok(Verdict::Run);
        };
        if self.is_held_still(attached.task) == Some(false) {
            let waits = options as u32 & WNOHANG == 0;
            return Ok(if waits { Verdict::AwaitStop(attached.task) } else { Verdict::Return(0) });
        }
        attached.reported = true;
        let tid = attached.tid;
        let given = (status != 0).then(|| self.give(tracer, Addr(status), STOPPED.as_bytes()));
        Ok(match given.transpose()? {
            None | Some(Verdict::Return(0)) => Verdict::Return(tid.into()),
            Some(failure) => failure,
        })
    }

    /// `None` if it is gone.
    pub fn is_held_still(&self, task: Task) -> Option<bool> {
        Some(matches!(self.threads.get(&task)?.state, State::Suspended | State::JobStopped))
    }

    pub fn detach_all(&mut self, tracer: &Thread) {
        tracer.attached.iter().for_each(|attached| self.let_go(attached.task));
    }

    fn let_go(&mut self, task: Task) {
        if let Some(thread) = self.threads.get_mut(&task) {
            thread.suspended = false;
        }
    }

    /// Writes a call's output, as the kernel would.
    fn give(&mut self, thread: &Thread, start: Addr, bytes: &[u8]) -> Result<Verdict> {
        let whole = thread.task.write(start, bytes).is_ok();
        let span = writable_start(thread.task, Span { start, length: bytes.len() as u64 })?;
        self.journal.log_memory(thread, span)?;
        Ok(if whole { Verdict::Return(0) } else { Verdict::fail(EFAULT) })
    }
}

fn register_set(task: Task, set: u32) -> std::io::Result<Vec<u8>> {
    if set == NT_PRSTATUS {
        return Ok(Registers::normalized(task.registers()?).as_bytes().into());
    }
    let mut bytes = vec![0; ExtendedState::MAX_SIZE];
    let length = sys::ptrace::get_register_set(set, task.0, &mut bytes)?;
    bytes.truncate(length);
    Ok(bytes)
}
