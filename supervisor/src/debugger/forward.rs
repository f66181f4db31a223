//! Going forward for the user.

use std::collections::BTreeSet;

use anyhow::Result;
use rrpage::layout::ENTRY;
use trace_format::{Addr, Event, ThreadId};

use super::catches::signal_info;
use super::run::{Leg, Run};
use super::stop::{Motion, Stop, StopReason};
use super::traps::Traps;

/// A run that starts inside a stretch is counted for this many instructions before it goes native.
/// That covers most runs to the next line or out of a function, and going back from a counted
/// moment is cheaper.
const COUNTED_AT_FIRST: u64 = 4096;

/// How many events are read ahead to see what a thread or its process does next.
const LOOKAHEAD: usize = 1 << 14;

/// A step that is under way.
struct Stepping {
    thread: ThreadId,
    from: Addr,
    is_done: bool,
}

/// `last` is why the process stopped at the present moment, if that is known.
pub fn forward(
    run: &mut Run,
    traps: &Traps,
    motion: Motion,
    last: Option<StopReason>,
) -> Result<Stop> {
    let (start, signal_is_known) = (run.now(), matches!(last, Some(StopReason::Signal(_))));
    let is_in_call = matches!(last, Some(StopReason::SyscallEntry(_) | StopReason::Fork { .. }));
    let mut step = match motion {
        Motion::Continue => None,
        Motion::FinishStep(thread) => Some(Stepping { thread, from: Addr::NULL, is_done: true }),
        Motion::Step(thread) => run.replayer().processes().registers(thread).map(|registers| {
            // As natively, the step of a thread that waits in a syscall is the call's return.
            let is_current = thread == run.replayer().processes().current_id();
            let is_done = (!is_current || is_in_call) && registers.rcx == registers.rip;
            Stepping { thread, from: registers.ip(), is_done }
        }),
    };
    loop {
        let (entry, is_start) = (run.next_event()?, run.now() == start);
        let event = entry.event();
        let current = run.replayer().processes().current_id();
        let hit = match event {
            Event::End { .. } => return Ok(run.stop(StopReason::End { status: None })),
            _ if !run.is_ours() => run.advance(traps, u64::MAX)?,
            Event::Exit { .. } if let Some(status) = status_if_ending(run) => {
                Some(StopReason::End { status: Some(status) })
            }
            Event::Signal { signal, info, .. } if !(is_start && signal_is_known) => {
                Some(StopReason::Signal(signal_info(signal, info.0)))
            }
            Event::Exec(_) => {
                run.enter_program()?;
                Some(StopReason::Exec)
            }
            _ if !event.is_stop() => pass_effects(run, traps, step.is_some())?,
            _ if let Some(step) = step.as_mut().filter(|step| step.thread == current) => {
                continue_step(run, traps, step, is_start)?
            }
            _ if is_start && needs_counted_start(run, traps)? => {
                let budget = Some(COUNTED_AT_FIRST);
                run.advance_counted(traps, Leg { budget, skip_start: true, ..Leg::default() })?
            }
            _ => {
                let turn = step.as_ref().map(|step| next_turn(run, step.thread));
                run.advance(traps, turn.unwrap_or(u64::MAX))?
            }
        };
        if let Some(reason) = hit {
            return Ok(run.stop(reason));
        }
    }
}

fn needs_counted_start(run: &Run, traps: &Traps) -> Result<bool> {
    Ok(!run.now().is_between_events() || traps.breakpoints().contains(&run.ip()?))
}

/// Takes the current thread's step further. It is over once the thread is ready to run again.
fn continue_step(
    run: &mut Run,
    traps: &Traps,
    step: &mut Stepping,
    is_start: bool,
) -> Result<Option<StopReason>> {
    let ip = run.ip()?;
    // A signal handler that has started is a step too.
    if (step.is_done || ip != step.from) && ip != ENTRY && !is_start {
        return Ok(Some(StopReason::Step));
    }
    let (before, is_point) = (run.now(), run.ends_at_point()?);
    let leg = Leg { budget: Some(1), skip_start: true, ..Leg::default() };
    let hit = run.advance_counted(traps, leg)?;
    // Being preempted is no progress.
    step.is_done |= if is_point { run.now().count > before.count } else { true };
    Ok(hit)
}

/// Plays an effect. After one that hits, the rest of that syscall's results follow.
fn pass_effects(run: &mut Run, traps: &Traps, is_stepping: bool) -> Result<Option<StopReason>> {
    let hit = run.advance(traps, if is_stepping { 0 } else { u64::MAX })?;
    if let Some(StopReason::Watchpoint(_)) = hit {
        run.finish_syscall()?;
    }
    Ok(hit)
}

/// The index of the next switch to `thread`, or a nearer one.
fn next_turn(run: &Run, thread: ThreadId) -> u64 {
    let ahead = run.replayer().position().upcoming().take(LOOKAHEAD);
    run.now().index + ahead.take_while(|it| it.event() != Event::Switch(thread)).count() as u64
}

/// When the next event is an `Exit`, the process's status, if none of its threads runs again.
fn status_if_ending(run: &Run) -> Option<i32> {
    let processes = run.replayer().processes();
    let mut left: BTreeSet<_> = processes.threads_of(run.process()).map(|(id, _)| id).collect();
    let mut current = processes.current_id();
    for entry in run.replayer().position().upcoming().take(LOOKAHEAD) {
        match entry.event() {
            Event::Switch(thread) => current = thread,
            _ if !left.contains(&current) => {}
            Event::Exit { status } if left.len() == 1 => return Some(status),
            Event::Exit { .. } => drop(left.remove(&current)),
            Event::Exec(_) | Event::Spawn(_) | Event::Signal { .. } => return None,
            event if event.is_stop() => return None,
            _ => {}
        }
    }
    None
}
