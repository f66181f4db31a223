//! A process's new life after `exec`.

use std::cell::Cell;
use std::os::fd::{AsFd, AsRawFd};
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::{fs, io};

use anyhow::{Context, Result, bail, ensure};
use linux_raw_sys::general::{__NR_execve, PROT_EXEC, PROT_WRITE};
use linux_raw_sys::prctl::{PR_SET_TSC, PR_TSC_ENABLE};
use rustix::fs::{Access, access};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use syscalls::Sysno;
use trace_format::syscalls::Handler;
use trace_format::{Addr, Bytes, Event, Exec, MAX_PAYLOAD, Registers};

use super::attach::attach;
use crate::record::instruction::hide_kernel_features;
use crate::record::model::{Next, Process, Space, State, Thread};
use crate::record::recorder::{Fate, Recorder};
use crate::record::syscall::Call;
use crate::tracee::{OldStop as Stop, Resume, Task, maps};

/// The field of `/proc/PID/stat` that says where the heap starts.
const START_BRK_FIELD: usize = 47;
/// Without descriptors for `/proc`, the recorder could not even keep the program running.
const SPARE_DESCRIPTORS: u64 = 32;

impl Thread {
    /// A program that the user may run and not read is closed to the recorder, which could then not
    /// even tell its trapped `rdtsc` from a crash.
    pub fn spare_unreadable_program(&self, call: &mut Call) -> io::Result<()> {
        let (directory, path) = if call.number == __NR_execve { (None, 0) } else { (Some(0), 1) };
        let link = call.link_to(self.task, directory, path)?;
        call.frees_rdtsc = access(&link, Access::READ_OK) == Err(Errno::ACCESS);
        if call.frees_rdtsc { self.set_rdtsc_mode(PR_TSC_ENABLE) } else { Ok(()) }
    }

    pub fn set_rdtsc_mode(&self, mode: u32) -> io::Result<()> {
        self.task.inject(Sysno::prctl, &[PR_SET_TSC.into(), mode.into()]).map(drop)
    }
}

impl Recorder {
    /// Makes the first thread, which is at the end of its `exec`.
    pub fn adopt_root(&mut self) -> Result<()> {
        let task = self.root;
        let process = Rc::new(Process {
            id: self.new_process_id(),
            pid: task.0,
            trap_actions: Cell::default(),
            dumpable: Cell::new(true),
            signals_taken: Cell::default(),
        });
        let descriptors = self.slots.descriptors(self.streams.descriptors())?;
        let group = self.new_group().context("there is no room for a group")?;
        let (id, slot, space) =
            (self.new_thread_id(), self.slots.threads.take()?, self.new_space(task)?);
        self.threads.insert(task, Thread::new(id, task, slot, process, space, descriptors, group));
        self.with_thread(task, |recorder, thread| {
            recorder.enter_program(thread)?;
            recorder.with_baton(thread, Next::Proceed)?;
            Ok(Fate::Lives)
        })
    }

    pub fn new_space(&self, task: Task) -> Result<Rc<Space>> {
        let space = Space::new(self.slots.spaces.take()?, task, self.options.dirty_pages)?;
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        ensure!(
            space.memory.as_fd().as_raw_fd() as u64 + SPARE_DESCRIPTORS.min(limit / 4) < limit,
            "the program has too many processes at once for a limit of {limit} open files; \
             raise it with `ulimit -Hn`"
        );
        Ok(Rc::new(space))
    }

    /// A thread that calls `exec` outlives the rest of its process, and takes its leader's id.
    pub fn take_over_leader(&mut self, leader: Task, stop: Stop) -> Result<()> {
        let former = match stop {
            Stop::Exec => leader.event_message().ok().map(|tid| Task(tid as i32)),
            Stop::Exiting => None,
            _ => return Ok(()),
        };
        let Some(former) = former.or_else(|| self.vanished_in_exec(leader)) else { return Ok(()) };
        let others = self
            .threads
            .values()
            .filter(|other| other.process.pid == leader.0 && other.task != former);
        for other in others.map(|other| other.task).collect::<Vec<_>>() {
            self.with_thread(other, |_, _| Ok(Fate::Gone { status: 0 }))?;
        }
        if let Some(mut thread) = self.threads.remove(&former) {
            thread.task = leader;
            self.threads.insert(leader, thread);
        }
        if self.untracked.remove(&former) {
            self.untracked.insert(leader);
        }
        Ok(())
    }

    /// The thread that has taken this leader's id, and was killed before it could say so.
    fn vanished_in_exec(&self, leader: Task) -> Option<Task> {
        let in_exec = |thread: &Thread| matches!(&thread.state, State::InCall(call) if call.row.handler() == Handler::Exec);
        let siblings = self.threads.values().filter(|it| it.process.pid == leader.0 && in_exec(it));
        siblings.map(|it| it.task).find(|task| *task != leader && task.is_zombie())
    }

    pub fn on_exec(&mut self, thread: &mut Thread) -> Result<Fate> {
        self.stats.count_stop("execve");
        thread.take_state();
        if let Err(error) = self.leave_old_program(thread).and_then(|()| self.enter_program(thread))
        {
            if self.is_being_killed(thread.task) {
                return Err(error);
            }
            let program = fs::read_link(thread.task.proc_path("exe"))
                .or_else(|_| {
                    fs::read_to_string(thread.task.proc_path("comm"))
                        .map(|name| name.trim_end().into())
                })
                .unwrap_or_default();
            self.stop_recording(format_args!("cannot record {program:?}: {error:#}"));
            self.stop_tracking(thread.task);
            thread.task.resume(Resume::Continue)?;
            return Ok(Fate::Gone { status: 0 });
        }
        self.with_baton(thread, Next::Proceed)?;
        Ok(Fate::Lives)
    }

    fn leave_old_program(&mut self, thread: &mut Thread) -> Result<()> {
        self.journal.drain(&thread.group);
        if thread.task.is_32_bit()? {
            bail!("it is a 32-bit program");
        }
        thread.space = self.new_space(thread.task)?;
        self.follow_descriptors_across_exec(thread)?;
        thread.publish_links();
        thread.process.trap_actions.set(thread.process.trap_actions.get().without_handlers());
        thread.process.dumpable.set(true);
        thread.clear_child_tid = Addr::NULL;
        thread.cpuid_faults = false;
        thread.former_groups.clear();
        self.leave_baton(thread, &thread.group);
        if let Some(group) = self.new_group() {
            let old = thread.move_to(&group);
            self.retire_if_empty(&old);
            thread.follow_group_affinity();
        }
        Ok(())
    }

    /// Logs the new address space, and leaves the thread at rest at its first instruction.
    fn enter_program(&mut self, thread: &mut Thread) -> Result<()> {
        let task = thread.task;
        // The kernel has yet to store `exec`'s result.
        let registers = Registers { rax: 0, ..task.registers()? };
        let mappings = maps::read(task)?;
        thread.rest_with(&registers)?;
        attach(task, &thread.space, self.slots.file.as_fd())?;
        thread.space.slot.program_break.store(task.stat_field(START_BRK_FIELD)?, Relaxed);
        thread.note_signal_mask()?;
        if self.options.cpu.is_some() {
            hide_kernel_features(task, Addr(registers.rsp))?;
        }

        let (mut arguments, auxv) =
            (fs::read(task.proc_path("cmdline"))?, fs::read(task.proc_path("auxv"))?);
        arguments.truncate(MAX_PAYLOAD);
        let exec = Exec {
            process: thread.process.id,
            pid: task.0,
            executable: self.executable(thread)?,
            arguments: Bytes(&arguments),
            auxv: Bytes(&auxv),
        };
        self.journal.log(thread, &Event::Exec(exec));
        self.log_address_space(thread, &mappings, Addr(registers.rsp))?;
        if mappings.iter().any(|it| !it.protection & (PROT_WRITE | PROT_EXEC) == 0) {
            self.expect_generated_code(thread);
        }
        self.journal.log_all_registers(thread, &registers)?;
        self.catch_refused_calls(thread)
    }
}
