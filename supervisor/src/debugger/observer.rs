//! Watches over native running, and claims the stops that are for the debugger.

use std::io;

use linux_raw_sys::general::{SI_KERNEL, TRAP_HWBKPT};
use trace_format::{Event, Registers};

use super::alarm::Alarm;
use super::arming::{DebugRegisters, InsertedBreakpoints};
use super::traps::Traps;
use crate::replay::{Observer, Patches};
use crate::tracee::{Signal, Stop, Stopped, Task, Waited};

/// Why a stop was claimed.
#[derive(Clone, Copy)]
pub enum Claim {
    Int3,
    /// It holds a bit for each debug register that went off.
    DebugRegisters(u8),
    Alarm,
}

pub struct TrapObserver<'a, 'b> {
    pub traps: &'a Traps,
    /// No batch reaches the event with this index.
    pub horizon: u64,
    pub is_armed: bool,
    pub inserted: &'a InsertedBreakpoints,
    pub patches: &'a Patches,
    pub alarm: &'a Alarm<'b>,
    /// The verdict on the latest stop.
    pub claim: Option<Claim>,
}

impl Observer for TrapObserver<'_, '_> {
    fn may_batch(&self, index: u64, event: &Event) -> bool {
        index < self.horizon
            && !self.traps.are_touched_by(event)
            && !self.traps.catches.needs_look_at(event)
    }

    fn wait(&mut self, task: Task) -> io::Result<Waited> {
        self.alarm.wait(task)
    }

    fn claims(&mut self, task: &Stopped, stop: Stop, at: &mut Registers) -> io::Result<bool> {
        self.claim = match stop {
            Stop::Interrupted if self.alarm.is_ringing() => {
                self.patches.stands_for_program(at.ip()).then_some(Claim::Alarm)
            }
            Stop::Signal(Signal::SIGTRAP) => {
                match (task.signal_info()?.code() as u32, self.is_armed) {
                    (SI_KERNEL, _) if self.inserted.has_int3_at(at.ip() - 1) => {
                        at.rip -= 1;
                        Some(Claim::Int3)
                    }
                    (TRAP_HWBKPT, true) => {
                        Some(Claim::DebugRegisters(DebugRegisters::status(task)?))
                    }
                    _ => None,
                }
            }
            _ => None,
        };
        Ok(self.claim.is_some())
    }
}
