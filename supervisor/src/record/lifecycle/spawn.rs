//! `fork`, `vfork`, `clone` and `clone3`.

use std::cell::Cell;
use std::io;
use std::rc::Rc;

use anyhow::{Result, bail};
use linux_raw_sys::errno::EFAULT;
use linux_raw_sys::general::{
    self as kernel, CLONE_CHILD_CLEARTID, CLONE_CHILD_SETTID, CLONE_CLEAR_SIGHAND, CLONE_FILES,
    CLONE_PARENT_SETTID, CLONE_PIDFD, CLONE_THREAD, CLONE_UNTRACED, CLONE_VFORK, CLONE_VM,
};
use trace_format::syscalls::{Args, Wait};
use trace_format::{Addr, Event, Span, Spawn};

use crate::record::model::{Next, Process, State, Thread};
use crate::record::recorder::{Fate, Recorder};
use crate::record::syscall::{Call, Verdict, writable_start};
use crate::tracee::{OldStop as Stop, Resume, Task};

#[derive(Clone, Copy, Default)]
pub struct CloneRequest {
    flags: u64,
    /// For `clone3`, whose flags are in memory.
    flags_address: Option<Addr>,
    pidfd: Addr,
    parent_tid: Addr,
    child_tid: Addr,
    /// The recorder has taken charge of the child.
    reported: bool,
}

impl CloneRequest {
    fn has(&self, flag: u32) -> bool {
        self.flags & u64::from(flag) != 0
    }

    /// A child that escaped the tracer would have every syscall fail.
    pub fn keep_traced(&self, task: Task, kernel_args: &mut Args) -> io::Result<()> {
        let flags = self.flags & !u64::from(CLONE_UNTRACED);
        match self.flags_address {
            _ if flags == self.flags => {}
            Some(address) => task.write(address, &flags.to_ne_bytes())?,
            None => kernel_args[0] = flags,
        }
        Ok(())
    }

    /// Undoes what [`Self::keep_traced`] did to memory.
    pub fn restore(&self, task: Task) -> io::Result<()> {
        match self.flags_address {
            Some(address) if self.has(CLONE_UNTRACED) => {
                task.write(address, &self.flags.to_ne_bytes())
            }
            _ => Ok(()),
        }
    }
}

impl Call {
    pub fn read_clone_request(&mut self, task: Task) -> Verdict {
        let [first, _, third, fourth, ..] = self.args;
        self.wait = Wait::Never;
        self.clone = Some(match self.number {
            kernel::__NR_fork => CloneRequest::default(),
            kernel::__NR_vfork => {
                CloneRequest { flags: (CLONE_VM | CLONE_VFORK).into(), ..Default::default() }
            }
            kernel::__NR_clone => {
                let (pidfd, parent_tid, child_tid) = (Addr(third), Addr(third), Addr(fourth));
                CloneRequest {
                    flags: first & 0xffff_ffff,
                    pidfd,
                    parent_tid,
                    child_tid,
                    ..Default::default()
                }
            }
            _ => {
                let Ok([flags, pidfd, child_tid, parent_tid]) =
                    task.read_value::<[u64; 4]>(Addr(first))
                else {
                    return Verdict::fail(EFAULT);
                };
                let (pidfd, parent_tid, child_tid) =
                    (Addr(pidfd), Addr(parent_tid), Addr(child_tid));
                CloneRequest {
                    flags,
                    flags_address: Some(Addr(first)),
                    pidfd,
                    parent_tid,
                    child_tid,
                    reported: false,
                }
            }
        });
        Verdict::Run
    }
}

impl Recorder {
    pub fn on_spawn(&mut self, parent: &mut Thread) -> Result<()> {
        self.stats.count_stop("new thread or process");
        let State::InCall(call) = &mut parent.state else {
            bail!("a thread was made outside any syscall")
        };
        let Some(request) = &mut call.clone else {
            bail!("a thread was made by {}", call.row.name())
        };
        let task = Task(parent.task.event_message()? as i32);
        request.reported = true;
        let (request, args) = (*request, call.args);
        self.take_charge(parent, task, &request, args)?;
        if request.has(CLONE_VFORK) {
            self.release_baton(parent);
        }
        Ok(parent.task.resume(Resume::ToSyscallExit)?)
    }

    /// A parent that is killed inside `fork` may have a child and make no stop to say so. This is for
    /// its exit stop, where the call's result is still in its registers.
    pub fn adopt_unreported_child(&mut self, parent: &mut Thread, call: &Call) -> Result<()> {
        let Some(request) = call.clone.filter(|it| !it.reported && !it.has(CLONE_THREAD)) else {
            return Ok(());
        };
        let pid = parent.task.registers()?.rax as i32;
        let child = if pid <= 0 {
            None
        } else if parent.task.tid_in_own_namespace()? == parent.task.0 as u32 {
            Some(Task(pid))
        } else {
            let is_new = |it: &Task| {
                !self.threads.contains_key(it) && !self.untracked.contains(it) && !it.is_zombie()
            };
            parent.task.children().unwrap_or_default().into_iter().rfind(is_new)
        };
        child.map_or(Ok(()), |child| self.take_charge(parent, child, &request, call.args))
    }

    fn take_charge(
        &mut self,
        parent: &mut Thread,
        task: Task,
        request: &CloneRequest,
        args: Args,
    ) -> Result<()> {
        // By its first stop, the kernel has written all that it writes for the child.
        let adopted = match self.first_stop(task) {
            Ok(Stop::Interrupted) => self.adopt_child(parent, task, request, args, false),
            Ok(Stop::GroupStop(_)) => self.adopt_child(parent, task, request, args, true),
            Ok(stop) => {
                self.backlog.push_back((task, stop));
                Err(io::Error::from(io::ErrorKind::NotFound).into())
            }
            Err(error) => Err(error.into()),
        };
        if let Err(error) = adopted
            && !self.is_being_killed(task)
        {
            return Err(error);
        }

        for (flag, address) in
            [(CLONE_PARENT_SETTID, request.parent_tid), (CLONE_PIDFD, request.pidfd)]
        {
            if request.has(flag) {
                self.log_word(parent, address)?;
            }
        }
        Ok(())
    }

    fn first_stop(&mut self, task: Task) -> io::Result<Stop> {
        let collected = self.backlog.iter().position(|(other, _)| *other == task);
        let collected =
            self.newborn.remove(&task).or_else(|| Some(self.backlog.remove(collected?)?.1));
        collected.map_or_else(|| task.old_wait(), Ok)
    }

    fn adopt_child(
        &mut self,
        parent: &mut Thread,
        task: Task,
        request: &CloneRequest,
        args: Args,
        job_stopped: bool,
    ) -> Result<()> {
        let mut registers = task.registers()?;
        registers.set_syscall_args(args);
        request.restore(task)?;
        if let Some(mask) = parent.deferred.program_mask() {
            task.set_signal_mask(mask)?;
        }
        let mut child = match self.model_child(parent, task, request) {
            Ok(child) => child,
            Err(error) if self.is_being_killed(task) => return Err(error),
            Err(error) => {
                task.set_registers(&registers)?;
                let traps = parent.space.layout.borrow().traps.clone();
                self.give_up_on_newborn(task, traps, format_args!("{error:#}"));
                return Ok(());
            }
        };
        child.job_stopped = job_stopped;
        let spawn = Spawn {
            thread: child.id,
            tid: task.0,
            process: child.process.id,
            pid: child.process.pid,
            shares_memory: request.has(CLONE_VM),
            rsp: registers.rsp,
            fs_base: registers.fs_base,
        };
        self.journal.log(parent, &Event::Spawn(spawn));
        let stays = Rc::ptr_eq(&child.group, &parent.group);
        self.threads.insert(task, child);
        if stays && !request.has(CLONE_VFORK) && parent.group.core.get().is_none() {
            self.pin_group(parent);
        }

        self.with_thread(task, |recorder, child| {
            if !stays {
                child.follow_group_affinity();
            }
            if !request.has(CLONE_VM) {
                child.space.inherit(&parent.space)?;
                if parent.space.may_hold_generated_code() {
                    recorder.expect_generated_code(child);
                }
                let logged = recorder.log_fork_advice(parent, child);
                recorder.for_the_trace(child, logged)?;
            }
            if request.has(CLONE_CHILD_SETTID) {
                recorder.log_word(child, request.child_tid)?;
            }
            child.note_signal_mask()?;
            child.rest_with(&registers)?;
            recorder.catch_refused_calls(child)?;
            recorder.unsettle_birth(parent, child);
            recorder.with_baton(child, Next::Proceed)?;
            Ok(Fate::Lives)
        })
    }

    fn model_child(
        &mut self,
        parent: &Thread,
        task: Task,
        request: &CloneRequest,
    ) -> Result<Box<Thread>> {
        let process = if request.has(CLONE_THREAD) {
            parent.process.clone()
        } else {
            let action = parent.process.trap_actions.get();
            let cleared = request.flags & CLONE_CLEAR_SIGHAND != 0;
            Rc::new(Process {
                id: self.new_process_id(),
                pid: task.0,
                trap_actions: Cell::new(if cleared { action.without_handlers() } else { action }),
                dumpable: parent.process.dumpable.clone(),
                signals_taken: Cell::default(),
            })
        };
        let space =
            if request.has(CLONE_VM) { parent.space.clone() } else { self.new_space(task)? };
        let descriptors = if request.has(CLONE_FILES) {
            parent.descriptors.clone()
        } else {
            self.slots.descriptors(parent.descriptors.known())?
        };
        let slot = self.slots.threads.take()?;
        let shares_memory = request.has(CLONE_VM)
            || parent.space.may_share_memory() && {
                parent.space.prune_views(parent.task);
                parent.space.may_share_memory()
            };
        let group = (!shares_memory)
            .then(|| self.new_group())
            .flatten()
            .unwrap_or_else(|| parent.group.clone());

        let mut child =
            Thread::new(self.new_thread_id(), task, slot, process, space, descriptors, group);
        child.affinity = parent.affinity;
        child.cpuid_faults = parent.cpuid_faults;
        child.policy = parent.policy.clone();
        child.slot.clearance.reset(|number| parent.slot.clearance.is_doubtful(number));
        if request.has(CLONE_CHILD_CLEARTID) {
            child.clear_child_tid = request.child_tid;
        }
        Ok(child)
    }

    /// Logs an `int` that the kernel has tried to write.
    fn log_word(&mut self, thread: &Thread, address: Addr) -> io::Result<()> {
        self.journal
            .log_memory(thread, writable_start(thread.task, Span { start: address, length: 4 })?)
    }
}
