//! Makes recorded threads of the ones that were found running.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{fs, io};

use linux_raw_sys::prctl::{PR_GET_CHILD_SUBREAPER, PR_GET_TID_ADDRESS};
use rrpage::record::TRAP_SIGNALS;
use syscalls::Sysno;
use trace_format::{Addr, Bytes, Event, Exec, MAX_PAYLOAD, Registers, Span, Spawn};

use super::examination;
use super::filters::Filters as FoundFilters;
use super::seizure::{Seized, Seizure};
use super::target::{Refusal, Target};
use crate::faults;
use crate::procfs::ProcDir;
use crate::record::call::{finisher, interrupted, restart};
use crate::record::failure::{Failure, Result};
use crate::record::install::install;
use crate::record::journal::Journal;
use crate::record::kill_switch::KillSwitch;
use crate::record::lifecycle::Exits;
use crate::record::memory::{AddressSpaces, Found, Key, NewPrograms, RunningPrograms};
use crate::record::model::{AtRest, Group, Halted, Links, Owner, Thread, Threads};
use crate::record::outputs::Outputs;
use crate::record::schedule::Scheduler;
use crate::record::seccomp::Filters;
use crate::record::stops::Stops;
use crate::record::trapping::{Trapping, forced};
use crate::record::twins::Twins;
use crate::record::undo::{Faulting, Rseq, UndoLog};
use crate::tracee::{Memory, Signal, Stopped, Task};

pub struct Adoption {
    threads: Rc<Threads>,
    stops: Rc<Stops>,
    journal: Rc<Journal>,
    trapping: Rc<Trapping>,
    scheduler: Rc<Scheduler>,
    outputs: Rc<Outputs>,
    spaces: Rc<AddressSpaces>,
    programs: Rc<NewPrograms>,
    filters: Rc<Filters>,
    exits: Rc<Exits>,
    twins: Rc<Twins>,
    kill_switch: Rc<KillSwitch>,
}

/// A process whose threads all stand still.
struct Process {
    pid: i32,
    mappings: Vec<Found>,
    filters: BTreeMap<Task, Rc<FoundFilters>>,
    threads: Vec<Waiting>,
}

/// A thread whose stop is in the undo log.
struct Waiting {
    task: Task,
    registers: Registers,
    is_job_stopped: bool,
    times: [u64; 2],
    returns: Vec<Addr>,
}

/// A thread that is ready to be recorded, and when any call that it is in began.
pub struct Adopted(pub AtRest, pub u64);

impl Adoption {
    #[allow(
        clippy::too_many_arguments,
        reason = "it names each owner that has to hear of a thread"
    )]
    pub fn new(
        threads: Rc<Threads>,
        stops: Rc<Stops>,
        journal: Rc<Journal>,
        trapping: Rc<Trapping>,
        scheduler: Rc<Scheduler>,
        outputs: Rc<Outputs>,
        spaces: Rc<AddressSpaces>,
        programs: Rc<NewPrograms>,
        filters: Rc<Filters>,
        exits: Rc<Exits>,
        twins: Rc<Twins>,
        kill_switch: Rc<KillSwitch>,
    ) -> Self {
        Self {
            threads,
            stops,
            journal,
            trapping,
            scheduler,
            outputs,
            spaces,
            programs,
            filters,
            exits,
            twins,
            kill_switch,
        }
    }

    /// Stops the target, and brings all its threads to rest. After a failure, they are all in `undo`, or
    /// have been let go unchanged. `family` has the processes that the target's examination found. With the
    /// threads comes the moment at which they were stopped.
    pub fn run(
        &self,
        target: &Target,
        family: &[i32],
        undo: &UndoLog,
    ) -> Result<(Vec<Adopted>, Instant)> {
        let running = RunningPrograms::new(self.spaces.clone());
        let tasks =
            family.iter().filter_map(|pid| Some(Task(ProcDir(*pid).living_threads().first()?.0)));
        for mut copy in
            faults::uncounted(|| tasks.flat_map(|task| running.prepare(task)).collect::<Vec<_>>())
        {
            while !copy.is_done() {
                self.journal.check()?;
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        self.journal.check()?;
        let stopped_at = Instant::now();
        let seized = faults::uncounted(|| seize(target))
            .map_err(|refusal| Failure::Refused(refusal.into()))?;
        let processes: Vec<_> =
            seized.into_iter().map(|it| self.enter_in_undo_log(it, undo)).collect();

        let (groups, mut ends) = (self.groups_for(&processes)?, HashMap::<Key, u64>::new());
        for Found(mapping, _) in processes.iter().flat_map(|it| &it.mappings) {
            if let Some(end) = Found::key_of(mapping).map(|key| ends.entry(key).or_default()) {
                *end = (mapping.offset + mapping.range.length).max(*end);
            }
        }
        let mut adopted = Vec::new();
        for (process, group) in processes.iter().zip(groups) {
            let context = |failure: Failure| {
                failure
                    .context(format_args!("cannot prepare process {} for recording", process.pid))
            };
            let mut threads =
                self.add_threads(process, group, undo, adopted.is_empty()).map_err(context)?;
            self.log_process(process, &mut threads, &running, &ends).map_err(context)?;
            adopted.extend(self.ready_threads(process, threads).map_err(context)?);
        }
        Ok((adopted, stopped_at))
    }

    /// Nothing here can fail, so each stop is either in the undo log or let go by its seizure.
    fn enter_in_undo_log(
        &self,
        (seizure, mut process): (Seizure, Process),
        undo: &UndoLog,
    ) -> Process {
        let mut first = None;
        for Seized { stopped, registers, is_job_stopped, stopped_at, began, returns } in
            seizure.take()
        {
            let task = stopped.task();
            let entry = undo.open_beside(task, first.get_or_insert_with(|| undo.open(task)));
            entry.process().set_predates_trace(true);
            // If this fails it has been killed, which the next request shows too.
            let _ = faults::uncounted(|| stopped.tighten_hold(!self.kill_switch.is_used()));
            entry.strand(stopped);
            self.stops.note_seized(task);
            process.threads.push(Waiting {
                task,
                registers,
                is_job_stopped,
                times: [began, stopped_at],
                returns,
            });
        }
        process
    }

    /// A group for each process. Those that map anything which one of them can store to have the same.
    fn groups_for(&self, processes: &[Process]) -> Result<Vec<Rc<Group>>> {
        let mutable = processes.iter().flat_map(|it| &it.mappings).filter(|it| it.writes_through());
        let mut first_users: HashMap<_, _> =
            mutable.filter_map(|it| Some((Found::key_of(&it.0)?, None))).collect();
        let mut leaders: Vec<_> = (0..processes.len()).collect();
        for (index, process) in processes.iter().enumerate() {
            for key in process.mappings.iter().filter_map(|it| Found::key_of(&it.0)) {
                if let Some(first) =
                    first_users.get_mut(&key).map(|first| *first.get_or_insert(index))
                {
                    let (old, new) =
                        (leaders[index].max(leaders[first]), leaders[index].min(leaders[first]));
                    leaders.iter_mut().filter(|it| **it == old).for_each(|it| *it = new);
                }
            }
        }
        let mut groups: Vec<Rc<Group>> = Vec::new();
        for leader in leaders {
            let group = groups
                .get(leader)
                .cloned()
                .or_else(|| self.threads.add_group())
                .or_else(|| groups.first().cloned());
            groups.push(group.ok_or_else(|| Failure::must_end("there is no room for a group"))?);
        }
        Ok(groups)
    }

    fn add_threads(
        &self,
        found: &Process,
        group: Rc<Group>,
        undo: &UndoLog,
        is_root: bool,
    ) -> Result<Vec<Halted>> {
        let space = self.threads.new_space(found.threads[0].task, None)?;
        if found.threads.len() > 1 {
            space.slot.reserve(found.threads.len() - 1)?;
        }
        let descriptors = if is_root {
            self.outputs.first_descriptors(&space)
        } else {
            self.outputs.found_descriptors(&space)
        }?;
        let (links, process) =
            (Links { space, descriptors, group }, self.threads.new_process(found.pid));
        self.kill_switch.arm(process)?;
        let add = |Waiting { task, times: [began, _], is_job_stopped, .. }: &Waiting| {
            let thread = self.threads.add(*task, Some(process), links.clone())?;
            thread.slot.wait_began.store(*began, Relaxed);
            self.scheduler.note_job_control(&thread, *is_job_stopped);
            let stopped = undo.open(*task).take_stranded().ok_or(Failure::Died)?;
            Ok(Halted::new(thread, stopped))
        };
        found.threads.iter().map(add).collect()
    }

    /// Puts `rrpage` into a process, logs its layout and its threads, and patches its code.
    fn log_process(
        &self,
        found: &Process,
        threads: &mut [Halted],
        running: &RunningPrograms,
        ends: &HashMap<Key, u64>,
    ) -> Result<()> {
        // Injected calls leave a thread in a stop that says nothing of where it is.
        for (halted, waiting) in threads.iter().zip(&found.threads) {
            halted.thread().undo.note_found(
                interrupted::call_of(waiting.task, &waiting.registers),
                &waiting.registers,
            );
        }
        let first = &mut threads[0];
        let (thread, task, space) = (&first.thread(), first.task(), first.thread().space());
        let mappings: Vec<_> = found.mappings.iter().map(|it| it.0.clone()).collect();
        install(first, &space, self.threads.slots())?;
        space.slot.program_break.store(first.inject(Sysno::brk, &[0])?, Relaxed);
        for signal in TRAP_SIGNALS {
            first.inject(Sysno::rt_sigaction, &[signal.into(), 0, thread.slot.spare().0, 8])?;
            thread
                .undo
                .process()
                .note_action(Signal(signal as u8), task.read_value(thread.slot.spare())?);
        }
        if ask::<u32>(first, thread, PR_GET_CHILD_SUBREAPER)? != 0 {
            self.twins.note_subreaper();
        }

        let (mut arguments, auxv) =
            (fs::read(task.proc_path("cmdline"))?, fs::read(task.proc_path("auxv"))?);
        arguments.truncate(MAX_PAYLOAD);
        let (process, pid, executable) =
            (thread.process.id, found.pid, running.executable(thread, &found.mappings)?);
        let exec =
            Exec { process, pid, executable, arguments: Bytes(&arguments), auxv: Bytes(&auxv) };
        self.journal.log(thread, &Event::Exec(exec));
        running.log_mappings(thread, &found.mappings, ends)?;
        self.programs.log_vdso_with_annex(first, &mappings)?;
        for (halted, Waiting { task, registers, returns, .. }) in threads.iter().zip(&found.threads)
        {
            returns
                .iter()
                .chain([&registers.ip()])
                .for_each(|place| space.note_resting_place(*place));
            let (other, Registers { rsp, fs_base, .. }) = (halted.thread(), *registers);
            if other.id != thread.id {
                let spawn = Spawn {
                    thread: other.id,
                    tid: task.0,
                    process,
                    pid,
                    shares_memory: true,
                    rsp,
                    fs_base,
                };
                self.journal.log(thread, &Event::Spawn(spawn));
            }
            self.scheduler.groups().place_found(&other);
        }
        Ok(self.spaces.patch_again(thread, Span { start: Addr::NULL, length: u64::MAX })?)
    }

    fn ready_threads(&self, found: &Process, threads: Vec<Halted>) -> Result<Vec<Adopted>> {
        let mut adopted: Vec<Adopted> = Vec::new();
        for (index, (halted, waiting)) in threads.into_iter().zip(&found.threads).enumerate() {
            let (thread, filters) = (&halted.thread(), &found.filters[&waiting.task]);
            // Working out what filters allow takes long, and threads nearly always have the same.
            match adopted.last().filter(|_| {
                !filters.is_empty()
                    && Rc::ptr_eq(filters, &found.filters[&found.threads[index - 1].task])
            }) {
                Some(Adopted(sibling, _)) => self.filters.inherit(&sibling.thread(), thread)?,
                None => {
                    let no_new_privs = waiting.task.status_masks(["NoNewPrivs"])? != [0];
                    self.filters.note_found(thread, filters.programs.as_deref(), no_new_privs);
                }
            }
            adopted.push(self.ready_thread(halted, waiting)?);
        }
        Ok(adopted)
    }

    /// Makes a thread's calls and instructions trap, and brings it to rest.
    fn ready_thread(&self, mut halted: Halted, waiting: &Waiting) -> Result<Adopted> {
        let (thread, task, space) = (&halted.thread(), waiting.task, halted.thread().space());
        let (mut registers, [mut began, _]) = (waiting.registers, waiting.times);
        forced::note_signal_mask(&halted)?;
        if task.proc().has_read_implies_exec() {
            self.spaces.note_read_implies_exec(thread);
        }
        self.exits.set_clear_child_tid(thread, Addr(ask(&mut halted, thread, PR_GET_TID_ADDRESS)?));
        if let Some(call) = interrupted::call_of(task, &registers) {
            registers = finisher::finish_transfer(&mut halted, &space.memory, &call, registers)?;
            began = interrupted::start_afresh(task, &call, &mut registers, waiting.times);
            thread.slot.wait_began.store(began, Relaxed);
        }
        thread.undo.note_found(interrupted::call_of(task, &registers), &registers);
        match Rseq::of(&halted)? {
            Ok(Some(rseq)) => thread.undo.suspend_rseq(&mut halted, &space.memory, rseq)?,
            Ok(None) => {}
            Err(_) => self.journal.warn("before Linux 5.13 no rseq area can be found, so replay diverges if the program has one"),
        }
        thread.undo.set_faulting(&mut halted, Faulting { cpuid: false, rdtsc: true })?;
        self.trapping.arm(&mut halted)?;
        if !restart::is_due(&registers) {
            return Ok(Adopted(halted.rest_with(&registers.normalized())?, began));
        }
        halted.return_to_pause(&registers)?;
        Ok(Adopted(halted.rest_after_call(&registers)?, began))
    }
}

/// Stops each process before it looks for its children, so that there can be no more of them.
fn seize(target: &Target) -> Result<Vec<(Seizure, Process)>, Refusal> {
    let (mut all, mut next) = (Vec::new(), vec![target.root()]);
    while let Some(pid) = next.pop() {
        let seizure = Seizure::of_all_threads(pid)?;
        let state = seizure
            .first()
            .and_then(|task| Some((Found::all(task).ok()?, Memory::open(task).ok()?)));
        let Some((mappings, memory)) = state.filter(|(mappings, _)| !mappings.is_empty()) else {
            if all.is_empty() {
                return Err(Refusal::gone(pid));
            }
            continue;
        };
        examination::of_mappings(pid, &mappings, &memory)?;
        target.check_children(pid)?;
        let filters = seizure.examine(target.trusts_filters())?;
        next.extend(target.children_of(pid));
        all.push((seizure, Process { pid, mappings, filters, threads: Vec::new() }));
    }
    Ok(all)
}

/// What a `prctl` stores.
fn ask<T: zerocopy::FromBytes + zerocopy::IntoBytes>(
    stopped: &mut Stopped,
    thread: &Thread,
    option: u32,
) -> io::Result<T> {
    stopped.inject(Sysno::prctl, &[option.into(), thread.slot.spare().0])?;
    stopped.read_value(thread.slot.spare())
}
