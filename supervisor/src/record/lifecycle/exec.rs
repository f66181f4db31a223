//! A process's new life after `exec`.

use std::cell::Cell;
use std::fs;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, bail};
use linux_raw_sys::general::{PROT_EXEC, PROT_WRITE};
use trace_format::{Addr, Bytes, Event, Exec, MAX_PAYLOAD, Registers};

use super::attach::attach;
use crate::record::instruction::hide_kernel_features;
use crate::record::model::{Next, Process, Space, Thread};
use crate::record::recorder::{Fate, Recorder};
use crate::tracee::{Resume, Task, maps};

/// The field of `/proc/PID/stat` that says where the heap starts.
const START_BRK_FIELD: usize = 47;

impl Recorder {
    /// Makes the first thread, which is at the end of its `exec`.
    pub fn adopt_root(&mut self) -> Result<()> {
        let task = self.root;
        let process = Rc::new(Process {
            id: self.new_process_id(),
            pid: task.0,
            trap_actions: Cell::default(),
            dumpable: Cell::new(true),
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
        Ok(Rc::new(Space::new(self.slots.spaces.take()?, task, self.options.dirty_pages)?))
    }

    /// A thread that calls `exec` outlives the rest of its process, and takes its leader's id.
    pub fn take_over_leader(&mut self, leader: Task) -> Result<()> {
        let Ok(former) = leader.event_message().map(|tid| Task(tid as i32)) else { return Ok(()) };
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
        Ok(())
    }

    pub fn on_exec(&mut self, thread: &mut Thread) -> Result<Fate> {
        self.stats.count_stop("execve");
        thread.take_state();
        if let Err(error) = self.leave_old_program(thread).and_then(|()| self.enter_program(thread))
        {
            let program = fs::read_link(thread.task.proc_path("exe"))?;
            if self.is_being_killed(thread.task) {
                return Err(error);
            }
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
