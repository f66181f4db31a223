//! As much of `ptrace` as it takes to stop one's own threads and read their registers, which is
//! what LeakSanitizer's helper does.
//!
//! A thread can have only one tracer, so the supervisor plays the kernel's part: an attached thread
//! is brought to rest, and held there without the baton.

use std::io;
use std::rc::{Rc, Weak};

use linux_raw_sys::elf_uapi::{NT_PRFPREG, NT_PRSTATUS};
use linux_raw_sys::errno::{EFAULT, EINVAL, EPERM, ESRCH};
use linux_raw_sys::general::WNOHANG;
use linux_raw_sys::ptrace::{PTRACE_ATTACH, PTRACE_DETACH, PTRACE_GETREGSET};
use trace_format::{Addr, Registers, Span, ThreadId};
use zerocopy::{FromZeros, IntoBytes};

use super::plain::refuse;
use crate::record::call::{Call, writable_start};
use crate::record::failure::{Result, refusable};
use crate::record::journal::Journal;
use crate::record::model::{SlowPath, Thread, Threads, Turn};
use crate::record::pending::Pending;
use crate::record::schedule::Scheduler;
use crate::record::syscalls::family::{Family, Verdict};
use crate::record::table::Table;
use crate::sys;
use crate::tracee::{ExtendedState, Signal, Task};

const PTRACE_GETREGS: u32 = 12;
const PTRACE_GETFPREGS: u32 = 14;
/// What `wait` gives for a thread that attaching has stopped.
const STOPPED: u32 = (Signal::SIGSTOP.0 as u32) << 8 | 0x7f;

/// Who has attached to whom.
pub struct Tracers {
    threads: Rc<Threads>,
    journal: Rc<Journal>,
    scheduler: Rc<Scheduler>,
    attached: Table<ThreadId, Vec<Attached>>,
}

struct Attached {
    thread: Weak<Thread>,
    /// As the tracer knows it.
    tid: i32,
    /// The tracer has waited for its stop.
    reported: bool,
}

pub struct Ptrace(pub Rc<Tracers>);

impl Family for Ptrace {
    fn before(&mut self, turn: &mut Turn, call: &mut Call) -> Result<Verdict> {
        let (Self(tracers), tracer, [request, tid, address, data, ..]) =
            (self, &turn.thread(), call.args);
        let (request, tid) = (request as u32, tid as i32);
        let target = tracers
            .attached
            .row(tracer.id)
            .iter()
            .find(|it| it.tid == tid)
            .and_then(|it| it.thread.upgrade());
        Ok(match (request, target.filter(|target| tracers.scheduler.holds_still(target))) {
            (PTRACE_ATTACH, _) => tracers.attach(tracer, call, tid)?,
            (PTRACE_DETACH | PTRACE_GETREGS | PTRACE_GETFPREGS | PTRACE_GETREGSET, None) => {
                Verdict::fail(ESRCH)
            }
            (PTRACE_DETACH, Some(target)) => {
                let mut attached = tracers.attached.row(tracer.id);
                attached.retain(|it| it.tid != tid);
                tracer.set_slow_path(SlowPath::Tracing, !attached.is_empty());
                tracers.scheduler.resume(&target);
                Verdict::Return(0)
            }
            (PTRACE_GETREGS | PTRACE_GETFPREGS, Some(target)) => {
                let set = if request == PTRACE_GETREGS { NT_PRSTATUS } else { NT_PRFPREG };
                tracers.give(tracer, Addr(data), &register_set(target.task(), set)?)?
            }
            (PTRACE_GETREGSET, Some(target)) => {
                let Ok([buffer, room]) = refusable(turn.read_value::<[u64; 2]>(Addr(data)))? else {
                    return Ok(Verdict::fail(EFAULT));
                };
                let Ok(mut bytes) = register_set(target.task(), address as u32) else {
                    return Ok(Verdict::fail(EINVAL));
                };
                bytes.truncate(room as usize);
                match tracers.give(tracer, Addr(buffer), &bytes)? {
                    Verdict::Return(0) => {
                        tracers.give(tracer, Addr(data) + 8, bytes.len().as_bytes())?
                    }
                    failure => failure,
                }
            }
            _ => tracers.refuse(call),
        })
    }
}

/// Answers a wait for the stop of a thread that the caller has attached to.
pub struct Wait4(pub Rc<Tracers>);

impl Family for Wait4 {
    fn before(&mut self, turn: &mut Turn, call: &mut Call) -> Result<Verdict> {
        let (Self(tracers), tracer, [pid, status, options, ..]) = (self, &turn.thread(), call.args);
        let Some(mut all) = tracers.attached.get(tracer.id) else { return Ok(Verdict::Run) };
        all.retain(|it| it.thread.strong_count() != 0);
        let wanted = |it: &&mut Attached| !it.reported && [-1, it.tid].contains(&(pid as i32));
        let Some(attached) = all.iter_mut().find(wanted) else { return Ok(Verdict::Run) };
        let (scheduler, target) = (tracers.scheduler.clone(), attached.thread.clone());
        let has_stopped =
            move || target.upgrade().is_none_or(|target| scheduler.holds_still(&target));
        if !has_stopped() {
            let waits = options as u32 & WNOHANG == 0;
            return Ok(if waits {
                Verdict::Await(Pending::until(has_stopped))
            } else {
                Verdict::Return(0)
            });
        }
        attached.reported = true;
        let given = (status != 0).then(|| tracers.give(tracer, Addr(status), STOPPED.as_bytes()));
        Ok(match given.transpose()? {
            None | Some(Verdict::Return(0)) => Verdict::Return(attached.tid.into()),
            Some(failure) => failure,
        })
    }
}

impl Tracers {
    pub fn new(threads: Rc<Threads>, journal: Rc<Journal>, scheduler: Rc<Scheduler>) -> Self {
        Self { threads, journal, scheduler, attached: Table::default() }
    }

    /// A tracer's death detaches it.
    pub fn forget(&self, tracer: &Thread) {
        let attached = self.attached.remove(tracer.id).unwrap_or_default();
        attached
            .iter()
            .filter_map(|it| it.thread.upgrade())
            .for_each(|it| self.scheduler.resume(&it));
    }

    fn attach(&self, tracer: &Thread, call: &Call, tid: i32) -> io::Result<Verdict> {
        Ok(match self.threads.known_as(tracer, tid)? {
            Some(target)
                if self.scheduler.is_suspended(&target) || target.process == tracer.process =>
            {
                Verdict::fail(EPERM)
            }
            Some(target) if target.shares_space_with(tracer) => {
                self.scheduler.suspend(&target);
                self.attached.row(tracer.id).push(Attached {
                    thread: Rc::downgrade(&target),
                    tid,
                    reported: false,
                });
                tracer.set_slow_path(SlowPath::Tracing, true);
                Verdict::Return(0)
            }
            // All that lives in a namespace of the program's own making is recorded.
            None if tracer.task().proc().namespace_depth()? > 1 || Task(tid).is_zombie() => {
                Verdict::fail(ESRCH)
            }
            _ => self.refuse(call),
        })
    }

    fn refuse(&self, call: &Call) -> Verdict {
        refuse(&self.journal, call, EPERM, "a process can have only one tracer")
    }

    /// Writes a call's output, as the kernel would.
    fn give(&self, thread: &Thread, start: Addr, bytes: &[u8]) -> io::Result<Verdict> {
        let is_whole = refusable(thread.task().write(start, bytes))?.is_ok();
        let span = writable_start(thread.task(), Span { start, length: bytes.len() as u64 })?;
        self.journal.log_memory(thread, span)?;
        Ok(if is_whole { Verdict::Return(0) } else { Verdict::fail(EFAULT) })
    }
}

/// The target's stop is with the recorder, which only reads through it here.
fn register_set(task: Task, set: u32) -> io::Result<Vec<u8>> {
    if set == NT_PRSTATUS {
        let mut registers = Registers::new_zeroed();
        sys::ptrace::get_register_set(set, task.0, registers.as_mut_bytes())?;
        return Ok(registers.normalized().as_bytes().into());
    }
    let mut bytes = vec![0; ExtendedState::MAX_SIZE];
    let length = sys::ptrace::get_register_set(set, task.0, &mut bytes)?;
    bytes.truncate(length);
    Ok(bytes)
}
