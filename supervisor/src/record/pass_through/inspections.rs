//! Lets one of the program's processes stop another's threads and read them, once the trace has ended.
//!
//! LeakSanitizer and crash reporters do that with `ptrace`. The kernel would refuse, as the supervisor is
//! still the tracer. So it holds the thread for the *inspector*, and answers the requests that only look.
//! All others go to the kernel, and fail.

use std::collections::HashMap;
use std::io;
use std::mem::offset_of;

use linux_raw_sys::elf_uapi::{NT_PRFPREG, NT_PRSTATUS};
use linux_raw_sys::errno::EFAULT;
use linux_raw_sys::general::{__NR_ptrace, __NR_wait4, __NR_waitid, WNOWAIT};
use linux_raw_sys::ptrace::{
    PTRACE_ATTACH, PTRACE_DETACH, PTRACE_GETREGSET, PTRACE_PEEKDATA, PTRACE_PEEKTEXT,
};
use rustix::io::Errno;
use syscalls::Sysno;
use trace_format::syscalls::Args;
use trace_format::{Addr, Registers};
use zerocopy::IntoBytes;

use super::release::BELOW_RED_ZONE;
use super::shortcuts;
use crate::procfs::ProcDir;
use crate::record::call::is_in_rrpage;
use crate::record::ptrace::WaitRequest;
use crate::record::stops::Stops;
use crate::sys::ptrace::{PTRACE_GETFPREGS, PTRACE_GETREGS};
use crate::tracee::{Resume, Signal, Stop, Stopped, Task, Waited};

const STOPPED_BY_ATTACH: i32 = (Signal::SIGSTOP.0 as i32) << 8 | 0x7f;

pub struct Inspections<'a> {
    stops: &'a Stops,
    by_target: HashMap<Task, Inspection>,
}

struct Inspection {
    inspector: Task,
    /// As the inspector knows the target.
    tid: i32,
    stage: Stage,
}

enum Stage {
    /// The inspector is kept in its `PTRACE_ATTACH` until the target has stopped.
    Attaching(Stopped),
    Held {
        target: Stopped,
        stop: Stop,
        is_reported: bool,
    },
}

impl<'a> Inspections<'a> {
    pub fn new(stops: &'a Stops) -> Self {
        Self { stops, by_target: HashMap::new() }
    }

    /// For a seccomp stop. Gives the caller back if its call is the kernel's to make.
    pub fn serve(&mut self, mut caller: Stopped) -> io::Result<Option<Stopped>> {
        let number = caller.user_word(offset_of!(Registers, orig_rax))? as u32;
        if ![__NR_ptrace, __NR_wait4, __NR_waitid].contains(&number) || caller.is_32_bit()? {
            return Ok(Some(caller));
        }
        let (inspector, registers) = (caller.task(), caller.registers()?);
        let args = registers.syscall_args();
        let tid = args[1] as i32;
        let result = match args[0] as u32 {
            // `int 0x80` has other calls by these numbers.
            _ if registers.rcx != registers.rip => None,
            _ if number != __NR_ptrace => self.wait(inspector, &WaitRequest::of(number, args)),
            PTRACE_ATTACH => match self.free_target(inspector, tid) {
                Some(target) if may_attach(&mut caller, tid)? => {
                    let stage = Stage::Attaching(caller);
                    self.by_target.insert(target, Inspection { inspector, tid, stage });
                    return Ok(None);
                }
                Some(_) => Some(Err(Errno::PERM.into())),
                None => None,
            },
            _ => self.request(inspector, args),
        };
        match result {
            Some(result) => answer(caller, result).map(|()| None),
            None => Ok(Some(caller)),
        }
    }

    /// Asks each target to stop that has not yet. Any other stop of its calls that off, so this is repeated.
    pub fn summon(&self) {
        for (target, inspection) in &self.by_target {
            if let Stage::Attaching(_) = inspection.stage {
                // If this fails it has been killed.
                let _ = target.interrupt();
            }
        }
    }

    /// For every stop. Gives the task back unless an inspector is waiting for it, and can have it here.
    pub fn hold(&mut self, target: Stopped, stop: Stop) -> io::Result<Option<Stopped>> {
        let (Some(inspection), Stop::Interrupted | Stop::GroupStop(_)) =
            (self.by_target.get_mut(&target.task()), stop)
        else {
            return Ok(Some(target));
        };
        if !target.is_32_bit()? {
            shortcuts::leave(&target)?;
            if is_in_rrpage(&target.registers()?) {
                return Ok(Some(target));
            }
        }
        let held = Stage::Held { target, stop, is_reported: false };
        if let Stage::Attaching(inspector) = std::mem::replace(&mut inspection.stage, held) {
            // If this fails the inspector has been killed.
            let _ = answer(inspector, Ok(0));
        }
        Ok(None)
    }

    pub fn forget(&mut self, task: Task) {
        if let Some(Inspection { stage: Stage::Attaching(inspector), .. }) =
            self.by_target.remove(&task)
        {
            let _ = answer(inspector, Err(Errno::SRCH.into()));
        }
        self.end(|it| it.inspector == task);
    }

    /// The traced task that the inspector knows as `tid`, if that is another process's and has no inspector.
    fn free_target(&self, inspector: Task, tid: i32) -> Option<Task> {
        let viewer = inspector.proc();
        let target = match viewer.namespace_depth().ok()? {
            ..=1 => Task(tid),
            depth => {
                let namespace = viewer.namespace("pid")?;
                let has_id = |task: &Task| {
                    task.proc().id_at_depth(depth).is_ok_and(|id| id == tid)
                        && task.proc().has_id_in(namespace, depth, tid).unwrap_or(false)
                };
                // A new child may not have been heard of yet.
                let children = viewer.children().unwrap_or_default().into_iter().map(Task);
                children.chain(self.stops.tasks().iter().copied()).find(has_id)?
            }
        };
        let is_ours = target.proc().tracer().ok()? == ProcDir::own().0;
        let is_other = target.proc().thread_group().ok()? != viewer.thread_group().ok()?;
        (is_ours && is_other && !self.by_target.contains_key(&target)).then_some(target)
    }

    /// Any thread of the inspector's process may wait for the stop.
    fn wait(&mut self, caller: Task, request: &WaitRequest) -> Option<io::Result<i64>> {
        let process_of = |task: Task| task.proc().thread_group().ok();
        self.by_target.iter_mut().find_map(|(target, it)| match &mut it.stage {
            Stage::Held { is_reported: is_reported @ false, .. }
                if request.wants(caller, it.tid, Some(*target))
                    && process_of(caller) == process_of(it.inspector) =>
            {
                *is_reported = request.options & WNOWAIT == 0;
                Some(request.answer(it.tid, STOPPED_BY_ATTACH, |at, bytes| caller.write(at, bytes)))
            }
            _ => None,
        })
    }

    fn request(&mut self, inspector: Task, args: Args) -> Option<io::Result<i64>> {
        let (request, [_, tid, address, data, ..]) = (args[0] as u32, args);
        let is_named = |it: &Inspection| (it.inspector, it.tid) == (inspector, tid as i32);
        let (&target, _) = self.by_target.iter().find(|(_, it)| is_named(it))?;
        let give = |bytes: io::Result<Vec<u8>>| inspector.write(Addr(data), &bytes?);
        let done = match request {
            PTRACE_DETACH if data == 0 => {
                self.end(is_named);
                Ok(())
            }
            PTRACE_PEEKTEXT | PTRACE_PEEKDATA => {
                give(target.read_value::<[u8; 8]>(Addr(address)).map(Vec::from))
            }
            PTRACE_GETREGS => give(target.register_set(NT_PRSTATUS)),
            PTRACE_GETFPREGS => give(target.register_set(NT_PRFPREG)),
            PTRACE_GETREGSET => give_register_set(inspector, target, address as u32, Addr(data)),
            _ => return None,
        };
        Some(done.map(|()| 0))
    }

    /// The stops of their targets are then dealt with like any other.
    fn end(&mut self, is_over: impl Fn(&Inspection) -> bool) {
        for (task, inspection) in self.by_target.extract_if(|_, it| is_over(it)) {
            if let Stage::Held { target, stop, .. } = inspection.stage {
                self.stops.push(task, Waited::Stopped(target, stop));
            }
        }
    }
}

/// Asks the kernel, by a call that needs the same rights as attaching does. It reads the null page.
fn may_attach(caller: &mut Stopped, tid: i32) -> io::Result<bool> {
    let room = Addr(caller.registers()?.rsp) - BELOW_RED_ZONE;
    if caller.write(room, [room.0 + 32, 1, 0, 1].as_bytes()).is_err() {
        return Ok(false);
    }
    let args = [tid as u64, room.0, 1, room.0 + 16, 1, 0];
    let read = caller.run_instead(Sysno::process_vm_readv, args)?;
    Ok(read == 1 || read == -i64::from(EFAULT))
}

fn give_register_set(inspector: Task, target: Task, set: u32, iovec: Addr) -> io::Result<()> {
    let [buffer, room]: [u64; 2] = inspector.read_value(iovec)?;
    let mut bytes = target.register_set(set)?;
    bytes.truncate(room as usize);
    inspector.write(Addr(buffer), &bytes)?;
    inspector.write(iovec + 8, bytes.len().as_bytes())
}

/// Ends the caller's call with this result.
fn answer(caller: Stopped, result: io::Result<i64>) -> io::Result<()> {
    let errno = |error| Errno::from_io_error(&error).unwrap_or(Errno::FAULT).raw_os_error();
    let rax = result.unwrap_or_else(|error| -i64::from(errno(error))) as u64;
    caller.set_registers(&Registers { rax, ..caller.registers()?.normalized() })?;
    caller.resume(Resume::Continue)
}
