//! Chooses each thread's back end.

use std::cell::Cell;
use std::io;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::SeqCst;

use rustix::io::Errno;
use rustix::thread::{SecureComputingMode, secure_computing_mode};

use super::backend::Backend;
use super::dispatch::Dispatch;
use super::filter::Filter;
use super::syscall_stops::SyscallStops;
use crate::record::call::UNMOVED;
use crate::record::failure::refusable;
use crate::record::model::{AtRest, Halted, SlowPath, Thread};
use crate::record::undo::{Entry, TrapMethod};
use crate::tracee::unfiltered;

pub fn has_inherited_filter() -> bool {
    static FILTERED: LazyLock<bool> =
        LazyLock::new(|| !matches!(secure_computing_mode(), Ok(SecureComputingMode::Disabled)));
    *FILTERED
}

pub fn backend_of(entry: &Entry) -> &'static dyn Backend {
    match entry.trap_method() {
        TrapMethod::Filter => &Filter,
        TrapMethod::Dispatch => &Dispatch,
        TrapMethod::SyscallStops => &SyscallStops,
    }
}

/// For a thread that has just been given a filter, and runs none of the program's code meanwhile. Only
/// a thread itself can switch dispatch on, so syscall stops serve until it has come to rest.
pub fn trap_ahead_of_filters(thread: &Thread) {
    if thread.undo.trap_method() == TrapMethod::Filter {
        thread.undo.note_trap_method(TrapMethod::SyscallStops);
        thread.set_slow_path(SlowPath::Always, true);
        thread.slot.needs_help.store(true, SeqCst);
    }
}

pub struct Trapping {
    /// Only a first try shows that the kernel lacks it.
    lacks_dispatch: Cell<bool>,
    has_fast_path: bool,
}

impl Trapping {
    pub fn new(has_fast_path: bool) -> Self {
        Self { lacks_dispatch: Cell::new(false), has_fast_path }
    }

    /// For each new thread, and after `exec`.
    pub fn arm(&self, halted: &mut Halted) -> io::Result<()> {
        let thread = halted.thread();
        let is_filtered = has_inherited_filter() || thread.undo.trap_method() != TrapMethod::Filter;
        let method = if unfiltered::is_chosen() {
            Dispatch::arm(halted)?;
            TrapMethod::Dispatch
        } else if is_filtered {
            self.try_dispatch(halted)?
        } else {
            TrapMethod::Filter
        };
        thread.undo.note_trap_method(method);
        let is_slow = !self.has_fast_path || method == TrapMethod::SyscallStops;
        thread.set_slow_path(SlowPath::Always, is_slow);
        Ok(())
    }

    /// Moves a thread from syscall stops to dispatch, if that can be done now.
    pub fn prepare_to_run(&self, at_rest: &mut AtRest) -> io::Result<()> {
        let thread = at_rest.thread();
        // An interrupted call is still the kernel's.
        if thread.undo.trap_method() == TrapMethod::SyscallStops
            && !self.lacks_dispatch.get()
            && at_rest.registers()?.orig_rax == UNMOVED
        {
            self.arm(at_rest)?;
        }
        Ok(())
    }

    fn try_dispatch(&self, halted: &mut Halted) -> io::Result<TrapMethod> {
        if !self.lacks_dispatch.get() {
            match refusable(Dispatch::arm(halted))? {
                Err(Errno::INVAL | Errno::NOSYS | Errno::PERM) => self.lacks_dispatch.set(true),
                outcome => outcome?,
            }
        }
        Ok(if self.lacks_dispatch.get() { TrapMethod::SyscallStops } else { TrapMethod::Dispatch })
    }
}
