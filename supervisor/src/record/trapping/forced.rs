//! Undoes what the recorder's own traps do to `SIGSEGV` and `SIGSYS`.
//!
//! A trap while its signal is blocked or ignored makes the kernel unblock the signal and reset its
//! action. The program caused no trap, so the recorder keeps copies of both and puts them back.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use syscalls::Sysno;
use zerocopy::IntoBytes;

use crate::record::model::{Halted, Thread};
use crate::record::undo::Action;
use crate::tracee::{Signal, Stopped, Task};

/// Updates the copy of the mask, after anything but the fast path may have changed it.
pub fn note_signal_mask(halted: &Halted) -> io::Result<()> {
    halted.thread().slot.signal_mask.store(halted.signal_mask()?, Relaxed);
    Ok(())
}

pub fn is_blocked(thread: &Thread, signal: Signal) -> bool {
    thread.slot.signal_mask.load(Relaxed) & signal.bit() != 0
}

/// For a thread that has stopped with `signal` at one of the recorder's traps. It may be repeated.
pub fn undo(stopped: &mut Stopped, thread: &Thread, signal: Signal) -> io::Result<()> {
    let (signals, action) = (thread.undo.signals(), thread.undo.process().trap_action(signal));
    signals.note_trap();
    let blocked = is_blocked(thread, signal) || signals.also_blocks(signal);
    if blocked {
        stopped.set_signal_mask(stopped.signal_mask()? | signal.bit())?;
    }
    if action.handler == Action::SIG_IGN || (blocked && action.handler != Action::SIG_DFL) {
        install_action(stopped, thread, signal, action)?;
    }
    Ok(())
}

pub fn install_action(
    stopped: &mut Stopped,
    thread: &Thread,
    signal: Signal,
    action: Action,
) -> io::Result<()> {
    let address = thread.slot.spare();
    thread.space().memory.poke(address, action.as_bytes())?;
    stopped.inject(Sysno::rt_sigaction, &[signal.0.into(), address.0, 0, 8]).map(drop)
}

/// A trap makes the kernel hand over a pending signal that looks like a fault, even one that is
/// blocked. Resumed with it, the kernel queues that again, and the trap's own signal comes next.
pub fn is_handed_over(stopped: &Stopped, signal: Signal) -> io::Result<bool> {
    if signal.bit() & Signal::FAULTS == 0 || stopped.signal_mask()? & signal.bit() == 0 {
        return Ok(false);
    }
    stopped.signal_info().map(|info| info.is_fault() && !info.is_handler_entry())
}

/// Whether one of `signals` is about to stop the task. An interrupt is reported ahead of a trap that
/// came first, and that trap would pass for the program's own if the thread were moved meanwhile.
pub fn is_pending(task: &Task, signals: u64) -> io::Result<bool> {
    let [pending, blocked] = task.status_masks(["SigPnd", "SigBlk"])?;
    Ok(pending & !blocked & signals != 0)
}
