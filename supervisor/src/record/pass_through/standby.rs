//! Detaches in the place of a tracer that has been killed.
//!
//! The [`Standby`] holds the dying tracer in its exit stop, where it keeps its tracees, and gives each thread
//! a `SIGSTOP`. So none runs between the tracer's death and the standby's own `PTRACE_SEIZE`. The tracer's
//! memory is the standby's too, so an ordinary [`Detach`] follows.
//!
//! That needs a tracer that was asleep, and no thread that has stopped for a signal since, which the kernel
//! would deliver. Otherwise the program is killed, as its state is unknown.

use std::io;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use linux_raw_sys::ptrace::PTRACE_EVENT_STOP;
use rustix::process::{Pid, test_kill_process};

use super::detach::Detach;
use crate::procfs::{self, ProcDir};
use crate::record::attach::obey_filters_of;
use crate::record::model::State;
use crate::record::recorder::Foundation;
use crate::record::stops::Stops;
use crate::record::undo::{Position, UndoLog};
use crate::sys::process::signal_process;
use crate::sys::standby::{Standby, limit_life};
use crate::tracee::{Signal, Stop, Task, Waited, unfiltered};

/// The standby's exit status if the program runs on.
pub const SAVED: i32 = 0;
const LOST: i32 = 1;
/// A lock that a dead thread has must not leave the program stopped for ever.
const MOST_SECONDS: u32 = 30;
/// How long a thread may take to stop before it is taken to be held by the kernel.
const PATIENCE: Duration = Duration::from_secs(2);
const GLANCE: Duration = Duration::from_micros(200);
/// The field of `/proc/PID/stat` with the code of a stop that no wait has taken.
const EXIT_CODE_FIELD: usize = 52;
const AT_SYSCALL: u64 = 0x80 | Signal::SIGTRAP.0 as u64;

/// There is none for processes that Backspin's signals might not reach.
pub fn start(base: &Foundation, undo: &Rc<UndoLog>, family: &[i32]) -> Option<Standby> {
    let heeds_signals = |pid: &i32| {
        Pid::from_raw(*pid).is_some_and(|pid| test_kill_process(pid).is_ok())
            && ProcDir(*pid).is_init().is_ok_and(|is_init| !is_init)
    };
    family.iter().all(heeds_signals).then_some(())?;
    let (tracer, [is_armed, is_idle]) = (ProcDir::own(), base.kill_switch.flags());
    // The tracer's own queue is borrowed while it sleeps.
    let base_for_it =
        Foundation { stops: Rc::new(Stops::for_running(base.stops.root())), ..base.clone() };
    let act = move |state: Option<&(Foundation, Rc<UndoLog>)>, let_tracer_die: &dyn Fn()| {
        limit_life(MOST_SECONDS);
        if !is_armed.load(SeqCst) {
            return SAVED;
        }
        let Some(((base, undo), stops)) = state.and_then(|it| Some((it, freeze(&it.1)?))) else {
            for process in procfs::processes().filter(|it| it.tracer().ok() == Some(tracer.0)) {
                let _ = signal_process(process.0, Signal::SIGKILL.0.into());
            }
            return LOST;
        };
        let_tracer_die();
        while !tracer.is_zombie() {
            std::thread::sleep(GLANCE);
        }
        detach(base, undo, stops).map_or(LOST, |()| SAVED)
    };
    let standby = Standby::start((base_for_it, undo.clone()), is_idle, act).ok()?;
    base.kill_switch.note_standby();
    Some(standby)
}

/// Gives the stop that each thread is as good as in, unless one of them would not stay as it is.
fn freeze(undo: &UndoLog) -> Option<Vec<(Task, Stop)>> {
    let (all, began) = (undo.all(), Instant::now());
    all.iter().for_each(|(task, _)| drop(task.send(Signal::SIGSTOP)));
    let mut stops = Vec::new();
    for (task, entry) in all {
        let is_in = |state| task.proc().status_word("State").is_ok_and(|it| it == state);
        while !is_in("t") && !task.is_zombie() && began.elapsed() < PATIENCE {
            std::thread::sleep(GLANCE);
        }
        if task.is_zombie() {
            undo.close(task);
            continue;
        }
        let is_held = || is_in("D") && !matches!(*entry.position(), Position::Remainder(..));
        let (is_still, code) = (is_in("t") || is_held(), task.stat_field(EXIT_CODE_FIELD).ok()?);
        let [pending, blocked] = task.status_masks(["SigPnd", "SigBlk"]).ok()?;
        let goes_first = pending & !blocked & ((Signal::SIGSTOP.bit() - 1) | Signal::SIGSYS.bit());
        let is_harmless = [0, AT_SYSCALL, Signal::SIGSTOP.0.into()].contains(&code)
            || code >> 8 == u64::from(PTRACE_EVENT_STOP);
        (is_still && is_harmless && goes_first == 0).then_some(())?;
        stops.push((task, if code == AT_SYSCALL { Stop::SyscallExit } else { Stop::Interrupted }));
    }
    Some(stops)
}

fn detach(base: &Foundation, undo: &UndoLog, stops: Vec<(Task, Stop)>) -> io::Result<()> {
    unfiltered::choose();
    for (task, _) in &stops {
        Task::seize(task.0, linux_raw_sys::ptrace::PTRACE_O_TRACEEXIT)?;
    }
    let began = Instant::now();
    for (task, stop) in stops {
        let mut waited = task.poll()?;
        while waited.is_none() && began.elapsed() < PATIENCE {
            std::thread::sleep(GLANCE);
            waited = task.poll()?;
        }
        match waited {
            Some(Waited::Stopped(stopped, Stop::GroupStop(_) | Stop::Signal(Signal::SIGSTOP))) => {
                obey_filters_of(&stopped);
                base.stops.push(task, Waited::Stopped(stopped, stop));
            }
            other => other.into_iter().for_each(|waited| base.stops.push(task, waited)),
        }
    }
    let running = base.threads.filter(|it| it.state() != State::JobStopped);
    let mut pids: Vec<_> = running.iter().map(|it| it.process.pid).collect();
    pids.sort_unstable();
    pids.dedup();
    pids.into_iter().for_each(|pid| drop(signal_process(pid, Signal::SIGCONT.0.into())));
    let mut detach = Detach::begin(base, undo);
    while detach.release_some()? {}
    base.kill_switch.disarm();
    Ok(())
}
