//! Tasks that cannot be recorded. Their filter cannot be removed, so they still need a tracer.

use std::fmt::Display;
use std::io;
use std::mem::offset_of;

use anyhow::Result;
use rrpage::layout::PRIVATE;
use trace_format::{Addr, Instruction, Registers, Span};

use super::chaos::Traps;
use super::instruction::emulate;
use super::model::{State, Thread};
use super::recorder::Recorder;
use crate::cpu::Shown;
use crate::tracee::{Memory, OldStop as Stop, Resume, Signal, Task, image};

impl Recorder {
    pub fn pass_through(&mut self, task: Task, stop: Stop) -> Result<()> {
        self.stats.count_stop("unrecorded");
        // A request fails only if the task has been killed, and then its next stop is on its way.
        let _ = match stop {
            Stop::Dead(_) => {
                self.untracked.remove(&task);
                Ok(())
            }
            Stop::Exiting => task.let_die(),
            Stop::GroupStop(_) => task.resume(Resume::Listen),
            Stop::Signal(Signal::SIGSEGV)
                if emulate_trapped(self.options.cpu(), task).unwrap_or(false) =>
            {
                task.resume(Resume::Continue)
            }
            Stop::Signal(signal) => task.resume_with(Resume::Continue, signal),
            Stop::Spawned => task.event_message().and_then(|child| {
                self.stop_tracking(Task(child as i32));
                task.resume(Resume::Continue)
            }),
            _ => task.resume(Resume::Continue),
        };
        Ok(())
    }

    /// Ends the trace, and lets a new task that has not run yet do so unrecorded. `traps` are those
    /// in its code.
    pub fn give_up_on_newborn(&mut self, task: Task, mut traps: Traps, why: impl Display) {
        self.stop_recording(why);
        self.untracked.insert(task);
        self.has_strays = true;
        // Its stubs would take it for whichever thread last had the baton.
        let freed = Memory::open(task).and_then(|memory| {
            traps.remove(&memory, Span::between(Addr::NULL, Addr(u64::MAX)))?;
            memory.poke(PRIVATE.start, &image::RECORD_BYPASS.0.to_ne_bytes())
        });
        let _ = match freed {
            Ok(()) => task.resume(Resume::Continue),
            Err(_) => task.send(Signal::SIGKILL),
        };
    }

    /// The last resort for a child that its parent, killed inside `fork`, has not named.
    pub fn release_orphaned_newborn(&mut self) {
        let is_forking =
            |thread: &Thread| matches!(&thread.state, State::InCall(call) if call.clone.is_some());
        // An untracked parent's forks begin unseen.
        if !self.untracked.is_empty() || self.threads.values().any(|thread| is_forking(thread)) {
            return;
        }
        for task in std::mem::take(&mut self.newborn).into_keys() {
            if !task.is_exiting() {
                let why = format!("the parent of process {} was killed as it forked", task.0);
                self.give_up_on_newborn(task, Traps::default(), why);
            }
        }
    }

    pub fn stop_tracking(&mut self, task: Task) {
        self.untracked.insert(task);
        self.backlog.extend(self.newborn.remove_entry(&task));
    }
}

/// Works word by word, as that is the same for 32-bit tasks.
fn emulate_trapped(cpu: Shown, task: Task) -> io::Result<bool> {
    let ip = Addr(task.user_word(offset_of!(Registers, rip))?);
    let mut code = [0; 3];
    task.read_some(ip, &mut code)?;
    let Some(kind) = Instruction::decode(&code) else { return Ok(false) };
    let offsets = [
        offset_of!(Registers, rax),
        offset_of!(Registers, rbx),
        offset_of!(Registers, rcx),
        offset_of!(Registers, rdx),
    ];
    let mut values = [0; 4];
    for (value, offset) in values.iter_mut().zip(offsets) {
        *value = task.user_word(offset)?;
    }
    for (value, offset) in emulate(cpu, kind, values).into_iter().zip(offsets) {
        task.set_user_word(offset, value)?;
    }
    task.set_user_word(offset_of!(Registers, rip), (ip + kind.length()).0)?;
    Ok(true)
}
