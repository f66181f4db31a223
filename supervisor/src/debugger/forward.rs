//! Going forward for the user.

use std::collections::BTreeSet;

use anyhow::Result;
use rrpage::layout::ENTRY;
use trace_format::{Addr, Event, ThreadId};

use super::run::{Leg, Run};
use super::traps::Traps;
use super::{Motion, Stop, StopReason, start};
use crate::tracee::SignalInfo;

/// A run that starts inside a stretch is counted for this many instructions before it goes native.
/// That covers most of gdb's `next` and `finish`, and going back from a counted moment is cheaper.
const COUNTED_AT_FIRST: u64 = 4096;

/// How many events are read ahead to see what a thread or its process does next.
const LOOKAHEAD: usize = 1 << 14;

/// A step that is under way.
struct Stepping {
    thread: ThreadId,
    from: Addr,
    is_done: bool,
}

impl Run<'_> {
    /// With `signal_is_known`, a signal that is the next event is not reported.
    pub fn forward(
        &mut self,
        traps: &Traps,
        motion: Motion,
        signal_is_known: bool,
    ) -> Result<Stop> {
        let start = self.now();
        let mut step = match motion {
            Motion::Continue => None,
            Motion::Step(thread) => self.replayer.state.registers(thread).map(|registers| {
                // As natively, the step of a thread that waits in a syscall is the call's return.
                let is_done =
                    thread != self.replayer.state.current && registers.rcx == registers.rip;
                Stepping { thread, from: registers.ip(), is_done }
            }),
        };
        loop {
            let (entry, is_start) = (self.next_event()?, self.now() == start);
            let event = entry.event();
            let current = self.replayer.state.current;
            let hit = match event {
                Event::End { .. } => return Ok(self.stop(StopReason::End { status: None })),
                _ if !self.is_ours() => self.advance(traps, u64::MAX)?,
                Event::Exit { .. } if let Some(status) = self.status_if_ending() => {
                    Some(StopReason::End { status: Some(status) })
                }
                Event::Signal { signal, info, .. } if !(is_start && signal_is_known) => {
                    Some(StopReason::Signal(signal_info(signal, info.0)))
                }
                Event::Exec(_) => {
                    self.enter_program()?;
                    Some(StopReason::Exec)
                }
                _ if !event.is_stop() => self.pass_effects(traps, step.is_some())?,
                _ if let Some(step) = step.as_mut().filter(|step| step.thread == current) => {
                    self.step(traps, step, is_start)?
                }
                _ if is_start && self.needs_counted_start(traps)? => {
                    let budget = Some(COUNTED_AT_FIRST);
                    self.advance_counted(traps, Leg { budget, skip_start: true, ..Leg::default() })?
                }
                _ => {
                    let turn = step.as_ref().map(|step| self.next_turn(step.thread));
                    self.advance(traps, turn.unwrap_or(u64::MAX))?
                }
            };
            if let Some(reason) = hit {
                return Ok(self.stop(reason));
            }
        }
    }

    fn needs_counted_start(&mut self, traps: &Traps) -> Result<bool> {
        Ok(!self.now().is_between_events() || traps.breakpoints.contains(&self.ip()?))
    }

    /// Takes the current thread's step further. It is over once the thread is ready to run again.
    fn step(
        &mut self,
        traps: &Traps,
        step: &mut Stepping,
        is_start: bool,
    ) -> Result<Option<StopReason>> {
        let ip = self.ip()?;
        // A signal handler that has started is a step too.
        if (step.is_done || ip != step.from) && ip != ENTRY && !is_start {
            return Ok(Some(StopReason::Step));
        }
        let (before, is_point) = (self.now(), self.ends_at_point()?);
        let leg = Leg { budget: Some(1), skip_start: true, ..Leg::default() };
        let hit = self.advance_counted(traps, leg)?;
        // Being preempted is no progress.
        step.is_done |= if is_point { self.now().count > before.count } else { true };
        Ok(hit)
    }

    /// Plays an effect. After one that hits, the rest of that syscall's results follow.
    fn pass_effects(&mut self, traps: &Traps, is_stepping: bool) -> Result<Option<StopReason>> {
        let hit = self.advance(traps, if is_stepping { 0 } else { u64::MAX })?;
        while hit.is_some()
            && let Ok(Some(entry)) = self.replayer.peek()
            && let Event::Write { .. } | Event::Return(_) | Event::SetRegisters { .. } =
                entry.event()
        {
            self.replayer.play(&mut crate::replay::Unobserved)?;
            self.timeline.passed_events(self.replayer.state.index);
        }
        Ok(hit)
    }

    /// The index of the next switch to `thread`, or a nearer one.
    fn next_turn(&self, thread: ThreadId) -> u64 {
        let ahead = self.replayer.state.upcoming().take(LOOKAHEAD);
        self.now().index + ahead.take_while(|it| it.event() != Event::Switch(thread)).count() as u64
    }

    /// At an `Exit`: the process's status, if none of its threads runs again.
    fn status_if_ending(&self) -> Option<i32> {
        let state = &self.replayer.state;
        let mut left: BTreeSet<_> = state.threads_of(self.process).map(|(id, _)| id).collect();
        let mut current = state.current;
        for entry in state.upcoming().take(LOOKAHEAD) {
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

    /// Passes an `Exec`, and starts a timeline at the new program's first instruction.
    fn enter_program(&mut self) -> Result<()> {
        let reached = start::play_past(self.replayer, self.process);
        self.timeline.start_again(self.replayer)?;
        reached
    }
}

fn signal_info(signal: u8, recorded: &[u8]) -> SignalInfo {
    let mut info = [0; 128];
    info.iter_mut().zip(recorded).for_each(|(to, from)| *to = *from);
    info[0] = signal;
    SignalInfo(info)
}
