//! Stops the threads of a running process, and lets them go again if nothing comes of it.
//!
//! An interrupt ends whatever call a thread is in. Each thread's registers are kept as the kernel has left
//! them, except that an `EINTR` becomes the request for a restart. Until the threads are
//! [taken](Seizure::take), the death of the tracer does no more than that to them.

use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use linux_raw_sys::general::{__NR_poll, __NR_restart_syscall};
use rustix::io::Errno;
use trace_format::{Addr, Registers};
use zerocopy::IntoBytes;

use super::examination;
use super::filters::{self, Filters};
use super::target::Refusal;
use crate::procfs::{ProcDir, maps};
use crate::record::call::{
    Asleep, Call, annex, finisher, interrupted, may_be_cut_short, restart, sockets,
};
use crate::record::undo::Rseq;
use crate::sys::process;
use crate::sys::ptrace::{self, Item};
use crate::tracee::{Memory, Resume, Signal, Stop, Stopped, Task, Waited};

/// How long the threads that have stopped wait for one that the kernel holds, or that gets no core.
const PATIENCE: Duration = Duration::from_secs(5);
/// A wait that has lasted no more nanoseconds than this may as well start again.
const NEGLIGIBLE: u64 = 3_000_000;
/// How often a thread is let run for a moment, to get out of the vDSO.
const MOST_NUDGES: u32 = 2000;
/// How much of a stack is searched for the frames of signals.
const SEARCHED_STACK: usize = 16 << 10;

pub struct Seized {
    pub stopped: Stopped,
    pub registers: Registers,
    pub is_job_stopped: bool,
    /// When it stopped, and when any call that it was in began, at the latest.
    pub stopped_at: u64,
    pub began: u64,
    /// Where it will resume on returning from the signal handlers that it may be in.
    pub returns: Vec<Addr>,
}

pub struct Seizure {
    pid: i32,
    threads: BTreeMap<Task, Seized>,
    /// The threads that have been asked to stop, and have not yet.
    asked: BTreeMap<Task, Option<Asleep>>,
}

impl Seizure {
    /// Stops the threads that can be let go again with nothing changed. Where a process has filters and no
    /// such thread, this waits a while for one.
    pub fn of_calm_threads(pid: i32) -> Result<Self, Refusal> {
        let mut seizure = Self::new(pid);
        let tries = if filters::has_any(ProcDir(pid)) { 1000 } else { 1 };
        for _ in 0..tries {
            for thread in ProcDir(pid).living_threads() {
                seizure.ask(Task(thread.0), true)?;
            }
            if !seizure.asked.is_empty() {
                break;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        seizure.await_stops(Instant::now() + PATIENCE).map(|()| seizure)
    }

    /// Stops every thread, outside the vDSO. The process has none if it has ended.
    pub fn of_all_threads(pid: i32) -> Result<Self, Refusal> {
        let (mut seizure, deadline) = (Self::new(pid), Instant::now() + PATIENCE);
        for nudges in 0.. {
            seizure.stop_all(deadline)?;
            let Some(first) = seizure.threads.keys().next() else { break };
            let Ok(vdso) = maps::read(*first).and_then(|it| annex::vdso_in(&it)) else { break };
            // What looks like a frame may be a dead one, which would stay there for ever.
            let is_inside = |it: &Seized| {
                vdso.contains(it.registers.ip())
                    || nudges < 8 && it.returns.iter().any(|it| vdso.contains(*it))
            };
            let inside: Vec<_> = seizure
                .threads
                .extract_if(.., |_, it| is_inside(it) && !it.is_job_stopped)
                .collect();
            let is_stuck = seizure.threads.values().any(|it| vdso.contains(it.registers.ip()));
            if inside.is_empty() && !is_stuck {
                break;
            }
            if is_stuck || nudges == MOST_NUDGES || Instant::now() >= deadline {
                seizure.threads.extend(inside);
                let remedy = if is_stuck { "continue it with SIGCONT first" } else { "try again" };
                return Err(Refusal::new(pid, "one of its threads stays inside the vDSO", remedy));
            }
            seizure.nudge(inside, Duration::from_micros(20 + u64::from(nudges)));
        }
        Ok(seizure)
    }

    fn new(pid: i32) -> Self {
        // They are waited for with a time limit.
        let _ = process::block_signals(Signal::SIGCHLD.bit());
        Self { pid, threads: BTreeMap::new(), asked: BTreeMap::new() }
    }

    pub fn first(&self) -> Option<Task> {
        Some(Task(self.pid)).filter(|it| self.threads.contains_key(it)).or(self
            .threads
            .keys()
            .next()
            .copied())
    }

    /// Refuses what only a stopped thread shows. Gives each thread's filters.
    pub fn examine(&self, trusts_filters: bool) -> Result<BTreeMap<Task, Rc<Filters>>, Refusal> {
        let mut all = BTreeMap::new();
        for (task, Seized { stopped, .. }) in &self.threads {
            let mut dispatch = [0u64; 4];
            if ptrace::get(Item::SyscallUserDispatch, task.0, dispatch.as_mut_bytes()).is_ok()
                && dispatch[0] != 0
            {
                let remedy = "Backspin needs that for itself, so run the program without it";
                return Err(Refusal::new(self.pid, "it uses Syscall User Dispatch", remedy));
            }
            let filters =
                Filters::examine(self.pid, stopped, all.values().next_back(), trusts_filters)?;
            all.insert(*task, filters);
        }
        Ok(all)
    }

    /// Gives up the threads, the leader first. Whoever takes them has to let them go.
    pub fn take(mut self) -> Vec<Seized> {
        let mut threads: Vec<_> = std::mem::take(&mut self.threads).into_values().collect();
        threads.sort_unstable_by_key(|it| it.stopped.task() != Task(self.pid));
        threads
    }

    /// A thread that runs may make another, so this goes on until a look finds no new one.
    fn stop_all(&mut self, deadline: Instant) -> Result<(), Refusal> {
        loop {
            let living: Vec<_> =
                ProcDir(self.pid).living_threads().into_iter().map(|it| Task(it.0)).collect();
            // An `exec` kills the others, and may take the id of one.
            self.threads.retain(|task, it| living.contains(task) && it.stopped.registers().is_ok());
            for task in living {
                if !self.threads.contains_key(&task) && !self.asked.contains_key(&task) {
                    self.ask(task, false)?;
                }
            }
            if self.asked.is_empty() {
                return Ok(());
            }
            self.await_stops(deadline)?;
        }
    }

    fn ask(&mut self, task: Task, only_if_calm: bool) -> Result<(), Refusal> {
        let call = task.proc().blocking_call().map(|(number, args)| {
            let mut registers = Registers::default();
            registers.set_syscall_args(args);
            (Call::new(interrupted::original_number(task, number, args), &registers), number)
        });
        let is_timed = |call: &Call| {
            restart::timeout_of(call).is_some() || sockets::timeout_of(task, call).is_some()
        };
        let asleep =
            call.as_ref().filter(|(call, _)| is_timed(call)).and_then(|_| Asleep::find(task));
        if only_if_calm && let Some((call, number)) = &call {
            let has_waited = asleep.is_none_or(|it| restart::now() - it.since > NEGLIGIBLE / 2);
            let has_socket_timeout = || {
                sockets::timeout_of(task, call).is_some() && !sockets::has_no_timeout(task, call)
            };
            let starts_again = *number != __NR_restart_syscall
                && call.row.timeout(&call.args).is_some()
                || has_socket_timeout();
            if may_be_cut_short(call)
                || starts_again && has_waited
                || call.number == __NR_poll && *number != call.number
            {
                return Ok(());
            }
        }
        let is_ours = || task.proc().tracer().ok() == Some(std::process::id() as i32);
        match task.seize_lightly() {
            Err(error)
                if Errno::from_io_error(&error) == Some(Errno::PERM)
                    && !is_ours()
                    && !task.is_zombie() =>
            {
                return Err(examination::from_outside(self.pid, true)
                    .err()
                    .unwrap_or_else(|| examination::missing_right(self.pid)));
            }
            _ => {}
        }
        if task.interrupt().is_ok() {
            self.asked.insert(task, asleep);
        }
        Ok(())
    }

    fn await_stops(&mut self, deadline: Instant) -> Result<(), Refusal> {
        while !self.asked.is_empty() {
            // Only a look that begins after the deadline counts, as the tracer itself may have had no core.
            let is_last_look = Instant::now() >= deadline;
            let count = self.asked.len();
            let is_quiet =
                process::take_signal(Signal::SIGCHLD.bit(), Duration::from_millis(5)).is_none();
            for (task, asleep) in std::mem::take(&mut self.asked) {
                let is_awaited = match task.poll() {
                    Ok(Some(Waited::Stopped(stopped, stop))) => {
                        self.on_stop(stopped, stop, asleep).unwrap_or(false)
                    }
                    Ok(None) => !(is_quiet && task.is_zombie()),
                    Ok(Some(Waited::Dead(_))) | Err(_) => false,
                };
                self.asked.extend(is_awaited.then_some((task, asleep)));
            }
            // An `exec` or an exit waits for the deaths of the others to be seen.
            if is_quiet && count == self.asked.len() {
                self.threads.retain(|task, _| matches!(task.poll(), Ok(None)));
            }
            if is_last_look
                && is_quiet
                && let Some(task) = self.asked.keys().next()
            {
                let cause = format!(
                    "its thread {} does not stop, as it waits for a device or gets no core",
                    task.0
                );
                return Err(Refusal::new(self.pid, cause, "try again"));
            }
        }
        Ok(())
    }

    /// Says whether the thread has yet to stop.
    fn on_stop(
        &mut self,
        stopped: Stopped,
        stop: Stop,
        asleep: Option<Asleep>,
    ) -> io::Result<bool> {
        let (task, mut registers, stopped_at) =
            (stopped.task(), stopped.registers()?, restart::now());
        if restart::undo_eintr(task, stop, &mut registers)? {
            stopped.set_registers(&registers)?;
        }
        if let Stop::Signal(signal) = stop {
            stopped.interrupt()?;
            return stopped.resume_with(Resume::Continue, signal).map(|()| true);
        }
        // The kernel would do this as the thread goes on, but not once a call has been injected.
        if let Ok(Some(rseq)) = Rseq::of(&stopped)?
            && let Some(abort) = rseq.abort_address(task, &registers)
        {
            registers.rip = abort;
            stopped.set_registers(&registers)?;
        }
        let began = asleep.and_then(|it| it.confirmed(task)).unwrap_or(stopped_at);
        let (is_job_stopped, returns) =
            (matches!(stop, Stop::GroupStop(_)), frames_above(task, Addr(registers.rsp)));
        self.threads.insert(
            task,
            Seized { stopped, registers, is_job_stopped, stopped_at, began, returns },
        );
        Ok(false)
    }

    fn nudge(&mut self, threads: Vec<(Task, Seized)>, time: Duration) {
        let tasks: Vec<_> = threads
            .into_iter()
            .filter_map(|(task, it)| it.release_in_place().ok().map(|()| task))
            .collect();
        std::thread::sleep(time);
        self.asked.extend(
            tasks.into_iter().filter(|task| task.interrupt().is_ok()).map(|task| (task, None)),
        );
    }
}

impl Drop for Seizure {
    fn drop(&mut self) {
        for mut seized in std::mem::take(&mut self.threads).into_values() {
            // These fail only for a thread that has been killed.
            let _ = seized.hand_over();
            let _ = seized.stopped.detach();
        }
    }
}

impl Seized {
    fn release_in_place(mut self) -> io::Result<()> {
        self.hand_over()?;
        self.stopped.resume(Resume::Continue)
    }

    /// Readies it to go on with its call. That takes the annex only if the call was cut short or has used
    /// up some of its time, and never under a filter, which may not have passed.
    fn hand_over(&mut self) -> io::Result<()> {
        let (task, mut registers) = (self.stopped.task(), self.registers);
        let Some(call) = interrupted::call_of(task, &registers) else { return Ok(()) };
        let has_waited = restart::now().saturating_sub(self.began) > NEGLIGIBLE;
        let may_inject = !filters::has_any(task.proc());
        // Nobody could tell later when a `poll` began that goes on as `restart_syscall`.
        if call.number == __NR_poll
            && (!has_waited || call.row.timeout(&call.args).is_none())
            && registers.orig_rax == u64::from(__NR_poll)
        {
            interrupted::start_afresh(task, &call, &mut registers, [self.began; 2]);
        }
        if may_inject {
            let memory = Memory::open(task)?;
            registers = finisher::finish_transfer(&mut self.stopped, &memory, &call, registers)?;
            if self.stopped_at - self.began > NEGLIGIBLE && registers.rip == self.registers.rip {
                registers = finisher::finish_wait(
                    &mut self.stopped,
                    &memory,
                    &call,
                    registers,
                    self.began,
                )?;
            }
        }
        if self.stopped.stop_standing_in() {
            self.stopped.return_to_pause(&registers)
        } else {
            self.stopped.set_registers(&registers)
        }
    }
}

/// The addresses to which the signal frames near the top of a stack return. The kernel stores `rip`, the
/// flags, and a word with the code and the stack selector.
fn frames_above(task: Task, rsp: Addr) -> Vec<Addr> {
    const SELECTORS: u64 = 0x002b_0000_0000_0033;
    let mut words = vec![0u64; SEARCHED_STACK / 8];
    let length = ptrace::read_memory(task.0, rsp.0 & !7, words.as_mut_bytes()).unwrap_or(0);
    let found = memchr::memmem::find_iter(&words.as_bytes()[..length], SELECTORS.as_bytes());
    found.filter(|at| at % 8 == 0 && *at >= 16).map(|at| Addr(words[at / 8 - 2])).collect()
}
