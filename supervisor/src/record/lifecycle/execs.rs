//! A process's new life after `exec`.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::{fs, io};

use trace_format::{Addr, Bytes, Event, Exec, MAX_PAYLOAD, Registers};

use super::exits::Exits;
use crate::faults;
use crate::procfs::{ProcDir, maps};
use crate::record::failure::{Failure, Result};
use crate::record::install::install;
use crate::record::instructions::Instructions;
use crate::record::journal::Journal;
use crate::record::memory::NewPrograms;
use crate::record::model::{AtRest, Continuation, Halted, Next, Threads};
use crate::record::schedule::Groups;
use crate::record::trapping::{Trapping, forced};
use crate::tracee::{Stop, Stopped, Task, is_gone, unfiltered};

/// The field of `/proc/PID/stat` that says where the heap starts.
const START_BRK_FIELD: usize = 47;

pub struct Execs {
    threads: Rc<Threads>,
    journal: Rc<Journal>,
    trapping: Rc<Trapping>,
    groups: Rc<Groups>,
    instructions: Rc<Instructions>,
    programs: Rc<NewPrograms>,
    exits: Rc<Exits>,
}

impl Execs {
    pub fn new(
        threads: Rc<Threads>,
        journal: Rc<Journal>,
        trapping: Rc<Trapping>,
        groups: Rc<Groups>,
        instructions: Rc<Instructions>,
        programs: Rc<NewPrograms>,
        exits: Rc<Exits>,
    ) -> Self {
        Self { threads, journal, trapping, groups, instructions, programs, exits }
    }

    /// A thread that calls `exec` outlives the rest of its process, and takes its leader's id. If this
    /// stop shows that one has, gives the id that it had before.
    pub fn former_id(&self, leader: &Stopped, stop: Stop) -> io::Result<Option<Task>> {
        match (stop == Stop::Exec).then(|| leader.event_message()) {
            Some(Ok(tid)) => return Ok(Some(Task(tid as i32))),
            Some(Err(error)) if !is_gone(&error) => return Err(error),
            None if stop != Stop::Exiting => return Ok(None),
            _ => {}
        }
        // It may have been killed before it could say so.
        let leader = leader.task();
        let vanished =
            self.threads.of_pid(leader.0).into_iter().find(|it| {
                it.task() != leader && self.exits.is_in_exec(it) && it.task().is_zombie()
            });
        Ok(vanished.map(|thread| thread.task()))
    }

    /// For the first thread, which is at the end of its `exec`.
    pub fn start_first(&self, halted: Halted) -> Result<Next> {
        Ok(Next::WithBaton(Continuation::AtRest(self.enter_program(halted)?)))
    }

    pub fn on_exec(&self, halted: Halted) -> Result<Next> {
        let task = halted.task();
        let entered = self.leave_old_program(&halted).and_then(|()| self.enter_program(halted));
        let at_rest = entered.map_err(|failure| {
            let name = || {
                faults::uncounted(|| ProcDir::from(task).comm())
                    .map(|it| String::from_utf8_lossy(&it).as_ref().into())
            };
            let program = fs::read_link(task.proc_path("exe")).or_else(|_| name());
            failure.context(format_args!("it runs {:?}", program.unwrap_or_default()))
        })?;
        Ok(Next::WithBaton(Continuation::AtRest(at_rest)))
    }

    fn leave_old_program(&self, halted: &Halted) -> Result<()> {
        let thread = &halted.thread();
        self.journal.drain(&thread.group());
        if halted.is_32_bit()? {
            return Err(Failure::must_end("it is a 32-bit program"));
        }
        let space = self.threads.new_space(thread.task(), None)?;
        let descriptors = self.threads.descriptors_after_exec(thread, &space)?;
        self.exits.note_exec(thread, &*thread.enter_space(space, descriptors)?);
        self.groups.split_off(thread);
        Ok(())
    }

    /// Logs the new address space, and leaves the thread at its first instruction.
    fn enter_program(&self, halted: Halted) -> Result<AtRest> {
        let (thread, task) = (&halted.thread(), halted.task());
        // The kernel has yet to store `exec`'s result.
        let registers = Registers { rax: 0, ..halted.registers()? };
        let mappings = maps::read(task)?;
        let mut at_rest = halted.rest_with(&registers)?;
        install(&mut at_rest, &thread.space(), self.threads.slots())?;
        thread.space().slot.program_break.store(task.stat_field(START_BRK_FIELD)?, Relaxed);
        forced::note_signal_mask(&at_rest)?;
        self.instructions.hide_kernel_features(task, Addr(registers.rsp))?;

        let (mut arguments, auxv) =
            (fs::read(task.proc_path("cmdline"))?, fs::read(task.proc_path("auxv"))?);
        arguments.truncate(MAX_PAYLOAD);
        let exec = Exec {
            process: thread.process.id,
            pid: task.0,
            executable: self.programs.executable(thread)?,
            arguments: Bytes(&arguments),
            auxv: Bytes(&auxv),
        };
        self.journal.log(thread, &Event::Exec(exec));
        self.programs.log_mappings(thread, &mappings, Addr(registers.rsp))?;
        if unfiltered::is_chosen() {
            self.programs.log_vdso_with_annex(&mut at_rest, &mappings)?;
        }
        self.journal.log_all_registers(&at_rest, &registers)?;
        self.trapping.arm(&mut at_rest)?;
        Ok(at_rest)
    }
}
