//! Lets the first process of a PID namespace die of a fault.
//!
//! The kernel drops such a signal for as long as the thread is traced, so it would fault for ever. The
//! thread is therefore detached, at an instruction that raises the same signal again.

use std::io;

use linux_raw_sys::general::SI_KERNEL;
use trace_format::{Addr, HLT, Registers};

use crate::tracee::{Signal, SignalInfo, Stopped, Task};

const INT3: u8 = 0xcc;

/// Whether a signal that is to kill this task would be dropped.
pub fn survives(task: Task, info: &SignalInfo) -> io::Result<bool> {
    Ok(info.is_forced() && task.proc().is_init()?)
}

/// The registers with which a thread that is stopped for this signal raises it again.
pub fn raising_again(stopped: &Stopped, info: &SignalInfo) -> io::Result<Registers> {
    let registers = stopped.registers()?.normalized();
    let holds = |at: u64, code: u8| stopped.read_value::<u8>(Addr(at)).is_ok_and(|it| it == code);
    let Registers { rip, .. } = registers;
    // Where no instruction is to blame, as for a frame that does not fit, a null address faults.
    let rip = match info.signal() {
        Signal::SIGSYS => rip.wrapping_sub(2),
        Signal::SIGTRAP if holds(rip.wrapping_sub(1), INT3) => rip.wrapping_sub(1),
        Signal::SIGTRAP => 0,
        Signal::SIGSEGV if info.code() == SI_KERNEL as i32 && !holds(rip, HLT) => 0,
        _ => rip,
    };
    Ok(Registers { rip, ..registers })
}
